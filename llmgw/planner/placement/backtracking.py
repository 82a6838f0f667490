"""Makes room for a want by moving replicas that are themselves only planned so far. Nothing that runs is moved."""

from collections.abc import Iterator

from llmgw.planner.placement.layout import Layout
from llmgw.planner.placement.options import Option, Shape
from llmgw.planner.placement.search import Placement, PlacementRequest, placement
from llmgw.planner.state.capacity import Gpu, GpuKind, Host

DEPTH = 3  # the longest chain of moves
BRANCHES = 3  # tried per kind of GPU at each link

Clearing = tuple[Host, tuple[Gpu, ...], list[Placement]]


class Backtracker:
    def __init__(self, layout: Layout, effort: int) -> None:
        """`effort` is how many hosts it may look at in all, which keeps a hopeless search short."""
        self._layout, self._effort = layout, effort
        self._ease: dict[Shape, tuple[bool, int, float]] = {}

    def make_room(self, request: PlacementRequest) -> bool:
        for depth in range(1, DEPTH + 1):
            self._ease.clear()
            if self._chain(request, depth, frozenset()):
                return True
        return False

    def _chain(self, request: PlacementRequest, depth: int, busy: frozenset[Gpu]) -> bool:
        layout = self._layout
        for option in request.options:
            shape = option[1]
            for kind in layout.search.kinds(shape) if shape.nodes == 1 else ():
                for host, gpus, moved in self._clearings(request, option, kind, depth, busy):
                    mark = layout.capacity.mark()
                    for other in moved:
                        layout.lift(other)
                    layout.put(placement(request, option, ((host, gpus),)))
                    if all(self._settle(other.request, depth - 1, busy.union(gpus)) for other in moved):
                        return True
                    layout.undo(mark)
        return False

    def _settle(self, request: PlacementRequest, depth: int, busy: frozenset[Gpu]) -> bool:
        return self._layout.place(request) or (depth > 0 and self._chain(request, depth, busy))

    def _clearings(
        self, request: PlacementRequest, option: Option, kind: GpuKind, depth: int, busy: frozenset[Gpu]
    ) -> Iterator[Clearing]:
        """The most promising ways to clear room on this kind, no two of which move the same shapes."""
        shape = option[1]
        found: dict[object, tuple[object, Clearing]] = {}
        for host in kind.hosts:
            if self._effort <= 0:
                break
            self._effort -= 1
            cleared = [
                c for gpu in host.by_kind[kind] if gpu not in busy and (c := self._clear(gpu, shape)) is not None
            ]
            cleared.sort(key=lambda item: item[0])
            for choice in [[item] for item in cleared] if shape.width == 1 else [cleared[: shape.width]]:
                moved = list(dict.fromkeys(other for _, _, others in choice for other in others))
                stuck = sum(self._rank(other)[0] for other in moved)
                if len(choice) == shape.width and moved and stuck < min(depth, 2):
                    gpus = tuple(sorted((gpu for _, gpu, _ in choice), key=lambda gpu: gpu.order))
                    key = tuple(other.shape for other in moved)
                    cost = (
                        stuck,
                        host in request.replica_set.failures.hosts,
                        sum(item[0][1] for item in choice),
                        len(moved),
                    )
                    found.setdefault(key, (cost, (host, gpus, sorted(moved, key=self._rank, reverse=True))))
        best = sorted(found.values(), key=lambda item: item[0])[:BRANCHES]  # type: ignore[arg-type,return-value]
        return (clearing for _, clearing in best)

    def _clear(self, gpu: Gpu, shape: Shape) -> tuple[tuple[int, int], Gpu, list[Placement]] | None:
        """What to move off a GPU, with how many of those have nowhere to go at once and their MiB."""
        short = gpu.cost(shape.limit_mib) - gpu.free
        if not shape.limit_mib and not gpu.clean:
            return None
        moved: list[Placement] = []
        movable = [
            c for c in gpu.allocations if isinstance(c, Placement) and c.shape is not shape and self._layout.movable(c)
        ]
        # One that is enough by itself, else the easiest until there is room.
        enough = [other for other in movable if gpu.cost(other.limit_mib) >= short]
        easy = [other for other in movable if not self._rank(other)[0]]
        if short > 0 and enough and sum(gpu.cost(other.limit_mib) for other in easy) < short:
            movable = enough
        for other in sorted(movable, key=self._rank):
            if short > 0:
                moved.append(other)
                short -= gpu.cost(other.limit_mib)
        if short > 0:
            return None
        return (
            (sum(self._rank(other)[0] for other in moved), sum(gpu.cost(other.limit_mib) for other in moved)),
            gpu,
            moved,
        )

    def _rank(self, other: Placement) -> tuple[bool, int, float]:
        """How hard it is to move: whether it has nowhere to go as things stand, how choosy it is, and how large."""
        shape = other.shape
        if shape not in self._ease:
            stuck = self._layout.search.find(other.request, self._layout.siblings(other.request.replica_set)) is None
            self._ease[shape] = stuck, -len(shape.kinds), shape.width * (shape.limit_mib or 2**20)
        return self._ease[shape]
