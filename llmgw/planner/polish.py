"""Gives back the preferences that a tight packing gave up, where that costs no placement."""

from collections import defaultdict
from dataclasses import replace
from itertools import cycle, islice

from llmgw.planner.layout import Layout
from llmgw.planner.search import Placement

_PARTNERS_TRIED = 24


def polish(layout: Layout) -> None:
    for placement in list(layout.placed.values()):
        if layout.movable(placement) and not _ideal(layout, placement):
            layout.lift(placement)
            if not layout.place(placement.want):
                layout.put(placement)
    _swap(layout)


def _ideal(layout: Layout, placement: Placement) -> bool:
    host, source = placement.spots[0][0], placement.profile.source
    return (
        placement.profile is placement.want.options[0][0]
        and not _crowded(layout, placement)
        and (source in host.seen.weights or not layout.search.options.holders(source))
    )


def _crowded(layout: Layout, placement: Placement) -> bool:
    return layout.siblings(placement.want.herd)[placement.spots[0][0]] > 1


def _swap(layout: Layout) -> None:
    """Two replicas that take the same room on the same kind of card can change places, however full the fleet."""
    alike = defaultdict(list)
    for want, placement in layout.placed.items():
        if layout.movable(placement) and len(placement.spots) == 1 and placement.slots and not want.herd.failures.hosts:
            alike[placement.slots[0].kind, placement.shape.width, placement.share].append(want)
    for wants in alike.values():
        partners = cycle(wants)
        for want in wants:
            mine = layout.placed[want]
            for partner in islice(partners, min(len(wants), _PARTNERS_TRIED)) if _crowded(layout, mine) else ():
                theirs = layout.placed[partner]
                if (
                    not layout.siblings(want.herd)[theirs.spots[0][0]]
                    and not layout.siblings(partner.herd)[mine.spots[0][0]]
                ):
                    layout.lift(mine)
                    layout.lift(theirs)
                    layout.put(replace(mine, spots=theirs.spots))
                    layout.put(replace(theirs, spots=mine.spots))
                    break
