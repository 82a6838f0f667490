from collections import Counter

import pytest
import yaml

from llmgw.model.gpus import gpu_class_of
from tests.support.offline import A100, H100, L40S, RTX3090, RTX6000, T4, V100


@pytest.mark.parametrize(
    "name, mib, expected",
    [
        ("Quadro RTX 6000", 24576, "6000-24g"),
        ("NVIDIA RTX 6000 Ada Generation", 49140, "6000-48g"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", 97887, "6000-96g"),
        ("NVIDIA RTX A6000", 49140, "a6000-48g"),
        ("NVIDIA RTX A2000 12GB", 12282, "a2000-12g"),
        ("NVIDIA A100-SXM4-80GB", 81920, "a100-80g"),
        ("NVIDIA A100 80GB PCIe", 81920, "a100-80g"),
        ("A100-PCIE-40GB", 40536, "a100-40g"),
        ("NVIDIA A800-SXM4-80GB", 81920, "a800-80g"),
        ("NVIDIA A10G", 23028, "a10g-22g"),
        ("NVIDIA A40", 46068, "a40-45g"),
        ("NVIDIA H100 80GB HBM3", 81559, "h100-80g"),
        ("NVIDIA H100 NVL", 95830, "h100-94g"),
        ("NVIDIA H200", 143771, "h200-140g"),
        ("NVIDIA GH200 480GB", 97871, "gh200-96g"),
        ("NVIDIA B200", 183359, "b200-179g"),
        ("NVIDIA GB10", 122570, "gb10-120g"),
        ("NVIDIA L4", 23034, "l4-22g"),
        ("NVIDIA L40S", 46068, "l40s-45g"),
        ("Tesla T4", 15360, "t4-15g"),
        ("Tesla V100-SXM2-32GB", 32768, "v100-32g"),
        ("Tesla V100S-PCIE-32GB", 32768, "v100s-32g"),
        ("Tesla P100-PCIE-16GB", 16384, "p100-16g"),
        ("Tesla K80", 11441, "k80-11g"),
        ("NVIDIA GeForce RTX 3090", 24576, "3090-24g"),
        ("NVIDIA GeForce RTX 4070 Ti SUPER", 16376, "4070-16g"),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", 16376, "4090-16g"),
        ("GeForce GTX 1080 Ti", 11264, "1080-11g"),
        ("GRID RTX6000-24Q", 24576, "6000-24g"),
        ("NVIDIA TITAN RTX", 24576, "titan-24g"),
        ("NVIDIA TITAN Xp", 12288, "titanxp-12g"),
        ("", 8192, "gpu-8g"),
    ],
)
def test_a_class_is_the_model_token_and_the_rounded_gib(name, mib, expected):
    assert gpu_class_of(name, mib) == expected


def places(plan):
    return {step.model: step.node for step in plan.all("start")}


def test_a_need_is_named_after_the_class_that_met_it_and_keeps_its_own_source(site):
    profiles = [
        {"name": "fp8", "priority": 1, "gpu": {"min_compute_capability": 8.9}, "source": "/fp8"},
        {"name": "any"},
    ]
    starts = site.node("a", A100).node("b", L40S).model("m", 2, profiles=profiles).plan().all("start")
    assert {(s.profile, s.source) for s in starts} == {("fp8@l40s-45g", "/fp8"), ("any@a100-80g", "/models/m")}


def test_it_is_the_gpu_itself_that_must_meet_the_need(site):
    site.node("a", RTX6000, RTX3090, ("Odd 6000", 24576, None), ("Quadro RTX 6000", 24576, "8.6"))
    starts = site.model("m", 4, gpu={"min_compute_capability": 8.0}).plan().all("start")
    assert sorted(step.gpus for step in starts) == [(1,), (3,)]


def test_several_gpus_are_of_one_class(site):
    assert site.node("a", A100, H100, T4, H100).model("m", gpus_per_node=2).plan().one("start").gpus == (1, 3)


def test_shares_fit_around_foreign_and_reserved_memory_to_the_last_mib(site):
    site.node("a", A100, gpus={"reserve_mib": 1920}).see_gpu("a", 0, foreign_mib=20000)
    assert len(site.model("m", 4, gpu_memory_mib=20000).plan().steps) == 3
    site.see_gpu("a", 0, foreign_mib=20001)
    assert len(site.plan().steps) == 2


@pytest.mark.parametrize("foreign, whole", [(1024, True), (1025, False)])
def test_a_gpu_is_whole_up_to_1024_foreign_mib(site, foreign, whole):
    site.node("a", A100).see_gpu("a", 0, foreign_mib=foreign)
    assert bool(site.model("m").plan().steps) == whole


def test_selectors_cordons_drains_and_excluded_gpus_are_kept_off(site):
    room = {"labels": {"room": "b12"}}
    site.node("elsewhere", A100).node("cordoned", A100, state="cordoned", **room).node(
        "drained", A100, state="drained", **room
    )
    site.node("a", A100, A100, A100, gpus={"exclude": ["GPU-a-0", 2]}, **room)
    start = site.model("m", 9, selector={"room": "b12"}).plan().one("start")
    assert (start.node, start.gpus) == ("a", (1,))


def test_cpu_replicas_spread_by_load_and_prefer_nodes_without_gpus(site):
    site.node("gpu", A100).node("plain")
    assert site.model("m", gpu=None).plan().one("start").node == "plain"
    assert Counter(step.node for step in site.model("m", 4, gpu=None).plan().steps) == {"gpu": 2, "plain": 2}


def test_a_replica_across_nodes_has_one_class_or_waits_whole(site):
    site.node("a", H100).node("b", A100).model("m", nodes=2)
    plan = site.plan()
    assert not plan.steps and "on each of 2 nodes: 2 nodes have room for a part" in plan.wait("m", "no_fit").reason
    assert [(s.node, s.rank) for s in site.node("c", H100).plan().steps] == [("a", 0), ("c", 1)]


def test_when_gpus_are_short_the_higher_model_wins(site):
    assert places(site.node("a", A100).model("big", 2, gpu_memory_mib=100).model("urgent", priority=1).plan()) == {
        "urgent": "a"
    }


def test_among_equals_every_model_gets_a_replica_before_one_gets_a_spare(site):
    assert set(places(site.node("a", A100, A100).model("m", 2).model("n", 2).plan())) == {"m", "n"}


def test_a_higher_model_leaves_the_gpu_that_only_a_lower_one_can_use(site):
    site.node("a", T4, labels={"disk": "big"}).node("b", H100).model("high", priority=1).model(
        "low", selector={"disk": "big"}
    )
    assert places(site.plan()) == {"high": "b", "low": "a"}


def test_a_preferred_profile_gives_way_where_it_would_cost_a_placement(site):
    profiles = [{"name": "big", "priority": 1, "gpu_class": "h100-80g"}, {"name": "small", "gpu_class": "t4-15g"}]
    site.node("a", T4).node("b", H100).model("flexible", priority=1, profiles=profiles)
    assert places(site.plan()) == {"flexible": "b"}
    assert places(site.model("needy", gpu_class="h100-80g").plan()) == {"flexible": "a", "needy": "b"}


def test_replicas_go_to_distinct_nodes_unless_that_costs_a_placement(site):
    site.node("a", A100, A100).node("b", A100, A100).model("m", 2, priority=1)
    assert {step.node for step in site.plan().steps} == {"a", "b"}
    assert len(site.model("wide", gpus_per_node=2).plan().steps) == 3


def test_on_one_node_replicas_go_to_distinct_gpus(site):
    assert {step.gpus for step in site.node("a", A100, A100).model("m", 2, gpu_memory_mib=9000).plan().steps} == {
        (0,),
        (1,),
    }


def test_a_tight_packing_still_spreads_what_it_can(site):
    for name in "abc":
        site.node(name, A100, A100)
    plan = site.model("m", 2, priority=1).model("n", 2, priority=1).model("wide", gpus_per_node=2).plan()
    assert len({(step.model, step.node) for step in plan.steps}) == 5


def test_a_node_that_holds_the_weights_is_preferred(site):
    site.node("a", A100).node("b", A100, seen={"weights": ("hf://org/m",)}).node("c", A100)
    assert site.model("m", source="hf://org/m").plan().one("start").node == "b"


def test_a_healthy_replica_is_never_moved_for_tidiness(site):
    site.node("a", H100).model("m", 1).apply()
    plan = site.node("b", T4).model("big", gpu_class="h100-80g").plan()
    assert not plan.steps and plan.wait("big", "no_fit")


def test_displacement_is_a_step_and_the_preempted_moves_first_if_it_can(site):
    site.node("a", H100).model("low").apply()
    plan = site.node("b", T4).model("high", priority=1, gpu_class="h100-80g").plan()
    stop = plan.one("stop")
    assert "preempted by high" in stop.reason and not plan.warnings
    assert plan.orders(plan.one("start", model="low"), stop) and plan.orders(stop, plan.one("start", model="high"))


def test_the_lowest_and_fewest_are_preempted_and_only_when_nothing_is_free(site):
    site.node("a", A100).model("lowest", priority=-1, gpu_memory_mib=30000).model("low", gpu_memory_mib=30000).apply()
    assert not site.model("high", priority=1, gpu_memory_mib=20000).plan().all("stop")
    plan = site.model("high", priority=1, gpu_memory_mib=40000).plan()
    assert plan.one("stop").model == "lowest" and "lowest will be down" in plan.warnings[0]
    assert not site.model("high", priority=-1, gpu_memory_mib=40000).plan().steps


def test_a_start_waits_for_the_stop_that_frees_its_gpu(site):
    site.node("a", A100).model("old").apply()
    del site.models["old"]
    plan = site.model("new").plan()
    assert plan.orders(plan.one("stop"), plan.one("start"))


def test_any_count_within_a_range_is_in_sync(site):
    site.node("a", *[T4] * 4).model("m", 3).apply()
    assert not site.model("m", {"min": 0, "max": 4}).plan().steps
    assert len(site.model("m", {"min": 0, "max": 1}).plan().all("stop")) == 2


def test_no_fit_counts_the_causes_and_names_the_nearest_miss(site):
    site.node("cuda02", H100).model("llama").apply()
    site.node("s1", T4).node("s2", T4).node("s3", RTX3090).node("cpu").node("off", H100, state="cordoned")
    assert site.model("big", gpu={"min_memory_gb": 80}).plan().wait("big", "no_fit").reason == (
        "needs 1 whole GPU with at least 80 GB: 3 nodes have smaller GPUs, 1 node has no GPU, 1 node is full, "
        "1 node is cordoned; nearest is cuda02, whose GPU 0 is taken by llama"
    )


def test_a_driver_too_old_for_the_engine_is_kept_off_and_explained(site):
    site.node("old", H100, seen={"cuda": "12.4"}).model("m")
    assert "the driver runs CUDA 12.4 and vllm 0.33.0 needs 13.0" in site.plan().wait("m", "no_fit").reason
    assert site.model("m", version="0.19.1").plan().one("start")
    site.declared("old")["engines"] = {"vllm": {"command": ["vllm"]}}
    assert site.model("m").plan().one("start")


@pytest.mark.parametrize("gpu, cuda", [(H100, "12.4"), (V100, "13.0")])
def test_the_line_that_the_plan_gives_for_an_old_driver_or_gpu_works(site, gpu, cuda):
    site.node("old", gpu, seen={"cuda": cuda}).model("m")
    line = site.plan().wait("m", "no_fit").reason.split("`")[1]
    site.declared("old").update(yaml.safe_load(line))
    assert site.plan().one("start")


def test_a_gpu_that_no_build_has_code_for_is_kept_off(site):
    site.node("old", ("Tesla P100-PCIE-16GB", 16384, "6.0"), seen={"cuda": "12.4"}).model("m", version="0.19.1")
    assert "no code for compute capability 6.0: set engines.vllm.command" in site.plan().wait("m", "no_fit").reason
    assert site.model("m", engine="llamacpp").plan().one("start")


def test_a_start_on_two_gpus_waits_for_the_stops_on_both(site):
    site.node("a", A100, A100).model("old", 2).apply()
    del site.models["old"]
    assert site.model("new", gpus_per_node=2).plan().one("start").after == (1, 2)


def test_a_start_that_fits_beside_a_stopping_replica_does_not_wait_for_it(site):
    site.node("a", T4).model("old", gpu_memory_mib=7680).apply()
    del site.models["old"]
    assert site.model("new", gpu_memory_mib=7680).plan().one("start").after == ()
    assert site.model("new", gpu_memory_mib=7681).plan().one("start").after == (1,)


def test_replica_ids_and_digests_are_those_of_earlier_releases(site):
    starts = site.node("a", A100).model("m", 2, gpu_memory_mib=9000).plan().steps
    assert [(step.replica, step.digest, step.definition) for step in starts] == [
        ("m-f9d81a", "848ca058c6a0f0a5", "7be3748da785b0bf"),
        ("m-dab8b4", "848ca058c6a0f0a5", "7be3748da785b0bf"),
    ]


def test_a_new_replica_keeps_away_from_its_models_running_replicas(site):
    site.node("a", A100).node("b", A100).model("m", gpu_memory_mib=9000).apply()
    assert site.model("m", 2, gpu_memory_mib=9000).plan().one("start").node == "b"


@pytest.mark.parametrize("source", ["/models/m", "hf://org/m"])
def test_a_wide_replica_with_a_vram_limit_takes_the_fullest_gpus_that_fit(site, source):
    site.node("a", A100, A100).node("b", A100, A100, A100, seen={"weights": ("hf://org/m",)})
    site.see_gpu("b", 1, foreign_mib=30000), site.see_gpu("b", 2, foreign_mib=40000)
    start = site.model("m", gpus_per_node=2, gpu_memory_mib=9000, source=source).plan().one("start")
    assert (start.node, start.gpus) == ("b", (1, 2))


def test_a_partly_used_gpu_near_the_weights_is_preferred_to_a_tighter_fit(site):
    for number in range(30):
        site.node(f"a{number}", A100).see_gpu(f"a{number}", 0, foreign_mib=60000)
    site.node("b", A100, seen={"weights": ("hf://org/m",)}).see_gpu("b", 0, foreign_mib=9000)
    assert site.model("m", source="hf://org/m", gpu_memory_mib=9000).plan().one("start").node == "b"


@pytest.mark.parametrize("gpu", [{}, None])
def test_replicas_spread_over_the_nodes_with_the_weights_however_many_there_are(site, gpu):
    for number in range(30):
        site.node(f"a{number}", T4, T4).node(f"b{number}", T4, T4, seen={"weights": ("hf://org/m",)})
    nodes = {step.node for step in site.model("m", 30, source="hf://org/m", gpu=gpu).plan().steps}
    assert nodes == {f"b{number}" for number in range(30)}


def test_the_preempted_replica_is_the_one_that_frees_the_least(site):
    site.node("a", A100).node("b", A100).model("large", gpu_memory_mib=60000).model(
        "small", gpu_memory_mib=50000
    ).apply()
    assert site.model("high", priority=1).plan().one("stop").model == "small"


def test_a_wide_replica_preempts_on_several_gpus_and_lists_them_in_order(site):
    site.node("a", A100, A100).model("low", priority=-1).model("mid").apply()
    plan = site.model("high", priority=1, gpus_per_node=2).plan()
    assert (plan.one("start").gpus, plan.one("start").after) == ((0, 1), (1, 2))


def test_a_higher_model_is_not_given_up_to_place_more_replicas_of_a_lower_one(site):
    site.node("a", A100, A100).model("high", priority=1, gpus_per_node=2).model("low", 2)
    assert places(site.plan()) == {"high": "a"}


def test_a_node_with_the_weights_must_still_match_the_selector_of_a_model_on_the_cpu(site):
    site.node("a", seen={"weights": ("hf://org/m",)}).node("b", labels={"room": "x"})
    assert site.model("m", gpu=None, source="hf://org/m", selector={"room": "x"}).plan().one("start").node == "b"


def test_requests_of_different_shapes_each_preempt_where_they_fit(site):
    site.node("a", T4).node("b", A100).model("low", 2).apply()
    site.model("small", priority=1, gpu_class="t4-15g").model("large", priority=1, gpu_class="a100-80g")
    assert places(site.plan()) == {"small": "a", "large": "b"}


def test_one_replica_of_a_higher_model_outweighs_any_number_of_a_lower_in_a_tight_packing(site):
    site.node("a", A100, A100).node("b", A100, A100).model("top", 2, priority=2)
    site.model("wide", priority=1, gpus_per_node=2).model("low", 2)
    assert sorted(step.model for step in site.plan().steps) == ["top", "top", "wide"]


def test_a_tighter_packing_is_preferred_to_a_preemption(site):
    site.node("c", A100, A100).model("low", 2).apply()
    site.node("a", A100, A100).node("b", A100, A100).model("top", 2, priority=2)
    assert not site.model("wide", priority=1, gpus_per_node=2).plan().all("stop")


def test_each_preemption_takes_the_lowest_priority_that_is_left_on_any_node(site):
    site.node("a", T4, T4, labels={"is": "a"}).node("b", T4, labels={"is": "b"})
    site.model("low", 1, 1, {"is": "a"}).model("high", 1, 9, {"is": "a"}).model("middle", 1, 2, {"is": "b"}).apply()
    steps = site.model("new", 2, priority=10).plan()
    assert {stop.model for stop in steps.all("stop")} == {"low", "middle"}


def test_room_that_one_preemption_leaves_over_makes_the_next_cheaper(site):
    site.node("a", T4).model("big", 1, 1, gpu_memory_mib=8000).model("small", 1, 2, gpu_memory_mib=3000)
    site.model("kept", 1, 8, gpu_memory_mib=4000).apply()
    steps = site.model("first", 1, 9, gpu_memory_mib=5000).model("second", 1, 5, gpu_memory_mib=6000).plan()
    assert {stop.model for stop in steps.all("stop")} == {"big", "small"} and len(steps.all("start")) == 2


def test_replicas_that_preempt_can_each_take_a_victim_from_a_node_that_was_passed_over(site):
    site.node("a", A100, A100).node("b", A100, A100).model("low", 4).apply()
    plan = site.model("wide", 2, priority=1, tp=2, nodes=2).plan()
    assert len(plan.all("stop", model="low")) == 4 and not plan.wait("wide", "no_fit")
