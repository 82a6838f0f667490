"""Places a set of requests: as many as fit, the models of higher priority first.

The first attempt follows every preference. Tighter strategies are tried only if that leaves a request unplaced or
preempts a replica. The attempt with the best score wins, and is then rebalanced.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from math import inf
from typing import NamedTuple

from llmgw.planner.placement.backtracking import Backtracker
from llmgw.planner.placement.evictions import Evictions
from llmgw.planner.placement.layout import Layout
from llmgw.planner.placement.options import Options, Shape
from llmgw.planner.placement.preemption import Preempter
from llmgw.planner.placement.rebalancing import rebalance
from llmgw.planner.placement.requests import PlacementRequest
from llmgw.planner.placement.search import PREFERRED, Search, Strategy, pressure
from llmgw.planner.state import priority
from llmgw.planner.state.capacity import Capacity, Change
from llmgw.planner.state.hosts import Allocation
from llmgw.planner.state.replicas import Replica, ReplicaSet

Successor = Callable[[Replica], PlacementRequest | None]  # the request that replaces a preempted replica, if any

_BACKTRACKED = 2  # how many of the best attempts are made again with backtracking
_OVERFULL = 200  # if a tight attempt preempts so many replicas, the cause is not the packing, and no other is made


class _QueueRank(NamedTuple):
    """Among models of one priority, the lowest is placed first."""

    lacks_standby: bool  # a model that gave up its room for its own next version gets that room first
    # Fixed counts come before autoscaled models, and of those the longest awaited comes first. Otherwise a model that
    # has just been preempted would take its GPU back.
    starved_since: float
    # The rest puts the hardest to place first.
    on_cpu: bool
    after_wholes: bool
    eligible_gpus: int
    minus_width: int
    minus_size_mib: int
    name: str


class _Score(NamedTuple):
    """The highest attempt is the best."""

    gained: list[int]  # replicas placed less replicas preempted, for each priority from the highest down
    minus_preempted: int
    newly_served: int  # models that had no replica


class Packer:
    def __init__(
        self,
        capacity: Capacity,
        options: Options,
        settled: Mapping[ReplicaSet, list[Allocation]],
        running: Mapping[Allocation, Replica],
    ) -> None:
        """`settled` has the allocations that each model keeps, and `running` the replicas that may be preempted."""
        self._capacity, self._options, self._settled, self._running = capacity, options, settled, running
        self._evictions = Evictions(capacity, running)

    def pack(self, requests: Sequence[PlacementRequest], successor: Successor) -> Layout:
        """The result stays booked."""
        demand, mark = pressure(requests), self._capacity.mark()
        tried: dict[Layout, list[Change]] = {}

        def best_first() -> list[Layout]:
            priorities = {priority.normal(request.model.priority) for request in requests}
            priorities |= {allocation.priority for allocation in self._running}
            return sorted(tried, key=lambda layout: _score(layout, priorities), reverse=True)

        def attempts() -> Iterator[tuple[Strategy, bool]]:
            for strategy in _strategies(requests):
                yield strategy, False
                if not strategy.spread and all(len(layout.preempted) > _OVERFULL for layout in tried):
                    return
            yield from ((layout.search.strategy, True) for layout in best_first()[:_BACKTRACKED])

        for strategy, backtracking in attempts():
            layout = Layout(Search(self._capacity, self._options, strategy, demand), self._settled, self._running)
            self._attempt(layout, requests, successor, backtracking)
            left_over = any(request.options and not request.reserve_only for request in layout.unplaced)
            if not (left_over or layout.preempted) or not layout.placed:  # if nothing fits, no strategy will help
                break
            tried[layout] = self._capacity.undo(mark)
        else:
            layout = best_first()[0]
            self._capacity.redo(tried[layout])
        if layout.search.strategy != PREFERRED:
            layout.search = Search(self._capacity, self._options, PREFERRED, demand)
            rebalance(layout)
        layout.unplaced = [request for request in layout.unplaced if not layout.place(request)]
        return layout

    def _attempt(
        self, layout: Layout, requests: Sequence[PlacementRequest], successor: Successor, backtracking: bool
    ) -> None:
        by_priority: dict[int, list[PlacementRequest]] = defaultdict(list)
        for request in requests:
            by_priority[request.model.priority].append(request)
        backtracker = Backtracker(layout)
        preempter = Preempter(layout, self._evictions)
        while by_priority:
            queue = _in_order(by_priority.pop(max(by_priority)), layout.search.strategy)
            for reserve_only in (False, True):
                left = [each for each in queue if each.reserve_only == reserve_only and not layout.place(each)]
                left.sort(key=lambda request: request.preempts_below, reverse=True)
                hopeless: set[object] = set()
                for request in left:
                    shapes: object = tuple([option.shape for option in request.options])
                    if request.model.spread:  # fewer nodes are open to it than to others of its shapes
                        shapes = request.replica_set, request.replaces
                    if shapes in hopeless:
                        layout.unplaced.append(request)
                    elif layout.place(request) or (backtracking and backtracker.make_room(request)):
                        continue
                    elif victims := preempter.make_room(request):
                        for replacement in filter(None, map(successor, victims)):
                            by_priority[replacement.model.priority].append(replacement)
                    else:
                        hopeless.add(shapes)
                        layout.unplaced.append(request)


def _strategies(requests: Sequence[PlacementRequest]) -> Iterator[Strategy]:
    """Only those that could make a difference to these requests."""
    yield PREFERRED
    yield Strategy(spread=False)
    if len({bool(option.shape.limit_mib) for request in requests for option in request.options}) > 1:
        yield Strategy(spread=False, limits_on_large=True)
        yield Strategy(spread=False, wholes_first=True)
    if any(len(request.options) > 1 for request in requests):
        yield Strategy(spread=False, smallest_profile=True)
    replica_sets = {request.replica_set for request in requests}
    if len(replica_sets) > 1 and any(replica_set.wanted > 1 for replica_set in replica_sets):
        yield Strategy(spread=False, fair=True)


def _in_order(requests: list[PlacementRequest], strategy: Strategy) -> list[PlacementRequest]:
    by_model: dict[ReplicaSet, list[PlacementRequest]] = defaultdict(list)
    for request in requests:
        by_model[request.replica_set].append(request)
    groups = sorted(by_model.values(), key=lambda group: _queue_rank(group[0], strategy))
    ordered = [request for group in groups for request in group]
    if strategy.fair:
        firsts = {group[0] for replica_set, group in by_model.items() if not (replica_set.kept or replica_set.old)}
        ordered.sort(key=lambda request: (not request.replica_set.standby, request not in firsts))
    return ordered


def _queue_rank(request: PlacementRequest, strategy: Strategy) -> _QueueRank:
    replica_set, shapes = request.replica_set, [option.shape for option in request.options]
    smallest = min(shapes, key=lambda shape: (shape.width * shape.nodes, shape.size_mib), default=None)
    width = smallest.width * smallest.nodes if smallest else 0
    return _QueueRank(
        lacks_standby=not replica_set.standby,
        starved_since=replica_set.scale_target.starved_since if replica_set.scale_target else -inf,
        on_cpu=not width,
        after_wholes=strategy.wholes_first and (not smallest or bool(smallest.limit_mib)),
        eligible_gpus=_eligible_gpus(shapes),
        minus_width=-width,
        minus_size_mib=-smallest.size_mib if smallest else 0,
        name=replica_set.name,
    )


def _eligible_gpus(shapes: Sequence[Shape]) -> int:
    if len(shapes) == 1:
        return shapes[0].gpu_count
    return sum(kind.gpu_count for kind in {kind for shape in shapes for kind in shape.kinds})


def _score(layout: Layout, priorities: set[priority.Priority]) -> _Score:
    started = [placement for request, placement in layout.placed.items() if not request.reserve_only]
    gained = Counter(dict.fromkeys(priorities, 0))
    gained.update(placement.priority for placement in started)
    gained.subtract(replica.allocation.priority for replica in layout.preempted)
    replica_sets = {placement.request.replica_set for placement in started}
    return _Score(
        gained=[gained[tier] for tier in sorted(gained, reverse=True)],
        minus_preempted=-len(layout.preempted),
        newly_served=sum(not (replica_set.kept or replica_set.old) for replica_set in replica_sets),
    )
