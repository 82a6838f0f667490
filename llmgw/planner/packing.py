"""Places a set of wants: as many as fit, the higher models first.

The first attempt indulges every preference. Only if something is left over, or was displaced, are tighter attempts
made; the best one wins, and is then polished.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from math import inf

from llmgw.planner.board import Board, Claim
from llmgw.planner.census import Herd, Unit
from llmgw.planner.displace import Displacer, Orders
from llmgw.planner.layout import Layout
from llmgw.planner.options import Options, Shape
from llmgw.planner.polish import polish
from llmgw.planner.repair import Repair
from llmgw.planner.search import Search, Taste, Want, pressure

Successor = Callable[[Unit, Want], Want | None]  # the want that follows from one being displaced by another

_REPAIRED = 2  # how many of the best attempts are made again, with repairs
_EFFORT = 4000
_WHOLE = 2**40


class Packer:
    def __init__(
        self, board: Board, options: Options, settled: Mapping[Herd, list[Claim]], residents: Mapping[Claim, Unit]
    ) -> None:
        self._board, self._options, self._settled, self._residents = board, options, settled, residents
        self._orders: Orders = {}

    def pack(self, wants: Sequence[Want], successor: Successor) -> Layout:
        """The result is booked on the board."""
        weights, mark = pressure(wants), self._board.mark()
        tried: list[tuple[Layout, list[tuple[Claim, bool]]]] = []

        merit = partial(_merit, {w.model.priority for w in wants} | {claim.priority for claim in self._residents})

        def attempts() -> Iterator[tuple[Taste, bool]]:
            yield from ((taste, False) for taste in _tastes(wants))
            ranked = sorted((layout for layout, _ in tried), key=merit, reverse=True)
            yield from ((layout.search.taste, True) for layout in ranked[:_REPAIRED])

        for taste, repairing in attempts():
            layout = Layout(Search(self._board, self._options, taste, weights), self._settled)
            self._attempt(layout, wants, successor, repairing)
            complete = not layout.displaced and not any(want.options and not want.held for want in layout.unplaced)
            if complete or not layout.placed:  # if nothing fits, then in no order
                break
            tried.append((layout, self._board.undo(mark)))
        else:
            layout, changes = max(tried, key=lambda attempt: merit(attempt[0]))
            self._board.redo(changes)
        if layout.search.taste != Taste():
            layout.search = replace(layout.search, taste=Taste(), _ordered={})
            polish(layout)
        layout.unplaced = [want for want in layout.unplaced if not layout.place(want)]
        return layout

    def _attempt(self, layout: Layout, wants: Sequence[Want], successor: Successor, repairing: bool) -> None:
        tiers: dict[int, list[Want]] = defaultdict(list)
        for want in wants:
            tiers[want.model.priority].append(want)
        repair = Repair(layout, effort=_EFFORT)
        displacer = Displacer(layout, self._residents, self._orders)
        while tiers:
            tier = _in_order(tiers.pop(max(tiers)), layout.search.taste)
            for held in (False, True):
                left = [want for want in tier if want.held == held and not layout.place(want)]
                hopeless: set[tuple[Shape, ...]] = set()
                for want in left:
                    shapes = tuple(shape for _, shape in want.options)
                    if shapes not in hopeless and (layout.place(want) or (repairing and repair.make_room(want))):
                        continue
                    victims = displacer.make_room(want) if shapes not in hopeless else []
                    for follower in filter(None, (successor(victim, want) for victim in victims)):
                        tiers[follower.model.priority].append(follower)
                    if not victims:
                        hopeless.add(shapes)
                        layout.unplaced.append(want)


def _tastes(wants: Sequence[Want]) -> Iterator[Taste]:
    yield Taste()
    yield Taste(spread=False)
    if len({bool(shape.share) for want in wants for _, shape in want.options}) > 1:
        yield Taste(spread=False, shares_on_large=True)
        yield Taste(spread=False, wholes_first=True)
    if any(len(want.options) > 1 for want in wants):
        yield Taste(spread=False, thrifty=True)
    if len({want.herd for want in wants}) > 1 and any(want.herd.wanted > 1 for want in wants):
        yield Taste(spread=False, fair=True)


def _in_order(wants: list[Want], taste: Taste) -> list[Want]:
    """The hardest to place go first: those that the fewest cards can take, and of those the largest.

    Before them all comes a model that gave up its room for its own next version. After them come those on demand, the
    longest awaited first, or one that has just given way would take its card back.
    """
    keys = {}
    for want in wants:
        if want.herd not in keys:
            shapes = [shape for _, shape in want.options]
            cards = sum(kind.cards for kind in {kind for shape in shapes for kind in shape.kinds})
            width, share = min(((shape.width * shape.nodes, shape.share or _WHOLE) for shape in shapes), default=(0, 0))
            keys[want.herd] = (
                not want.herd.standby,
                want.herd.wish.starved_since if want.herd.wish else -inf,
                not width,
                taste.wholes_first and share < _WHOLE,
                cards,
                -width,
                -share,
                want.model.name,
            )
    ordered = sorted(wants, key=lambda want: keys[want.herd])
    firsts = {want.herd: want for want in reversed(ordered) if taste.fair and not (want.herd.kept or want.herd.old)}
    return (
        sorted(ordered, key=lambda want: (not want.herd.standby, firsts.get(want.herd) is not want))
        if firsts
        else ordered
    )


def _merit(priorities: set[float], layout: Layout) -> tuple[list[int], int, int]:
    """More replicas running, by priority; then fewer disturbed; then more models served."""
    running = Counter(dict.fromkeys(priorities, 0))
    running.update(want.model.priority for want in layout.placed if not want.held)
    running.subtract(unit.claim.priority for unit in layout.displaced)
    served = {want.herd for want in layout.placed if not (want.held or want.herd.kept or want.herd.old)}
    return [running[priority] for priority in sorted(running, reverse=True)], -len(layout.displaced), len(served)
