import pytest

from tests.support.full_fleet import full_fleet, wanted


@pytest.mark.parametrize("seed", range(8))
def test_a_catalog_that_fills_a_hundred_nodes_is_placed(tmp_path, seed):
    site = full_fleet(tmp_path, 100, seed)
    assert len(site.plan().steps) >= 0.995 * wanted(site)
