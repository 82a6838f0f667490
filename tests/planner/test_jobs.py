from dataclasses import replace

from llmgw.model.training import JobState, Progress, Stage
from tests.planner.test_lending import actions, with_slurm
from tests.support.offline import A100, RTX3090


def hear(site, node, artifacts=(), **fields):
    seen = site.snapshot.node_named[node]
    site.see(
        node,
        trainers=tuple(replace(t, **fields) if t.live else t for t in seen.trainers),
        artifacts=(*seen.artifacts, *artifacts),
    )


def finish(site, node="a", **figures):
    run = site.desired().jobs[0].run
    hear(site, node, [run], state=Stage.DONE, training=Progress(**figures))
    site.apply(), site.apply()
    return run


def entry(site):
    return site.snapshot.cluster_state.runs[site.desired().jobs[0].run]


def test_a_model_that_fits_nowhere_else_sends_a_job_back_to_the_queue(site):
    site.node("a", RTX3090).node("b", RTX3090).model("m", 0)
    site.job(gpu_memory_mib=4000, node="a").job("k", gpu_memory_mib=4000, node="b").apply()
    plan = site.model("m").apply()
    assert plan.one("cancel").checkpoint and plan.orders(plan.one("cancel"), plan.one("start"))
    assert plan.orders(plan.one("conclude"), plan.one("cancel")) and not site.apply().steps
    assert site.model("m", 0).plan().one("train").turn == 2


def test_a_node_is_lent_only_after_its_job_has_checkpointed(site):
    with_slurm(site, "a").model("m", 0).job().apply()
    site.slurm["lent"] = ["a"]
    plan = site.apply()
    assert actions(plan) == [("conclude", "a"), ("cancel", "a"), ("lend", "a")] and plan.orders(*plan.steps[1:])
    assert "lent to Slurm" in site.plan().wait("j", "no_fit").reason


def test_a_lost_node_fails_its_job_and_its_late_success_changes_nothing(site):
    site.node("a").node("b").model("m", 0).job(node="a").apply()
    site.disconnect("a")
    assert not site.apply().steps
    site.wait(120)
    assert "a is lost" in site.apply().one("conclude").reason
    site.see("a", reachable=True)
    finish(site)
    assert entry(site).state is JobState.FAILED and site.plan().wait("j", "failed")


def test_only_its_own_node_speaks_for_a_job(site):
    site.node("a").node("b").model("m", 0).job(node="a").apply()
    [own] = site.snapshot.node_named["a"].trainers
    site.see("b", trainers=(replace(own, state=Stage.FAILED),))
    assert not site.plan().steps
    site.see("b", trainers=(own,))
    assert actions(site.plan()) == [("cancel", "b")]


def test_with_the_record_lost_a_job_is_known_by_its_trainer_or_its_artifact(site):
    site.node("a").model("m", 0).job().apply()
    blank = replace(site.snapshot.cluster_state, runs={})
    site.snapshot = replace(site.snapshot, cluster_state=blank)
    assert not site.plan().steps
    site.see("a", trainers=(), artifacts=(site.desired().jobs[0].run,))
    assert site.plan().one("conclude").outcome.state is JobState.DONE


def test_with_no_copy_of_the_cluster_state_reachable_no_job_starts(site):
    site.node("a").model("m", 0).job()
    site.snapshot = replace(site.snapshot, cluster_state=replace(site.snapshot.cluster_state, partial=True))
    assert not site.plan().steps and "no node that stores" in site.plan().wait("j", "unreachable").reason


def test_with_no_copy_of_the_cluster_state_reachable_a_job_trains_on(site):
    site.node("a").node("b").model("m", 0).job(num_nodes=2).apply()
    site.see("b", trainers=())
    site.disconnect("b")
    site.snapshot = replace(site.snapshot, cluster_state=replace(site.snapshot.cluster_state, runs={}, partial=True))
    assert not site.plan().steps


def test_a_gang_whose_start_was_cut_off_is_taken_back_and_started_whole(site):
    site.node("a").node("b").model("m", 0).job(num_nodes=2).apply()
    site.see("b", trainers=())
    assert actions(site.apply()) == [("conclude", "a"), ("cancel", "a")]
    assert [(step.rank, step.turn) for step in site.plan().all("train")] == [(0, 2), (1, 2)]


def test_the_initializers_resources_count_on_the_first_node(site):
    members = {"dataset": {"command": ["get"], "resources": {"cpu": 3}}}
    site.node("a").runtime(command=["x"], resources={"cpu": 30}).job(runtime="r", initializers=members)
    assert site.plan().wait("j", "no_fit").reason == "needs 33 CPUs: 1 node has too few CPUs"


def test_llama_cpp_is_rolled_for_an_adapter_and_a_gate_keeps_the_better_one(site):
    gate = {"data": "pairs.jsonl", "max_loss": 1}
    site.node("a", A100, A100).node("b").model("m", engine="llamacpp").job(serve=True, gate=gate, node="a").apply()
    [(_, before)] = site.replicas()
    good = finish(site, held_out_loss=0.5)
    [(_, after)] = site.replicas()
    assert (after.replaces, after.adapters) == (before.id, {"j": good})
    site.job(serve=True, gate=gate, node="a", lora={"seed": 1}).apply()
    worse = finish(site, held_out_loss=1.5)
    assert site.replicas() == [("a", after)] and "1.500" in site.plan().wait("j", "gated").reason
    assert site.model("m", 2, engine="llamacpp").plan().one("start").adapters["j"].id == good
    gate["max_loss"] = 2
    assert {step.adapters["j"].id for step in site.plan().all("start")} == {worse}


def test_an_artifact_gets_another_copy_once_a_holder_is_lost(site):
    site.node("a").node("b").node("c").model("m", 0).job(node="a").apply()
    finish(site)
    site.disconnect("a")
    assert not site.plan().steps
    site.wait(120)
    assert actions(site.apply()) == [("collect", "c")] and not site.plan().steps
