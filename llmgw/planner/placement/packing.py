"""Places a set of wants: as many as fit, the higher models first.

The first attempt indulges every preference. Only if something is left over, or was preempted, are tighter attempts
made; the best one wins, and is then polished.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from math import inf

from llmgw.planner.placement.backtracking import Backtracker
from llmgw.planner.placement.layout import Layout
from llmgw.planner.placement.options import Options, Shape
from llmgw.planner.placement.preemption import Orders, Preempter
from llmgw.planner.placement.rebalancing import rebalance
from llmgw.planner.placement.search import PlacementRequest, Search, Strategy, pressure
from llmgw.planner.state.capacity import Allocation, Capacity
from llmgw.planner.state.classification import Replica, ReplicaSet

Successor = Callable[
    [Replica, PlacementRequest], PlacementRequest | None
]  # the want that follows from one being preempted by another

_BACKTRACKED = 2  # how many of the best attempts are made again, with repairs
_EFFORT = 4000
_WHOLE = 2**40


class Packer:
    def __init__(
        self,
        capacity: Capacity,
        options: Options,
        settled: Mapping[ReplicaSet, list[Allocation]],
        running: Mapping[Allocation, Replica],
    ) -> None:
        self._capacity, self._options, self._settled, self._running = capacity, options, settled, running
        self._orders: Orders = {}

    def pack(self, requests: Sequence[PlacementRequest], successor: Successor) -> Layout:
        """The result is booked on the board."""
        weights, mark = pressure(requests), self._capacity.mark()
        tried: list[tuple[Layout, list[tuple[Allocation, bool]]]] = []

        score = partial(
            _score, {w.model.priority for w in requests} | {allocation.priority for allocation in self._running}
        )

        def attempts() -> Iterator[tuple[Strategy, bool]]:
            yield from ((strategy, False) for strategy in _strategies(requests))
            ranked = sorted((layout for layout, _ in tried), key=score, reverse=True)
            yield from ((layout.search.strategy, True) for layout in ranked[:_BACKTRACKED])

        for strategy, backtracking in attempts():
            layout = Layout(Search(self._capacity, self._options, strategy, weights), self._settled)
            self._attempt(layout, requests, successor, backtracking)
            complete = not layout.preempted and not any(
                request.options and not request.held for request in layout.unplaced
            )
            if complete or not layout.placed:  # if nothing fits, then in no order
                break
            tried.append((layout, self._capacity.undo(mark)))
        else:
            layout, changes = max(tried, key=lambda attempt: score(attempt[0]))
            self._capacity.redo(changes)
        if layout.search.strategy != Strategy():
            layout.search = replace(layout.search, strategy=Strategy(), _ordered={})
            rebalance(layout)
        layout.unplaced = [request for request in layout.unplaced if not layout.place(request)]
        return layout

    def _attempt(
        self, layout: Layout, requests: Sequence[PlacementRequest], successor: Successor, backtracking: bool
    ) -> None:
        tiers: dict[int, list[PlacementRequest]] = defaultdict(list)
        for request in requests:
            tiers[request.model.priority].append(request)
        backtracker = Backtracker(layout, effort=_EFFORT)
        preempter = Preempter(layout, self._running, self._orders)
        while tiers:
            tier = _in_order(tiers.pop(max(tiers)), layout.search.strategy)
            for held in (False, True):
                left = [request for request in tier if request.held == held and not layout.place(request)]
                unplaceable: set[tuple[Shape, ...]] = set()
                for request in left:
                    shapes = tuple(shape for _, shape in request.options)
                    if shapes not in unplaceable and (
                        layout.place(request) or (backtracking and backtracker.make_room(request))
                    ):
                        continue
                    victims = preempter.make_room(request) if shapes not in unplaceable else []
                    for follower in filter(None, (successor(victim, request) for victim in victims)):
                        tiers[follower.model.priority].append(follower)
                    if not victims:
                        unplaceable.add(shapes)
                        layout.unplaced.append(request)


def _strategies(requests: Sequence[PlacementRequest]) -> Iterator[Strategy]:
    yield Strategy()
    yield Strategy(spread=False)
    if len({bool(shape.limit_mib) for request in requests for _, shape in request.options}) > 1:
        yield Strategy(spread=False, shares_on_large=True)
        yield Strategy(spread=False, wholes_first=True)
    if any(len(request.options) > 1 for request in requests):
        yield Strategy(spread=False, smallest_profile=True)
    if len({request.replica_set for request in requests}) > 1 and any(
        request.replica_set.wanted > 1 for request in requests
    ):
        yield Strategy(spread=False, fair=True)


def _in_order(requests: list[PlacementRequest], strategy: Strategy) -> list[PlacementRequest]:
    """The hardest to place go first: those that the fewest GPUs can take, and of those the largest.

    Before them all comes a model that gave up its room for its own next version. After them come those on demand, the
    longest awaited first, or one that has just given way would take its GPU back.
    """
    keys = {}
    for request in requests:
        if request.replica_set not in keys:
            shapes = [shape for _, shape in request.options]
            gpus = sum(kind.gpu_count for kind in {kind for shape in shapes for kind in shape.kinds})
            width, limit_mib = min(
                ((shape.width * shape.nodes, shape.limit_mib or _WHOLE) for shape in shapes), default=(0, 0)
            )
            keys[request.replica_set] = (
                not request.replica_set.standby,
                request.replica_set.scale_target.starved_since if request.replica_set.scale_target else -inf,
                not width,
                strategy.wholes_first and limit_mib < _WHOLE,
                gpus,
                -width,
                -limit_mib,
                request.model.name,
            )
    ordered = sorted(requests, key=lambda request: keys[request.replica_set])
    firsts = {
        request.replica_set: request
        for request in reversed(ordered)
        if strategy.fair and not (request.replica_set.kept or request.replica_set.old)
    }
    return (
        sorted(
            ordered,
            key=lambda request: (not request.replica_set.standby, firsts.get(request.replica_set) is not request),
        )
        if firsts
        else ordered
    )


def _score(priorities: set[float], layout: Layout) -> tuple[list[int], int, int]:
    """More replicas running, by priority; then fewer disturbed; then more models served."""
    running = Counter(dict.fromkeys(priorities, 0))
    running.update(request.model.priority for request in layout.placed if not request.held)
    running.subtract(replica.allocation.priority for replica in layout.preempted)
    served = {
        request.replica_set
        for request in layout.placed
        if not (request.held or request.replica_set.kept or request.replica_set.old)
    }
    return [running[priority] for priority in sorted(running, reverse=True)], -len(layout.preempted), len(served)
