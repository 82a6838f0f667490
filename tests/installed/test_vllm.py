"""vLLM's wheel for CUDA, at the default version and at the last for CUDA 12, as far as it runs with no GPU."""

import json
import os
from pathlib import Path

import pytest

from llmgw.control import geometry
from llmgw.engines import ENGINES
from llmgw.engines.trial import TINY_MODEL
from llmgw.model.desired import Profile
from llmgw.model.gpus import GpuRequirement
from llmgw.model.lock import Pin
from tests.installed.recipes import arguments, every_recipe, of_site
from tests.support import shapes
from tests.support.nvml import uuid
from tests.support.offline import H100, T4
from tests.support.tools import DOWNLOAD_ENV, free_port

ENGINE = ENGINES["vllm"]
NO_TOKENIZER = ["--skip-tokenizer-init"]
TRITON_ON = {"CUDA_VISIBLE_DEVICES": ""}  # otherwise vLLM turns Triton off with no driver, and some models need it


def test_it_installs_and_builds_its_kernels_on_a_bare_node(vllm):
    imports, gpu, kernels = vllm.findings
    assert imports[:2] == ("ok", "it is installed, and loads") and kernels[:2] == ("ok", "it builds its kernels")
    assert gpu[0] == "problem" and "it cannot use its GPU" in gpu[1] and "libcuda.so.1" in gpu[2]


def test_its_kernels_are_not_built_again(vllm):
    def built():
        return {path.name: path.stat().st_mtime_ns for path in vllm.kernels.rglob("*.so")}

    before = built()
    assert vllm.live.findings("vllm") == vllm.findings
    assert {"sampling.so", "fp8_blockscale_gemm_90.so"} <= set(before) and built() == before


def test_triton_builds_its_launcher(vllm):
    script = "from triton.backends.nvidia.driver import CudaUtils; print(CudaUtils().load_binary.__name__)"
    assert "load_binary" in vllm.run("-c", script, env={"TRITON_LIBCUDA_PATH": vllm.live.driver.env["LD_LIBRARY_PATH"]})


def test_deepgemms_kernels_for_hopper_compile(vllm):
    headers = next(vllm.prefix.glob("lib/*/site-packages/vllm/third_party/deep_gemm/include"), None)
    if not headers:
        pytest.skip("this release has no DeepGEMM")
    source = vllm.live.root / "gemm.cu"
    source.write_text("#include <deep_gemm/impls/sm90_fp8_gemm_1d2d.cuh>\n")
    flags = [
        "-std=c++20",
        "-arch=sm_90a",
        "--expt-relaxed-constexpr",
        f"-I{headers}",
        "-cubin",
        "-o",
        f"{source}.cubin",
    ]
    vllm.run(*flags, source, program=f"{vllm.env['CUDA_HOME']}/bin/nvcc")
    assert Path(f"{source}.cubin").stat().st_size


def test_torch_keeps_its_own_cuda_libraries_beside_the_toolkits(vllm):
    loaded = vllm.run("-c", "import torch; print(open('/proc/self/maps').read())").split()
    cuda = {path for path in loaded if Path(path).name.startswith(("libcublas", "libcudart", "libnvrtc", "libcurand"))}
    assert cuda and all("/site-packages/nvidia/" in path for path in cuda)


def test_it_reads_and_resamples_audio(vllm):
    script = """
import io, wave
from vllm.multimodal.media.audio import load_audio
with wave.open(second := io.BytesIO(), "wb") as file:
    file.setparams((1, 2, 44100, 0, "NONE", ""))
    file.writeframes(bytes(2 * 44100))
print("samples", round(len(load_audio(io.BytesIO(second.getvalue()), sr=16000)[0]), -2))
"""
    assert "samples 16000" in vllm.run("-c", script)


def test_its_server_tokenizes_a_chat_with_the_libraries_that_pip_chose(vllm, tmp_path):
    """`launch render` is vLLM's server with no model behind it. An old release leaves its libraries' versions open."""
    script = """
import json, subprocess, sys, time, urllib.request
from huggingface_hub import snapshot_download
model, port = snapshot_download(sys.argv[1], allow_patterns=["*.json", "*.txt"], local_dir=sys.argv[2]), sys.argv[3]
body = json.dumps({"model": model, "messages": [{"role": "user", "content": "Hello"}]}).encode()
url = f"http://127.0.0.1:{port}/v1/chat/completions/render"
request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
with subprocess.Popen(["vllm", "launch", "render", model, "--host", "127.0.0.1", "--port", port]) as server:
    while server.poll() is None:
        try:
            print(urllib.request.urlopen(request).read())
        except OSError as error:
            time.sleep(1)
            if not isinstance(error, urllib.error.HTTPError):
                continue
        server.terminate()
        server.wait()
"""
    env = DOWNLOAD_ENV | {name: value for name, value in os.environ.items() if name.startswith("HF_HUB_")}
    given = TINY_MODEL.removeprefix("hf://"), tmp_path, str(free_port())
    assert '"token_ids":[1,' in vllm.run("-c", script, *given, env=env | {"HF_HUB_OFFLINE": "0"})


def test_its_parser_takes_every_recipe(vllm, tmp_path):
    cases = [arguments(preview) for preview in every_recipe(tmp_path, "vllm")]
    refused = [(case, found) for case, found in zip(cases, vllm.ask("parse", cases), strict=True) if found]
    assert len(cases) > 20 and refused == []
    assert "unrecognized" in vllm.ask("parse", [["serve", "/weights", "--no-such-flag"]])[0]["error"]


def test_it_knows_every_variable_that_it_is_given(vllm, tmp_path):
    given = {name for preview in every_recipe(tmp_path, "vllm") for name in preview.env if name.startswith("VLLM_")}
    known = vllm.run("-c", "import vllm.envs; print(*vllm.envs.environment_variables)").split()
    assert len(given) >= 6 and given <= set(known)


def folder_with(config, folder):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def configured(vllm, site, *gpus):
    """What vLLM makes of each part of the site's only model, on a node with these GPUs."""
    site.cluster["engines"] = {"vllm": {"version": vllm.version}}
    parts = of_site(site)
    env = {name: parts[0].env[name] for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")}
    for gpu in site.snapshot.nodes[0].gpus:
        env["CUDA_VISIBLE_DEVICES"] = env["CUDA_VISIBLE_DEVICES"].replace(gpu.uuid, uuid(gpu.index))
    return vllm.ask("configure", [arguments(part) + NO_TOKENIZER for part in parts], env, gpus)


def test_gemma_gets_the_t4_of_a_mixed_node_and_a_dtype_that_both_take(vllm, site):
    source = folder_with(shapes.GEMMA_2_2B, site.root / "gemma")
    site.node("a", H100, T4).model("m", gpu_class="t4-15g", source=source)
    [found] = configured(vllm, site, H100, T4)
    assert (found.get("gpu"), found.get("dtype")) == ("Tesla T4", "torch.float32"), found


@pytest.mark.parametrize("split", [{"dp": 4}, {"dp": 2, "tp": 1}, {"dp": 4, "nodes": 2}], ids=str)
def test_it_counts_the_gpus_that_llmgw_books(vllm, site, split):
    site.node("a", *[H100] * 4).node("b", *[H100] * 4)
    site.model("m", gpus_per_node=4, max_concurrent=16, source=folder_with(shapes.MISTRAL_7B, site.root / "m"), **split)
    for found in configured(vllm, site, *[H100] * 4):
        assert (found.get("gpus"), found.get("sequences")) == (4 * split.get("nodes", 1), 16 // split["dp"]), found


def split(tp):
    """Spreads the replica over `tp` nodes, so that vLLM does not count this machine's GPUs."""
    return ["-tp", str(tp), "--distributed-executor-backend", "mp", "--nnodes", str(tp)]


def pin_of(config):
    kind = geometry.model_type_of(config), geometry.quantization_of(config)
    return Pin("0" * 40, 2**30, geometry.dtype_of(config), geometry.of_config(config), *kind)


def test_llmgw_refuses_only_what_vllm_refuses(vllm, tmp_path):
    limits = {"GEMMA_2_2B": 8192, "VICUNA_16K": 16384, "GEMMA_3_4B": 131072}
    asked = [(name, 1, limit + more, ()) for name, limit in limits.items() for more in (0, 1)]
    asked += [("QWEN_2_5_1_5B", tp, 512, ()) for tp in (4, 8)]
    asked += [(name, 1, 512, ("--dtype", "float16")) for name in ("GEMMA_2_2B", "GEMMA_3_4B", "MISTRAL_7B")]
    cases, fatal = [], []
    for at, (name, tp, tokens, args) in enumerate(asked):
        flags = [*split(tp), *args, *NO_TOKENIZER]
        cases.append(
            ["serve", folder_with(shapes.ALL[name], tmp_path / str(at)), "--max-model-len", str(tokens), *flags]
        )
        profile = Profile("p", "vllm", "hf://org/m", gpus_per_node=tp, tp=tp, context_length=tokens, args=args)
        fatal.append(any(conflict.fatal for conflict in ENGINE.conflicts(profile, pin_of(shapes.ALL[name]), ())))
    answers = vllm.ask("configure", cases)
    assert ["error" in found for found in answers] == fatal and sum(fatal) == 6, answers


def published_configs():
    """LLMGW_TEST_CONFIGS names a folder of further config.json files, under any names."""
    folder = os.environ.get("LLMGW_TEST_CONFIGS")
    if not folder:
        return
    for path in sorted(Path(folder).glob("*.json")):
        config = json.loads(path.read_text())
        for part in config, config.get("text_config") or {}:  # no code of the model's, and no kernels for its weights
            part.pop("auto_map", None), part.pop("quantization_config", None)
        yield path.stem, config


@pytest.mark.parametrize("tp, tokens", [(1, 4096), (2, 131072)])
def test_the_estimate_covers_the_cache_that_vllm_insists_on(vllm, tmp_path, tp, tokens):
    if vllm.version != ENGINE.default_version:
        pytest.skip("inside_vllm.py follows the default version's modules")
    configs, cases, estimates = {**shapes.ALL, **dict(published_configs())}, [], {}
    seen = set()
    for name, config in configs.items():
        pin = pin_of(config)
        if pin.geometry and (pin.model_type, pin.geometry) not in seen:  # many differ only in their quantization
            seen.add((pin.model_type, pin.geometry))
            context = min(tokens, pin.geometry.context_limit)
            profile = Profile("p", "vllm", "", need=GpuRequirement(), gpus_per_node=tp, tp=tp, context_length=context)
            estimates[name] = ENGINE.estimate(profile, pin).cache
            flags = ["--max-model-len", str(context), "--max-num-seqs", "32", "--language-model-only", *split(tp)]
            cases.append(["serve", folder_with(config, tmp_path / name), *flags, *NO_TOKENIZER])
    answers = dict(zip(estimates, vllm.ask("cache", cases, TRITON_ON), strict=True))
    needed = {name: found["cache_bytes"] / 2**20 for name, found in answers.items() if "error" not in found}
    print(f"\ntp {tp}, {tokens} tokens: {len(configs)} configs, {len(estimates)} distinct, {len(needed)} built")
    for name, found in answers.items():
        print(name, f"{estimates[name] / needed[name]:.3f}" if name in needed else found["error"].splitlines()[-2:])
    assert set(shapes.ALL) <= set(needed)
    assert {name for name, mib in needed.items() if not mib <= estimates[name] <= 1.25 * mib + 64} == set()
