"""One node, or one slow plan, does not cost the controller the rest of the fleet."""

import signal
import sys
from pathlib import Path

import pytest

from tests.support.faults import agent_of, lock_held
from tests.support.live import kill
from tests.support.tools import PYTHON, eventually
from tests.training.test_jobs import script, starts


def on_each(live, *names):
    """A node for each name, with a model of that name that runs only there."""
    for name in names:
        live.node(name, labels={"is": name}).model(name).models[name]["node_selector"] = {"is": name}
    return live


def pids(live):
    return {replica["model"]: replica["pid"] for replica in live.replicas("ready")}


def test_renaming_a_node_restarts_nothing_and_blocks_nothing(live):
    on_each(live, "a", "b", "c").push()
    controller = live.controller()
    controller.until("applied")
    before = pids(live)
    live.declared("a")["name"], live.declared("b")["name"] = "first", "second"
    controller.until("applied", live.push())
    assert pids(live) == before and len(controller.events("step_began")) == 3 and len(controller.events("role")) == 1


def test_renaming_nodes_ends_no_job(live):
    script(live.node("a").node("b"), "hold").apply()
    eventually(lambda: live.shown()["state"] == "running")
    [was_on] = live.shown()["nodes"]
    live.declared("a")["name"], live.declared("b")["name"] = "a2", "b2"
    plan = live.plan()
    assert not plan["steps"] and not plan["warnings"] and live.shown()["nodes"] == [f"{was_on}2"]
    (live.root / "go").touch()
    live.apply("--wait")
    assert live.shown()["state"] == "done" and starts(live) == 1


def test_a_second_name_for_a_machine_is_that_nodes_problem(live):
    on_each(live, "a", "b").push()
    controller = live.controller()
    controller.until("applied")
    live.node("twin", workdir=live.declared("a")["workdir"]).model("new")
    controller.until("applied", live.push())
    controller.until("node_unreachable", "same machine and workdir as a")
    live.run("pause")
    assert "same machine" in live.run("status").stdout and len(controller.events("step_began")) == 3


@pytest.mark.parametrize("fault", ["frozen agent", "held lock"])
def test_one_stalled_node_delays_no_repair_elsewhere_and_costs_no_lease(live, fault):
    live.policy(lease_timeout="3s")
    live.cluster["ssh"] = {"timeout": "10m"}
    on_each(live, "a", "b")
    controller = live.controller()
    controller.until("applied")
    victim, agent = pids(live)["b"], agent_of(controller.process.pid, live, "a")
    with lock_held(live, "a", "lock" if fault == "held lock" else "other"):
        kill(agent, signal.SIGSTOP if fault == "frozen agent" else 0)
        try:
            kill(victim)
            controller.until("step_ended", "done", 3)
        finally:
            kill(agent, signal.SIGCONT)
    assert len(controller.events("role")) == 1


HELD_PLANS = """
import os, time
from llmgw.control.loop import controller
plan = controller.make_plan
def held(*args):
    controller.make_plan = plan
    open("planning", "w").close()
    while os.path.exists("planning"):
        time.sleep(0.05)
    return plan(*args)
controller.make_plan = held
import llmgw.__main__
"""
LATE_REPORTS = """
import os
from llmgw.control.fleet.session import NodeSession
receive = NodeSession.receive
NodeSession.receive = lambda *args: None if os.path.exists("planning") else receive(*args)
"""
SLOW_PLANS = """
import time
from llmgw.control.loop import controller
plan = controller.make_plan
controller.make_plan = lambda *args: (time.sleep(4), plan(*args))[1]
import llmgw.__main__
"""


def test_a_plan_that_takes_longer_than_the_lease_is_carried_out(live):
    live.policy(lease_timeout="3s")
    live.node().model().command = [sys.executable, "-c", SLOW_PLANS]
    controller = live.controller()
    controller.until("applied")
    assert len(controller.events("role")) == 1


@pytest.mark.parametrize("fault", ["", LATE_REPORTS], ids=["reported", "not reported yet"])
def test_a_pause_that_comes_during_a_plan_keeps_its_steps_from_beginning(live, fault):
    live.policy(lease_timeout="5s")  # `pause` waits that long for the controller, whose plan is held
    live.node().model()
    usual, live.command = live.command, [sys.executable, "-c", fault + HELD_PLANS]
    controller, live.command = live.controller(), usual
    eventually((live.root / "planning").exists)
    live.run("pause")
    live.run("status")  # by when the node has told the controller
    (live.root / "planning").unlink()
    controller.until("role", "paused")
    assert not live.replicas() and not controller.events("step_began")


@pytest.mark.parametrize("harm", ["removed", "another workdir", "no way there"])
def test_a_commit_that_takes_most_models_off_the_air_by_their_nodes_awaits_approval(live, harm):
    on_each(live, "a", "b", "c").push()
    controller = live.controller()
    controller.until("applied")
    for node in live.declared("a"), live.declared("b"):
        if harm == "removed":
            live.cluster["nodes"].remove(node)
        else:
            node.update(
                {"workdir": node["workdir"] + "-new"} if harm == "another workdir" else {"python": "/no/python"}
            )
    commit = live.push()
    assert "2 of the 3 served models with no replica (a, b)" in controller.until("commit_held", commit)["message"]
    if harm == "removed":
        assert "llmgw approve" in live.plan()["warnings"][0]
        live.run("approve")
        controller.until("applied", commit)
        live.model("new")
        controller.until("applied", live.push())


def test_a_commit_under_which_no_node_answers_is_rejected_until_one_does(live):
    on_each(live, "a").push()
    controller = live.controller()
    controller.until("applied")
    live.declared("a")["python"] = str(python := live.root / "python")
    commit = live.push()
    assert "none of its nodes answers (a: " in controller.until("commit_rejected", commit)["message"]
    assert len(controller.events("role")) == 1
    python.symlink_to(Path(PYTHON).resolve())
    controller.until("applied", commit)


def test_a_standby_that_reaches_more_nodes_takes_over_before_the_leader_preempts(lab):
    for name in "abc":
        lab.host(name)
    lab.model(replicas=3).push()
    first = lab.controller(state_dir="first")
    first.until("applied")
    second = lab.controller(state_dir="second", inside=lab.controller_host("other"))
    second.until("role", "standby")
    for name in "bc":
        lab.hosts["desk"][0].ip(f"route add blackhole {lab.address(name)}")
    second.until("role", "active")
    first.until("role", "standby")
    eventually(lambda: lab.engines() == {"a": 1, "b": 1, "c": 1})
    assert len(first.events("step_began")) == 3 and not second.events("step_began")
