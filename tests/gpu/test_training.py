"""These need the driver and torch, and the built-in trainer needs transformers too. They download nothing else."""

import json
import subprocess

import pytest

from tests.gpu.holding import HELD_MIB, HOLDING_ENGINE, used_by_others
from tests.support import tiny
from tests.support.tools import eventually

LIMIT = 2500
# Fits a pair of low-rank matrices beside a frozen layer, as LoRA does.
LOW_RANK = """
import json, os, torch
torch.manual_seed(0)
frozen, inputs = torch.randn(64, 64).cuda(), torch.randn(256, 64).cuda()
wanted = inputs @ (frozen + torch.randn(64, 2).cuda() @ torch.randn(2, 64).cuda())
down, up = torch.randn(64, 4).cuda().requires_grad_(), torch.zeros(4, 64).cuda().requires_grad_()
optimizer = torch.optim.Adam([down, up], lr=0.05)
for step in range(1, 301):
    optimizer.zero_grad()
    loss = (inputs @ (frozen + down @ up) - wanted).square().mean()
    loss.backward()
    optimizer.step()
    with open(os.environ["LLMGW_PROGRESS_FILE"], "a") as file:
        print(json.dumps({"step": step, "steps": 300, "loss": loss.item()}), file=file)
torch.save([down, up], os.environ["LLMGW_OUTPUT_DIR"] + "/adapter.pt")
"""


@pytest.fixture
def serving(one_gpu):
    """With an engine that holds VRAM on the GPU, and must still be the same process afterwards."""
    before = used_by_others(one_gpu)
    one_gpu.cluster["engines"]["llamacpp"]["command"] = HOLDING_ENGINE
    one_gpu.model("neighbour", gpu={}, gpu_memory_mib=HELD_MIB + 1024).apply()
    pid = one_gpu.ready()["pid"]
    yield one_gpu
    assert one_gpu.ready()["pid"] == pid
    eventually(lambda: used_by_others(one_gpu) < before + 256)


def test_a_script_trains_an_adapter_beside_an_engine(serving, torch, record_property):
    serving.runtime(command=[torch, "-c", LOW_RANK]).job(runtime="r", gpu_memory_mib=LIMIT)
    serving.apply("--wait")
    shown = serving.shown()
    record_property("loss", f"from {shown['curve'][0][1]:.3g} to {shown['loss']:.3g}")
    assert shown["loss"] < shown["curve"][0][1] / 10


def test_the_built_in_trainer_works_beside_an_engine_and_is_held_to_its_vram_limit(
    serving, torch, package_index, record_property
):
    if subprocess.run([torch, "-c", "import transformers"], capture_output=True, check=False).returncode:
        pytest.skip(f"{torch} has no transformers")
    subprocess.run([torch, "-c", tiny.MAKE, serving.root / "base"], check=True)
    serving.cluster["engines"]["vllm"]["python"] = torch
    serving.model(replicas=0, source=str(serving.root / "base"), engine="vllm")
    serving.job(gpu_memory_mib=LIMIT, lora={"epochs": 30}, env=package_index).apply("--wait")
    shown = serving.shown()
    record_property("peak", f"{shown['peak_mib']} of {LIMIT} MiB")
    assert 0 < shown["peak_mib"] <= LIMIT and shown["loss"] < shown["curve"][0][1]
    serving.files["pairs.jsonl"] = json.dumps({"q": "?", "a": "x" * 1900}).join("\n\n") * 4000
    serving.job(gpu_memory_mib=LIMIT, lora={"batch_size": 4000}, env=package_index)
    assert "ran out of GPU memory" in serving.apply("--wait", code=1).stderr
