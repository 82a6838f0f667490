"""A job from the queue to its end: each step that it gets, and what the plan says that it waits for."""

from dataclasses import replace

import pytest

from llmgw.model.plan import Forget
from llmgw.model.slurm import Attempt
from llmgw.model.snapshot import State
from llmgw.model.training import JobState, Progress, Stage
from tests.planner.test_jobs import entry, finish, hear
from tests.planner.test_lending import actions
from tests.support.offline import A100, NOON, T4

FETCH = {"dataset": {"command": ["get"]}}


def run_of(site):
    return site.desired().jobs[0].run


def test_a_new_job_starts_on_the_smallest_gpu_that_has_room(site):
    train = site.node("a", A100, T4).model("m", 0).job(gpu_memory_mib=4000).plan().one("train")
    assert (train.job, train.run, train.trainer) == ("j", run_of(site), f"{run_of(site)}.1")
    assert (train.gpus, train.share_mib, train.reason) == ((1,), 4000, "it has not run yet")
    assert site.job(gpu_memory_mib=20000).plan().one("train").gpus == (0,)


def test_a_job_on_the_cpu_avoids_nodes_with_gpus(site):
    assert site.node("a", A100).node("b").model("m", 0).job().plan().one("train").node == "b"


def test_a_job_waits_for_the_stop_that_frees_its_gpu(site):
    site.node("a", A100).model("m").apply()
    plan = site.model("m", 0).job(gpu_memory_mib=4000).plan()
    assert plan.orders(plan.one("stop"), plan.one("train"))


def test_a_node_trains_one_job_at_a_time_in_the_order_of_their_names(site):
    plan = site.node("a").model("m", 0).job("k").job("j").apply()
    busy = ("job", "k", "node_busy", "needs a CPU: 1 node is training; nearest is a, which is training j", None)
    assert plan.one("train").job == "j" and plan.waits == [busy] and busy in site.plan().waits


def test_only_the_nodes_that_train_are_counted_as_training(site):
    site.node("a", T4).node("b", T4).node("c", T4, state="cordoned").model("m", 0).job(gpu_memory_mib=100, node="a")
    wait = site.job("k", gpu_memory_mib=100, num_nodes=2).plan().wait("k", "node_busy")
    assert "1 node is training, 1 node has room for a part, 1 node is cordoned" in wait.reason


@pytest.mark.parametrize(
    "asks, cause",
    [
        ({"gpu_memory_mib": 20000}, "smaller GPUs"),
        ({"resources": {"gpus": 2}}, "too few such GPUs"),
        ({"resources": {"memory_mib": 256001}}, "too little memory"),
    ],
)
def test_a_job_that_a_busy_node_could_never_run_does_not_wait_for_that_node(site, asks, cause):
    site.node("a", T4).model("m", 0).job().job("k", **asks)
    assert f"1 node has {cause}" in site.plan().wait("k", "no_fit").reason


def test_a_job_that_is_pinned_to_an_unreachable_node_waits_for_it(site):
    site.node("a").node("b").model("m", 0).job(node="a").disconnect("a")
    assert site.plan().wait("j", "unreachable").reason.startswith("needs a CPU on a: 1 node is unreachable")


def test_a_running_job_is_shown_with_its_progress(site):
    site.node("a").model("m", 0).job().apply()
    assert site.plan().waits == [("job", "j", "training", "running, on a", None)]
    hear(site, "a", training=Progress(3, 10, 0.25))
    assert site.plan().wait("j", "training").reason == "step 3 of 10, loss 0.250, on a"
    hear(site, "a", state=Stage.STARTING, message="installing")
    assert site.plan().waits == [("job", "j", "training", "installing on a", None)]


def test_a_gang_is_released_once_its_initializers_have_fetched_and_every_member_is_ready(site):
    site.node("a").node("b").runtime(command=["x"]).job(runtime="r", num_nodes=2, initializers=FETCH).apply()
    run = run_of(site)
    hear(site, "a", state=Stage.WAITING), hear(site, "b", state=Stage.WAITING)
    plan = site.plan()
    fetch = plan.one("initialize", node="a", job="j", run=run, role="dataset", trainer=f"{run}.1.dataset")
    assert plan.steps == (fetch,) and fetch.reason == "fetches the job's dataset"
    assert plan.waits == [("job", "j", "forming", "its initializers run", None)]
    [own] = site.snapshot.node_named["a"].trainers
    site.see("a", trainers=(own, replace(own, id=fetch.trainer, role="dataset", state=Stage.RUNNING)))
    assert not site.plan().steps
    site.see("a", trainers=(own,), artifacts=(f"{run}.dataset",))
    hear(site, "b", state=Stage.STARTING, message="installing")
    assert not site.plan().steps and site.plan().wait("j", "forming").reason == "installing on b"
    hear(site, "b", state=Stage.WAITING)
    plan = site.apply()
    assert plan.one("release", node="a", run=run, trainer=f"{run}.1").reason == "every member is ready"
    assert not plan.waiting and site.plan().wait("j", "training").reason == "running, on a, b"


def test_the_first_member_to_fail_fails_the_job_and_the_others_are_stopped_without_a_checkpoint(site):
    site.node("a").node("b").node("c").model("m", 0).job(num_nodes=3).apply()
    hear(site, "a", state=Stage.FAILED, since=NOON + 2, message="lost its peer")
    hear(site, "b", state=Stage.FAILED, since=NOON + 1, message="out of memory")
    plan = site.apply()
    cancel = plan.one("cancel", node="c", checkpoint=False, reason="on b: out of memory")
    assert plan.orders(plan.one("conclude"), cancel) and entry(site).state is JobState.FAILED
    assert site.plan().waits == [
        ("job", "j", "failed", "on b: out of memory; `llmgw train retry j` runs it again", None)
    ]


def test_a_job_on_an_unreachable_node_says_when_it_fails(site):
    site.node("a").model("m", 0).job().apply()
    site.disconnect("a")
    reason = "a does not answer; the job fails at 2026-06-01 12:02:00 UTC"
    assert site.plan().waits[0] == ("job", "j", "unreachable", reason, NOON + 120)


def test_a_job_fails_when_its_node_leaves_the_config(site):
    site.node("a").node("b").model("m", 0).job().apply()
    del site.cluster["nodes"][0]
    outcome = site.plan().one("conclude").outcome
    assert (outcome.state, outcome.message, outcome.at) == ("failed", "a has left cluster.yaml", NOON)


def test_a_removed_job_is_cancelled_and_then_its_records_are_forgotten(site):
    train = site.node("a").model("m", 0).job().apply().one("train")
    site.see("a", artifacts=(f"{train.run}.dataset",))
    assert not site.plan().made.forget
    site.jobs.clear()
    plan = site.plan()
    assert plan.one("conclude").outcome.state is JobState.CANCELLED
    assert plan.one("cancel", trainer=train.trainer, checkpoint=False).reason == "its job is no longer in the config"
    site.follow(plan.steps)
    assert site.plan().made.forget == (Forget("a", train.trainer), Forget("a", f"{train.run}.dataset"))


def test_a_changed_job_starts_once_its_earlier_run_is_stopped(site):
    site.node("a").model("m", 0).job().apply()
    plan = site.job(lora={"seed": 1}).plan()
    assert plan.orders(plan.one("cancel", reason="its job was changed"), plan.one("train"))


def test_a_suspended_job_resumes_from_its_newest_checkpoint_on_the_node_that_it_had(site):
    site.node("a").node("b").model("m", 0).job(node="b").apply()
    assert site.job(suspend=True).apply().one("cancel", checkpoint=True).reason == "it is suspended"
    reason = "it is suspended; it goes on from its checkpoint when that is taken out"
    assert site.plan().waits == [("job", "j", "suspended", reason, None)] and not site.plan().made.forget
    assert site.job().plan().one("train", node="b", turn=2, checkpoint=None).reason == "it is queued"
    site.see("b", artifacts=(f"{run_of(site)}.checkpoint1",))
    train = site.apply().one("train", checkpoint=f"{run_of(site)}.checkpoint1")
    assert train.reason == "resumes from its checkpoint"
    assert site.plan().made.forget == (Forget("b", f"{run_of(site)}.1"),)
    site.job(suspend=True).apply()
    hear(site, "b", [f"{run_of(site)}.checkpoint2"])
    assert site.job().plan().one("train").checkpoint == f"{run_of(site)}.checkpoint2"


def test_a_job_does_not_start_again_while_its_last_turn_may_be_writing_a_checkpoint(site):
    site.node("a").node("b").model("m", 0).job().apply()
    site.follow([site.job(suspend=True).plan().one("conclude")])
    plan = site.job().plan()
    assert actions(plan) == [("cancel", "a")] and plan.one("cancel").reason == "it is suspended"
    assert plan.waits == [("job", "j", "node_busy", "it is still stopping on a", None)]
    site.disconnect("a")
    assert site.plan().waits[0] == ("job", "j", "unreachable", "it last ran on a, which is unreachable", NOON + 120)
    site.wait(120)
    assert actions(site.plan()) == [("train", "b")]


def test_a_run_that_the_cluster_state_has_lost_keeps_its_attempt_turn_and_rank(site):
    site.node("a").model("m", 0).job(lora={"rank": 32}).apply()
    site.snapshot = replace(site.snapshot, cluster_state=replace(site.snapshot.cluster_state, runs={}))
    hear(site, "a", attempt=3, turn=4, state=Stage.DONE)
    outcome = site.plan().one("conclude", reason="it has finished").outcome
    assert (outcome.state, outcome.attempt, outcome.turn, outcome.rank, outcome.model) == ("done", 3, 4, 32, "m")


def test_a_result_is_copied_to_a_second_node_after_it_is_recorded_and_is_never_forgotten(site):
    site.node("a").model("m", 0).job().apply()
    hear(site, "a", [run_of(site)], state=Stage.DONE)
    assert site.plan().one("collect", node="a").reason == "keeps what it made in the state directory"
    plan = site.node("b", seen={"artifacts": ("other",)}).node("c").apply()
    collect = plan.one("collect", node="c", reason="keeps what it made on c too, and in the state directory")
    assert plan.orders(plan.one("conclude"), collect) and not site.plan().steps and not site.plan().made.forget


def test_vllm_is_started_ready_for_a_jobs_rank_and_loads_its_adapter_without_a_restart(site):
    start = site.node("a", A100).model("m").job(serve=True, lora={"rank": 32}).apply().one("start")
    assert (start.lora_rank, start.adapters) == (32, {})
    hear(site, "a", [run_of(site)], state=Stage.DONE)
    site.apply()
    plan = site.plan()
    assert plan.one("promote", node="a", job="j", run=run_of(site)).reason == "it answers as m:j"
    load = plan.one("load", model="m", replica=start.replica, reason="it is to serve j")
    assert load.adapters["j"].id == run_of(site) and not plan.all("stop")
    site.see_replica(start.replica, refused=Attempt(run_of(site), NOON, "it is damaged"))
    assert site.plan().waits == [("model", "m", "backoff", f"{start.replica}: it is damaged", NOON + 300)]
    site.wait(300)
    assert site.apply().one("load") and not site.plan().steps
    assert site.job(lora={"rank": 32}).plan().one("load", adapters={}).reason == "it is to serve no adapter"


def test_an_adapter_that_no_reachable_node_has_stays_loaded_and_new_replicas_go_without(site):
    site.node("a").node("b").node("gpu", A100, A100).model("m").job(serve=True, node="a").apply()
    finish(site)
    site.disconnect("a"), site.disconnect("b")
    plan = site.model("m", 2).plan()
    assert actions(plan) == [("start", "gpu")] and not plan.one("start").adapters
    assert plan.warnings == ("no reachable node has the adapter j, so new replicas go without it",)


def test_a_result_with_no_held_out_loss_does_not_pass_a_gate(site):
    site.node("a").model("m", 0).job(serve=True, gate={"data": "pairs.jsonl", "max_loss": 1}).apply()
    hear(site, "a", [run_of(site)], state=Stage.DONE)
    site.apply()
    reason = "it is not served: it reported no held-out loss, and gate.max_loss is 1"
    assert site.plan().waits == [("job", "j", "gated", reason, None)]


def test_a_job_with_a_vram_limit_shares_a_gpu_with_a_replica(site):
    plan = site.node("a", T4).model("m", gpu_memory_mib=9000).job(gpu_memory_mib=4000).plan()
    assert plan.one("train").gpus == plan.one("start").gpus


def test_an_adapter_is_loaded_into_a_replicas_first_part_after_its_others(site):
    site.node("a", A100).node("b", A100).model("m", nodes=2).job(serve=True).apply()
    hear(site, "a", [run_of(site)], state=Stage.DONE)
    site.apply()
    plan = site.plan()
    assert plan.orders(plan.one("load", node="b"), plan.one("load", node="a"))
    site.follow([plan.one("load", node="b")])
    assert site.plan().one("load").node == "a"


def test_an_adapter_is_not_loaded_into_a_replica_that_is_still_starting(site):
    start = site.node("a", A100).model("m").job(serve=True).apply().one("start")
    finish(site), site.see_replica(start.replica, state=State.STARTING, adapters={})
    assert not site.plan().steps


def test_a_job_waits_for_a_busy_node_only_if_enough_of_its_gpus_are_large_enough(site):
    site.node("a", A100, T4).model("m", 0).job(gpu_memory_mib=20000).apply()
    assert site.job("k", gpu_memory_mib=20000).plan().wait("k", "node_busy")
    site.see_gpu("a", 0, foreign_mib=50000)
    assert site.job("k", gpu_memory_mib=40000).plan().wait("k", "no_fit")


def test_what_a_failed_job_left_is_not_collected(site):
    site.node("a").node("b").model("m", 0).job(node="a").apply()
    hear(site, "a", [run_of(site)], state=Stage.FAILED)
    assert not site.apply().all("collect") and not site.plan().steps and entry(site).state is JobState.FAILED


@pytest.mark.parametrize(("recorded", "other"), ["ab", "ba"])
def test_a_trainer_on_another_node_than_its_runs_is_cancelled(site, recorded, other):
    site.node("a").node("b").model("m", 0).job(node=recorded).apply()
    site.apply()
    site.see(other, trainers=site.snapshot.node_named[recorded].trainers)
    assert site.plan().one("cancel").node == other
