import random
from dataclasses import replace

from llmgw.gateway.plan_worker import refusals
from llmgw.model.gateway import Demand
from llmgw.model.snapshot import ready_counts
from llmgw.planner.mass_stop import mass_stop
from llmgw.planner.plan import plan
from llmgw.planner.predict import predict
from tests.support.generate import random_job_edit, random_site
from tests.support.offline import A100, NOON

ASLEEP = {"min": 0, "max": 4}


def ask(site, **demands):
    """Each model's is a dict, or a list of them from several gateways."""
    now, record = site.snapshot.taken_at, site.snapshot.cluster_state
    lists = {name: said if isinstance(said, list) else [said] for name, said in demands.items()}
    fresh = {name: tuple(Demand(now, **one) for one in said) for name, said in lists.items()}
    site.snapshot = replace(site.snapshot, cluster_state=replace(record, demand={**record.demand, **fresh}))
    return site


def busy(peak=1, **fields):
    return {"peak": peak, "busy": True, **fields}


def running(site):
    return sorted(replica.model for _, replica in site.replicas())


def test_with_no_demand_known_any_count_in_the_range_is_in_sync(site):
    site.node("a", A100, A100).model("m", 2).apply()
    assert not site.model("m", ASLEEP).plan().steps


def test_a_request_for_a_model_that_scales_to_zero_waits_for_an_unreachable_replica_to_be_replaced(site):
    ask(site.node("a", A100).node("b", A100).model("m", ASLEEP), m=busy()).apply()
    site.disconnect(next(node.name for node in site.snapshot.nodes if node.replicas))
    assert refusals(site.desired(), site.snapshot, ["m"], has_controller=True) == {"m": None}
    assert "does not answer" in refusals(site.desired(), site.snapshot, ["m"], has_controller=False)["m"][1]


def test_gateways_demand_adds_up_and_a_silent_ones_wears_off(site):
    ask(site.node("a", *[A100] * 8).model("m", ASLEEP), m=[busy(9), busy(9)]).apply()
    assert running(site) == ["m"] * 3
    site.wait(300)
    site.apply()
    assert running(site) == ["m"] * 2
    site.wait(400)
    site.apply()
    assert running(site) == []


def test_the_least_recently_used_idle_model_makes_room_and_is_not_started_again(site):
    site.node("a", A100, A100).model("old", ASLEEP, priority=5).model("recent", ASLEEP).model("new", ASLEEP)
    ask(site, old=busy(), recent=busy()).apply()
    ask(
        site,
        old={"peak": 1, "used_at": NOON - 9},
        recent={"peak": 1, "used_at": NOON - 8},
        new=busy(starved_since=NOON),
    )
    made = site.apply()
    assert made.one("stop").model == "old" and not made.warnings
    assert running(site) == ["new", "recent"] and not site.plan().steps and not site.plan().waiting


def test_the_replicas_of_a_models_min_never_give_way(site):
    ask(site.node("a", A100).model("m", {"min": 1, "max": 2}).model("n", ASLEEP), m={}).apply()
    assert not ask(site, n=busy(starved_since=NOON)).plan().steps and site.plan().wait("n", "no_fit")


def test_busy_models_take_turns_and_the_one_that_gave_way_does_not_take_the_gpu_back(site):
    ask(site.node("a", A100).model("m", ASLEEP).model("n", ASLEEP), m=busy()).apply()
    assert ask(site, n=busy(starved_since=NOON)).plan().wait("n", "turn").until == NOON + 60
    site.wait(60)
    stop = ask(site, m=busy(), n=busy(starved_since=NOON)).plan().one("stop")
    assert "it has had its turn" in stop.reason
    site.follow([stop])
    assert ask(site, m=busy(starved_since=NOON + 60)).apply().one("start").model == "n" and not site.plan().steps


def test_a_turn_goes_only_to_the_model_that_waits_for_it(site):
    site.node("a", A100, A100).model("m", ASLEEP).model("n", ASLEEP).model("nowhere", ASLEEP, gpu_class="t4-15g")
    ask(site, m=busy(), n=busy()).apply()
    site.wait(600)
    assert not ask(site, m=busy(peak=100), n=busy(peak=100), nowhere=busy(starved_since=NOON)).plan().steps


def test_a_rollout_takes_no_turn_since_the_model_that_gave_way_would_get_the_room_first(site):
    site.node("a", A100, A100).node("b", A100).model("m", ASLEEP).model("nowhere", ASLEEP, gpu_class="t4-15g")
    ask(site.model("fixed"), m=busy(peak=16)).apply()
    site.wait(60)
    made = ask(site.model("fixed", gpus_per_node=2), m=busy(peak=16), nowhere=busy(starved_since=NOON)).plan()
    assert not made.all("stop", model="m")


def test_idle_stops_are_never_a_mass_stop(site):
    ask(site.node("a", A100, A100).model("m", ASLEEP).model("n", ASLEEP), m=busy(), n=busy()).apply()
    assert len(ask(site, m={}, n={}).plan().all("stop")) == 2 and not mass_stop(site.desired(), site.snapshot)


def test_under_any_demand_plans_settle_and_give_each_model_a_count_in_its_range():
    for seed in range(150):
        rng = random.Random(seed)
        desired, snapshot = random_site(rng)
        models = tuple(replace(model, min_replicas=rng.randint(0, 1), max_replicas=3) for model in desired.models)
        desired = random_job_edit(rng, replace(desired, models=models))
        for _ in range(4):
            now = snapshot.taken_at + 61
            said = (
                (rng.choice([0, 1, 20]), rng.random() < 0.5, now - rng.random(), rng.choice([None, now - 60]))
                for _ in models
            )
            demand = {model.name: (Demand(now, *one),) for model, one in zip(models, said, strict=True)}
            snapshot = replace(snapshot, taken_at=now, cluster_state=replace(snapshot.cluster_state, demand=demand))
            for _ in range(8):
                snapshot = predict(desired, snapshot, made := plan(desired, snapshot))
            short, ready = {wait.name for wait in made.waiting}, ready_counts(snapshot)
            assert not made.steps, seed
            assert all(m.name in short or m.min_replicas <= ready[m.name] <= 3 for m in models), seed


def test_a_replica_that_has_had_its_turn_gives_way_only_to_its_own_priority_or_a_higher(site):
    site.node("a", A100).model("m", ASLEEP, priority=1).model("n", ASLEEP, priority=1, gpus_per_node=2).model("low")
    ask(site, m=busy(), n=busy(starved_since=NOON)).apply()
    site.wait(60)
    assert not ask(site, m=busy(), n=busy(starved_since=NOON)).model("low", priority=0).plan().steps
    assert site.model("low", priority=1).plan().one("stop").model == "m"
