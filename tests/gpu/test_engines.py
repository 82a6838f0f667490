"""The engines that llmgw installs. The first run downloads about 25 GB; LLMGW_TEST_WORKDIR keeps that for the next."""

import json
import os

import pytest

from llmgw.agent import hardware
from llmgw.config.load import load
from llmgw.engines import ENGINES, comfyui
from llmgw.engines.trial import TINY_MODEL
from llmgw.model.snapshot import SeenGpu
from tests.support.tools import eventually

GRAPH = {"1": {"class_type": "SaveImage", "inputs": {}}}


@pytest.fixture(scope="session")
def installs(tmp_path_factory):
    return os.environ.get("LLMGW_TEST_WORKDIR") or str(tmp_path_factory.mktemp("installs"))


@pytest.fixture
def installing(network, one_gpu, installs, engine):
    """With the default version where this GPU and driver run it, and else the older one."""
    one_gpu.cluster["nodes"][0]["workdir"] = one_gpu.workdirs[0] = installs
    one_gpu.policy(start_timeout="30m")
    cuda, gpu = hardware.read_gpus().get("cuda"), SeenGpu(0, compute_capability=one_gpu.gpu["compute_capability"])
    versions = filter(None, (ENGINES[engine].default_version, ENGINES[engine].older_version))
    fitting = [version for version in versions if ENGINES[engine].requirement(version).fits(cuda, gpu)]
    if not fitting:
        pytest.skip(f"llmgw installs no {engine} for this GPU and driver")
    one_gpu.cluster["engines"] = {engine: {"version": fitting[0]}}
    return one_gpu


@pytest.mark.parametrize("engine", ENGINES)
def test_the_engine_installs_starts_and_answers(installing, engine, record_property):
    installing.model(engine=engine, gpu={})
    if engine == "comfyui":
        installing.cluster["engines"][engine]["repository"] = os.environ.get("LLMGW_TEST_COMFYUI", comfyui.REPOSITORY)
        installing.files["flow.json"] = json.dumps(GRAPH)
        installing.models["m"]["comfyui"] = {"workflow": "flow.json"}
    out, _ = installing.spawn("doctor", "--engines", "--json").communicate()
    found = [finding for finding in json.loads(out)["findings"] if finding["check"] == engine]
    for finding in found:
        record_property(finding["level"], finding["message"])
    assert {finding["level"] for finding in found} == {"ok"} and "starts and answers" in found[-1]["message"]


@pytest.mark.parametrize("engine", ["llamacpp", "vllm"])
def test_the_estimate_is_enough_and_the_vram_returns(installing, engine, record_property):
    def used():
        return hardware.used_mib([installing.gpu["uuid"]])

    before = used()
    installing.model(engine=engine, source=TINY_MODEL, gpu={}, gpu_memory_mib="auto", context_length=8192).run("lock")
    installing.spawn("apply", "--auto-approve").communicate()
    assert "Paris" in installing.run("chat", "m", "What is the capital of France?").stdout
    (estimate, account), measured = load(installing.folder).models[0].profiles[0].estimate, used() - before
    record_property("estimated", account)
    record_property("measured", f"{measured} MiB")
    installing.run("destroy", "--auto-approve")
    eventually(lambda: used() < before + 256)
    assert measured <= estimate
