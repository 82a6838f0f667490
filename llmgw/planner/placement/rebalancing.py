"""Restores the preferences that a tight packing gave up, wherever every replica still gets a place."""

from collections import defaultdict
from dataclasses import replace
from itertools import cycle, islice

from llmgw.planner.placement.layout import Layout
from llmgw.planner.placement.requests import Placement

_PARTNERS_TRIED = 24


def rebalance(layout: Layout) -> None:
    for placement in list(layout.placed.values()):
        if layout.movable(placement) and not _ideal(layout, placement):
            layout.remove(placement)
            if not layout.place(placement.request):
                layout.add(placement)
    _swap(layout)


def _ideal(layout: Layout, placement: Placement) -> bool:
    source = placement.profile.source
    return (
        placement.profile is placement.request.options[0].profile
        and not _crowded(layout, placement)
        and (source in placement.first_host.seen.weights or not layout.search.options.holders(source))
    )


def _replicas_on_host_of(layout: Layout, placement: Placement, other: Placement) -> int:
    """How many replicas of the first placement's model the other placement's node has."""
    return layout.siblings(placement.request.replica_set).get(other.first_host, 0)


def _crowded(layout: Layout, placement: Placement) -> bool:
    return _replicas_on_host_of(layout, placement, placement) > 1


def _swap(layout: Layout) -> None:
    """Two replicas that take the same room on the same kind of GPU can change places, however full the fleet."""
    alike = defaultdict(list)
    for request, placement in layout.placed.items():
        on_one_node = len(placement.spots) == 1 and placement.gpus
        goes_anywhere = not (request.replica_set.failures.hosts or request.model.spread)
        if on_one_node and goes_anywhere and layout.movable(placement):
            alike[placement.gpus[0].kind, placement.shape.width, placement.limit_mib].append(request)
    for requests in alike.values():
        partners = cycle(requests)
        for request in requests:
            mine = layout.placed[request]
            if not _crowded(layout, mine):
                continue
            for partner in islice(partners, min(len(requests), _PARTNERS_TRIED)):
                theirs = layout.placed[partner]
                if not _replicas_on_host_of(layout, mine, theirs) and not _replicas_on_host_of(layout, theirs, mine):
                    layout.remove(mine)
                    layout.remove(theirs)
                    layout.add(replace(mine, spots=theirs.spots))
                    layout.add(replace(theirs, spots=mine.spots))
                    break
