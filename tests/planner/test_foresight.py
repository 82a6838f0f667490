"""Renames, restarts, and models at zero replicas that could not be woken."""

from dataclasses import replace

import pytest

from llmgw.model.snapshot import ClusterState, Restart
from llmgw.planner.health import health
from tests.support.offline import A100, T4


def rename(site, old="m", new="n"):
    site.models[new] = site.models.pop(old) | {"name": new, "aliases": [old]}


def test_a_renamed_model_starts_under_its_new_name_before_the_old_replicas_stop(site):
    site.node("a", *[A100] * 4).model("m", 2).apply()
    rename(site)
    made = site.plan()
    assert health(site.desired(), site.snapshot, made.made).level == "changing"
    for start in made.all("start", model="n"):
        assert made.orders(start, made.one("stop", replica=start.replaces, model="m"))
        assert "m is now an alias of n" in start.reason and [each.text for each in start.changes] == ["name: m -> n"]
    assert len(site.apply().steps) == 4 and site.plan().made.in_sync


def test_with_no_spare_gpu_a_rename_goes_one_replica_at_a_time_and_can_be_rolled_back(site):
    site.node("a", A100, A100).model("m", 2).apply()
    rename(site)
    made = site.plan()
    assert [step.action for step in made.steps] == ["stop", "start"] * 2 and made.orders(*made.steps[1:3])
    site.follow(made.steps[:2])
    site.fail(made.steps[1].replica, ready_at=None)
    assert site.plan().one("start", restored=True, model="m").replica == made.steps[0].replica


def test_without_the_alias_the_old_model_is_simply_removed(site):
    site.node("a", A100, A100).model("m").apply()
    site.models["n"] = site.models.pop("m") | {"name": "n"}
    assert not site.plan().one("stop").after


def ask_for_restart(site, generation):
    restarts = {"m": Restart(generation, "ops@desk")} if generation else {}
    site.snapshot = replace(site.snapshot, cluster_state=ClusterState(restarts=restarts))


def test_a_restart_rolls_each_replica_once(site):
    site.node("a", *[A100] * 4).model("m", 2).model("other").apply()
    ask_for_restart(site, 1)
    made = site.apply()
    assert [(step.action, step.model) for step in made.steps] == [("start", "m"), ("stop", "m")] * 2
    assert made.steps[0].reason.endswith("ops@desk asked for a restart") and not made.steps[0].changes
    assert site.plan().made.in_sync


def test_a_replica_that_starts_while_the_request_is_out_of_sight_is_not_restarted_when_it_returns(site):
    ask_for_restart(site.node("a", A100, A100).model("m"), 3)
    site.apply()
    ask_for_restart(site, None)
    site.models["m"]["replicas"] = 2
    site.apply()
    ask_for_restart(site, 3)
    assert site.plan().made.in_sync


def test_a_restart_soaks_like_any_rollout(site):
    site.node("a", *[A100] * 4).model("m", 2).models["m"]["rollout"] = {"soak": "1m"}
    site.apply()
    site.wait(100)
    ask_for_restart(site, 1)
    assert [step.soak for step in site.apply().steps] == [60] and not site.plan().steps


@pytest.mark.parametrize("replicas", [0, {"min": 0}])
def test_a_model_at_zero_that_no_gpu_could_run_is_warned_of_and_changes_no_exit_code(site, replicas):
    site.node("a", T4).model("big", replicas, gpu={"min_memory_gb": 40}).model("small", replicas)
    [warning] = site.plan().warnings
    assert warning.startswith("big has no replica now, and none could start: it needs 1 whole GPU with at least 40 GB")
    assert "1 node has smaller GPUs" in warning and site.cli("plan", "--strict", "--detailed-exitcode") == 0


def test_so_is_one_that_needs_more_nodes_than_there_are_or_less_vram_than_cuda_takes(site):
    site.node("a", A100).model("wide", {"min": 0}, nodes=2).model("tiny", {"min": 0}, gpu_memory_mib=100)
    assert [warning.split(":")[0] for warning in site.plan().warnings] == [
        "tiny has no replica now, and one may not fit",
        "wide has no replica now, and none could start",
    ]


def test_so_is_one_whose_gpus_are_held_for_good_by_models_that_it_cannot_preempt(site):
    site.node("a", A100).model("fixed").model("equal", {"min": 0}).model("higher", {"min": 0}, 1)
    for made in site.apply(), site.plan():
        [warning] = made.warnings
        assert warning.startswith("equal has no replica") and "is taken by fixed" in warning
    site.models["fixed"]["replicas"] = {"min": 0}
    assert not site.plan().warnings


@pytest.mark.parametrize("away", ["cordoned", "unreachable", "never seen"])
def test_a_node_that_is_only_away_is_no_reason_for_that_warning(site, away):
    site.node("a", T4).node("b", *[A100] * (away != "never seen")).model("big", {"min": 0}, gpu={"min_memory_gb": 40})
    site.declared("b").update(state=away) if away == "cordoned" else site.disconnect("b")
    assert not [warning for warning in site.plan().warnings if "big" in warning]
