"""Makes room for a request by stopping replicas of lower priority, the cheapest first.

For each kind of room there is a heap of places by cost. A booking makes a place dearer, which is found out when that
place comes to the top. Only a stop makes one cheaper, so the heaps take in the GPUs that victims have left.
"""

from collections import defaultdict
from collections.abc import Iterator
from heapq import heappop, heappush

from llmgw.planner.placement.evictions import Eviction, Evictions, Ranked, Room, place_of
from llmgw.planner.placement.layout import Layout
from llmgw.planner.placement.options import Shape
from llmgw.planner.placement.requests import PlacementRequest, placement
from llmgw.planner.state.hosts import Gpu, GpuKind, Host
from llmgw.planner.state.priority import Priority
from llmgw.planner.state.replicas import Replica


class Preempter:
    """Requests must come in order of falling `preempts_below`, since a place that one cannot get is dropped."""

    def __init__(self, layout: Layout, evictions: Evictions) -> None:
        self._layout, self._evictions = layout, evictions
        self._heaps: dict[Room, list[Ranked]] = {}
        self._vacated: dict[GpuKind, list[Gpu]] = defaultdict(list)
        self._taken_in: dict[Room, int] = defaultdict(int)  # how many of the vacated GPUs each heap has seen

    def make_room(self, request: PlacementRequest) -> list[Replica]:
        """Places the request and returns the victims, or returns none and changes nothing."""
        priority, layout = request.preempts_below, self._layout
        if not self._evictions.lowest or self._evictions.lowest >= priority or request.reserve_only:
            return []
        for option in request.options:
            chosen = self._choose(option.shape, priority, request.replica_set.failures.hosts, layout.barred(request))
            allocations = dict.fromkeys(victim for eviction in chosen for victim in eviction.victims)
            if victims := [self._evictions.running[allocation] for allocation in allocations]:
                for victim in victims:
                    layout.capacity.unbook(victim.allocation)
                    layout.preempted[victim] = request
                layout.add(placement(request, option, tuple((each.gpus[0].host, each.gpus) for each in chosen)))
                layout.pinned.add(request)
                for gpu in (gpu for allocation in allocations for gpu in allocation.gpus):
                    if gpu.usable and gpu.free > 0 and not gpu.host.closed:
                        self._vacated[gpu.kind].append(gpu)
                return victims
        return []

    def _choose(
        self, shape: Shape, priority: Priority, avoided: frozenset[Host], barred: frozenset[Host]
    ) -> list[Eviction]:
        """One eviction for each of the shape's nodes, all on GPUs of one class, or none."""
        looked_at: list[tuple[list[Ranked], Ranked]] = []
        by_class: dict[str, dict[Host, Eviction]] = defaultdict(dict)
        try:
            allowed = (each for each in self._cheapest(shape, priority, looked_at) if each.gpus[0].host not in barred)
            for eviction in _avoiding(avoided, allowed):
                chosen = by_class[eviction.gpus[0].kind.gpu_class]
                chosen.setdefault(eviction.gpus[0].host, eviction)
                if len(chosen) == shape.nodes:
                    return list(chosen.values())
            return []
        finally:
            for heap, entry in looked_at:
                heappush(heap, entry)

    def _cheapest(
        self, shape: Shape, priority: Priority, taken: list[tuple[list[Ranked], Ranked]]
    ) -> Iterator[Eviction]:
        """What it yields it takes off the heaps, and adds to `taken`."""
        rooms = [Room(kind, shape.width, shape.limit_mib) for kind in self._layout.search.kinds(shape)]
        heaps, gpus = [self._heap(room, priority) for room in rooms], self._layout.capacity.gpus
        while tops := [(heap[0][0], at) for at, heap in enumerate(heaps) if heap]:
            cost, at = min(tops)
            if cost.highest_priority >= priority:
                return
            order = heappop(heaps[at])[1]
            if eviction := self._evictions.at(place_of(gpus[order], shape.width), rooms[at], priority):
                if eviction.cost > cost:
                    heappush(heaps[at], (eviction.cost, order))
                else:
                    taken.append((heaps[at], (eviction.cost, order)))
                    yield eviction

    def _heap(self, room: Room, priority: Priority) -> list[Ranked]:
        if room not in self._heaps:
            self._heaps[room] = self._evictions.ranked_at_start(room)[:]
        heap, vacated = self._heaps[room], self._vacated[room.kind]
        for gpu in dict.fromkeys(vacated[self._taken_in[room] :]):
            place = place_of(gpu, room.width)
            if eviction := self._evictions.at(place, room, priority):
                heappush(heap, (eviction.cost, place[0].order))
        self._taken_in[room] = len(vacated)
        return heap


def _avoiding(avoided: frozenset[Host], evictions: Iterator[Eviction]) -> Iterator[Eviction]:
    """Those on the avoided hosts come last."""
    last = []
    for eviction in evictions:
        if eviction.gpus[0].host in avoided:
            last.append(eviction)
        else:
            yield eviction
    yield from last
