"""The verdict on a fleet, from its config, snapshot and plan. tests/faults has it for fleets that really run."""

from dataclasses import replace

import pytest

from llmgw.model.snapshot import ClusterState, Fetched, Request, Revision
from llmgw.planner.health import Health, health
from tests.support.offline import A100, NOON


@pytest.fixture
def fleet(site):
    """`m` has a replica on each of two nodes."""
    site.node("a", A100).node("b", A100).model("m", replicas=2).apply()
    return site


def verdict(site, **how):
    return health(site.desired(), site.snapshot, site.plan().made, **how)


def conditions(site, **how):
    return [(condition.code, condition.name, condition.level) for condition in verdict(site, **how).conditions]


def record(site, **state):
    site.snapshot = replace(site.snapshot, cluster_state=ClusterState(**state))


def test_a_fleet_that_runs_as_asked_is_healthy(fleet):
    assert verdict(fleet) == Health("healthy", "in sync", NOON, in_sync=True)


def test_a_verdict_that_is_unknown_is_never_in_sync(fleet):
    for name in "ab":
        fleet.disconnect(name)
    fleet.see("b", error="refused")
    found = verdict(fleet)
    assert found == Health.unknown("fleet_unreachable", "no node is reachable: b: refused", NOON)
    assert (found.level, found.summary, found.in_sync) == ("unknown", "no node is reachable", False)


def test_a_model_is_down_until_its_first_replica_is_ready(site):
    site.node("a", A100, A100).model("m", replicas=2)
    assert conditions(site) == [("model_starting", "m", "down"), ("steps_pending", "", "changing")]
    assert (verdict(site).level, verdict(site).summary) == ("down", "m has 0 of 2 replicas; 2 steps to take")
    site.follow(site.plan().steps[:1])
    assert conditions(site) == [("model_starting", "m", "changing"), ("steps_pending", "", "changing")]


def test_steps_need_attention_only_if_nothing_is_there_to_take_them(fleet):
    fleet.models["m"]["replicas"] = 1
    assert (verdict(fleet).level, verdict(fleet).in_sync) == ("changing", False)
    alone = verdict(fleet, unattended=True)
    assert (alone.level, alone.summary) == ("degraded", "1 step to take, and no controller or `llmgw apply` is running")


def test_the_summary_has_the_two_worst_conditions_and_counts_the_rest(fleet):
    fleet.models["m"]["replicas"] = 3
    fleet.model("n")
    assert verdict(fleet).summary == "n has 0 of 1 replicas; m has 2 of 3 replicas"
    record(fleet, pause=Request(NOON, "me"))
    assert verdict(fleet).summary == "n has 0 of 1 replicas; the controller is paused; and 1 more"
    assert conditions(fleet)[::2] == [("model_short", "n", "down"), ("model_short", "m", "degraded")]


def test_a_silent_node_is_unreachable_and_then_lost(fleet):
    fleet.disconnect("b")
    fleet.wait(fleet.desired().policy.lost_after - 1)
    assert conditions(fleet) == [("model_short", "m", "degraded"), ("node_unreachable", "b", "degraded")]
    fleet.wait(1)
    assert ("node_lost", "b", "degraded") in conditions(fleet)
    fleet.wait(1)
    assert ("node_lost", "b", "degraded") in conditions(fleet)


def test_damage_is_shown_for_a_node_only_while_it_answers(fleet):
    fleet.see("b", damaged=("fleet.json is empty", "lease.json is empty"))
    fleet.see_replica(fleet.replicas()[0][1].id, "a", orphan=True)
    messages = {c.name: c.message for c in verdict(fleet).conditions if c.code == "node_damaged"}
    assert messages["b"] == "b has a damaged record: fleet.json is empty" and "runs with no records" in messages["a"]
    fleet.disconnect("b")
    assert ("node_damaged", "b", "degraded") not in conditions(fleet)


def test_a_model_is_down_once_all_its_ready_replicas_fail(fleet):
    first, second = (f"{replica.id}/{replica.pid}" for _, replica in fleet.replicas())
    record(fleet, failing={first: "HTTP 500"})
    assert conditions(fleet) == [("model_failing", "m", "degraded")] and not verdict(fleet).in_sync
    record(fleet, failing={first: "HTTP 500", second: "HTTP 500"})
    assert conditions(fleet) == [("model_failing", "m", "down")]


def test_a_node_that_left_the_config_is_shown_only_if_it_ran_something(fleet):
    fleet.node("c", A100)
    del fleet.cluster["nodes"][1:]
    assert [name for code, name, _ in conditions(fleet) if code == "node_removed"] == ["b"]


@pytest.mark.parametrize(
    ("fetched", "shown"),
    [
        (Fetched("c1"), []),
        (Fetched("c0"), [("commit_pending", "c0", "changing")]),
        (Fetched("c2"), [("commit_pending", "c2", "changing")]),
        (Fetched("c2", rejected="why"), [("commit_rejected", "c2", "degraded")]),
        (Fetched(rejected="why"), [("commit_rejected", "the config", "degraded")]),
        (Fetched("c2", awaiting_approval="why"), [("commit_held", "c2", "degraded")]),
        (Fetched("c1", error="why"), [("fetch_failed", "", "degraded")]),
        (Fetched(blocked="why"), [("standstill", "", "degraded")]),
    ],
)
def test_trouble_with_the_config_is_shown_while_the_models_stay_in_sync(fleet, fetched, shown):
    record(fleet, fetched=fetched, attempted=Revision("c1", NOON))
    assert conditions(fleet) == shown and verdict(fleet).in_sync


def test_a_model_that_sleeps_and_could_not_be_woken_is_not_green(fleet):
    fleet.model("off", 0, gpu={"min_memory_gb": 500})
    assert conditions(fleet) == []
    fleet.models["off"]["replicas"] = {"min": 0}
    assert conditions(fleet) == [("model_unwakeable", "off", "degraded")]
