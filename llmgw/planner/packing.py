"""Places a set of wants: as many as fit, the higher models first.

The first attempt indulges every preference. Only if something is left over, or was displaced, are tighter attempts
made; the best one wins, and is then polished.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from llmgw.planner.board import Board, Claim
from llmgw.planner.census import Herd, Unit
from llmgw.planner.displace import Displacer
from llmgw.planner.layout import Layout
from llmgw.planner.options import Options, Shape
from llmgw.planner.polish import polish
from llmgw.planner.repair import Repair
from llmgw.planner.search import Search, Taste, Want, pressure

Successor = Callable[[Unit, Want], Want | None]  # the want that follows from one being displaced by another


class Packer:
    def __init__(
        self, board: Board, options: Options, settled: Mapping[Herd, list[Claim]], residents: Mapping[Claim, Unit]
    ) -> None:
        self._board, self._options, self._settled, self._residents = board, options, settled, residents

    def pack(self, wants: Sequence[Want], successor: Successor) -> Layout:
        """The result is booked on the board."""
        weights = pressure(wants)
        mark = self._board.mark()
        best: tuple[Layout, list[tuple[Claim, bool]]] | None = None
        for taste in _tastes(wants):
            layout = Layout(Search(self._board, self._options, taste, weights), self._settled)
            self._attempt(layout, wants, successor)
            if not layout.displaced and not any(want.options and not want.held for want in layout.unplaced):
                break
            if not layout.placed and not best:  # nothing fits, in whatever order
                break
            changes = self._board.undo(mark)
            if not best or _better(layout, best[0]):
                best = layout, changes
        else:
            assert best
            layout = best[0]
            self._board.redo(best[1])
        if layout.search.taste != Taste():
            layout.search = replace(layout.search, taste=Taste(), _ordered={})
            polish(layout)
        layout.unplaced = [want for want in layout.unplaced if not layout.place(want)]
        return layout

    def _attempt(self, layout: Layout, wants: Sequence[Want], successor: Successor) -> None:
        tiers: dict[int, list[Want]] = defaultdict(list)
        for want in wants:
            tiers[want.model.priority].append(want)
        repair = Repair(layout, effort=EFFORT_BASE + EFFORT * len(self._board.hosts))
        displacer = Displacer(layout, self._residents)
        while tiers:
            tier = _in_order(tiers.pop(max(tiers)))
            for held in (False, True):
                left = [want for want in tier if want.held == held and not layout.place(want)]
                hopeless: set[tuple[Shape, ...]] = set()
                for want in left:
                    shapes = tuple(shape for _, shape in want.options)
                    if shapes not in hopeless and (layout.place(want) or (layout.placed and repair.make_room(want))):
                        continue
                    victims = displacer.make_room(want) if shapes not in hopeless else []
                    for follower in filter(None, (successor(victim, want) for victim in victims)):
                        tiers[follower.model.priority].append(follower)
                    if not victims:
                        hopeless.add(shapes)
                        layout.unplaced.append(want)


EFFORT = 10
EFFORT_BASE = 5000


def _tastes(wants: Sequence[Want]) -> Iterator[Taste]:
    yield Taste()
    yield Taste(spread=False)
    yield Taste(spread=False, by_pressure=False)
    if any(len(want.options) > 1 for want in wants):
        yield Taste(spread=False, thrifty=True)


def _in_order(wants: list[Want]) -> list[Want]:
    """A model's first replica before anybody's spare would waste room, so the hardest to place simply go first."""
    keys = {}
    for want in wants:
        if want.herd not in keys:
            shapes = [shape for _, shape in want.options]
            cards = sum(kind.cards for kind in {kind for shape in shapes for kind in shape.kinds})
            size = min(((shape.width * shape.nodes, shape.share or 2**30) for shape in shapes), default=(0, 0))
            keys[want.herd] = not size[0], cards, -size[0], -size[1], want.model.name
    return sorted(wants, key=lambda want: keys[want.herd])


def _better(one: Layout, other: Layout) -> bool:
    """More replicas running, by priority; then fewer disturbed."""
    gain: Counter[int] = Counter()
    for layout, sign in (one, 1), (other, -1):
        for want in layout.placed:
            gain[want.model.priority] += sign * (not want.held)
        for unit in layout.displaced:
            gain[unit.claim.priority] -= sign
    deciding = next((gain[priority] for priority in sorted(gain, reverse=True) if gain[priority]), 0)
    return deciding > 0 or (deciding == 0 and len(one.displaced) < len(other.displaced))
