"""Makes room for a want by moving replicas that are themselves only planned so far. Nothing that runs is moved."""

from collections.abc import Iterator

from llmgw.planner.board import Host, Kind, Slot
from llmgw.planner.layout import Layout
from llmgw.planner.options import Option, Shape
from llmgw.planner.search import Placement, Want, placement

DEPTH = 3  # the longest chain of moves
BRANCHES = 3  # tried per kind of card at each link

Clearing = tuple[Host, tuple[Slot, ...], list[Placement]]


class Repair:
    def __init__(self, layout: Layout, effort: int) -> None:
        """`effort` is how many hosts it may look at in all, which keeps a hopeless search short."""
        self._layout, self._effort = layout, effort
        self._ease: dict[Shape, tuple[bool, int, float]] = {}

    def make_room(self, want: Want) -> bool:
        for depth in range(1, DEPTH + 1):
            self._ease.clear()
            if self._chain(want, depth, frozenset()):
                return True
        return False

    def _chain(self, want: Want, depth: int, busy: frozenset[Slot]) -> bool:
        layout = self._layout
        for option in want.options:
            shape = option[1]
            for kind in layout.search.kinds(shape) if shape.nodes == 1 else ():
                for host, slots, moved in self._clearings(want, option, kind, depth, busy):
                    mark = layout.board.mark()
                    for other in moved:
                        layout.lift(other)
                    layout.put(placement(want, option, ((host, slots),)))
                    if all(self._settle(other.want, depth - 1, busy.union(slots)) for other in moved):
                        return True
                    layout.undo(mark)
        return False

    def _settle(self, want: Want, depth: int, busy: frozenset[Slot]) -> bool:
        return self._layout.place(want) or (depth > 0 and self._chain(want, depth, busy))

    def _clearings(
        self, want: Want, option: Option, kind: Kind, depth: int, busy: frozenset[Slot]
    ) -> Iterator[Clearing]:
        """The most promising ways to clear room on this kind, no two of which move the same shapes."""
        shape = option[1]
        found: dict[object, tuple[object, Clearing]] = {}
        for host in kind.hosts:
            if self._effort <= 0:
                break
            self._effort -= 1
            cleared = [
                c for slot in host.by_kind[kind] if slot not in busy and (c := self._clear(slot, shape)) is not None
            ]
            cleared.sort(key=lambda item: item[0])
            for choice in [[item] for item in cleared] if shape.width == 1 else [cleared[: shape.width]]:
                moved = list(dict.fromkeys(other for _, _, others in choice for other in others))
                stuck = sum(self._rank(other)[0] for other in moved)
                if len(choice) == shape.width and moved and stuck < min(depth, 2):
                    slots = tuple(sorted((slot for _, slot, _ in choice), key=lambda slot: slot.order))
                    key = tuple(other.shape for other in moved)
                    cost = stuck, host in want.herd.failures.hosts, sum(item[0][1] for item in choice), len(moved)
                    found.setdefault(key, (cost, (host, slots, sorted(moved, key=self._rank, reverse=True))))
        best = sorted(found.values(), key=lambda item: item[0])[:BRANCHES]  # type: ignore[arg-type,return-value]
        return (clearing for _, clearing in best)

    def _clear(self, slot: Slot, shape: Shape) -> tuple[tuple[int, int], Slot, list[Placement]] | None:
        """What to move off a card, with how many of those have nowhere to go at once and their MiB."""
        short = slot.cost(shape.share) - slot.free
        if not shape.share and not slot.clean:
            return None
        moved: list[Placement] = []
        movable = [
            c for c in slot.claims if isinstance(c, Placement) and c.shape is not shape and self._layout.movable(c)
        ]
        # One that is enough by itself, else the easiest until there is room.
        enough = [other for other in movable if slot.cost(other.share) >= short]
        easy = [other for other in movable if not self._rank(other)[0]]
        if short > 0 and enough and sum(slot.cost(other.share) for other in easy) < short:
            movable = enough
        for other in sorted(movable, key=self._rank):
            if short > 0:
                moved.append(other)
                short -= slot.cost(other.share)
        if short > 0:
            return None
        return (
            (sum(self._rank(other)[0] for other in moved), sum(slot.cost(other.share) for other in moved)),
            slot,
            moved,
        )

    def _rank(self, other: Placement) -> tuple[bool, int, float]:
        """How hard it is to move: whether it has nowhere to go as things stand, how choosy it is, and how large."""
        shape = other.shape
        if shape not in self._ease:
            stuck = self._layout.search.find(other.want, self._layout.siblings(other.want.herd)) is None
            self._ease[shape] = stuck, -len(shape.kinds), shape.width * (shape.share or 2**20)
        return self._ease[shape]
