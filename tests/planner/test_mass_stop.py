from dataclasses import replace

import pytest

from llmgw.model.digest import revision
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
