"""On a real card. They need only the driver: no network, and no CUDA toolkit."""

import subprocess

import pytest

from llmgw.agent import hardware
from tests.support.live import ENGINE
from tests.support.tools import PYTHON, eventually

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
