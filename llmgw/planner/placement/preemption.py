"""Makes room for a request by stopping replicas of lower priority."""

from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from llmgw.planner.placement.layout import Layout
from llmgw.planner.placement.options import Shape
from llmgw.planner.placement.requests import PlacementRequest, placement
from llmgw.planner.state.hosts import Allocation, Gpu, GpuKind, Host
from llmgw.planner.state.priority import LOWEST, Priority, normal
from llmgw.planner.state.replicas import Replica

HostOrders = dict[tuple[Shape, Priority], list[tuple[Host, GpuKind]]]


class _Cost(NamedTuple):
    """Of stopping a set of replicas. The lowest is chosen."""

    highest_priority: Priority
    replicas: int
    mib: int


class _Eviction(NamedTuple):
    """How to make room for one node's part."""

    cost: _Cost
    host: Host
    gpus: tuple[Gpu, ...]
    victims: list[Allocation]


class Preempter:
    def __init__(self, layout: Layout, running: Mapping[Allocation, Replica], orders: HostOrders | None = None) -> None:
        """`running` has the replicas that no step stops yet. The attempts at one packing share `orders`."""
        self._orders = {} if orders is None else orders
        self._layout, self._running = layout, running
        self._lowest = min((allocation.priority for allocation in running), default=None)
        self._queues: dict[tuple[Shape, Priority], deque[tuple[Host, GpuKind]]] = {}

    def make_room(self, request: PlacementRequest) -> list[Replica]:
        """Places the request and returns the victims, or returns none and changes nothing."""
        priority, layout = normal(request.model.priority), self._layout
        if self._lowest is None or self._lowest >= priority or request.reserve_only:
            return []
        for option in request.options:
            evictions = self._choose(option.shape, priority, request.replica_set.failures.hosts)
            victims = [self._running[each] for each in dict.fromkeys(v for one in evictions for v in one.victims)]
            if victims:
                for victim in victims:
                    layout.capacity.unbook(victim.allocation)
                    layout.preempted[victim] = request
                layout.add(placement(request, option, tuple((one.host, one.gpus) for one in evictions)))
                layout.pinned.add(request)
                return victims
        return []

    def _choose(self, shape: Shape, priority: Priority, avoided: frozenset[Host]) -> list[_Eviction]:
        """One eviction for each of the shape's nodes, all on GPUs of one class, or none."""
        queue = self._queue(shape, priority)
        while queue and not self._evict(*queue[0], shape, priority):
            queue.popleft()
        by_class: dict[str, dict[Host, _Eviction]] = defaultdict(dict)
        for host, kind in sorted(queue, key=lambda place: place[0] in avoided) if avoided else queue:
            if eviction := self._evict(host, kind, shape, priority):
                chosen = by_class[kind.gpu_class]
                chosen.setdefault(host, eviction)
                if len(chosen) == shape.nodes:
                    return list(chosen.values())
        return []

    def _queue(self, shape: Shape, priority: Priority) -> deque[tuple[Host, GpuKind]]:
        """The hosts to try, the cheapest first. The costs may be out of date, so each host is evaluated again."""
        key = shape, priority
        if key not in self._orders:
            places = [(host, kind) for kind in self._layout.search.kinds(shape) for host in kind.hosts]
            costs = {place: eviction.cost for place in places if (eviction := self._evict(*place, shape, priority))}
            self._orders[key] = sorted(costs, key=costs.__getitem__) + [each for each in places if each not in costs]
        if key not in self._queues:
            self._queues[key] = deque(self._orders[key])
        return self._queues[key]

    def _evict(self, host: Host, kind: GpuKind, shape: Shape, priority: Priority) -> _Eviction | None:
        on_gpu = {
            gpu: found for gpu in host.by_kind[kind] if (found := self._victims(gpu, shape, priority)) is not None
        }
        if len(on_gpu) < shape.width:
            return None
        chosen: list[Gpu] = []
        victims: dict[Allocation, None] = {}
        for _ in range(shape.width):  # a victim on several GPUs frees the others at no further cost
            gpu = min(on_gpu, key=lambda gpu: self._cost(each for each in on_gpu[gpu] if each not in victims))
            victims.update(dict.fromkeys(on_gpu.pop(gpu)))
            chosen.append(gpu)
        return _Eviction(self._cost(victims), host, tuple(sorted(chosen, key=lambda gpu: gpu.order)), list(victims))

    def _victims(self, gpu: Gpu, shape: Shape, priority: Priority) -> list[Allocation] | None:
        """What must leave the GPU for the shape to fit. None: it cannot be made to fit."""
        if not shape.limit_mib and not gpu.idle:
            return None
        lower = [each for each in gpu.allocations if each.priority < priority and each in self._running]
        spare = gpu.free + sum(gpu.cost(allocation.limit_mib) for allocation in lower) - gpu.cost(shape.limit_mib)
        if spare < 0:
            return None
        # Those of the highest priority, and of those the smallest, are spared while there is room for them.
        lower.sort(key=lambda allocation: (allocation.priority, -gpu.cost(allocation.limit_mib)), reverse=True)
        victims = []
        for allocation in lower:
            if gpu.cost(allocation.limit_mib) <= spare:
                spare -= gpu.cost(allocation.limit_mib)
            else:
                victims.append(allocation)
        return victims

    def _cost(self, victims: Iterable[Allocation]) -> _Cost:
        """A replica that is about to be replaced anyway costs nothing."""
        counted = [victim for victim in victims if not self._running[victim].superseded]
        mib = sum(gpu.cost(victim.limit_mib) for victim in counted for gpu in victim.gpus)
        return _Cost(max((victim.priority for victim in counted), default=LOWEST), len(counted), mib)
