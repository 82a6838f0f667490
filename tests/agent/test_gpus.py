import os
import subprocess

import pytest

from llmgw.agent import nvml
from llmgw.config.load import load
from llmgw.control.fleet.connections import Fleet
from llmgw.control.fleet.lease import Lease
from llmgw.control.fleet.observe import Observer
from llmgw.control.steps.context import PlanContext
from llmgw.control.task import Task
from llmgw.planner.plan import plan
from tests.support.live import ask
from tests.support.nvml import uuid
from tests.support.offline import A100, RTX3090, T4
from tests.support.tools import eventually


@pytest.mark.skipif(nvml.is_installed(), reason="this machine has a driver")
def test_no_driver_means_no_gpus(live):
    seen = live.node().seen()
    assert (
        seen["gpus"] == [] and seen["cpus"] == os.cpu_count() and seen["memory_mib"] > 0 and "driver_error" not in seen
    )


def test_a_gpu_is_reported_with_all_that_placement_needs(live, driver):
    seen = live.node(**driver.gpus(T4, cuda=12080)).seen()
    [gpu] = seen["gpus"]
    assert gpu == {
        "index": 0,
        "uuid": uuid(0),
        "name": "Tesla T4",
        "memory_mib": 15360,
        "foreign_mib": 0,
        "compute_capability": "7.5",
    }
    assert seen["cuda"] == "12.8"


def test_a_faulty_or_mig_gpu_does_not_affect_the_others(live, driver):
    live.node(**driver.gpus((*A100, "lost"), (*A100, "mig"), A100)).model(replicas=3, gpu={})
    plan = live.plan()
    assert [step["gpus"] for step in plan["steps"]] == [[2]]
    assert "GPU 0 of a is not used: GPU is lost" in plan["warnings"][0] and "MIG" in plan["warnings"][1]


def test_a_broken_driver_is_reported(live, driver):
    assert "version mismatch" in live.node(**driver.gpus(A100, cuda=0)).plan()["warnings"][0].lower()


def test_a_driver_that_hangs_does_not_take_the_node_with_it(live, driver):
    seen = live.node(**driver.gpus((*A100, "hangs"))).seen()
    assert seen["reachable"] and seen["driver_error"] == "the NVIDIA driver does not answer"


def test_a_gpu_with_unified_memory_reports_the_machines_memory(live, driver):
    seen = live.node(**driver.gpus(("NVIDIA GB10", 0, "12.1", "unified"))).seen()
    assert seen["gpus"][0]["memory_mib"] == seen["memory_mib"]


def test_eight_gpus_that_take_ten_seconds_to_come_up_are_waited_for_once(live, driver):
    with Fleet(load(live.node(**driver.gpus(*[(*A100, "cold")] * 8)).write())) as fleet:
        fleet.connect()
        assert len(fleet.sessions["a"].report["gpus"]) == 8 and driver.is_open()
        driver.hold(os.getpid(), 7, 5000)
        fleet.refresh()
        assert fleet.sessions["a"].report["gpus"][7]["foreign_mib"] == 5000


def test_a_driver_that_comes_up_at_once_is_not_kept_open(live, driver):
    with Fleet(load(live.node(**driver.gpus(A100)).write())) as fleet:
        fleet.connect()
        assert fleet.sessions["a"].report["gpus"] and not driver.is_open()


def test_doctor_advises_persistence_mode_for_a_slow_driver(live, driver):
    said = live.node(**driver.gpus(*[(*A100, "cold")] * 2)).run("doctor").stdout
    assert "without persistence mode" in said and "nvidia-smi -pm 1" in said


@pytest.mark.parametrize("trait", ["garbled", "wsl", "legacy"])
def test_a_field_that_cannot_be_read_does_not_affect_the_other_fields(live, driver, trait):
    live.node(**driver.gpus((*RTX3090, trait), T4)).model(gpu_class="3090-24g")
    assert [gpu["memory_mib"] for gpu in live.seen()["gpus"]] == [24576, 15360]
    plan = live.plan()
    assert [step["gpus"] for step in plan["steps"]] == [[0]] and not plan["warnings"]


@pytest.mark.parametrize("trait, said", [("secretive", "VRAM cannot be read"), ("denied", "Insufficient Permissions")])
def test_a_gpu_whose_vram_is_unknown_is_not_used(live, driver, trait, said):
    plan = live.node(**driver.gpus((*A100, trait), A100)).model(replicas=2, gpu={}).plan()
    assert [step["gpus"] for step in plan["steps"]] == [[1]] and said in plan["warnings"][0]


def test_under_wsl_an_engines_own_vram_does_not_count_as_used_by_others(live, driver):
    live.node(**driver.gpus((*RTX3090, "wsl")))
    live.model(gpu={}, gpu_memory_mib=9000, env={"STANDIN_HOLDS": "8000"}).apply()
    assert live.ready() and live.seen()["gpus"][0]["foreign_mib"] == 0


def test_engines_get_their_gpus_by_uuid(live, driver):
    live.node(**driver.gpus(T4, A100, A100)).model(gpu_class="a100-80g", gpus_per_node=2).model("cpu").apply()
    visible = {r["model"]: ask(r)["env"]["CUDA_VISIBLE_DEVICES"] for r in live.replicas("ready")}
    assert visible == {"m": f"{uuid(1)},{uuid(2)}", "cpu": ""}


def test_vram_used_by_other_processes_is_counted_and_the_reason_names_them(live, driver):
    live.node(**driver.gpus(A100)).model(gpu={}, gpu_memory_mib=30000, env={"STANDIN_HOLDS": "29000"}).apply()
    with subprocess.Popen(["sleep", "600"]) as stranger:
        driver.hold(stranger.pid, 0, 40000)
        assert live.seen()["gpus"][0]["foreign_mib"] == 40000
        [wait] = live.model("more", gpu={}, gpu_memory_mib=20000).plan()["waiting"]
        stranger.kill()
    assert f"40000 MiB used by sleep (pid {stranger.pid}" in wait["reason"]


def test_engines_load_onto_one_gpu_one_at_a_time(live, driver, tmp_path):
    live.node(**driver.gpus(A100)).model(
        replicas=2, gpu={}, gpu_memory_mib=20000, env={"STANDIN_GATE": str(tmp_path / "go")}
    )
    apply = live.spawn("apply", "--auto-approve")
    eventually(lambda: any("waiting for another engine" in replica["message"] for replica in live.replicas()))
    assert sum(bool(replica["pid"]) for replica in live.replicas()) <= 1
    (tmp_path / "go").touch()
    assert apply.wait() == 0


def test_the_vram_is_freed_before_the_gpu_is_used_again(live, driver):
    live.node(**driver.gpus(A100)).model(gpu={}, env={"STANDIN_HOLDS": "70000"}).apply()
    live.model(gpu={}, env={"STANDIN_HOLDS": "75000"}).apply()
    assert ask(live.ready())["env"]["STANDIN_HOLDS"] == "75000" and live.seen()["gpus"][0]["foreign_mib"] == 0


@pytest.mark.parametrize("profile", [{}, {"gpu_memory_mib": 50000}], ids=["whole GPU", "VRAM limit"])
def test_the_agent_refuses_a_replica_that_no_longer_fits_in_vram(live, driver, profile):
    desired = load(live.node(**driver.gpus(A100)).model(gpu={}, **profile).write())
    with Fleet(desired, watch=True) as fleet:
        fleet.connect()
        with Lease(fleet, "apply"):
            observer = Observer(fleet)
            snapshot = observer.snapshot()
            steps = plan(desired, snapshot).steps
            driver.hold(os.getpid(), 0, 40000)
            [outcome] = eventually(Task(PlanContext(observer, desired, snapshot, steps, print), steps[0]).advance)
            assert "backoff" in {wait.code for wait in plan(desired, observer.snapshot()).waiting}
    assert "40000 MiB are used by" in outcome.message and not live.records()


@pytest.mark.parametrize(
    "gpus, number",
    [([A100, T4], "1"), ([A100, (*T4, "first")], "0"), ([(*A100, "denied"), (*A100, "mig"), A100, T4], "1")],
    ids=["mixed", "another order on the bus", "some hidden from CUDA"],
)
def test_a_vllm_that_takes_numbers_still_gets_the_gpu_that_was_booked(live, driver, gpus, number):
    live.node(**driver.gpus(*gpus)).model(engine="vllm", gpu_class="t4-15g", env={"STANDIN_HOLDS": "9000"}).apply()
    replica = live.ready()
    assert ask(replica)["env"]["CUDA_VISIBLE_DEVICES"] == number
    assert (driver.folder / "processes" / str(replica["pid"])).read_text() == f"{uuid(len(gpus) - 1)} 9000\n"


def test_data_parallel_ranks_start_on_their_gpus_and_load_adapters(live, driver, tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"r": 8}')
    (tmp_path / "adapter_model.safetensors").touch()
    live.node(**driver.gpus(*[A100] * 4)).model(engine="vllm", gpu={}, gpus_per_node=4, tp=1, dp=4)
    live.models["m"]["adapters"] = [{"name": "tuned", "source": str(tmp_path)}]
    live.apply()
    assert len(ask(live.ready())["adapters"]) == 1
