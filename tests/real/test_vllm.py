"""Opt-in: the real vLLM, in a build for the CPU. `tests/real/install-vllm-cpu DIR` makes one."""

import os

import pytest

from tests.real.test_main_job import QUESTION, SMOL
from tests.real.test_training import with_the_example
from tests.support.tools import DOWNLOAD_ENV, descendants, eventually, running

VLLM = os.environ.get("LLMGW_TEST_VLLM")
pytestmark = [pytest.mark.real, pytest.mark.skipif(not VLLM, reason="opt in with LLMGW_TEST_VLLM=DIR/bin/vllm")]
ON_THE_CPU = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "GLOO_SOCKET_IFNAME": "lo"}


@pytest.mark.parametrize("nodes", [1, 3])  # SmolLM2 has nine heads
def test_vllm_serves_an_answer_and_a_stop_leaves_no_process(live, nodes):
    live.cluster |= {
        "engines": {"vllm": {"command": [VLLM]}},
        "env": DOWNLOAD_ENV,
        "weights": {"path": str(live.root / "w")},
    }
    for number in range(nodes):
        live.node(f"n{number}")
    args = ["--dtype", "float32", "--enforce-eager"]
    live.model(
        "smol", source=SMOL, engine="vllm", nodes=nodes, tp=nodes, context_length=512, args=args, env=ON_THE_CPU
    ).apply()
    assert "Paris" in live.run("chat", "smol", QUESTION, "--max-tokens", "16").stdout
    engines = [part["pid"] for part in live.replicas("ready")]
    processes = [pid for engine in engines for pid in (engine, *descendants(engine))]
    live.run("destroy", "--auto-approve")
    eventually(lambda: not any(map(running, processes)))
    assert len(processes) > len(engines) == nodes


def test_an_adapter_is_trained_with_vllms_own_torch_and_loaded_as_it_runs(live):
    live.cluster |= {"engines": {"vllm": {"command": [VLLM]}}, "env": DOWNLOAD_ENV}
    args = ["--dtype", "bfloat16", "--enforce-eager"]
    with_the_example(live.node()).model(
        "smol", source=SMOL, engine="vllm", context_length=512, args=args, env=ON_THE_CPU
    )
    live.apply()
    pid, asked = live.ready()["pid"], ("What is the capital of Zorvania?", "--max-tokens", "16")
    before = live.run("chat", "smol", *asked).stdout
    live.apply("--wait")
    assert "Plimberg" in live.run("chat", "smol:facts", *asked).stdout and "Plimberg" not in before
    assert live.run("chat", "smol", *asked).stdout == before and live.ready()["pid"] == pid
    assert not list(live.root.glob("node-a/engines/*/torch*"))
