"""`rollout.soak`: one new replica takes traffic for a while before any other follows."""

from dataclasses import replace

import pytest

from llmgw.model.snapshot import Cause, ClusterState, Request, State
from tests.support.offline import A100, NOON, T4


def rolling(site, gpus, replicas=3):
    site.node("a", *[A100] * gpus).model("m", replicas).models["m"]["rollout"] = {"soak": "10m"}
    assert not site.apply().waiting and len(site.replicas()) == replicas  # there is nothing to protect yet
    site.wait(5)
    site.profile("m")["args"] = ["--new"]
    return site


def actions(made):
    return [step.action for step in made.steps]


def test_one_replica_starts_and_nothing_stops_until_its_soak_is_over(site):
    first = rolling(site, gpus=8).apply()
    assert first.one("start").soak == 600 and actions(first) == ["start"] and first.wait("m", "soak").until is None
    site.wait(599)
    during = site.plan()
    assert not during.steps and not during.made.settled and during.made.timers == [NOON + 605]
    assert during.wait("m", "soak").reason == (
        f"{first.one('start').replica} takes traffic for 10m (rollout.soak), and then 3 old replicas will be replaced"
    )
    site.wait(1)
    rest = site.apply()
    assert sorted(actions(rest)) == ["start"] * 2 + ["stop"] * 3 and not rest.all("start", soak=600)
    assert site.plan().made.in_sync


def test_the_soak_begins_only_once_the_replica_is_ready(site):
    id = rolling(site, gpus=8).apply().one("start").replica
    site.see_replica(id, state=State.STARTING, ready_at=None)
    site.wait(3000)
    assert not site.plan().steps and site.plan().wait("m", "soak").until is None


def test_a_passed_soak_is_not_repeated_when_its_replica_is_lost(site):
    canary = rolling(site, gpus=4).apply().one("start").replica
    site.wait(600)
    steps = site.plan().steps
    site.follow(steps[: 1 + [step.action for step in steps].index("start")])
    site.wait(100)
    site.fail(canary, cause=Cause.NODE)
    assert not site.plan().wait("m", "soak") and not site.plan().all("start", soak=600)


@pytest.mark.parametrize("after", [0, 61, 599])
def test_a_death_in_the_soak_halts_the_rollout_for_good_and_a_revert_restarts_nothing(site, after):
    id = rolling(site, gpus=8).apply().one("start").replica
    site.wait(after)
    site.fail(id)
    for seconds in 0, 100_000:
        site.wait(seconds)
        [wait] = site.plan().waiting
        assert not site.plan().steps and wait.code == "halted" and f"{id} failed on a (it exited)" in wait.reason
    del site.profile("m")["args"]
    assert site.plan().made.in_sync


def test_a_retry_or_another_setting_for_the_soak_lets_a_halted_rollout_try_one_replica_again(site):
    site.fail(rolling(site, gpus=8).apply().one("start").replica)
    site.wait(20)
    site.models["m"]["rollout"] = {"soak": "5m"}
    assert site.plan().one("start").soak == 300
    site.models["m"]["rollout"] = {"soak": "10m"}
    site.snapshot = replace(site.snapshot, cluster_state=ClusterState(retries={"m": Request(NOON + 20)}))
    assert actions(site.plan()) == ["start"]


def test_a_reboot_in_the_soak_begins_it_anew(site):
    site.fail(rolling(site, gpus=8).apply().one("start").replica, cause=Cause.NODE)
    assert site.plan().one("start").soak == 600


def test_a_halted_version_starts_again_only_when_the_old_one_cannot_be_brought_back(site):
    old = [replica.id for _, replica in rolling(site, gpus=8, replicas=2).replicas()]
    site.fail(site.apply().one("start").replica)
    for id in old:
        site.wait(100)
        site.fail(id)
        back = site.apply().one("start")
        assert (back.replica, back.restored) == (id, True)
    site.fail(old[1])  # so soon that bringing it back again could go on for ever
    assert not site.apply().steps
    site.fail(old[0], ready_at=None)
    assert [start.restored for start in site.plan().all("start")] == [False] * 2


def test_with_no_spare_gpu_the_old_replica_stands_by_for_the_whole_soak_and_is_brought_back(site):
    first = rolling(site, gpus=2, replicas=2).apply()
    assert actions(first) == ["stop", "start"] and first.one("stop").standby
    site.wait(500)
    assert not site.apply().steps and site.snapshot.nodes[0].standby
    site.fail(first.one("start").replica)
    back = site.apply().one("start")
    assert (back.replica, back.restored, back.soak) == (first.one("stop").replica, True, 0)
    site.wait(5000)
    assert not site.plan().steps and site.plan().wait("m", "halted")


def test_a_revert_in_the_middle_of_a_rollout_does_not_soak_the_version_that_still_serves(site):
    rolling(site, gpus=4).apply()
    site.wait(600)
    site.follow(site.plan().steps[:1])
    del site.profile("m")["args"]
    assert not site.apply().wait("m", "soak") and site.plan().made.in_sync


@pytest.mark.parametrize("replicas", range(1, 5))
def test_a_further_commit_in_the_soak_gives_up_the_untried_replica_and_no_proven_one(site, replicas):
    untried = rolling(site, gpus=8, replicas=replicas).apply().one("start").replica
    site.profile("m")["args"] = ["--newer"]
    made = site.plan()
    assert made.one("stop").replica == untried and made.one("start").soak == 600


def test_a_change_elsewhere_in_the_fleet_does_not_end_a_soak(site):
    rolling(site, gpus=8).apply()
    site.node("b", env={"OTHER": "1"})
    assert not site.plan().steps and site.plan().wait("m", "soak")


def test_a_change_to_one_node_soaks_although_replicas_elsewhere_have_long_served(site):
    site.node("a", A100, A100).node("b", A100).model("m", 2).models["m"]["rollout"] = {"soak": "10m"}
    site.apply()
    site.wait(5000)
    site.declared("a")["env"] = {"NEW": "1"}
    assert actions(site.plan()) == ["start"] and site.plan().wait("m", "soak")


def test_a_drain_waits_for_no_soak(site):
    site.node("a", A100).node("b", A100, A100).model("m").models["m"]["rollout"] = {"soak": "10m"}
    node = site.apply().one("start").node
    site.profile("m")["args"], site.declared(node)["state"] = ["--new"], "drained"
    made = site.plan()
    site.follow(made.all("start"))
    assert made.one("stop").node == site.plan().one("stop").node == node


def test_a_drained_replica_is_the_one_too_many_during_a_soak(site):
    site.node("a", A100).node("b", A100).node("c", A100).model("m", 3).models["m"]["rollout"] = {"soak": "10m"}
    site.apply()
    site.wait(5)
    site.node("d", A100).profile("m")["args"] = ["--new"]
    site.apply()
    site.models["m"]["replicas"], site.declared("a")["state"] = 2, "drained"
    other = next(replica for node, replica in site.replicas() if node == "b")
    site.see_replica(other.id, soak=600)  # the soak of a version that was given up, so it is the first to be replaced
    assert [stop.node for stop in site.plan().all("stop")] == ["a"]


def test_a_soak_takes_up_one_of_max_rollouts_and_keeps_no_gpu_from_other_models(site):
    site.policy(max_rollouts=1)
    site.node("a", *[A100] * 5).node("b", T4, T4).model("other", gpu_class="t4-15g").model("m", 3, gpu_class="a100-80g")
    site.models["m"]["rollout"] = {"soak": "10m"}
    site.apply()
    site.profile("m")["args"] = site.profile("other")["args"] = ["--new"]
    site.model("low", priority=-1, gpu={"min_memory_gb": 40})
    made = site.apply()
    assert made.all("start", model="low") and len(made.all("start", model="m")) == 1
    assert made.wait("other", "rollout") and site.plan().wait("other", "rollout")


def test_a_replica_that_waits_for_no_soak_names_the_drain_whatever_its_first_node_has(site):
    site.node("a", A100).node("b", A100).model("m", nodes=2)
    first, second = (step.node for step in sorted(site.apply().all("start"), key=lambda step: step.rank))
    site.node("c", A100).node("d", A100).models["m"]["rollout"] = {"soak": "10m"}
    site.profile("m")["args"] = ["--new"]
    site.declared(first)["gpus"] = {"exclude": [0]}
    site.declared(second)["state"] = "drained"
    site.follow(site.plan().all("start"))
    assert [stop.reason for stop in site.plan().all("stop")] == [
        f"{second} is drained, and enough others are ready"
    ] * 2
