"""Makes room for a want by stopping replicas of lower models."""

from collections import defaultdict, deque
from collections.abc import Mapping
from math import inf

from llmgw.planner.placement.layout import Layout
from llmgw.planner.placement.options import Shape
from llmgw.planner.placement.search import PlacementRequest, placement
from llmgw.planner.state.capacity import Allocation, Gpu, GpuKind, Host, Spot
from llmgw.planner.state.classification import BEING_REPLACED, Replica

Cost = tuple[float, int, int]  # the highest priority among the victims, their number, and their MiB
Orders = dict[tuple[Shape, int], list[tuple[Host, GpuKind]]]


class Preempter:
    def __init__(self, layout: Layout, running: Mapping[Allocation, Replica], orders: Orders | None = None) -> None:
        """`residents` are the running replicas that no step stops yet. Attempts at one packing share `orders`."""
        self._orders = {} if orders is None else orders
        self._layout, self._running = layout, running
        self._lowest = min((allocation.priority for allocation in running), default=None)
        self._queues: dict[tuple[Shape, int], deque[tuple[Host, GpuKind]]] = {}

    def make_room(self, request: PlacementRequest) -> list[Replica]:
        """Places the want and returns the victims, or returns none and changes nothing."""
        if self._lowest is None or self._lowest >= request.model.priority or request.held:
            return []
        for option in request.options:
            spots, victims = self._choose(option[1], request)
            if spots:
                for victim in victims:
                    self._layout.capacity.unbook(victim)
                    self._layout.preempted[self._running[victim]] = request
                self._layout.put(placement(request, option, spots))
                self._layout.pinned.add(request)
                return [self._running[victim] for victim in victims]
        return []

    def _choose(self, shape: Shape, request: PlacementRequest) -> tuple[tuple[Spot, ...], list[Allocation]]:
        priority = request.model.priority
        queue = self._queue(shape, priority)
        while queue and not self._clear_host(*queue[0], shape, priority):
            queue.popleft()
        avoided = request.replica_set.failures.hosts
        by_class: dict[str, dict[Host, tuple[tuple[Gpu, ...], list[Allocation]]]] = defaultdict(dict)
        for host, kind in sorted(queue, key=lambda item: item[0] in avoided) if avoided else queue:
            if cleared := self._clear_host(host, kind, shape, priority):
                parts = by_class[kind.gpu_class]
                parts.setdefault(host, cleared[1:])
                if len(parts) == shape.nodes:
                    victims = list(dict.fromkeys(victim for _, victims in parts.values() for victim in victims))
                    return tuple((host, gpus) for host, (gpus, _) in parts.items()) if victims else (), victims
        return (), []

    def _queue(self, shape: Shape, priority: int) -> deque[tuple[Host, GpuKind]]:
        """The hosts where it could be done, the cheapest first. Each is looked at again when its turn comes."""
        key = shape, priority
        if key not in self._orders:
            places = [(host, kind) for kind in self._layout.search.kinds(shape) for host in kind.hosts]
            costs = {place: cleared[0] for place in places if (cleared := self._clear_host(*place, shape, priority))}
            self._orders[key] = [
                *sorted(costs, key=costs.__getitem__),
                *(place for place in places if place not in costs),
            ]
        if key not in self._queues:
            self._queues[key] = deque(self._orders[key])
        return self._queues[key]

    def _clear_host(
        self, host: Host, kind: GpuKind, shape: Shape, priority: int
    ) -> tuple[Cost, tuple[Gpu, ...], list[Allocation]] | None:
        cleared = {
            gpu: victims for gpu in host.by_kind[kind] if (victims := self._clear(gpu, shape, priority)) is not None
        }
        if len(cleared) < shape.width:
            return None
        chosen: list[Gpu] = []
        to_stop: dict[Allocation, None] = {}
        for _ in range(shape.width):  # a victim on several GPUs frees the others at no further cost
            gpu = min(
                cleared,
                key=lambda gpu: self._cost([allocation for allocation in cleared[gpu] if allocation not in to_stop]),
            )
            to_stop.update(dict.fromkeys(cleared.pop(gpu)))
            chosen.append(gpu)
        return self._cost(list(to_stop)), tuple(sorted(chosen, key=lambda gpu: gpu.order)), list(to_stop)

    def _clear(self, gpu: Gpu, shape: Shape, priority: int) -> list[Allocation] | None:
        if not shape.limit_mib and not gpu.clean:
            return None
        lower = [
            allocation
            for allocation in gpu.allocations
            if allocation.priority < priority and allocation in self._running
        ]
        lower.sort(key=lambda allocation: (-allocation.priority, gpu.cost(allocation.limit_mib)))
        spare = gpu.free + sum(gpu.cost(allocation.limit_mib) for allocation in lower) - gpu.cost(shape.limit_mib)
        if spare < 0:
            return None
        victims = []
        for allocation in lower:  # the highest, and then the smallest, are spared while there is room for them
            if gpu.cost(allocation.limit_mib) <= spare:
                spare -= gpu.cost(allocation.limit_mib)
            else:
                victims.append(allocation)
        return victims

    def _cost(self, victims: list[Allocation]) -> Cost:
        """One that is on its way out anyway costs nothing."""
        victims = [victim for victim in victims if self._running[victim].why != BEING_REPLACED]
        if not victims:
            return -inf, 0, 0
        mib = sum(gpu.cost(victim.limit_mib) for victim in victims for gpu in victim.gpus)
        return max(victim.priority for victim in victims), len(victims), mib
