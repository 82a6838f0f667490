"""Processes that take VRAM with nothing but the driver."""

import os
import subprocess
from contextlib import contextmanager

from tests.support.live import ENGINE
from tests.support.tools import PYTHON

HELD_MIB = 2048
# Takes that much of the first GPU that it can see, and says what it sees.
HOLD = f"""
import ctypes
cuda, context, memory, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64(), ctypes.c_int()
assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == cuda.cuCtxSetCurrent(context) == 0
assert cuda.cuMemAlloc_v2(ctypes.byref(memory), ctypes.c_size_t({HELD_MIB} * 2**20)) == 0
uuid = ctypes.create_string_buffer(16)
assert cuda.cuDeviceGetCount(ctypes.byref(count)) == cuda.cuDeviceGetUuid(uuid, 0) == 0
print("sees", count.value, uuid.raw.hex(), flush=True)
"""
HOLDING_ENGINE = [PYTHON, "-c", HOLD + f"import runpy; runpy.run_path({ENGINE[-1]!r})"]


@contextmanager
def other_process(gpu):
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    env = os.environ | {"CUDA_VISIBLE_DEVICES": gpu["uuid"]}
    with subprocess.Popen([PYTHON, "-c", HOLD + "import sys; sys.stdin.read()"], env=env, **streams) as process:
        assert process.stdout.readline()
        yield process


def used_by_others(live):
    return next(gpu["foreign_mib"] for gpu in live.seen()["gpus"] if gpu["uuid"] == live.gpu["uuid"])
