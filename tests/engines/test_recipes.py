import pytest

from llmgw.config.problems import ConfigError
from llmgw.control import launch
from tests.support.offline import A100, H100, T4


def command(site, rank=0):
    """The command line and environment, with every need shown as <its kind>."""

    def shown(word):
        return (
            word
            if isinstance(word, str)
            else "".join(map(shown, word))
            if isinstance(word, list)
            else f"<{word['need']}>"
        )

    step = site.plan().all("start")[rank]
    made = launch.launch(step, launch.placed(site.desired(), site.snapshot, step))["command"]
    return " ".join(map(shown, made["argv"])), {name: shown(word) for name, word in made["env"].items()}, str(made)


def test_vllm_gets_its_settings_and_its_cards_by_uuid(site):
    line, env, whole = command(
        site.node("a", T4, H100, H100).model("m", gpus_per_node=2, context_length=8192, args=["--x"])
    )
    assert line == (
        "<python>/bin/vllm serve <path> --served-model-name m --tensor-parallel-size 2 --max-model-len 8192 "
        "--gpu-memory-utilization 0.9200 --host 127.0.0.1 --port <own> --x"
    )
    assert env["CUDA_VISIBLE_DEVICES"] == "GPU-a-1,GPU-a-2" and "vllm==0.33.0" in whole


@pytest.mark.parametrize("card, fraction", [(A100, "0.1371"), (T4, "0.7312")])
def test_a_share_becomes_that_cards_fraction_less_the_cuda_context(site, card, fraction):
    assert f"--gpu-memory-utilization {fraction} " in command(site.node("a", card).model("m", gpu_memory_mib=12000))[0]


def test_a_whole_card_leaves_what_is_reserved(site):
    assert "utilization 0.7500 " in command(site.node("a", A100, gpus={"reserve_mib": 19712}).model("m"))[0]


def test_a_card_without_bfloat16_gets_float16_unless_told_otherwise(site):
    assert "--dtype float16" in command(site.node("a", T4).model("m"))[0]
    assert "float16" not in command(site.model("m", args=["--dtype=float32"]))[0]


def test_a_replica_across_nodes_runs_on_vllms_own_executor(site):
    site.node("a", H100, H100).node("b", H100, H100).model("m", nodes=2, gpus_per_node=2)
    head, worker = command(site, 0)[0], command(site, 1)[0]
    assert "--tensor-parallel-size 2 --pipeline-parallel-size 2" in head and "--nnodes 2 --node-rank 0" in head
    assert worker.endswith("--node-rank 1 --master-addr <head> --master-port <head> --headless")


def test_the_profiles_version_wins_over_the_nodes_and_that_over_the_clusters(site):
    site.cluster["engines"] = {"vllm": {"version": "0.30.0"}}
    assert "vllm==0.30.0" in command(site.node("a", A100).model("m"))[2]
    site.declared("a")["engines"] = {"vllm": {"command": ["~/bin/vllm", "serve"]}}
    assert command(site)[0].startswith("<expand> serve <path>")
    assert "vllm==0.34.0" in command(site.model("m", version="0.34.0"))[2]


def test_llama_cpp_gets_a_cuda_build_on_cards_and_is_kept_off_them_on_the_cpu(site):
    line, _, whole = command(site.node("a", T4, T4).model("m", engine="llamacpp", gpus_per_node=2, gpu_memory_mib=4000))
    assert "llama.cpp ==9222 cuda*" in whole and "--device CUDA0,CUDA1 --ctx-size 4096 --n-gpu-layers 999" in line
    line, env, whole = command(site.model("m", engine="llamacpp", gpu=None))
    assert "llama.cpp ==9222 cpu*" in whole and line.endswith("--device none") and env["CUDA_VISIBLE_DEVICES"] == ""


@pytest.mark.parametrize(
    "profile, said",
    [
        ({"args": ["--port", "80"]}, "loopback"),
        ({"args": ["--host=0.0.0.0"]}, "loopback"),
        ({"args": ["--gpu_memory_utilization", "0.9"]}, "gpu_memory_mib"),
        ({"args": ["--gpu-memory-util=0.9"]}, "gpu_memory_mib"),
        ({"args": ["-tp", "2"]}, "use tp"),
        ({"args": ["--max-model-len", "9"], "context_length": 8}, "context_length"),
        ({"gpus_per_node": 4, "tp": 3}, "must divide"),
        ({"engine": "llamacpp", "args": ["--device", "CUDA3"]}, "gpus_per_node"),
        ({"engine": "llamacpp", "nodes": 2}, "cannot span nodes"),
    ],
)
def test_what_would_fight_llmgws_own_settings_is_refused(site, profile, said):
    with pytest.raises(ConfigError, match=said):
        site.node("a").model("m", **profile).desired()


def test_flags_that_only_look_like_llmgws_own_pass(site):
    args = ["--model-impl", "vllm", "--max-model-len", "512", "--portable"]
    assert command(site.node("a", A100).model("m", args=args))[0].endswith(" ".join(args))
