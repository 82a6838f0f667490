"""Makes room for a request by moving replicas that are only planned so far. Nothing that runs is moved."""

from collections.abc import Iterator
from typing import NamedTuple

from llmgw.planner.placement.layout import Layout
from llmgw.planner.placement.options import Shape
from llmgw.planner.placement.requests import Placement, PlacementRequest, placement
from llmgw.planner.state.hosts import Gpu, GpuKind, Host

_DEPTH = 3  # the longest chain of moves
_BRANCHES = 3  # how many ways are tried for each kind of GPU, at each link of a chain
_EFFORT = 4000  # how many hosts one attempt may look at in all, which keeps a hopeless search short


class _Difficulty(NamedTuple):
    """Of moving a planned replica. The lowest is moved first."""

    stuck: bool  # it has no free room to go to
    minus_kinds: int  # of GPU that it can use
    size_mib: int


class _GpuMove(NamedTuple):
    """What must move off one GPU."""

    stuck: int  # how many of those have no free room to go to
    mib: int
    gpu: Gpu
    moved: list[Placement]


class _MoveCost(NamedTuple):
    """The lowest is tried first."""

    stuck: int
    failed_there: bool
    mib: int
    replicas: int


class _HostMove(NamedTuple):
    """What must move off a host's GPUs, the most difficult first."""

    cost: _MoveCost
    host: Host
    gpus: tuple[Gpu, ...]
    moved: list[Placement]


class Backtracker:
    def __init__(self, layout: Layout) -> None:
        self._layout, self._effort = layout, _EFFORT
        self._difficulties: dict[Shape, _Difficulty] = {}

    def make_room(self, request: PlacementRequest) -> bool:
        """Places the request by the shortest chain of moves that it finds, or changes nothing."""
        for depth in range(1, _DEPTH + 1):
            self._difficulties.clear()
            if self._chain(request, depth, frozenset()):
                return True
        return False

    def _chain(self, request: PlacementRequest, depth: int, fixed: frozenset[Gpu]) -> bool:
        """`fixed` has the GPUs that earlier links of the chain have taken."""
        layout = self._layout
        for option in request.options:
            if option.shape.nodes > 1:
                continue
            for kind in layout.search.kinds(option.shape):
                for _, host, gpus, moved in self._best_moves(request, option.shape, kind, depth, fixed):
                    mark = layout.capacity.mark()
                    for other in moved:
                        layout.remove(other)
                    layout.add(placement(request, option, ((host, gpus),)))
                    if all(self._place_again(other.request, depth - 1, fixed.union(gpus)) for other in moved):
                        return True
                    layout.undo(mark)
        return False

    def _place_again(self, request: PlacementRequest, depth: int, fixed: frozenset[Gpu]) -> bool:
        return self._layout.place(request) or (depth > 0 and self._chain(request, depth, fixed))

    def _best_moves(
        self, request: PlacementRequest, shape: Shape, kind: GpuKind, depth: int, fixed: frozenset[Gpu]
    ) -> list[_HostMove]:
        """The most promising ways to make room on this kind of GPU, no two of which move the same shapes."""
        may_be_stuck = 1 if depth > 1 else 0  # a stuck replica needs a further link
        found: dict[tuple[Shape, ...], _HostMove] = {}
        barred = self._layout.barred(request)
        for host in kind.hosts[: self._effort]:
            self._effort -= 1
            if host in barred:
                continue
            for choice in self._choices(host, kind, shape, fixed):
                moved = list(dict.fromkeys(other for move in choice for other in move.moved))
                stuck = sum(self._difficulty(other).stuck for other in moved)
                shapes = tuple(other.shape for other in moved)
                if moved and stuck <= may_be_stuck and shapes not in found:
                    failed_there = host in request.replica_set.failures.hosts
                    cost = _MoveCost(stuck, failed_there, sum(move.mib for move in choice), len(moved))
                    gpus = tuple(sorted((move.gpu for move in choice), key=lambda gpu: gpu.order))
                    found[shapes] = _HostMove(cost, host, gpus, sorted(moved, key=self._difficulty, reverse=True))
        return sorted(found.values(), key=lambda move: move.cost)[:_BRANCHES]

    def _choices(self, host: Host, kind: GpuKind, shape: Shape, fixed: frozenset[Gpu]) -> Iterator[list[_GpuMove]]:
        """For a shape of one GPU, each GPU. For a wider shape, only the GPUs that are the easiest to clear."""
        moves = [move for gpu in host.by_kind[kind] if gpu not in fixed and (move := self._clear(gpu, shape))]
        moves.sort(key=lambda move: (move.stuck, move.mib))
        if shape.width == 1:
            yield from ([move] for move in moves)
        elif len(moves) >= shape.width:
            yield moves[: shape.width]

    def _clear(self, gpu: Gpu, shape: Shape) -> _GpuMove | None:
        if not shape.limit_mib and not gpu.idle:
            return None
        short = gpu.cost(shape.limit_mib) - gpu.free
        movable = [
            other
            for other in gpu.allocations
            if isinstance(other, Placement) and other.shape is not shape and self._layout.movable(other)
        ]
        # Move replicas that have somewhere to go. If those free too little, prefer one that is enough by itself.
        easy_mib = sum(gpu.cost(other.limit_mib) for other in movable if not self._difficulty(other).stuck)
        if easy_mib < short:
            movable = [other for other in movable if gpu.cost(other.limit_mib) >= short] or movable
        moved, freed = [], 0
        for other in sorted(movable, key=self._difficulty):
            if freed < short:
                moved.append(other)
                freed += gpu.cost(other.limit_mib)
        if freed < short:
            return None
        return _GpuMove(sum(self._difficulty(other).stuck for other in moved), freed, gpu, moved)

    def _difficulty(self, other: Placement) -> _Difficulty:
        shape = other.shape
        if shape not in self._difficulties:
            stuck = self._layout.find(other.request) is None
            self._difficulties[shape] = _Difficulty(stuck, -len(shape.kinds), shape.width * shape.size_mib)
        return self._difficulties[shape]
