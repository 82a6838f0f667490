"""Where training jobs go, and what the plan says of them."""

import pytest

from llmgw.config.problems import ConfigError
from llmgw.model.training import JobState, Stage
from tests.planner.test_jobs import entry, hear
from tests.support.offline import A100, H100, T4, V100


def nodes(plan):
    return [step.node for step in plan.all("train")]


def test_a_job_goes_where_its_torch_can_use_the_driver(site):
    site.node("a", V100, seen={"cuda": "11.4"}).model("m", 0).job(gpu_memory_mib=8000)
    assert "too old for its torch" in site.plan().wait("j", "no_fit").reason
    assert nodes(site.node("b", H100, seen={"cuda": "13.0"}).plan()) == ["b"]


def test_a_gang_gets_gpus_of_one_class_if_it_can(site):
    site.node("a", T4).node("b", H100).model("m", 0).job(num_nodes=2, gpu={})
    assert nodes(site.plan()) == ["a", "b"]
    assert nodes(site.node("c", H100).plan()) == ["b", "c"]


@pytest.mark.parametrize(
    "settings, node",
    [
        ({"gpu": {}}, "a"),
        ({"gpu": {"min_memory_gb": 40}}, "b"),
        ({"gpu_class": "h100-80g"}, "c"),
        ({"gpu": {}, "node_selector": {"team": "x"}}, "b"),
    ],
)
def test_a_job_says_which_gpus_and_nodes_it_wants(site, settings, node):
    site.node("a", T4).node("b", A100, labels={"team": "x"}).node("c", H100).model("m", 0)
    assert nodes(site.job(**settings).plan()) == [node]


def test_a_node_runs_as_many_jobs_as_its_config_allows(site):
    site.node("a", *[H100] * 8).model("m", 0).job(gpu={}).job("k", gpu={}).job("l", gpu={})
    assert len(site.plan().all("train")) == 1
    site.declared("a")["max_jobs"] = 2
    plan = site.apply()
    assert [step.gpus for step in plan.all("train")] == [(0,), (1,)] and site.plan().wait("l", "node_busy")


def test_a_job_of_higher_priority_starts_first_and_preempts(site):
    site.node("a", H100).model("m", 0).job(gpu={}).job("k", gpu={}, priority=1)
    assert site.apply().one("train").job == "k"
    plan = site.job("l", gpu={}, priority=2).apply()
    assert plan.one("cancel").job == "k" and plan.one("cancel").checkpoint and " l" in plan.one("cancel").reason
    assert [step.job for each in (plan, site.apply()) for step in each.all("train")] == ["l"]
    assert not site.plan().steps


def test_a_waiting_gang_asks_only_rank_0_for_its_initializers_cpus(site):
    fetch = {"dataset": {"command": ["x"], "resources": {"cpu": 7}}}
    site.node("a").runtime(command=["x"], resources={"cpu": 4}, initializers=fetch).job(runtime="r", num_nodes=2)
    reason = site.plan().wait("j", "no_fit").reason
    assert "4 CPUs" in reason and "11" not in reason


def test_idle_gpus_and_a_storage_uri_without_an_owner_are_named(site):
    site.node("a").runtime(torch=True, command=["torchrun", "x"], resources={"gpus": 8}).job(runtime="r")
    assert any("num_proc_per_node" in warning for warning in site.desired().warnings)
    assert not any("num_proc" in each for each in site.job(runtime="r", num_proc_per_node="auto").desired().warnings)
    with pytest.raises(ConfigError, match="hf://name is not of the form"):
        site.job(runtime="r", initializers={"dataset": {"storage_uri": "hf://name"}}).desired()


def test_a_gangs_timeout_begins_once_every_member_has_installed(site):
    site.node("a").node("b").runtime(
        command=["x"], gang={"timeout": "60s"}, initializers={"model": {"storage_uri": "/m"}}
    )
    site.job(runtime="r", num_nodes=2).apply()
    hear(site, "a", state=Stage.WAITING), hear(site, "b", state=Stage.STARTING)
    site.wait(3600)
    assert not site.plan().all("conclude")
    hear(site, "b", state=Stage.WAITING, since=site.snapshot.taken_at)
    assert not site.plan().all("conclude")
    site.wait(61)
    assert "the gang did not form within 60s" in site.plan().one("conclude").reason


def test_with_checkpoints_a_job_whose_node_is_lost_resumes_from_the_copy(site):
    site.node("a").node("b").model("m", 0).job(lora={"checkpoint_every": 10}).apply()
    run = site.desired().jobs[0].run
    hear(site, "a", [f"{run}.checkpoint1-10"])
    assert site.apply().one("replicate").node == "b" and not site.plan().steps
    site.disconnect("a"), site.wait(120)
    assert "a is lost" in site.apply().one("conclude").reason and entry(site).state is JobState.QUEUED
    step = site.plan().one("train")
    assert (step.node, step.checkpoint) == ("b", f"{run}.checkpoint1-10")
