"""Gives back the preferences that a tight packing gave up, where that costs no placement."""

from collections import defaultdict
from dataclasses import replace
from itertools import cycle, islice

from llmgw.planner.placement.layout import Layout
from llmgw.planner.placement.search import Placement

_PARTNERS_TRIED = 24


def rebalance(layout: Layout) -> None:
    for placement in list(layout.placed.values()):
        if layout.movable(placement) and not _ideal(layout, placement):
            layout.lift(placement)
            if not layout.place(placement.request):
                layout.put(placement)
    _swap(layout)


def _ideal(layout: Layout, placement: Placement) -> bool:
    host, source = placement.spots[0][0], placement.profile.source
    return (
        placement.profile is placement.request.options[0][0]
        and not _crowded(layout, placement)
        and (source in host.seen.weights or not layout.search.options.holders(source))
    )


def _crowded(layout: Layout, placement: Placement) -> bool:
    return layout.siblings(placement.request.replica_set)[placement.spots[0][0]] > 1


def _swap(layout: Layout) -> None:
    """Two replicas that take the same room on the same kind of GPU can change places, however full the fleet."""
    alike = defaultdict(list)
    for request, placement in layout.placed.items():
        if (
            layout.movable(placement)
            and len(placement.spots) == 1
            and placement.gpus
            and not request.replica_set.failures.hosts
        ):
            alike[placement.gpus[0].kind, placement.shape.width, placement.limit_mib].append(request)
    for requests in alike.values():
        partners = cycle(requests)
        for request in requests:
            mine = layout.placed[request]
            for partner in islice(partners, min(len(requests), _PARTNERS_TRIED)) if _crowded(layout, mine) else ():
                theirs = layout.placed[partner]
                if (
                    not layout.siblings(request.replica_set)[theirs.spots[0][0]]
                    and not layout.siblings(partner.replica_set)[mine.spots[0][0]]
                ):
                    layout.lift(mine)
                    layout.lift(theirs)
                    layout.put(replace(mine, spots=theirs.spots))
                    layout.put(replace(theirs, spots=mine.spots))
                    break
