from llmgw.planner.fleet_state import read_fleet
from tests.support.offline import A100


def indexes(capacity):
    return [(list(kind.wholes), list(kind.partials)) for kind in capacity.kinds]


def test_unbooking_leaves_the_indexes_as_if_nothing_had_run_and_undo_brings_them_back(site):
    site.node("a", A100, A100).node("b", A100, A100).model("m", 2).model("n", 3, gpu_memory_mib=9000)
    empty = indexes(read_fleet(site.desired(), site.snapshot).capacity)
    site.apply()
    fleet = read_fleet(site.desired(), site.snapshot)
    booked, mark = indexes(fleet.capacity), fleet.capacity.mark()
    for allocation in fleet.replicas.allocations:
        fleet.capacity.unbook(allocation)
    assert indexes(fleet.capacity) == empty != booked
    fleet.capacity.undo(mark)
    assert indexes(fleet.capacity) == booked
