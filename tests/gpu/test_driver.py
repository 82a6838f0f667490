"""These need only the driver: no network, no CUDA toolkit and no torch."""

import shutil
import subprocess

import pytest

from llmgw.agent import hardware
from llmgw.engines.memory import CUDA_CONTEXT_MIB
from tests.gpu.holding import HELD_MIB, HOLD, HOLDING_ENGINE, other_process, used_by_others
from tests.support.tools import PYTHON, eventually

LIMIT = HELD_MIB + CUDA_CONTEXT_MIB + 256


def test_the_gpus_are_those_that_nvidia_smi_lists(one_gpu):
    if not shutil.which("nvidia-smi"):
        pytest.skip("this machine has no nvidia-smi")
    query = ["nvidia-smi", "--query-gpu=uuid,memory.total,compute_cap", "--format=csv,noheader,nounits"]
    listed = subprocess.run(query, capture_output=True, text=True, check=True).stdout
    [own] = [gpu for gpu in one_gpu.seen()["gpus"] if gpu["uuid"] == one_gpu.gpu["uuid"]]
    assert len(listed.splitlines()) == len(one_gpu.seen()["gpus"])
    memory = "[N/A]" if "N/A" in listed else own["memory_mib"]  # an integrated GPU has none of its own
    assert f"{own['uuid']}, {memory}, {own['compute_capability']}" in listed


def test_another_processes_vram_counts_as_used_by_others(one_gpu, record_property):
    before = used_by_others(one_gpu)
    with other_process(one_gpu.gpu):
        context = used_by_others(one_gpu) - before - HELD_MIB
    record_property("a CUDA context", f"{context} MiB; llmgw allows {CUDA_CONTEXT_MIB}")
    assert 0 <= context <= CUDA_CONTEXT_MIB


@pytest.mark.parametrize("engine", ["llamacpp", "vllm"], ids=["by UUID", "by number"])
def test_an_engine_sees_only_its_gpu_and_its_vram_returns_after_a_stop(one_gpu, engine):
    before = used_by_others(one_gpu)
    one_gpu.cluster["engines"][engine]["command"] = HOLDING_ENGINE
    one_gpu.model(engine=engine, gpu={}, gpu_memory_mib=LIMIT).apply()
    assert f"sees 1 {one_gpu.gpu['uuid'][4:].replace('-', '')}" in one_gpu.run("logs", "m").stdout
    assert used_by_others(one_gpu) < before + 256 and hardware.used_mib([one_gpu.gpu["uuid"]]) >= before + HELD_MIB
    one_gpu.run("destroy", "--auto-approve")
    eventually(lambda: hardware.used_mib([one_gpu.gpu["uuid"]]) < before + 256)


def test_two_replicas_share_a_gpu_and_a_third_that_does_not_fit_waits(one_gpu):
    one_gpu.cluster["engines"]["llamacpp"]["command"] = HOLDING_ENGINE
    one_gpu.model(replicas=2, gpu={}, gpu_memory_mib=LIMIT).apply()
    one_gpu.model("large", gpu={}, gpu_memory_mib=one_gpu.gpu["memory_mib"] - LIMIT)
    assert len(one_gpu.replicas("ready")) == 2 and [wait["code"] for wait in one_gpu.plan()["waiting"]] == ["no_fit"]


def test_a_job_that_takes_more_than_its_vram_limit_is_stopped(one_gpu):
    with other_process(one_gpu.gpu) as known:
        own_mib = sum(mib for _, mib in hardware.held_by({known.pid}))
    if not own_mib:
        pytest.skip("the driver does not say which process holds what, as in a container or under WSL")
    one_gpu.runtime(command=[PYTHON, "-c", HOLD + "import time; time.sleep(60)"])
    one_gpu.job(runtime="r", gpu_memory_mib=HELD_MIB // 2)
    assert f"its VRAM limit is {HELD_MIB // 2}" in one_gpu.apply("--wait", code=1).stderr
