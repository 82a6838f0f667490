from itertools import permutations

import pytest

from llmgw.model.snapshot import State
from tests.support.offline import A100, NOON, T4

NEW = {"args": ["--new"]}


def chain(plan):
    """The actions, if each waits for the one before it."""
    assert all(plan.orders(first, then) for first, then in zip(plan.steps, plan.steps[1:], strict=False))
    return [step.action for step in plan.steps]


def test_with_room_for_all_every_new_replica_starts_at_once(site):
    site.node("a", *[A100] * 4).model("m", 2).apply()
    plan = site.model("m", 2, **NEW).plan()
    assert [step.after for step in plan.all("start")] == [(), ()] and all(step.after for step in plan.all("stop"))


def test_one_spare_gpu_is_handed_along(site):
    site.node("a", *[A100] * 3).model("m", 2).apply()
    assert chain(site.model("m", 2, **NEW).plan()) == ["start", "stop", "start", "stop"]


def test_with_no_room_they_go_one_at_a_time(site):
    site.node("a", A100, A100).model("m", 2).apply()
    plan = site.model("m", 2, **NEW).plan()
    assert chain(plan) == ["stop", "start", "stop", "start"] and not plan.warnings


def test_the_plan_warns_of_downtime(site):
    site.node("a", A100).model("m").apply()
    assert "m will be down" in site.model("m", **NEW).plan().warnings[0]


def test_a_version_that_fits_nowhere_stops_nothing(site):
    site.node("a", A100).model("m").apply()
    plan = site.model("m", gpus_per_node=2).plan()
    assert not plan.steps and "goes on serving" in plan.wait("m", "no_fit").reason


def test_a_rollout_does_not_trade_a_gpu_for_the_cpu(site):
    def profiles(**more):
        return [{"name": "gpu", "priority": 1, **more}, {"name": "cpu", "gpu": None, **more}]

    site.node("a", A100).model("m", profiles=profiles()).apply()
    assert site.model("m", profiles=profiles(**NEW)).plan().one("start").profile == "gpu@a100-80g"


def test_only_a_few_models_roll_at_once(site):
    site.node("a", *[A100] * 10).policy(max_rollouts=2)
    for name in "vwxyz":
        site.model(name)
    site.apply()
    site.cluster["env"] = {"NEW": "1"}
    plan = site.plan()
    assert [step.model for step in plan.steps if not step.after] == ["v", "w"] and len(plan.all("start")) == 5


def test_a_failed_version_halts_and_the_stopped_replica_is_brought_back(site):
    site.node("a", A100, A100).model("m", 2).apply()
    before = site.snapshot
    plan = site.model("m", 2, **NEW).plan()
    site.follow(plan.steps[:2])
    site.fail(plan.steps[1].replica, ready_at=None)
    back = site.apply().one("start")
    assert (back.replica, back.restored) == (plan.steps[0].replica, True)
    assert {r.id for _, r in site.replicas()} == {r.id for r in before.nodes[0].replicas}
    site.wait(7200)
    assert not site.plan().steps and site.plan().wait("m", "halted")
    assert chain(site.model("m", 2, args=["--mended"]).plan()) == ["stop", "start", "stop", "start"]


def test_a_version_that_has_served_is_not_rolled_back_by_a_later_crash(site):
    site.node("a", A100).model("m").apply()
    start = site.model("m", **NEW).apply().one("start")
    site.wait(86400)
    site.fail(start.replica)
    site.wait(10)
    assert not site.plan().one("start").restored


def test_the_room_that_a_rollout_made_is_not_given_to_another_model(site):
    site.node("a", A100).model("m").apply()
    site.follow([site.model("m", **NEW).model("aardvark").plan().one("stop")])
    assert site.plan().one("start").model == "m"


def test_an_old_replica_stays_until_the_new_one_is_ready(site):
    site.node("a", A100, A100).model("m").apply()
    start = site.model("m", **NEW).plan().one("start")
    site.follow([start])
    site.see_replica(start.replica, state=State.STARTING)
    assert not site.plan().steps and site.plan().wait("m", "starting")
    site.see_replica(start.replica, state=State.READY)
    assert site.plan().one("stop").replica != start.replica


def test_a_displacement_that_was_begun_is_carried_on(site):
    old = site.node("a", A100).model("low").apply().one("start")
    moved = site.node("b", T4).model("high", priority=1, gpu_class="a100-80g").plan().one("start", model="low")
    site.follow([moved])
    site.see_replica(moved.replica, state=State.STARTING)
    assert chain(site.plan()) == ["await", "stop", "start"] and site.plan().one("stop").replica == old.replica
    site.see_replica(moved.replica, state=State.READY)
    plan = site.plan()
    assert plan.orders(plan.one("stop", replica=old.replica), plan.one("start", model="high"))


def test_no_replica_is_stopped_early_while_another_is_silent(site):
    site.node("a", A100).node("b", A100).model("m", 2).apply()
    site.disconnect("b")
    assert not site.model("m", 2, **NEW).plan().steps


def test_replicas_leave_a_drained_node_and_stay_on_a_cordoned_one(site):
    site.node("a", A100).model("m").apply()
    site.node("b", A100).declared("a")["state"] = "cordoned"
    assert not site.plan().steps
    site.declared("a")["state"] = "drained"
    assert chain(site.plan()) == ["start", "stop"]


def test_a_replica_with_nowhere_to_go_is_stopped_at_the_stated_time(site):
    site.node("a", A100).model("m").apply()
    site.declared("a")["state"] = "drained"
    wait = site.apply().wait("a", "drain_grace")
    assert wait.until == NOON + 300 and "12:05:00" in wait.reason
    site.wait(299)
    assert not site.plan().steps
    site.wait(1)
    assert site.plan().one("stop")


def test_no_replica_is_stopped_early_unless_its_room_is_what_is_needed(site):
    site.node("a", A100).model("m", priority=1).apply()
    site.node("b", A100).model("low").apply()
    site.declared("a")["gpus"] = {"exclude": [0]}
    assert [(step.action, step.model) for step in site.plan().steps] == [("stop", "low"), ("start", "m"), ("stop", "m")]


def test_a_replica_moves_off_a_gpu_that_is_excluded(site):
    site.node("a", A100, A100).model("m").apply()
    site.declared("a")["gpus"] = {"exclude": [0]}
    plan = site.plan()
    assert chain(plan) == ["start", "stop"] and plan.one("start").gpus == (1,)


def test_a_stop_for_a_replacement_names_it_so_that_its_downloads_come_first(site):
    site.node("a", A100).model("m").apply()
    plan = site.model("m", **NEW).plan()
    assert plan.one("stop", standby=True).room_for == plan.one("start").replica


@pytest.mark.parametrize("gpus, next_step", [(4, "starts"), (2, "stops")])
def test_a_rollout_under_way_counts_against_max_rollouts(site, gpus, next_step):
    site.node("a", *[A100] * gpus).model("m").model("n").policy(max_rollouts=1)
    site.apply()
    site.cluster["env"] = {"NEW": "1"}
    first = site.plan().steps[0]
    site.follow([first])
    if next_step == "starts":
        site.see_replica(first.replica, state=State.STARTING)
    plan = site.plan()
    assert all(step.model == "m" for step in plan.steps) and "(policy.max_rollouts)" in plan.wait("n", "rollout").reason


def test_a_rollout_with_no_room_waits_until_the_last_replacement_is_ready(site):
    site.node("a", A100, A100).model("m", 2).apply()
    stop, start, *_ = site.model("m", 2, **NEW).plan().steps
    site.follow([stop, start])
    site.see_replica(start.replica, state=State.STARTING)
    assert not site.plan().steps and "once the others are all ready" in site.plan().wait("m", "rollout").reason


def test_a_larger_version_takes_its_own_room_and_that_of_a_lower_model(site):
    site.node("a", A100, A100).model("m", priority=1).model("low").apply()
    plan = site.model("m", priority=1, gpus_per_node=2).plan()
    assert {step.model for step in plan.all("stop")} == {"m", "low"}
    assert all(plan.orders(stop, plan.one("start")) for stop in plan.all("stop"))


def test_a_missing_replica_is_started_once_while_another_model_rolls(site):
    site.node("a", *[A100] * 4).model("m").apply()
    assert [step.model for step in site.model("m", **NEW).model("n").plan().all("start")] == ["n", "m"]


def test_a_drain_that_is_called_off_resets_its_clock(site):
    site.node("a", A100).model("m").apply()
    site.declared("a")["state"] = "drained"
    assert site.apply().one("drain", node="a")
    site.declared("a")["state"] = "ready"
    assert site.apply().one("undrain", node="a") and not site.plan().steps


def test_the_parts_of_a_replica_that_wait_for_each_other_are_awaited(site):
    id = site.node("a", A100).node("b", A100).model("m", nodes=2).apply().steps[0].replica
    site.see_replica(id, state=State.STARTING, gated=True, message="waiting")
    assert [step.node for step in site.apply().all("await", replica=id, reason="it is starting already")] == ["a", "b"]
    assert [(part.gated, part.message) for _, part in site.replicas()] == [(False, "")] * 2


def test_a_setting_of_one_node_replaces_only_that_nodes_replica(site):
    site.node("a", A100, A100).node("b", A100, A100).model("m", 2).apply()
    site.declared("b")["env"] = {"NEW": "1"}
    assert site.plan().one("stop").node == "b"


def test_an_old_replica_that_is_not_ready_yet_is_stopped_at_once(site):
    site.see_replica(site.node("a", A100, A100).model("m").apply().one("start").replica, state=State.STARTING)
    assert site.model("m", **NEW).plan().one("stop", after=()).reason.endswith("and it was not ready yet")


def test_a_replica_with_a_vram_limit_is_brought_back_on_a_gpu_that_it_shares(site):
    site.node("a", T4).model("m", gpu_memory_mib=9000).model("n", gpu_memory_mib=2000).apply()
    site.fail(site.model("m", gpu_memory_mib=9000, **NEW).apply().one("start").replica, ready_at=None)
    assert site.plan().one("start", restored=True).reason.startswith("brings back the old version: m-")


def test_a_rollout_that_preempts_waits_for_its_turn_like_any_other(site):
    site.node("a", A100, A100, T4).policy(max_rollouts=1)
    site.model("first", priority=1, gpu_class="t4-15g").model("m", priority=1).model("low").apply()
    site.declared("a")["gpus"] = {"exclude": [next(r.gpus[0] for _, r in site.replicas() if r.model == "m")]}
    plan = site.model("first", priority=1, gpu_class="t4-15g", **NEW).plan()
    assert plan.orders(plan.one("start", model="first"), plan.one("start", model="m"))


def test_with_no_room_for_its_profile_a_rollout_starts_a_lower_one_first_and_stops_nothing_early(site):
    def profiles(limit):
        return [
            {"name": "big", "priority": 1, "gpu_class": "a100-80g", "gpu_memory_mib": limit},
            {"name": "small", "gpu_class": "t4-15g"},
        ]

    site.node("a", A100).node("b", T4).model("m", profiles=profiles(40000)).apply()
    site.see_gpu("a", 0, foreign_mib=30000)
    plan = site.model("m", profiles=profiles(60000)).plan()
    assert chain(plan) == ["start", "stop"] and plan.one("start").node == "b"


def test_a_replica_is_not_superseded_by_an_older_one_that_replaced_an_earlier_holder_of_its_id(site):
    site.node("a", T4).node("b", T4).model("m", 2).apply()
    for older, newer in permutations(replica.id for _, replica in site.replicas()):
        site.see_replica(older, started_at=1, replaces=newer)
        site.see_replica(newer, started_at=2, replaces=older)
        assert site.model("m", 1).plan().one("stop").replica == older


def test_a_rollout_is_under_way_until_its_last_old_replica_has_drained(site):
    site.node("a", *[A100] * 4).model("m").model("n").policy(max_rollouts=1)
    site.apply()
    site.cluster["env"] = {"NEW": "1"}
    plan = site.plan()
    site.follow([plan.one("start", model="m")])
    site.see_replica(plan.one("stop", model="m").replica, state=State.DRAINING)
    assert site.plan().wait("n", "rollout")


def test_a_replacement_on_an_unreachable_node_is_not_started_twice(site):
    site.node("a", A100, A100).model("m", 2).apply()
    site.node("b", A100).node("c", A100, A100).model("m", 2, **NEW)
    start = site.plan().all("start")[0]
    site.follow([start])
    site.disconnect(start.node)
    assert len(site.plan().all("start")) == 1


def test_a_replica_whose_gpu_no_longer_meets_its_profile_is_replaced(site):
    site.node("a", T4).model("m", gpu_class="t4-15g").apply()
    plan = site.node("b", A100).model("m", gpu_class="a100-80g").plan()
    assert chain(plan) == ["start", "stop"] and plan.one("start").node == "b"
