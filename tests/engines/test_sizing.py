"""The estimate, and the batch that fits it. `./check engines` compares the cache with vLLM's own arithmetic."""

import json
import re
import struct
from types import SimpleNamespace

import pytest

from llmgw.agent.prepare.gguf import embedding_batch
from llmgw.control.preview import previews
from tests.support import shapes
from tests.support.offline import H100

GIB = 2**30


def part(profile, name):
    return int(re.search(rf"(\d+) of {name}", profile.estimate[1])[1])


def flag(site, name):
    desired = site.desired()
    [preview] = previews(desired, site.snapshot, desired.models[0])
    return int(preview.command[preview.command.index(name) + 1]) if name in preview.command else None


def on(site, gpu):
    site.cluster["nodes"].clear()
    site.snapshot = type(site.snapshot)(taken_at=site.snapshot.taken_at)
    return site.node("a", gpu)


@pytest.mark.parametrize("asked, sequences", [({}, 32), ({"max_concurrent": 1024}, 1024)])
def test_auto_has_room_for_the_samplers_rows_of_the_vocabulary(site, locked, asked, sequences):
    on(site, H100)
    profile = locked(shapes.QWEN_2_5_1_5B, 3 * GIB, gpu_memory_mib="auto", context_length=8192, **asked)
    assert flag(site, "--max-num-seqs") == sequences
    assert part(profile, "overhead") - 768 > 8 * sequences * 151936 * 4 / 2**20


def test_auto_bounds_the_batch_of_tokens_on_a_gpu_where_vllm_would_double_it(site, locked):
    on(site, ("NVIDIA B200", 183359, "10.0"))
    locked(gpu_memory_mib="auto", context_length=8192)
    assert flag(site, "--max-num-batched-tokens") == 8192


def test_a_hybrid_model_gets_the_h100_that_it_fits(site, locked):
    on(site, H100)
    profile = locked(shapes.QWEN_3_5_27B, 52 * GIB, gpu_memory_mib="auto")
    assert 16384 < part(profile, "cache") < 17500 and site.plan().one("start").share_mib < 81559


def test_a_hybrid_model_on_a_whole_gpu_gets_no_more_sequences_than_it_has_blocks_for(site, locked):
    on(site, H100)
    locked(shapes.QWEN_3_5_27B, 52 * GIB, context_length=32768)
    assert flag(site, "--max-num-seqs") == 256
    locked(context_length=32768)
    assert flag(site, "--max-num-seqs") is None


# vLLM 0.33.0 asks for these MiB on an H100, at 32,768 tokens and 32 sequences.
@pytest.mark.parametrize("config, needed", [(shapes.GPT_OSS_20B, 1155.4), (shapes.QWEN_3_5_27B, 2548)])
def test_the_cache_of_sliding_and_hybrid_layers_is_close_above_vllms_own(locked, config, needed):
    assert needed <= part(locked(config, context_length=32768), "cache") <= 1.15 * needed


def test_windows_save_nothing_where_vllm_is_told_to_keep_all(locked):
    args = ["--disable-hybrid-kv-cache-manager"]
    assert part(locked(shapes.GPT_OSS_20B, context_length=32768, args=args), "cache") == 1536


def test_max_concurrent_multiplies_llama_cpps_cache_and_not_vllms(locked):
    def cache(**profile):
        return part(locked(context_length=8192, **profile), "cache")

    assert cache(engine="llamacpp", max_concurrent=4) == 4 * cache(engine="llamacpp") == 4096
    assert cache(max_concurrent=4) == cache() == 1024


def test_llama_cpps_estimate_counts_an_embedding_models_batch(locked):
    plain, pooling = (locked(engine="llamacpp", context_length=2048, args=args) for args in ([], ["--embeddings"]))
    assert part(pooling, "overhead") - 768 == pytest.approx(4 * (part(plain, "overhead") - 768), abs=4)


@pytest.mark.parametrize(
    "header, tokens, batch",
    [
        ({"context_length": 8192, "pooling_type": 2}, 1024, 1024),
        ({"context_length": 8192, "pooling_type": 2}, None, 8192),
        ({"context_length": 2048, "pooling_type": 1}, 4096, 2048),
        ({"context_length": 32768, "pooling_type": 3}, 32768, 512),
        ({"context_length": 32768, "pooling_type": 3, "attention.causal": 0}, 4096, 4096),
    ],
)
def test_an_embedding_batch_is_the_longest_input_unless_the_model_can_read_in_parts(tmp_path, header, tokens, batch):
    def text(value):
        return struct.pack("<Q", len(value)) + value.encode()

    data = (
        b"GGUF" + struct.pack("<IQQ", 3, 0, len(header) + 1) + text("general.architecture") + b"\x08\0\0\0" + text("x")
    )
    data += b"".join(text(f"x.{name}") + struct.pack("<II", 4, value) for name, value in header.items())
    (tmp_path / "m.gguf").write_bytes(data)
    assert embedding_batch(SimpleNamespace(resolve=str), tmp_path / "m.gguf", tokens, None, 512) == batch


def test_a_lock_file_of_the_first_release_is_completed_with_no_pin_moved_and_nothing_restarted(site, hub, locked):
    locked(shapes.QWEN_3_5_27B, gpu_memory_mib="auto", context_length=32768)
    path = site.folder / "llmgw.lock"
    whole, first = path.read_text(), json.loads(path.read_text())
    [pin] = first["sources"].values()
    del pin["model_type"], pin["geometry"]["heads"], pin["geometry"]["feed_forward"], pin["geometry"]["caches"]
    path.write_text(json.dumps(first))
    before = site.apply().one("start").share_mib
    hub.publish("org/m", {"config.json": b"{}", "model.safetensors": b"later"})
    assert site.cli("lock") == 0 and path.read_text() == whole
    assert site.desired().models[0].profiles[0].share_mib < before and not site.plan().steps
