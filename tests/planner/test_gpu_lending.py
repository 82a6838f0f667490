"""Lending some of a node's GPUs: which ones, in what order, and what the plan says."""

from dataclasses import replace

import pytest

from llmgw.config.problems import ConfigError
from llmgw.control.loop import gpu_hours as counting
from llmgw.model.slurm import Attempt, Queue, SlurmGpus
from llmgw.model.usage import gpu_hours
from llmgw.planner.mass_stop import mass_stop
from llmgw.web.view import fleet_view
from tests.planner.test_lending import OURS, actions, hear
from tests.support.offline import A100, NOON


@pytest.fixture
def site(site):
    site.node("a", *[A100] * 4, seen={"slurm": OURS})
    hear(site, "a", gpus=SlurmGpus(known=uuids(site, 0, 1, 2, 3)))
    site.slurm = site.cluster["slurm"] = {"managed": False, "nodes": ["a"]}
    return site


def uuids(site, *indexes):
    return site.snapshot.node_named["a"].uuids_of(indexes)


def lend(site, gpus):
    site.slurm["lent"] = [{"node": "a", "gpus": gpus}]
    return site


def slurm_says(site, **gpus):
    seen = site.snapshot.node_named["a"].slurm
    changes = {key: uuids(site, *value) if isinstance(value, list) else value for key, value in gpus.items()}
    hear(site, "a", gpus=replace(seen.gpus, **changes), jobs=len(changes.get("taken", ())))


def test_new_replicas_take_the_kept_gpus_before_the_node_is_opened_to_jobs(site):
    plan = lend(site, 2).model("m", 3).apply()
    assert [step.gpus for step in plan.all("start")] == [(0,), (1,)] and plan.wait("m", "no_fit")
    assert all(plan.orders(start, plan.one("hold", gpus=(0, 1))) for start in plan.all("start"))
    loan = site.plan().made.slurm.nodes["a"]
    assert not site.plan().steps and (loan.phase, loan.kept_gpus, loan.lent_gpus) == ("lent", (0, 1), (2, 3))


def test_the_replicas_of_the_highest_priority_stay_and_the_node_stays_drained_until_the_others_have_left(site):
    site.model("low", 2).apply(), site.model("high", 2, priority=5).apply()
    assert actions(lend(site, 2).apply()) == [("drain", "a")]
    site.wait(600)
    plan = site.apply()
    assert {step.model for step in plan.all("stop")} == {"low"}
    assert all(plan.orders(stop, plan.one("hold", gpus=(2, 3))) for stop in plan.all("stop"))


def test_a_model_that_needs_more_gpus_than_are_kept_is_told_why(site):
    assert "partly lent to Slurm" in lend(site, 3).model("m", gpus_per_node=2).plan().wait("m", "no_fit").reason


def test_only_a_held_gpu_takes_a_replica_while_jobs_run(site):
    lend(site, 3).apply()
    slurm_says(site, taken=[1])
    plan = lend(site, 1).model("m", 3).apply()
    assert [step.gpus for step in plan.all("start")] == [(0,)] and plan.one("hold").gpus == (0, 2, 3)
    assert not plan.all("reclaim") and [step.gpus for step in site.plan().all("start")] == [(2,), (3,)]


@pytest.mark.parametrize("preempted", [False, True])
def test_a_replica_stays_when_its_placeholder_job_ends_unless_that_was_preempted(site, preempted):
    lend(site, 3).model("m").apply()
    slurm_says(site, held=[]), hear(site, "a", preempted=("GPU-a-0",) * preempted)
    plan = site.apply()
    assert [step.action for step in plan.steps] == ["reclaim", *["start", "stop"] * preempted, "hold"]
    assert plan.one("hold").gpus == (int(preempted),) and not site.plan().steps


def test_a_replica_found_on_a_jobs_gpu_moves_off_and_the_others_stay(site):
    lend(site, 2).model("m", 2).apply()
    slurm_says(site, held=[1], taken=[0])
    site.apply(), site.wait(600)
    assert site.plan().one("stop").gpus == (0,) and "Slurm runs a job on GPU 0" in site.plan().one("stop").reason


def test_after_a_failure_the_node_serves_on_all_its_gpus_until_the_next_try(site):
    digest = lend(site, 2).plan().one("hold").digest
    hear(site, "a", hold_failed=Attempt(digest, NOON, "sbatch says no"))
    plan = site.model("m", 4).plan()
    assert len(plan.all("start")) == 4 and not plan.all("hold") and plan.wait("a", "slurm_gpus").until == NOON + 60
    site.slurm["placeholder_args"] = ["--account=lab"]
    assert site.plan().one("hold")


def test_the_reason_that_lends_most_counts(site):
    times = {"timezone": "UTC", "from": "13:00", "to": "16:00"}
    lend(site, 1).slurm["windows"] = [
        {"nodes": [{"node": "a", "gpus": 2}], **times},
        {"nodes": ["a"], **times, "from": "15:00"},
    ]
    site.slurm["on_demand"] = {"nodes": [{"node": "a", "gpus": 3}]}
    assert site.apply().one("hold").gpus == (0, 1, 2)
    site.wait(3600)
    assert site.apply().one("hold").gpus == (0, 1) and site.plan().made.timers == [NOON + 3 * 3600]
    hear(site, "a", queue=Queue(1, 1, 1))
    assert actions(site.apply()) == [("offer", "a"), ("hold", "a")] and not site.plan().steps
    site.wait(7200)
    assert actions(site.apply()) == [("lend", "a")] and not site.plan().steps


def test_gpus_that_were_lent_on_demand_come_back_for_a_model(site):
    lend(site, 1).slurm["on_demand"] = {"nodes": [{"node": "a", "gpus": 3}], "min_stay": "1m"}
    hear(site, "a", queue=Queue(1, 1, 1))
    site.apply(), site.apply(), site.wait(60)
    site.model("m", 3).apply(), site.apply()
    assert site.plan().made.in_sync and site.plan().made.slurm.nodes["a"].lent_gpus == (3,)


def test_lending_most_gpus_by_commit_is_a_mass_stop_and_lending_idle_ones_is_not(site):
    site.model("m").model("n").model("o").apply()
    assert not mass_stop(lend(site, 1).desired(), site.snapshot) and mass_stop(lend(site, 3).desired(), site.snapshot)


def test_the_page_and_the_gpu_hours_go_by_each_gpus_owner(site, monkeypatch):
    lend(site, 1).model("m").apply()
    [node] = fleet_view(site.desired(), site.snapshot, site.plan().made)["nodes"]
    assert [[part["kind"] for part in gpu["parts"]] for gpu in node["cards"]] == [["model"], [], [], ["slurm"]]
    now, sheets = [0], []
    monkeypatch.setattr(counting.time, "monotonic", lambda: now[0])
    hours, made = counting.GpuHours(), site.plan().made
    for seconds in *[60] * 60, 7200:  # it is frozen at last, and that is not counted
        hours.observe(site.desired(), site.snapshot, made)
        now[0] += seconds
    hours.pause()
    hours.write(type("Store", (), {"write": staticmethod(sheets.extend)}))
    assert gpu_hours(sheets, []) == [{"serving_hours": 1, "training_hours": 0, "slurm_hours": 1, "idle_hours": 2}]


@pytest.mark.parametrize(
    "lent, message",
    [
        ([{"node": "a", "gpus": 0}], "1"),
        ([{"node": "b", "gpus": 1}], 'no node named "b"'),
        ([{"node": "a", "gpu": 1}], 'did you mean "gpus"'),
        (["a", {"node": "a", "gpus": 1}], "listed twice"),
    ],
)
def test_a_slip_in_the_number_of_gpus_is_named(site, lent, message):
    site.slurm["lent"] = lent
    with pytest.raises(ConfigError, match=message):
        site.desired()
