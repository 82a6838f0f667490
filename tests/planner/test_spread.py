"""`spread: node`."""

from llmgw.model.snapshot import State
from tests.support.offline import A100


def spread(site, name="m", *args, **profile):
    site.model(name, *args, **profile).models[name]["spread"] = "node"
    return site


def nodes_of(site, model="m"):
    return sorted(node for node, replica in site.replicas() if replica.model == model)


def test_a_replica_waits_rather_than_share_a_node_and_the_reason_says_so(site):
    spread(site.node("a", A100, A100).node("b", A100, A100).node("c"), "m", 3).model("free", 2)
    made = site.apply()
    assert nodes_of(site) == ["a", "b"] and len(nodes_of(site, "free")) == 2
    assert made.wait("m", "no_fit").reason == (
        "no room for 1 of its 3 replicas: each needs 1 whole GPU: "
        "2 nodes have a replica of it already (spread: node), 1 node has no GPU"
    )


def test_it_holds_on_the_cpu_and_for_replicas_that_span_nodes(site):
    for name in "abc":
        site.node(name, A100, A100)
    spread(spread(site, "cpu", 4, engine="llamacpp", gpu=None), "wide", 2, nodes=2).apply()
    assert nodes_of(site, "cpu") == ["a", "b", "c"] and len(nodes_of(site, "wide")) == 2


def test_it_preempts_on_another_node_rather_than_take_the_free_gpu_beside_a_sibling(site):
    site.node("b", A100).model("low").apply()
    made = spread(site.node("a", A100, A100), "m", 2, 1).apply()
    assert nodes_of(site) == ["a", "b"] and nodes_of(site, "low") == ["a"] and made.one("stop").model == "low"


def test_adding_it_moves_a_crowded_replica_and_stops_none_that_has_nowhere_to_go(site):
    site.node("a", A100, A100, A100).model("m", 2).apply()
    site.models["m"]["spread"] = "node"
    assert not site.plan().steps and "what runs now goes on serving" in site.plan().wait("m", "no_fit").reason
    made = site.node("b", A100).apply()
    assert made.orders(made.one("start"), made.one("stop")) and "(spread: node)" in made.one("start").reason
    assert nodes_of(site) == ["a", "b"] and site.plan().made.in_sync


def test_crowded_replicas_that_cannot_be_replaced_are_said_to_run_the_old_version(site):
    site.node("a", A100, A100, A100).model("m", 2).apply()
    spread(site.node("b", A100), "m", 3, args=["--new"]).apply()
    assert site.plan().wait("m", "no_fit").reason.endswith("goes on serving, with the old version on 2 replicas")


def test_in_a_rollout_a_replica_shares_a_node_only_with_the_one_that_it_replaces(site):
    spread(site.node("a", A100, A100, A100).node("b", A100, A100, A100), "m", 2).apply()
    where = {replica.id: node for node, replica in site.replicas()}
    site.profile("m")["args"] = ["--new"]
    starts, before = site.plan().all("start"), site.snapshot
    assert [where[start.replaces] for start in starts] == [start.node for start in starts] and len(starts) == 2
    for ready, late in starts, starts[::-1]:
        site.snapshot = before
        site.follow(starts)
        site.see_replica(late.replica, state=State.STARTING, ready_at=None)
        assert site.plan().one("stop").replica == ready.replaces


def test_a_lost_replica_has_nowhere_to_go_if_only_its_siblings_node_has_room(site):
    spread(site.node("a", A100, A100).node("b", A100, A100), "m", 2).apply()
    site.disconnect("b")
    site.wait(1000)
    assert not site.plan().steps and site.plan().wait("m", "no_fit")
