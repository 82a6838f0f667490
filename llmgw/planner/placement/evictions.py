"""What must be stopped for a replica to fit on certain GPUs, and what that costs."""

from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

from llmgw.planner.state.capacity import Capacity
from llmgw.planner.state.hosts import Allocation, Gpu, GpuKind
from llmgw.planner.state.priority import LOWEST, Priority
from llmgw.planner.state.replicas import Replica


class Room(NamedTuple):
    """What one node's part of a replica needs."""

    kind: GpuKind
    width: int
    limit_mib: int | None


class Cost(NamedTuple):
    """Of stopping a set of replicas. The lowest is chosen."""

    highest_priority: Priority
    replicas: int
    mib: int


class Eviction(NamedTuple):
    cost: Cost
    gpus: tuple[Gpu, ...]
    victims: list[Allocation]


Place = Sequence[Gpu]  # where a part may go: one GPU, or for a wider part, a host's GPUs of one kind
Ranked = tuple[Cost, int]  # a place, by the order of its first GPU
_FREE = Cost(LOWEST, 0, 0)


def place_of(gpu: Gpu, width: int) -> Place:
    return (gpu,) if width == 1 else gpu.host.by_kind[gpu.kind]


class _Stairs:
    """How one GPU's free VRAM grows as its replicas are stopped, from the lowest priority up."""

    __slots__ = ("_free", "_gpu", "_priorities")

    def __init__(
        self, gpu: Gpu, free: int, booked: Iterable[Allocation], running: Mapping[Allocation, Replica]
    ) -> None:
        self._gpu, self._free, self._priorities = gpu, [free], [LOWEST]
        for allocation in sorted(filter(running.__contains__, booked), key=attrgetter("priority")):
            mib = gpu.cost(allocation.limit_mib)
            if running[allocation].superseded:
                self._free = [step + mib for step in self._free]
            else:
                self._free.append(self._free[-1] + mib)
                self._priorities.append(allocation.priority)

    def least_cost(self, limit_mib: int | None) -> Cost | None:
        """No eviction on this GPU costs less. None: there is none."""
        needed = self._gpu.cost(limit_mib)
        step = bisect_left(self._free, needed)
        if step == len(self._free):
            return None
        return Cost(self._priorities[step], 1, needed - self._free[0]) if step else _FREE


class Evictions:
    """The attempts at one packing share it, since they all start from the bookings that it was made with."""

    def __init__(self, capacity: Capacity, running: Mapping[Allocation, Replica]) -> None:
        """`running` has the replicas that no step stops yet."""
        self.running = running
        self.lowest = min((allocation.priority for allocation in running), default=None)
        self._at_start = {gpu: (gpu.free, gpu.allocations[:]) for gpu in capacity.gpus} if running else {}
        self._stairs: dict[GpuKind, dict[Gpu, _Stairs]] = {}
        self._ranked: dict[Room, list[Ranked]] = {}

    def ranked_at_start(self, room: Room) -> list[Ranked]:
        """Every place where room could be made, sorted by a cost that is never more than the real one."""
        kind, width, limit_mib = room
        if kind not in self._stairs:
            gpus = (gpu for host in kind.hosts for gpu in host.by_kind[kind])
            self._stairs[kind] = {gpu: _Stairs(gpu, *self._at_start[gpu], self.running) for gpu in gpus}
        if room not in self._ranked:
            stairs = self._stairs[kind]
            if width == 1:
                ranked = [(cost, gpu.order) for gpu, each in stairs.items() if (cost := each.least_cost(limit_mib))]
            else:
                ranked = []
                for place in (host.by_kind[kind] for host in kind.hosts):
                    costs = sorted(filter(None, [stairs[gpu].least_cost(limit_mib) for gpu in place]))
                    ranked += [(cost, place[0].order) for cost in costs[width - 1 : width]]
            self._ranked[room] = sorted(ranked)
        return self._ranked[room]

    def at(self, place: Place, room: Room, priority: Priority) -> Eviction | None:
        """None if stopping all that is below the priority would not make room."""
        if room.width == 1:
            lone = self._victims(place[0], room.limit_mib, priority)
            return None if lone is None else Eviction(self._cost(lone), (place[0],), lone)
        on_gpu = {gpu: found for gpu in place if (found := self._victims(gpu, room.limit_mib, priority)) is not None}
        if len(on_gpu) < room.width:
            return None
        chosen: list[Gpu] = []
        victims: dict[Allocation, None] = {}
        for _ in range(room.width):  # a victim on several GPUs frees the others at no further cost
            gpu = min(on_gpu, key=lambda gpu: self._cost(each for each in on_gpu[gpu] if each not in victims))
            victims.update(dict.fromkeys(on_gpu.pop(gpu)))
            chosen.append(gpu)
        return Eviction(self._cost(victims), tuple(sorted(chosen, key=lambda gpu: gpu.order)), list(victims))

    def _victims(self, gpu: Gpu, limit_mib: int | None, priority: Priority) -> list[Allocation] | None:
        """What must leave the GPU. None: the part cannot be made to fit."""
        if not limit_mib and not gpu.idle:
            return None
        spare = gpu.free - gpu.cost(limit_mib)
        lower: list[tuple[Priority, int, int, Allocation]] = []
        for allocation in gpu.allocations:
            if allocation in self.running and allocation.priority < priority:
                spare += (mib := gpu.cost(allocation.limit_mib))
                lower.append((allocation.priority, -mib, -len(lower), allocation))
        if spare < 0:
            return None
        # Those of the highest priority, and of those the smallest, are spared while there is room for them.
        lower.sort(reverse=True)
        victims = []
        for _, minus_mib, _, allocation in lower:
            if -minus_mib <= spare:
                spare += minus_mib
            else:
                victims.append(allocation)
        return victims

    def _cost(self, victims: Iterable[Allocation]) -> Cost:
        """A replica that is about to be replaced anyway costs nothing."""
        highest, replicas, mib = LOWEST, 0, 0
        for victim in victims:
            if not self.running[victim].superseded:
                highest, replicas = max(highest, victim.priority), replicas + 1
                for _, gpus in victim.spots:
                    for gpu in gpus:
                        mib += gpu.cost(victim.limit_mib)
        return Cost(highest, replicas, mib)
