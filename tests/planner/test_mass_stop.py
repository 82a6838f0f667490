from dataclasses import replace

import pytest

from llmgw.model.digest import revision
from llmgw.model.settings import config_settings
from llmgw.model.snapshot import ClusterState, Request, Revision
from llmgw.planner.mass_stop import mass_stop
from tests.support.offline import A100


def serving(site, number):
    site.node("a", *[A100] * number)
    for at in range(number):
        site.model(f"m{at}")
    site.apply()
    return site


def held(site, **record):
    return bool(mass_stop(site.desired(), replace(site.snapshot, cluster_state=ClusterState(**record))))


@pytest.mark.parametrize(
    "served, removed, expected", [(1, 1, False), (2, 1, False), (2, 2, True), (4, 2, False), (3, 2, True)]
)
def test_more_than_half_and_more_than_one_is_held(site, served, removed, expected):
    serving(site, served)
    for at in range(removed):
        site.models[f"m{at}"]["replicas"] = 0
    assert held(site) == expected


def test_restarts_and_an_operators_drain_are_not_held_but_a_commits_drain_is(site):
    serving(site, 2).cluster["env"] = {"NEW": "1"}
    site.policy(drain_grace="0s")
    assert not held(site) and not held(site, drains={"a": Request(0)})
    site.policy(drain_grace="1h")
    site.declared("a")["state"] = "drained"
    assert held(site)


def test_a_revision_is_judged_once(site):
    serving(site, 2).models.clear()
    name = revision(site.desired())
    assert held(site) and not held(site, approved={name: Request(0)}) and not held(site, attempted=Revision(name, 0))


def on_demand(site, number):
    site.node("a", A100, labels={"rack": "x"})
    for at in range(number):
        site.model(f"s{at}", {"min": 0}).models[f"s{at}"]["node_selector"] = {"rack": "x"}
    return config_settings(site.desired())


@pytest.mark.parametrize("harm", ["removed", "switched off", "a label", "too large"])
def test_models_that_sleep_are_lost_if_they_can_no_longer_be_woken(site, harm):
    settings = on_demand(site, 3)
    site.model("new", {"min": 0}).declared("a")["labels"]["row"] = "1"
    assert not held(site, settings=settings)  # though the one GPU cannot hold them all at once
    for name in "s0", "s1":
        match harm:
            case "removed":
                del site.models[name]
            case "switched off":
                site.models[name]["replicas"] = 0
            case "a label":
                site.declared("a")["labels"] = {"rack": "y"}
            case "too large":
                site.profile(name)["gpu"] = {"min_memory_gb": 500}
    assert held(site, settings=settings)


def test_a_commit_does_not_answer_for_models_that_could_not_be_woken_before(site):
    on_demand(site, 3)
    site.declared("a")["labels"] = {"rack": "y"}
    settings = config_settings(site.desired())
    assert not held(site.model("new", {"min": 0}), settings=settings)


def test_many_models_that_sleep_do_not_hide_the_loss_of_those_that_run(site):
    serving(site, 2)
    for at in range(5):
        site.model(f"s{at}", {"min": 0}, gpu=None)
    settings = config_settings(site.desired())
    del site.models["m0"], site.models["m1"]
    assert held(site, settings=settings)
