import json
import struct

import pytest

from llmgw.config.problems import ConfigError
from llmgw.control import geometry
from llmgw.model.lock import Geometry
from tests.support.offline import T4
from tests.support.shapes import LLAMA_3_8B as CONFIG


def test_a_source_is_pinned_without_its_weights_being_downloaded(site, hub, locked):
    profile = locked()
    [commit] = hub.repos["org/m"]
    assert site.plan().one("start").source == profile.source == f"hf://org/m@{commit}"
    assert profile.locked_version == "0.33.0" and all(path.endswith("config.json") for path, _, _ in hub.downloads())


def test_a_pin_moves_only_when_asked_and_that_is_a_rollout(site, hub, locked):
    locked()
    site.apply()
    later = hub.publish("org/m", {"config.json": json.dumps(CONFIG).encode(), "model.safetensors": b"better"})
    hub.requests.clear()
    assert site.cli("lock") == 0 and not hub.requests and not site.plan().steps
    assert site.cli("lock", "--update", "m") == 0
    assert site.plan().one("start").source.endswith(later)


def test_auto_is_weights_plus_cache_plus_overhead(locked):
    profile = locked(gpu_memory_mib="auto", context_length=8192)
    assert profile.estimate[1] == "19200 MiB (15360 of weights, 1024 of cache for 8192 tokens, 2816 of overhead)"
    assert profile.share_mib == 19200


@pytest.mark.parametrize(
    "config, profile, weights, cache",
    [
        ({"num_key_value_heads": 32}, {}, 15360, 4096),
        ({}, {"gpus_per_node": 2}, 7680, 512),
        ({"num_key_value_heads": 1}, {"gpus_per_node": 2}, 7680, 128),
        ({}, {"gpus_per_node": 2, "tp": 1}, 7680, 512),
        ({"torch_dtype": "float32"}, {}, 7680, 1024),
        ({"torch_dtype": "float32", "quantization_config": {"bits": 4}}, {}, 15360, 1024),
        ({}, {"args": ["--dtype", "float32"]}, 30720, 2048),
        ({}, {"args": ["--kv-cache-dtype=fp8"]}, 15360, 512),
        ({"kv_lora_rank": 512, "qk_rope_head_dim": 64}, {"gpus_per_node": 2}, 7680, 288),
        ({}, {"context_length": None}, 15360, 16384),
    ],
    ids=[
        "no grouping",
        "tp",
        "tp past the heads",
        "pipeline",
        "float32",
        "quantised",
        "widened",
        "fp8 cache",
        "latent",
        "longest",
    ],
)
def test_the_estimate_follows_the_geometry(locked, config, profile, weights, cache):
    account = locked(CONFIG | config, **{"context_length": 8192, **profile}).estimate[1]
    assert f"({weights} of weights, {cache} of cache" in account


def test_the_plan_warns_of_a_vram_limit_or_a_gpu_that_is_too_small(site, locked):
    locked(gpu_memory_mib=19199, context_length=8192)
    assert "its VRAM limit is 19199 MiB" in site.plan().warnings[0]
    site.profile("m").pop("gpu_memory_mib")
    assert not site.plan().warnings
    assert "given t4-15g GPUs" in site.node("b", T4).plan().warnings[0]


@pytest.mark.parametrize(
    "source, message",
    [("hf://org/other", "run `llmgw lock`"), ("/models/m", "size of weights on the nodes is unknown")],
)
def test_an_unknown_size_is_an_error_never_zero(site, locked, source, message):
    locked()
    with pytest.raises(ConfigError, match=message):
        site.model("m", source=source, gpu_memory_mib="auto").desired()


def test_a_source_that_the_lock_lacks_is_warned_of(site, locked):
    locked()
    assert "does not pin hf://org/new" in site.model("n", source="hf://org/new").plan().warnings[0]


def test_a_gated_model_is_locked_with_a_token_that_the_file_does_not_hold(site, hub, locked, monkeypatch, capsys):
    before = locked() and (site.folder / "llmgw.lock").read_text()
    hub.token = "hf_gated"
    assert site.cli("lock", "--update") == 1 and "needs HF_TOKEN" in capsys.readouterr().err
    assert (site.folder / "llmgw.lock").read_text() == before
    monkeypatch.setenv("MINE", hub.token)
    site.cluster["env"]["HF_TOKEN"] = {"env": "MINE"}
    assert site.cli("lock", "--update") == 0 and hub.token not in (site.folder / "llmgw.lock").read_text()


@pytest.mark.parametrize(
    "text, message", [("<<<<<<< HEAD", "llmgw.lock:1: this is not JSON"), ('{"format": 2}', "later llmgw")]
)
def test_a_lock_file_that_cannot_be_read_is_an_error(site, text, message):
    site.node("a").files["llmgw.lock"] = text
    with pytest.raises(ConfigError, match=message):
        site.desired()


def test_geometry_is_read_from_the_head_of_a_gguf_file():
    def text(value):
        return struct.pack("<Q", len(value)) + value.encode()

    numbers = {"block_count": 4, "attention.head_count": 8, "attention.head_count_kv": 2, "embedding_length": 512}
    data = b"GGUF" + struct.pack("<IQQ", 3, 0, 6) + text("general.architecture") + struct.pack("<I", 8) + text("llama")
    data += b"".join(text(f"llama.{name}") + struct.pack("<II", 4, value) for name, value in numbers.items())
    data += text("tokenizer.ggml.tokens") + struct.pack("<IIQ", 9, 8, 2) + text("a") + text("b")
    assert geometry.of_gguf(lambda at: data[at : at + 7]) == Geometry(4, 2, 128, 512, 2, heads=8)
    with pytest.raises(ValueError, match="cut off"):
        geometry.of_gguf(lambda at: data[at:-3])


@pytest.mark.parametrize(
    "damage", [lambda text: text[:50], lambda text: text.replace('"bytes": ', '"bytes": ' + "9" * 400)]
)
def test_a_damaged_lock_file_is_one_error(site, locked, damage):
    locked(gpu_memory_mib="auto")
    site.files["llmgw.lock"] = damage((site.folder / "llmgw.lock").read_text())
    with pytest.raises(ConfigError) as refused:
        site.desired()
    assert [problem.file for problem in refused.value.problems] == ["llmgw.lock"]


def test_a_job_that_may_not_fit_its_gpu_gets_a_warning_and_four_bits_need_less(site, locked):
    locked()
    site.models["m"] |= {"replicas": 0, "source": "hf://org/m"}
    site.job(gpu_memory_mib=14000, lora={"batch_size": 1})
    assert site.cli("lock") == 0
    [warning] = site.plan().warnings
    assert "the job j may need" in warning and "(15360 of weights" in warning and "gets 14000 MiB" in warning
    assert not site.job(gpu_memory_mib=14000, lora={"batch_size": 1, "quantize": "4bit"}).plan().warnings
