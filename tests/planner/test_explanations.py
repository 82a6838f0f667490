"""What a plan tells the operator: why a step is taken, why something waits, and what to beware of."""

from dataclasses import replace

import pytest

from llmgw.model.desired import Conflict
from llmgw.model.snapshot import ClusterState, Request, State
from llmgw.planner.plan import plan
from llmgw.planner.state.drivers import usable_gpus
from tests.planner.test_on_demand import ASLEEP, ask, busy
from tests.support.offline import A100, H100, NOON, T4


def why(site):
    return site.plan().wait("m", "no_fit").reason


@pytest.mark.parametrize(
    "asks, reason",
    [
        (
            {"gpus_per_node": 4},
            "needs 4 whole GPUs: 1 node has too few such GPUs; nearest is a, with 2 t4-15g GPUs of compute "
            "capability 7.5",
        ),
        (
            {"gpu_memory_mib": 20000},
            "needs 20000 MiB on one GPU: 1 node has smaller GPUs; nearest is a, with 2 t4-15g GPUs of compute "
            "capability 7.5",
        ),
        (
            {"gpu": {"min_memory_gb": 12, "min_compute_capability": 8.0}, "gpu_memory_mib": 2000, "gpus_per_node": 2},
            "needs 2000 MiB on each of 2 GPUs with at least 12 GB and compute capability 8.0: 1 node has older GPUs; "
            "nearest is a, with 2 t4-15g GPUs of compute capability 7.5",
        ),
        ({"selector": {"room": "x"}}, "needs 1 whole GPU where room=x: 1 node does not match the node_selector"),
    ],
)
def test_no_fit_says_what_is_needed_and_what_the_node_lacks(site, asks, reason):
    assert why(site.node("a", T4, T4).model("m", **asks)) == reason


def test_no_fit_names_a_gpu_that_is_excluded_or_faulty(site):
    site.node("a", T4, gpus={"exclude": [0]}).model("m")
    cause = "1 node has GPUs that are excluded or faulty; nearest is a, whose GPU 0 cannot be used: it is excluded"
    assert why(site) == f"needs 1 whole GPU: {cause}"
    site.see_gpu("a", 0, error="Xid 79")
    assert why(site).endswith("cannot be used: Xid 79")


def test_no_fit_names_what_fills_the_roomiest_gpu(site):
    site.node("a", T4, gpus={"reserve_mib": 360}).node("b", T4, gpus={"reserve_mib": 360})
    site.see_gpu("a", 0, foreign_mib=9000), site.see_gpu("b", 0, foreign_mib=7000, foreign_processes=("blender",))
    assert why(site.model("m", gpu_memory_mib=9000)) == (
        "needs 9000 MiB on one GPU: 2 nodes are full; nearest is b, whose GPU 0 has 7000 MiB used by blender and "
        "has 360 MiB reserved, which leaves 8000 MiB"
    )


def test_no_fit_does_not_say_that_a_node_never_seen_has_no_gpu(site):
    site.node("cpu", state="cordoned").model("m").cluster["nodes"].append({"name": "unseen"})
    assert why(site) == "needs 1 whole GPU: 1 node has no GPU, 1 node is unreachable"


def test_of_two_closed_nodes_the_nearest_has_the_larger_gpu(site):
    site.node("a", T4, state="cordoned").node("b", A100, state="drained").model("m")
    assert why(site).endswith("nearest is b, which is drained")


def test_no_fit_counts_the_replicas_and_explains_each_profile(site):
    assert why(site.node("a", T4).model("m", 3)).startswith("no room for 2 of its 3 replicas: each needs 1 whole GPU")
    site.model("m", profiles=[{"name": "p", "gpu_class": "a100-80g"}, {"name": "q", "gpu_class": "h100-80g"}])
    assert [part.partition(":")[0] for part in why(site).split(". ")] == [
        "Profile p needs 1 whole a100-80g GPU",
        "Profile q needs 1 whole h100-80g GPU",
    ]


def test_a_version_that_fits_nowhere_is_explained_while_the_old_one_serves(site):
    site.node("a", T4).model("m").apply()
    reason = why(site.model("m", gpus_per_node=2))
    assert reason.startswith("needs 2 whole GPUs") and reason.endswith("; what runs now goes on serving")


def reasons(site):
    return {step.reason for step in site.apply().steps}


def test_a_step_that_changes_the_count_says_how_many_run_and_are_wanted(site):
    assert reasons(site.node("a", *[T4] * 4).model("m")) == {"1 replica wanted, none running"}
    assert reasons(site.model("m", 3)) == {"3 replicas wanted, 1 running"}
    assert reasons(site.model("m", 2)) == {"3 run, and 2 are wanted"}
    assert reasons(ask(site.model("m", ASLEEP), m=busy(24))) == {"requests ask for 3 replicas, 2 running"}
    assert reasons(ask(site, m=busy(1))) == {"3 run, and 1 is wanted by the requests of the last 10m"}
    assert reasons(site.model("m", {"min": 2, "max": 4})) == {"2 replicas wanted, 1 running"}
    assert reasons(ask(site.model("m", {"min": 0, "max": 1}), m=busy(24))) == {"2 run, and 1 is wanted"}
    site.models.clear()
    assert reasons(site) == {"m is no longer in the catalog"}


def test_a_replacement_names_the_replica_that_it_replaces_and_why(site):
    old = site.node("a", T4, T4, labels={"room": "x"}).model("m").apply().one("start").replica
    site.node("b", T4, labels={"room": "y"}).model("m", selector={"room": "y"})
    assert site.plan().one("start").reason == f"replaces {old}: a no longer matches its node_selector"
    assert (
        site.model("m", args=["-x"]).plan().one("start").reason
        == f"replaces {old}: its launch settings or pins changed"
    )
    site.model("m").see_replica(old, state=State.DRAINING)
    assert reasons(site) == {"its stop has begun", f"replaces {old}: its stop has begun"}


def test_a_preemption_is_explained_on_both_models_steps(site):
    low = site.node("a", H100).model("low").apply().one("start").replica
    made = site.node("b", T4).model("high", priority=1, gpu_class="h100-80g").plan()
    assert made.one("start", model="low").reason == f"replaces {low}, which is preempted"
    assert made.one("stop", room_for=made.one("start", model="high").replica).reason == (
        "preempted by high (priority 1 over 0)"
    )


def test_a_starting_replica_is_waited_for_with_its_message(site):
    id = site.node("a", T4).model("m").apply().one("start").replica
    site.see_replica(id, state=State.STARTING, message="loading")
    assert site.plan().waits == [("model", "m", "starting", f"{id} is starting on a (loading)", None)]


def test_a_failure_is_named_in_the_backoff_and_in_the_next_try(site):
    id = site.node("a", T4).model("m").apply().one("start").replica
    site.fail(id)
    failure = f"{id} failed on a (it exited)"
    assert site.plan().waits == [("model", "m", "backoff", f"{failure}; 1 failure in a row", NOON + 10)]
    site.wait(10)
    assert site.plan().one("start", attempt=2, crashes=1).reason == f"tries again: {failure}"


def test_an_unreachable_node_says_when_its_replicas_are_replaced(site):
    site.node("a", T4).model("m").apply()
    site.disconnect("a")
    reason = "it does not answer; what ran there (1 replica) is replaced at 2026-06-01 12:02:00 UTC"
    assert site.plan().waits == [("node", "a", "unreachable", reason, NOON + 120)]
    site.see("a", error="no route")
    lost = ("node", "a", "unreachable", "no route; last seen at 2026-06-01 12:00:00 UTC", None)
    for seconds in 120, 1:
        site.wait(seconds)
        assert site.plan().waits[-1] == lost


def test_gpus_that_cannot_be_used_are_warned_of_unless_they_are_excluded(site):
    site.node("a", T4, T4, gpus={"exclude": ["GPU-a-1", 7]}).node("b", seen={"driver_error": "no driver"})
    site.see_gpu("a", 0, error="Xid 79"), site.see_gpu("a", 1, error="Xid 79")
    assert site.plan().warnings == (
        "a has no GPU 7, so gpus.exclude protects nothing with it",
        "GPU 0 of a is not used: Xid 79",
        "b shows no GPUs: no driver",
    )


def test_a_pause_a_drain_and_another_clusters_snapshot_are_warned_of(site):
    state = ClusterState(pause=Request(NOON, "ann", "repairs"), drains={"a": Request(NOON, "bob")})
    site.node("a").snapshot = replace(site.snapshot, cluster="other", cluster_state=state)
    other, *requests = site.plan().warnings
    assert other.startswith('the snapshot is of the cluster "other", and the config names "test"')
    assert requests == [
        "the controller is paused by ann since 2026-06-01 12:00:00 UTC (repairs); `llmgw resume` ends that",
        "a is drained by bob since 2026-06-01 12:00:00 UTC; `llmgw node undrain a` ends that",
    ]


def test_replicas_that_the_config_no_longer_reaches_are_warned_of(site):
    id = site.node("a", T4).model("m").apply().one("start").replica
    site.node("b", seen={"strays": ("bob",)}).node("idle").cluster["nodes"] = [{"name": "b"}]
    stray, removed = site.plan().warnings
    assert stray.startswith("this cluster also runs on b as user bob")
    assert removed.startswith(f"a is not in cluster.yaml, but was last seen running {id};")


def test_an_engine_that_needs_a_gpu_is_warned_of_on_the_cpu_unless_the_node_has_its_own(site):
    [warning] = site.node("a").model("m", gpu=None).plan().warnings
    assert warning.startswith("m will fail: the vllm that llmgw installs needs a GPU")
    assert not site.model("m", gpu=None, engine="llamacpp").plan().warnings
    site.declared("a")["engines"] = {"vllm": {"command": ["vllm"]}}
    assert not site.model("m", gpu=None).plan().warnings


@pytest.mark.parametrize(
    "limit, needed, conflict, warning",
    [
        (100, None, None, "its VRAM limit is 100 MiB, and CUDA alone takes more"),
        (9000, 9000, None, None),
        (9000, 9001, None, "it needs about that of each GPU, and its VRAM limit is 9000 MiB; raise gpu_memory_mib"),
        (9000, 9001, "gpu_memory_mib", None),
        (None, 15360, None, None),
        (None, 15361, "args", "it needs about that of each GPU, and it is given t4-15g GPUs; raise min_memory_gb"),
    ],
)
def test_a_start_with_less_vram_than_the_estimate_is_warned_of_once(site, limit, needed, conflict, warning):
    desired = site.node("a", T4).model("m", gpu_memory_mib=limit).desired()
    [model] = desired.models
    conflicts = (Conflict(conflict, "the config warns", fatal=False),) if conflict else ()
    profile = replace(model.profiles[0], estimate=needed and (needed, "that"), conflicts=conflicts)
    warnings = plan(replace(desired, models=(replace(model, profiles=(profile,)),)), site.snapshot).warnings
    assert [each.startswith(f"m may not fit: {warning}") for each in warnings] == [True] * bool(warning)


def test_a_profile_can_use_the_gpus_that_are_sound_new_and_large_enough_after_the_reserve(site):
    site.node("a", A100, A100, A100, H100, T4, seen={"cuda": "13.0"}, gpus={"exclude": [1], "reserve_mib": 1920})
    site.see_gpu("a", 0, foreign_mib=50000), site.see_gpu("a", 2, error="Xid 79")

    def usable(**asks):
        desired = site.model("m", **asks).desired()
        return [gpu.index for gpu in usable_gpus(desired.models[0].profiles[0], *desired.nodes, *site.snapshot.nodes)]

    assert (usable(), usable(gpu=None), usable(gpu={"min_memory_gb": 40})) == ([0, 3, 4], [], [0, 3])
    assert (usable(gpu_memory_mib=80000), usable(gpu_memory_mib=80001)) == ([0], [])
    assert usable(gpu={"min_compute_capability": 9.0}) == [3]
    site.see("a", cuda="12.4")
    assert not usable()


def test_a_replica_across_nodes_says_that_it_is_stopped_for_a_lost_node(site):
    site.node("a", T4).node("b", T4).model("m", nodes=2).apply()
    site.disconnect("b"), site.wait(120)
    assert site.plan().one("stop").reason == "another of its nodes is lost"
    assert why(site).startswith("needs 1 whole GPU on each of 2 nodes: ")


def test_a_gpu_that_only_other_processes_fill_says_so(site):
    site.node("a", T4).model("m").see_gpu("a", 0, foreign_mib=15360)
    assert why(site).endswith("whose GPU 0 has 15360 MiB used by other processes")


def test_a_gpu_too_old_for_what_a_profile_asks_says_what_to_do(site):
    desired = site.node("a", T4, seen={"cuda": "13.0"}).model("m").desired()
    [model] = desired.models
    model = replace(model, profiles=(replace(model.profiles[0], oldest_gpu=(8.0, "bfloat16")),))
    assert plan(replace(desired, models=(model,)), site.snapshot).waiting[0].reason == (
        "needs 1 whole GPU: 1 node has a driver or GPUs too old for the engine; nearest is a, where bfloat16 needs "
        "compute capability 8.0, and the GPU has 7.5: add a profile that does without it"
    )
