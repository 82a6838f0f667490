"""`doctor --engines` on stand-in engines. `./check engines` runs it on the real ones."""

import json

import pytest

from llmgw.control.doctor.diagnosis import diagnose
from llmgw.engines.base import Placed
from llmgw.engines.trial import TINY_MODEL
from llmgw.model.desired import Node, Profile
from tests.engines.test_comfyui import comfy
from tests.support.live import ENGINE
from tests.support.nvml import uuid
from tests.support.offline import A100, T4


@pytest.fixture
def engine_findings(live, hub):
    hub.publish(TINY_MODEL.removeprefix("hf://"), {"tiny.gguf": b"GGUF"})
    live.cluster["env"] = hub.env

    def findings(code=0):
        found = live.json("doctor", "--engines", code=code)["findings"]
        return [finding for finding in found if finding["check"] in ("vllm", "llamacpp", "comfyui")]

    return findings


def test_each_engine_is_tried_once_on_each_class_of_gpu_and_leaves_nothing_behind(live, driver, engine_findings):
    holds = {"STANDIN_HOLDS": "900"}
    live.node(**driver.gpus(T4, A100, A100)).model(engine="vllm", gpu={}, env=holds).model("cpu").model("same")
    assert [(finding["check"], finding["message"].partition(" on ")[2]) for finding in engine_findings()] == [
        ("llamacpp", "the CPU: it starts and answers"),
        ("vllm", "a100-80g: it starts and answers, with 900 MiB on its GPU"),
        ("vllm", "t4-15g: it starts and answers, with 900 MiB on its GPU"),
    ]
    seen = live.seen()
    assert not seen["replicas"] and not any(gpu["foreign_mib"] for gpu in seen["gpus"]) and "strays" not in seen


def test_comfyui_is_tried_with_a_workflow_that_needs_no_weights(live, engine_findings):
    comfy(live.node())
    assert [finding["level"] for finding in engine_findings()] == ["ok"]


def test_a_gpu_that_a_replica_holds_is_left_alone(live, driver, engine_findings):
    live.node(**driver.gpus(A100)).model(gpu={}).apply()
    replica = live.ready()
    [finding] = engine_findings()
    assert finding["level"] == "warning" and "llmgw node drain a" in finding["fix"] and live.ready() == replica


def test_a_command_that_takes_another_gpu_is_detected(live, driver, engine_findings):
    live.cluster["engines"]["vllm"]["command"] = ["env", "CUDA_VISIBLE_DEVICES=0", *ENGINE]
    live.node(**driver.gpus(A100, T4)).model(engine="vllm", gpu_class="t4-15g", env={"STANDIN_HOLDS": "900"})
    [finding] = engine_findings(code=1)
    assert f"it was given {uuid(1)}, and uses {uuid(0)}" in finding["message"]


def test_a_failure_gives_its_cause_and_fix_and_no_secret(live, engine_findings, monkeypatch):
    monkeypatch.setenv("MINE", "hush-hush")
    live.cluster["engines"]["llamacpp"]["command"] = ["sh", "-c", 'echo "No module named $TOKEN.av"; seq 99; exit 1']
    live.node().model(env={"TOKEN": {"env": "MINE"}})
    [finding] = engine_findings(code=1)
    assert "it does not start: No module named" in finding["message"] and "engines.llamacpp.packages" in finding["fix"]
    assert "hush" not in json.dumps(finding)


def test_a_node_that_cannot_reach_the_tiny_model_gets_a_warning(live, hub, engine_findings):
    hub.repos.clear()
    live.node().model()
    [finding] = engine_findings()
    assert finding["level"] == "warning" and TINY_MODEL in finding["message"] and "HF_ENDPOINT" in finding["fix"]


def test_vllm_on_the_cpu_is_not_installed_in_vain(live, engine_findings):
    del live.node().model(engine="vllm").cluster["engines"]
    [finding] = engine_findings(code=1)
    assert "needs a GPU" in finding["message"] and not list(live.root.glob("node-a/engines/*/*"))


@pytest.mark.parametrize(
    "line, fix",
    [
        ("RuntimeError: Could not find nvcc and default cuda_home='/usr/local/cuda' doesn't exist", "CUDA_HOME"),
        ("gcc: fatal error: cannot execute 'cc1plus': posix_spawnp: No such file or directory", "C++ compiler"),
        ("CUDA error: no kernel image is available for execution on the device", "no code for the GPU"),
        ("RuntimeError: The NVIDIA driver on your system is too old (found version 12040).", "upgrade the driver"),
        ("ERROR: No matching distribution found for vllm==9", "engines.vllm.version"),
        ("KeyError: 'something new'", "read its log"),
    ],
)
def test_the_cause_is_the_line_that_names_it_and_not_the_last(line, fix):
    placed, warned = Placed("m", Profile("p", "vllm", ""), Node("a", "a")), "UserWarning: out of memory soon"
    last = "RuntimeError: Engine core initialization failed. See root cause above."
    cause, given = diagnose(placed, "the engine exited with code 1", [warned, line, last], "engine")
    assert cause.endswith(line) and fix in given
