"""On a real card. But for training, they need only the driver: no network, and no CUDA toolkit."""

import json
import os
import subprocess

import pytest

from llmgw.agent import hardware
from tests.support import tiny
from tests.support.live import ENGINE
from tests.support.tools import DOWNLOAD_ENV, PYTHON, eventually, require

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not hardware.cards()["gpus"], reason="needs an NVIDIA card")]

# Takes 2 GiB of the first card that it can see.
HOLD = """
import ctypes
cuda, context, memory, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64(), ctypes.c_int()
assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == cuda.cuCtxSetCurrent(context) == 0
assert cuda.cuMemAlloc_v2(ctypes.byref(memory), ctypes.c_size_t(2**31)) == 0
uuid = ctypes.create_string_buffer(16)
assert cuda.cuDeviceGetCount(ctypes.byref(count)) == cuda.cuDeviceGetUuid(uuid, 0) == 0
print("sees", count.value, uuid.raw.hex(), flush=True)
"""


def test_the_cards_are_those_that_nvidia_smi_lists(live):
    query = ["nvidia-smi", "--query-gpu=uuid,name,memory.total,compute_cap", "--format=csv,noheader,nounits"]
    listed = subprocess.run(query, capture_output=True, text=True, check=True).stdout.splitlines()
    cards = live.node().seen()["gpus"]
    assert [f"{c['uuid']}, {c['name']}, {c['memory_mib']}, {c['compute_capability']}" for c in cards] == listed


def foreign(live):
    return sum(card["foreign_mib"] for card in live.seen()["gpus"])


def test_another_processes_memory_is_foreign(live):
    before = foreign(live.node())
    with subprocess.Popen([PYTHON, "-c", HOLD + "input()"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as stranger:
        stranger.stdout.readline()
        assert foreign(live) >= before + 2048


def test_an_engine_sees_only_its_card_and_its_memory_is_not_foreign_and_returns(live):
    before = foreign(live.node())
    script = HOLD + f"import runpy; runpy.run_path({ENGINE[-1]!r})"
    live.cluster["engines"]["llamacpp"]["command"] = [PYTHON, "-c", script]
    live.model(gpu={}, gpu_memory_mib=4000).apply()
    uuid = live.seen()["gpus"][live.ready()["gpus"][0]]["uuid"]
    assert f"sees 1 {uuid[4:].replace('-', '')}" in live.run("logs", "m").stdout
    assert foreign(live) < before + 1024
    live.run("destroy", "--auto-approve")
    eventually(lambda: foreign(live) < before + 1024)


def test_a_tiny_model_trains_beside_another_process_within_its_share(live):
    python = require(
        os.environ.get("LLMGW_TEST_TORCH"), "LLMGW_TEST_TORCH, a Python with transformers and CUDA's torch"
    )
    subprocess.run([python, "-c", tiny.MAKE, live.root / "base"], check=True)
    live.cluster |= {"engines": {"vllm": {"python": python}}, "env": DOWNLOAD_ENV}
    live.node().model(replicas=0, source=str(live.root / "base"), engine="vllm")
    with subprocess.Popen([PYTHON, "-c", HOLD + "input()"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as stranger:
        stranger.stdout.readline()
        live.job(gpu_memory_mib=2000, lora={"epochs": 30}).apply("--wait")
        shown = live.shown()
        assert 0 < shown["peak_mib"] <= 2000 and shown["loss"] < shown["curve"][0][1] and stranger.poll() is None
        live.files["pairs.jsonl"] = json.dumps({"q": "?", "a": "x" * 1900}).join("\n\n") * 4000
        live.job(gpu_memory_mib=2000, lora={"batch_size": 4000})
        assert "ran out of card memory" in live.apply("--wait", code=1).stderr
