"""The merge of the cluster state, and a node's copy of it."""

import random
from itertools import permutations

from llmgw.agent import cluster_state
from llmgw.agent.home import Home
from llmgw.protocol.cluster_state import KEPT_FOR, Copy, newer


def entry(*rank, value=None, **fields):
    return {"rank": list(rank), "value": value, **fields}


def merged(*copies):
    result = {}
    for copy in copies:
        result |= newer(copy, result)
    return result


def test_the_higher_rank_wins_whatever_the_values_are():
    low, high = {"k": entry(9, 5, value="z")}, {"k": entry(10, 1, value="a")}
    assert newer(high, low) == high and newer(low, high) == {}


def test_an_entry_that_a_copy_has_is_no_news_and_one_that_it_lacks_is():
    copy = {"k": entry(1, value={"a": 1, "b": 2})}
    assert newer({"k": entry(1, value={"b": 2, "a": 1}), "new": entry(0)}, copy) == {"new": entry(0)}
    assert newer({"k": entry(1.0)}, {"k": entry(1)}) == newer({"k": entry(1)}, {"k": entry(1.0)}) == {}


def test_a_tie_goes_as_in_every_release_and_not_by_the_order_of_keys():
    winner, loser = {"k": entry(1, value={"a": 2, "b": 0})}, {"k": entry(1, value={"b": 9, "a": 1})}
    assert merged(winner, loser) == merged(loser, winner) == winner
    winner, loser = {"k": entry(1, value={"a": 2, "b": 0})}, {"k": {"value": {"a": 1, "b": 9}, "rank": [1]}}
    assert newer(loser, winner) == {}
    winner, loser = {"k": entry(1, value={"A": 0, "b": 0, "a": 2})}, {"k": entry(1, value={"a": 1, "A": 0, "b": 0})}
    assert newer(winner, loser) == winner


def test_copies_end_alike_in_any_order_and_however_often_they_are_merged():
    rng = random.Random(1)
    for _ in range(200):
        copies = [
            {key: entry(rng.randrange(3), rng.randrange(2), value=rng.randrange(3)) for key in rng.sample("abc", 2)}
            for _ in range(3)
        ]
        assert all(merged(*order, *order) == merged(*copies) for order in permutations(copies))


def test_an_entry_that_expires_goes_by_its_age_and_not_by_anybodys_wall_clock():
    copy = Copy()
    copy.merge({"lasting": entry(1), "brief": entry(1, expires=-1)}, {"brief": 100}, now=5)
    assert copy.ages(["brief", "lasting"], now=6) == {"brief": 101, "lasting": 1}
    assert not copy.expire(now=KEPT_FOR - 95) and len(copy.entries) == 2
    assert copy.expire(now=KEPT_FOR - 94) and list(copy.entries) == list(copy.written) == ["lasting"]


def test_a_nodes_stamp_changes_exactly_when_its_copy_does(tmp_path):
    home = Home.open(str(tmp_path), "c")
    assert cluster_state.merge(home, {}, {}) == {"before": None, "after": None}
    assert cluster_state.read(home) == {"entries": {}, "ages": {}, "stamp": None}
    stamp = cluster_state.merge(home, {"k": entry(2)}, {"k": 500})["after"]
    assert cluster_state.merge(home, {"k": entry(1)}, {}) == {"before": stamp, "after": stamp}
    later = cluster_state.merge(home, {"old": entry(1, expires=0), "new": entry(1)}, {"old": KEPT_FOR + 1})["after"]
    found = cluster_state.read(home)
    assert (
        stamp != later == found["stamp"] and list(found["entries"]) == ["k", "new"] and 500 <= found["ages"]["k"] < 560
    )
    cluster_state.discard(home, stamp)
    assert cluster_state.stamp(home) == later
    for _ in range(2):
        cluster_state.discard(home, cluster_state.stamp(home))
    assert cluster_state.stamp(home) is None
