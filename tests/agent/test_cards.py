import os
import subprocess

import pytest

from llmgw.agent import hardware
from llmgw.config.load import load
from llmgw.control.fleet import Fleet
from llmgw.control.lease import Lease
from llmgw.control.observe import Observer
from llmgw.control.task import Setting, Task
from llmgw.planner.plan import plan
from tests.support.live import ask
from tests.support.offline import A100, T4
from tests.support.tools import eventually


@pytest.mark.skipif(hardware.has_driver(), reason="this machine has a driver")
def test_no_driver_means_no_cards(live):
    seen = live.node().seen()
    assert (
        seen["gpus"] == [] and seen["cpus"] == os.cpu_count() and seen["memory_mib"] > 0 and "driver_error" not in seen
    )


def test_a_card_is_reported_with_all_that_placement_needs(live, driver):
    seen = live.node(**driver.cards(T4, cuda=12080)).seen()
    [card] = seen["gpus"]
    assert card == {
        "index": 0,
        "uuid": "GPU-0000-standin",
        "name": "Tesla T4",
        "memory_mib": 15360,
        "foreign_mib": 0,
        "compute_capability": "7.5",
    }
    assert seen["cuda"] == "12.8"


def test_a_card_that_errs_or_is_split_costs_only_itself(live, driver):
    live.node(**driver.cards((*A100, "lost"), (*A100, "mig"), A100)).model(replicas=3, gpu={})
    plan = live.plan()
    assert [step["gpus"] for step in plan["steps"]] == [[2]]
    assert "card 0 of a is not used: GPU is lost" in plan["warnings"][0] and "MIG" in plan["warnings"][1]


def test_a_broken_driver_is_reported(live, driver):
    assert "version mismatch" in live.node(**driver.cards(A100, cuda=0)).plan()["warnings"][0].lower()


def test_a_driver_that_hangs_does_not_take_the_node_with_it(live, driver):
    seen = live.node(**driver.cards((*A100, "hangs"))).seen()
    assert seen["reachable"] and seen["driver_error"] == "the NVIDIA driver does not answer"


def test_a_card_with_unified_memory_has_the_machines(live, driver):
    seen = live.node(**driver.cards(("NVIDIA GB10", 0, "12.1", "unified"))).seen()
    assert seen["gpus"][0]["memory_mib"] == seen["memory_mib"]


def test_engines_get_their_cards_by_uuid(live, driver):
    live.node(**driver.cards(T4, A100, A100)).model(gpu_class="a100-80g", gpus_per_node=2).model("cpu").apply()
    visible = {r["model"]: ask(r)["env"]["CUDA_VISIBLE_DEVICES"] for r in live.replicas("ready")}
    assert visible == {"m": "GPU-0001-standin,GPU-0002-standin", "cpu": ""}


def test_only_what_others_hold_is_foreign_and_the_reason_names_them(live, driver):
    live.node(**driver.cards(A100)).model(gpu={}, gpu_memory_mib=30000, env={"STANDIN_HOLDS": "29000"}).apply()
    with subprocess.Popen(["sleep", "600"]) as stranger:
        driver.hold(stranger.pid, 0, 40000)
        assert live.seen()["gpus"][0]["foreign_mib"] == 40000
        [wait] = live.model("more", gpu={}, gpu_memory_mib=20000).plan()["waiting"]
        stranger.kill()
    assert f"40000 MiB held by sleep (pid {stranger.pid}" in wait["reason"]


def test_engines_load_onto_one_card_in_turns(live, driver, tmp_path):
    live.node(**driver.cards(A100)).model(
        replicas=2, gpu={}, gpu_memory_mib=20000, env={"STANDIN_GATE": str(tmp_path / "go")}
    )
    apply = live.spawn("apply", "--auto-approve")
    eventually(lambda: any("waiting for another engine" in replica["message"] for replica in live.replicas()))
    assert sum(bool(replica["pid"]) for replica in live.replicas()) <= 1
    (tmp_path / "go").touch()
    assert apply.wait() == 0


def test_the_memory_has_returned_before_the_card_is_used_again(live, driver):
    live.node(**driver.cards(A100)).model(gpu={}, env={"STANDIN_HOLDS": "70000"}).apply()
    live.model(gpu={}, env={"STANDIN_HOLDS": "75000"}).apply()
    assert ask(live.ready())["env"]["STANDIN_HOLDS"] == "75000" and live.seen()["gpus"][0]["foreign_mib"] == 0


@pytest.mark.parametrize("profile", [{}, {"gpu_memory_mib": 50000}], ids=["whole", "share"])
def test_the_agent_refuses_a_start_whose_room_has_gone(live, driver, profile):
    desired = load(live.node(**driver.cards(A100)).model(gpu={}, **profile).write())
    with Fleet(desired, watch=True) as fleet:
        fleet.connect()
        with Lease(fleet, "apply"):
            observer = Observer(fleet)
            snapshot = observer.snapshot()
            steps = plan(desired, snapshot).steps
            driver.hold(os.getpid(), 0, 40000)
            [outcome] = eventually(Task(Setting(observer, desired, snapshot, steps, print), steps[0]).advance)
            assert "backoff" in {wait.code for wait in plan(desired, observer.snapshot()).waiting}
    assert "40000 MiB are held by" in outcome.message and not live.records()
