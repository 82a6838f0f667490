"""Lending a node to Slurm and taking it back: the order of the steps, and what the plan says meanwhile."""

from dataclasses import replace

import pytest

from llmgw.model.slurm import Loan, Queue, SeenSlurm
from llmgw.model.snapshot import Request, State
from llmgw.planner.teardown import plan_destroy, plan_drain
from tests.planner.test_lending import actions, hear, managed, with_slurm
from tests.support.offline import A100, NOON, Steps

BUSY = {"state": "MIXED+DRAIN", "jobs": 2}
OPEN = {"state": "IDLE", "reason": None}


def loan(site, name="a"):
    return site.plan().made.slurm.nodes[name]


def test_a_node_is_lent_after_its_replicas_have_moved(site):
    with_slurm(site, "a", "b").model("m").apply()
    site.slurm["lent"] = ["a"]
    assert loan(site) == Loan("lending", "it is in slurm.lent")
    plan = site.apply()
    assert plan.one("start", node="b").reason.endswith(": a is being lent")
    assert plan.orders(plan.one("stop"), plan.one("lend", node="a", reason="it is in slurm.lent"))
    assert (loan(site).phase, loan(site, "b")) == ("lent", Loan("llmgw", "it is not in slurm.lent"))


def test_a_node_that_is_to_be_lent_is_kept_drained_until_its_replicas_have_left(site):
    with_slurm(site, "a", "b").model("m").apply()
    site.slurm["lent"] = ["a"]
    hear(site, "a", **OPEN)
    plan = site.plan()
    reclaim = plan.one("reclaim", withdraw=False, reason="keeps jobs off until llmgw's work has left")
    assert plan.orders(reclaim, plan.one("lend")) and loan(site).phase == "lending"


@pytest.mark.parametrize("marks, warns", [({}, True), ({"drained": True}, False), ({"reclaimed_at": NOON}, False)])
def test_only_the_first_drain_in_a_sites_own_slurm_is_warned_of(site, marks, warns):
    hear(with_slurm(site, "a"), "a", **OPEN, **marks)
    plan = site.plan()
    assert plan.one("reclaim", withdraw=True).reason == "it is not in slurm.lent"
    assert ["a is drained in the site's own Slurm" in warning for warning in plan.warnings] == [True] * warns


def test_a_drain_in_llmgws_own_slurm_is_not_warned_of(site):
    hear(managed(site), "a", **OPEN)
    assert site.plan().one("reclaim") and not site.plan().warnings


def test_a_node_that_is_drained_or_out_of_slurm_is_taken_back(site):
    hear(with_slurm(site, "a", "b", lent="all"), "a", **OPEN)
    site.declared("a")["state"] = "drained"
    assert site.plan().one("reclaim").reason == "it is drained"
    site.slurm["nodes"] = ["b"]
    assert site.plan().one("reclaim").reason == "it is no longer in Slurm"


def test_without_requeue_after_a_node_waits_for_its_slurm_jobs_to_end(site):
    hear(with_slurm(site, "a"), "a", **BUSY, jobs_end=NOON + 900)
    reason = "2 Slurm jobs still on it, with time limits that end by 2026-06-01 12:15:00 UTC"
    assert not site.plan().steps and site.plan().waits == [("node", "a", "slurm_jobs", reason, None)]
    assert (loan(site).phase, loan(site).back_at) == ("reclaiming", NOON + 900)
    hear(site, "a", state="COMPLETING+DRAIN", jobs=0, jobs_end=None)
    assert site.plan().wait("a", "slurm_jobs").reason == "its last Slurm job is completing"


def test_slurm_jobs_are_requeued_at_the_deadline_and_then_at_most_once_a_minute(site):
    hear(with_slurm(site, "a", requeue_after="10m"), "a", **BUSY)
    assert actions(site.apply()) == [("reclaim", "a")]
    site.wait(599)
    reason = "2 Slurm jobs still on it; requeued at 2026-06-01 12:10:00 UTC"
    assert not site.plan().steps and site.plan().waits == [("node", "a", "slurm_jobs", reason, NOON + 600)]
    assert loan(site).back_at == NOON + 600
    site.wait(1)
    assert site.apply().one("requeue", node="a").reason.startswith("slurm.requeue_after ended at 2026-06-01 12:10:00")
    hear(site, "a", **BUSY)
    assert not site.plan().steps and site.plan().wait("a", "slurm_jobs").until == NOON + 660


def test_jobs_are_requeued_only_once_the_node_is_drained(site):
    hear(with_slurm(site, "a", requeue_after="0s"), "a", state="MIXED", reason=None, jobs=1)
    plan = site.plan()
    assert plan.orders(plan.one("reclaim"), plan.one("requeue"))


def test_an_administrators_drain_is_not_lifted_and_an_absence_is(site):
    hear(with_slurm(site, "a", lent="all"), "a", reason="bad fan")
    reason = "it is IDLE+DRAIN in Slurm, by a drain that is not llmgw's to lift: bad fan"
    assert not site.plan().steps and site.plan().waits == [("node", "a", "slurm_drained", reason, None)]
    hear(site, "a", state="DOWN", reason="Not responding")
    assert site.plan().one("lend").reason == "it is back after an absence"


def test_a_node_whose_state_is_unknown_is_waited_for_with_slurms_error(site):
    hear(with_slurm(site, "a"), "a", jobs=None, error="sinfo timed out")
    reason = "sinfo timed out; llmgw keeps off it, and moves nothing"
    assert site.plan().waits == [("node", "a", "slurm_unknown", reason, None)]


def test_an_unknown_state_is_expected_for_a_minute_after_slurm_is_configured(site):
    hear(managed(site), "a", state="UNKNOWN")
    assert site.plan().wait("a", "slurm_unknown").until == NOON + 60
    site.wait(60)
    assert site.plan().wait("a", "slurm_unknown").until is None


def test_a_node_that_cannot_join_slurm_goes_on_serving(site):
    with_slurm(site, "a", lent="all").model("m").see("a", slurm=SeenSlurm(jobs=0))
    assert site.plan().wait("a", "slurm_unknown").reason == "it is lent once its slurmd has joined Slurm"
    assert not site.plan().steps
    hear(site, "a", error="no such node")
    assert site.plan().one("start") and site.plan().warnings == ("Slurm on a: no such node",)
    assert loan(site).phase == "llmgw"


def test_demand_is_read_from_the_node_that_sees_the_longest_queue(site):
    with_slurm(site, "a", "b", on_demand={"nodes": "all"})
    hear(site, "a", queue=Queue()), hear(site, "b", queue=Queue(3, 3, 1))
    assert site.plan().one("offer").reason == "Slurm has 3 jobs pending for lack of nodes"


def test_no_node_is_offered_if_its_replica_would_preempt_another(site):
    with_slurm(site, "a", "b", on_demand={"nodes": ["a"]}).model("high", priority=1).model("low").apply()
    hear(site, "a", queue=Queue(3, 3, 1))
    assert not site.plan().steps


def test_destroy_stops_everything_and_then_lifts_llmgws_drains(site):
    with_slurm(site, "a", "b", "c").model("m").apply()
    hear(site, "b", **OPEN), hear(site, "c", **OPEN, reserved_from=NOON + 60)
    plan = Steps(plan_destroy(site.desired(), site.snapshot))
    assert [(step.id, step.action, step.node, step.after) for step in plan.steps] == [
        (1, "stop", "a", ()),
        (2, "lend", "a", (1,)),
        (3, "lend", "c", ()),
    ]
    assert {step.reason for step in plan.steps} == {"destroy was asked for"} and len(plan.all("lend", forget=True)) == 2


def test_draining_a_node_takes_only_the_steps_and_waits_that_empty_it(site):
    with_slurm(site, "a", "b", "c").model("m").apply()
    site.declared("a")["state"] = "drained"
    site.model("other").model("too-big", gpus_per_node=2)
    plan = Steps(plan_drain("a", site.desired(), site.snapshot))
    assert [(step.action, step.model) for step in plan.steps] == [("start", "m"), ("stop", "m")] and not plan.waiting
    site.disconnect("b"), site.disconnect("c")
    plan = Steps(plan_drain("a", site.desired(), site.snapshot))
    assert actions(plan) == [("drain", "a")] and [(wait.name, wait.code) for wait in plan.waiting] == [
        ("a", "drain_grace")
    ]


def test_a_node_that_was_just_offered_and_is_busy_already_does_not_hold_up_the_next_offer(site):
    with_slurm(site, "a", "b", on_demand={"nodes": "all"})
    hear(site, "a", queue=Queue(3, 3, 1))
    assert site.apply().one("offer").node == "a" and not site.plan().steps
    hear(site, "a", state="MIXED", jobs=1)
    assert site.plan().one("offer").node == "b"


def test_a_lent_node_is_not_taken_back_for_a_model_that_it_could_not_run(site):
    with_slurm(site, "a", on_demand={"nodes": "all", "min_stay": "1m"})
    hear(site, "a", queue=Queue(3, 3, 1))
    site.apply(), site.wait(60)
    assert not site.model("m", gpus_per_node=2).plan().steps and site.model("m").plan().one("reclaim")


def test_a_node_is_taken_back_even_when_the_config_no_longer_has_slurm(site):
    hear(with_slurm(site, "a"), "a", **BUSY)
    del site.cluster["slurm"]
    assert site.plan().wait("a", "slurm_jobs")


def test_destroy_does_not_wait_for_a_drain_or_stop_at_a_pause(site):
    site.node("a", A100).model("m").job().apply()
    site.declared("a")["state"] = "drained"
    state = replace(site.snapshot.cluster_state, pause=Request(NOON), drains={"a": Request(NOON)})
    plan = Steps(plan_destroy(site.desired(), replace(site.snapshot, cluster_state=state)))
    assert actions(plan) == [("conclude", "a"), ("cancel", "a"), ("stop", "a")] and not plan.warnings
    assert plan.one("conclude").reason == "its job is no longer in the config"


def test_draining_a_node_waits_for_its_own_models_starting_replicas_only(site):
    site.node("a", A100).model("m").apply()
    site.node("b", A100, A100).model("other").declared("a")["state"] = "drained"
    site.follow(starts := site.plan().all("start"))
    for start in starts:
        site.see_replica(start.replica, state=State.STARTING)
    assert [wait.name for wait in plan_drain("a", site.desired(), site.snapshot).waiting] == ["m"]


def test_a_job_is_preempted_in_the_same_plan_that_takes_a_node_back(site):
    with_slurm(site, "a", "b", on_demand={"nodes": ["b"], "min_stay": "1m"}).model("m", 0).job(gpu_memory_mib=100)
    hear(site, "a", queue=Queue(3, 3, 1))
    site.apply(), site.wait(60)
    hear(site, "b", state="MIXED", jobs=1)
    plan = site.model("m", 2).plan()
    assert plan.one("cancel").node == "a" and plan.one("reclaim").node == "b"
