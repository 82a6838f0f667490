import re

import pytest
import yaml

from llmgw.config.problems import ConfigError
from llmgw.control import launch
from tests.support.offline import A100, H100, T4, V100


def command(site, rank=0):
    """The command line and environment, with every dependency shown as <its kind>."""

    def shown(arg):
        return (
            arg if isinstance(arg, str) else "".join(map(shown, arg)) if isinstance(arg, list) else f"<{arg['need']}>"
        )

    step = site.plan().all("start")[rank]
    made = launch.launch(step, launch.placed(site.desired(), site.snapshot, step))["command"]
    return " ".join(map(shown, made["argv"])), {name: shown(arg) for name, arg in made["env"].items()}, str(made)


def test_vllm_gets_its_settings_and_its_gpus_by_uuid(site):
    line, env, whole = command(
        site.node("a", T4, H100, H100).model("m", gpus_per_node=2, context_length=8192, args=["--x"])
    )
    assert line == (
        "<python>/bin/vllm serve <path> --served-model-name m --tensor-parallel-size 2 --max-model-len 8192 "
        "--gpu-memory-utilization 0.9200 --host 127.0.0.1 --port <own> --x"
    )
    assert env["CUDA_VISIBLE_DEVICES"] == "GPU-a-1,GPU-a-2" and "vllm[audio]==0.33.0" in whole


@pytest.mark.parametrize("gpu, fraction", [(A100, "0.1371"), (T4, "0.7312")])
def test_a_vram_limit_becomes_that_gpus_fraction_less_the_cuda_context(site, gpu, fraction):
    assert f"--gpu-memory-utilization {fraction} " in command(site.node("a", gpu).model("m", gpu_memory_mib=12000))[0]


def test_a_whole_gpu_leaves_what_is_reserved(site):
    assert "utilization 0.7500 " in command(site.node("a", A100, gpus={"reserve_mib": 19712}).model("m"))[0]


def test_vllm_chooses_its_own_dtype_on_a_gpu_without_bfloat16(site):
    assert "--dtype" not in command(site.node("a", T4).model("m"))[0]


@pytest.mark.parametrize("version, toolkit", [("0.33.0", "13.0"), ("0.19.1", "12.9")])
def test_vllm_gets_the_compilers_for_its_cuda_and_a_lasting_kernel_cache(site, version, toolkit):
    _, env, whole = command(site.node("a", H100).model("m", version=version))
    assert all(spec in whole for spec in ("gxx 14.*", "cuda-nvcc-impl", f"cuda-version {toolkit}.*", "vllm[audio]"))
    assert (env["CUDA_HOME"], env["CXX"]) == ("<python>", "<python>/bin/g++")
    assert env["FLASHINFER_WORKSPACE_BASE"].startswith("<kernels>") and env["VLLM_CACHE_ROOT"].startswith("<kernels>")


def test_a_sites_own_toolkit_and_its_own_vllm_keep_their_variables(site):
    assert not {"CUDA_HOME", "CPATH"} & set(command(site.node("a", H100).model("m", env={"CUDA_HOME": "/opt/cuda"}))[1])
    site.cluster["engines"] = {"vllm": {"command": ["vllm"]}}
    assert not {"CUDA_HOME", "CC", "PATH", "VLLM_CACHE_ROOT"} & set(command(site.model("m"))[1])


@pytest.mark.parametrize("settings", [{"version": "0.19.1"}, {"command": ["vllm"]}], ids=str)
def test_a_vllm_that_may_take_no_uuids_gets_numbers_in_pci_order(site, settings):
    env = command(site.node("a", H100, engines={"vllm": settings}).model("m"))[1]
    assert (env["CUDA_VISIBLE_DEVICES"], env["CUDA_DEVICE_ORDER"]) == ("<gpu_numbers>", "PCI_BUS_ID")


@pytest.mark.parametrize(
    "split, flags",
    [
        ({"tp": 1, "dp": 4}, "--tensor-parallel-size 1 --data-parallel-size 4 "),
        ({"dp": 2}, "--tensor-parallel-size 2 --data-parallel-size 2 "),
        ({"tp": 1, "dp": 2}, "--tensor-parallel-size 1 --pipeline-parallel-size 2 --data-parallel-size 2 "),
        ({"nodes": 2, "dp": 2}, "--tensor-parallel-size 4 --data-parallel-size 2 "),
    ],
)
def test_data_parallel_ranks_share_out_the_gpus_before_pipeline_stages(site, split, flags):
    assert flags in command(site.node("a", *[H100] * 4).node("b", *[H100] * 4).model("m", gpus_per_node=4, **split))[0]


def test_data_parallel_ranks_on_other_nodes_reach_the_head_on_a_port_that_llmgw_chose(site):
    site.node("a", H100).node("b", H100).model("m", nodes=2, dp=2)
    assert "--data-parallel-address <ip> --data-parallel-rpc-port <head> --headless" in command(site, 1)[0]


@pytest.mark.parametrize(
    "gpu, profile, sequences",
    [
        (H100, {"max_concurrent": 48}, ["48"]),
        (H100, {"max_concurrent": 48, "gpus_per_node": 2, "dp": 2}, ["24"]),
        (H100, {"gpu_memory_mib": 7000}, ["256"]),
        (H100, {"gpu_memory_mib": 7000, "args": ["--max-num-seqs", "7"]}, ["7"]),
        (H100, {}, []),
        (T4, {"gpu_memory_mib": 7000}, []),
    ],
)
def test_vllms_batch_follows_max_concurrent_or_else_the_vram_limit(site, gpu, profile, sequences):
    assert re.findall(r"--max-num-seqs (\d+)", command(site.node("a", gpu, gpu).model("m", **profile))[0]) == sequences


def test_vllms_own_timeout_follows_the_profiles(site):
    assert command(site.node("a", H100).model("m", start_timeout="45m"))[1]["VLLM_ENGINE_READY_TIMEOUT_S"] == "2700"


def test_a_replica_across_nodes_runs_on_vllms_own_executor(site):
    site.node("a", H100, H100).node("b", H100, H100).model("m", nodes=2, gpus_per_node=2)
    head, worker = command(site, 0)[0], command(site, 1)[0]
    assert "--tensor-parallel-size 2 --pipeline-parallel-size 2" in head and "--nnodes 2 --node-rank 0" in head
    assert worker.endswith("--node-rank 1 --master-addr <head> --master-port <head> --headless")


def test_the_profiles_version_wins_over_the_nodes_and_that_over_the_clusters(site):
    site.cluster["engines"] = {"vllm": {"version": "0.30.0"}}
    assert "vllm[audio]==0.30.0" in command(site.node("a", A100).model("m"))[2]
    site.declared("a")["engines"] = {"vllm": {"command": ["~/bin/vllm", "serve"]}}
    assert command(site)[0].startswith("<expand> serve <path>")
    assert "vllm[audio]==0.34.0" in command(site.model("m", version="0.34.0"))[2]


def test_llama_cpp_gets_a_cuda_build_on_gpus_and_is_kept_off_them_on_the_cpu(site):
    line, _, whole = command(site.node("a", T4, T4).model("m", engine="llamacpp", gpus_per_node=2, gpu_memory_mib=4000))
    assert "llama.cpp ==9222 cuda*" in whole and "--device CUDA0,CUDA1 --ctx-size 4096 --n-gpu-layers 999" in line
    line, env, whole = command(site.model("m", engine="llamacpp", gpu=None))
    assert "llama.cpp ==9222 cpu*" in whole and line.endswith("--device none") and env["CUDA_VISIBLE_DEVICES"] == ""


@pytest.mark.parametrize(
    "gpu, cuda, build", [(V100, "13.0", "cuda12*"), (H100, "12.4", "cuda12*"), (T4, "13.0", "cuda*")]
)
def test_llama_cpps_build_is_chosen_by_the_gpu_and_the_driver(site, gpu, cuda, build):
    assert (
        f"llama.cpp ==9222 {build}"
        in command(site.node("a", gpu, seen={"cuda": cuda}).model("m", engine="llamacpp"))[2]
    )


@pytest.mark.parametrize(
    "profile, slots, context",
    [
        ({"context_length": 256}, ["1"], ["256"]),
        ({"context_length": 256, "max_concurrent": 4}, ["4"], ["1024"]),
        ({"max_concurrent": 2}, ["2"], ["8192"]),
        ({"context_length": 256, "args": ["--parallel=2"]}, ["2"], ["256"]),
        ({"env": {"LLAMA_ARG_N_PARALLEL": "2"}}, [], []),
    ],
)
def test_each_of_llama_cpps_slots_has_the_whole_context_unless_the_profile_splits_it(site, profile, slots, context):
    line = command(site.node("a", T4).model("m", engine="llamacpp", **profile))[0]
    assert (re.findall(r"--parallel (\d+)", line), re.findall(r"--ctx-size (\d+)", line)) == (slots, context)


@pytest.mark.parametrize("engine", ["vllm", "llamacpp"])
def test_packages_add_to_the_environment_and_a_profiles_own_win(site, engine):
    site.cluster["engines"] = {engine: {"packages": ["timm==1.0.20"]}}
    assert "timm==1.0.20" in command(site.node("a", T4).model("m", engine=engine))[2]
    whole = command(site.model("m", engine=engine, packages=["librosa>=0.11"]))[2]
    assert "librosa>=0.11" in whole and "timm" not in whole


@pytest.mark.parametrize(
    "settings, message",
    [({"packages": ["--index-url=x"]}, "a package is a name"), ({"packages": ["a"], "command": ["vllm"]}, "instead")],
)
def test_packages_that_pip_would_take_for_options_or_that_would_go_nowhere_are_refused(site, settings, message):
    with pytest.raises(ConfigError, match=message):
        site.node("a", engines={"vllm": settings}).desired()


@pytest.mark.parametrize(
    "profile, message",
    [
        ({"args": ["--port", "80"]}, "loopback"),
        ({"args": ["--host=0.0.0.0"]}, "loopback"),
        ({"args": ["--gpu_memory_utilization", "0.9"]}, "gpu_memory_mib"),
        ({"args": ["--gpu-memory-util=0.9"]}, "gpu_memory_mib"),
        ({"args": ["-tp", "2"]}, "use tp"),
        ({"args": ["--max-model-len", "9"], "context_length": 8}, "context_length"),
        ({"gpus_per_node": 4, "tp": 3}, "must divide"),
        ({"gpus_per_node": 4, "tp": 1, "args": ["--data-parallel-size", "4"]}, "use dp"),
        ({"gpus_per_node": 4, "dp": 4, "args": ["-dpl", "2"]}, "use dp"),
        ({"gpus_per_node": 4, "dp": 3}, '"dp" must divide'),
        ({"gpus_per_node": 4, "dp": 2, "tp": 4}, 'times "dp" must divide'),
        ({"gpus_per_node": 4, "nodes": 3, "dp": 4, "tp": 1}, "splits a node"),
        ({"nodes": 2, "args": ["--distributed-executor-backend", "ray"]}, "runs on mp"),
        ({"max_concurrent": 4, "args": ["--max-num-seqs=8"]}, "max_concurrent"),
        ({"engine": "llamacpp", "max_concurrent": 4, "args": ["-np", "2"]}, "max_concurrent"),
        ({"engine": "llamacpp", "max_concurrent": 257}, "at most 256"),
        ({"engine": "llamacpp", "dp": 2, "gpus_per_node": 2}, "raise the model's replicas"),
        ({"engine": "llamacpp", "args": ["--device", "CUDA3"]}, "gpus_per_node"),
        ({"engine": "llamacpp", "nodes": 2}, "cannot span nodes"),
    ],
)
def test_what_conflicts_with_llmgws_own_settings_is_refused(site, profile, message):
    with pytest.raises(ConfigError, match=message):
        site.node("a").model("m", **profile).desired()


def test_flags_that_only_look_like_llmgws_own_pass(site):
    args = ["--model-impl", "vllm", "--max-model-len", "512", "--portable", "--data-parallel-size", "1"]
    assert command(site.node("a", A100).model("m", args=args))[0].endswith(" ".join(args))


@pytest.mark.parametrize(
    "args, meant",
    [
        (
            ["--enable-auto-tool-choice --tool-call-parser hermes"],
            ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"],
        ),
        (["--x", "-q fp8", "a, b"], ["--x", "-q", "fp8", "a, b"]),
        (["--a=1 --b=two"], ["--a=1", "--b=two"]),
        (["--chat-template 'my file.jinja' --seed 1"], ["--chat-template", "my file.jinja", "--seed", "1"]),
        (['--limit-mm-per-prompt {"image": 2} --y z'], ["--limit-mm-per-prompt", '{"image": 2}', "--y", "z"]),
        (["--limit-mm-per-prompt '{\"image\": 2}'"], ["--limit-mm-per-prompt", '{"image": 2}']),
    ],
)
def test_the_hint_for_several_arguments_in_one_entry_is_a_list_that_works(site, args, meant):
    with pytest.raises(ConfigError) as refused:
        site.node("a", A100).model("m", args=args).desired()
    hinted = yaml.load(refused.value.problems[0].message.partition("write ")[2], yaml.BaseLoader)
    assert hinted == {"args": meant} and site.model("m", **hinted).desired()
