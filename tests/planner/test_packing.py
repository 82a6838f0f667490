import random
from unittest.mock import patch

import pytest

from llmgw.planner.placement.evictions import Evictions
from llmgw.planner.placement.search import Search
from llmgw.planner.plan import plan
from tests.support.full_fleet import full_fleet, outranked, settled_with_priorities, wanted
from tests.support.generate import random_site


@pytest.mark.parametrize("seed", range(8))
def test_a_catalog_that_fills_a_hundred_nodes_is_placed(tmp_path, seed):
    site = full_fleet(tmp_path, 100, seed)
    assert len(site.plan().steps) == wanted(site)


@pytest.mark.parametrize("size, seed", [(4, 29), (4, 34), (4, 53), (10, 10), (10, 115)])
def test_a_catalog_that_only_a_tighter_strategy_or_backtracking_can_place_is_placed(tmp_path, size, seed):
    site = full_fleet(tmp_path, size, seed)
    assert len(site.plan().steps) == wanted(site)


def test_the_short_search_for_usual_replicas_finds_what_the_general_search_finds(tmp_path, monkeypatch):
    full = full_fleet(tmp_path, 60)
    sites = [(full.desired(), full.snapshot), *(random_site(random.Random(seed)) for seed in range(40))]
    short = [plan(*site) for site in sites]
    monkeypatch.setattr(Search, "_usual", lambda *_: None)
    assert [plan(*site) for site in sites] == short


@pytest.mark.parametrize("seed, most", [(11, 1), (17, 8), (42, 1), (50, 3), (80, 2)])
def test_after_a_tight_packing_few_replicas_share_a_node_with_one_of_their_model(tmp_path, seed, most):
    steps = full_fleet(tmp_path, 10, seed).plan().steps
    assert len(steps) - len({(step.model, step.node) for step in steps}) <= most


@pytest.mark.slow
def test_the_work_of_preempting_grows_in_step_with_the_fleet(tmp_path):
    def places_tried(size):
        site = outranked(settled_with_priorities(tmp_path / str(size), size))
        with patch.object(Evictions, "at", autospec=True, side_effect=Evictions.at) as at:
            assert len(site.plan().all("stop")) > size / 2
        return at.call_count

    assert places_tried(400) < 2.5 * places_tried(200)
