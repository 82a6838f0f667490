"""The fleet's GPUs and who has them, indexed so that finding room never scans the fleet."""

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from llmgw.model.desired import Desired, Node, NodeState
from llmgw.model.gpus import gib, gpu_class_of
from llmgw.model.snapshot import SeenGpu, SeenNode, Snapshot
from llmgw.planner.state.drivers import Drivers, Unfit
from llmgw.protocol.admission import IDLE_GPU_MIB

Key = TypeVar("Key", tuple[int, int], tuple[float, bool, int])


@dataclass(eq=False, slots=True)
class Host:
    order: int
    node: Node
    seen: SeenNode
    labels: tuple[tuple[str, str], ...]  # those that some selector asks about
    lost_at: float | None  # None: it is reachable
    state: NodeState  # by the config or by an operator's request
    undecided: bool = False  # it cannot be told whether its replicas must move off
    closed: str | None = None  # why nothing new lands here
    leaving: str | None = None  # why its replicas must move off
    gpus: dict[int, "Gpu"] = field(default_factory=dict)
    by_kind: dict["GpuKind", list["Gpu"]] = field(default_factory=dict)  # less the GPUs that cannot be used
    cpu_allocations: int = 0

    @property
    def name(self) -> str:
        return self.node.name

    @property
    def cpu_rank(self) -> tuple[float, bool, int]:
        """The least loaded first, and of those, nodes whose CPUs feed no GPUs."""
        return self.cpu_allocations / max(self.seen.cpus, 1), bool(self.gpus), self.order


@dataclass(eq=False, slots=True)
class Gpu:
    order: int
    host: Host
    seen: SeenGpu
    kind: "GpuKind"
    usable: bool
    usable_mib: int  # less what is foreign and reserved
    free: int
    allocations: list["Allocation"] = field(default_factory=list)

    @property
    def clean(self) -> bool:
        """Whether it would count as whole with nothing booked on it."""
        return self.seen.foreign_mib <= IDLE_GPU_MIB and self.usable_mib > 0

    @property
    def whole(self) -> bool:
        return not self.allocations and self.seen.foreign_mib <= IDLE_GPU_MIB and self.usable_mib > 0

    def fits(self, limit_mib: int | None) -> bool:
        return self.free >= limit_mib if limit_mib else self.whole

    def cost(self, limit_mib: int | None) -> int:
        return limit_mib or max(self.usable_mib, 1)


@dataclass(eq=False, slots=True)
class GpuKind:
    gpu_class: str
    capability: str | None
    labels: tuple[tuple[str, str], ...]
    unfit: Unfit
    memory_gib: int
    hosts: list[Host] = field(default_factory=list)  # the open ones, as is all below
    gpu_count: int = 0
    widest: int = 0
    largest: int = 0
    wholes: list[tuple[int, int]] = field(default_factory=list)  # sorted (whole GPUs, host's order)
    partials: list[tuple[int, int]] = field(default_factory=list)  # sorted (free MiB, slot's order), of the others
    whole_count: dict[int, int] = field(default_factory=dict)  # by host's order

    @property
    def size_rank(self) -> tuple[int, float, str, tuple[tuple[str, str], ...]]:
        return self.memory_gib, float(self.capability or 0), self.gpu_class, self.labels


Spot = tuple[Host, tuple[Gpu, ...]]  # one node's part of a replica; no slots on the CPU


@dataclass(eq=False, slots=True)
class Allocation:
    model: str
    priority: float  # the model's, unless it is on demand and gives way
    limit_mib: int | None
    spots: tuple[Spot, ...]

    @property
    def gpus(self) -> list[Gpu]:
        return [gpu for _, gpus in self.spots for gpu in gpus]


class Capacity:
    """Booking and unbooking are journalled, so that any attempt can be taken back."""

    def __init__(self, desired: Desired, snapshot: Snapshot) -> None:
        self.hosts: list[Host] = []
        self.gpus: list[Gpu] = []
        self.cpu_queues: dict[tuple[tuple[str, str], ...], list[tuple[float, bool, int]]] = {}  # sorted, by labels
        self.journal: list[tuple[Allocation, bool]] = []
        self._kinds: dict[object, GpuKind] = {}
        self._indexed = False
        drivers = Drivers(desired)
        asked = sorted({key for model in desired.models for key in model.node_selector})
        for node in desired.nodes:
            seen = snapshot.node_named.get(node.name) or SeenNode(node.name, reachable=False)
            silent_since = seen.silent_since or seen.last_seen or snapshot.taken_at
            labels = tuple((key, node.labels[key]) for key in asked if key in node.labels)
            state = NodeState.DRAINED if node.name in snapshot.cluster_state.drains else node.state
            host = Host(len(self.hosts), node, seen, labels, None, state)
            if not seen.reachable:
                host.lost_at, host.closed = silent_since + desired.policy.lost_after, "unreachable"
            elif state is not NodeState.READY:
                host.closed = state.value
            if state is NodeState.DRAINED:
                host.leaving = f"{node.name} is drained"
            self.hosts.append(host)
            for seen_gpu in sorted(seen.gpus, key=lambda seen_gpu: seen_gpu.index):
                self._add_gpu(host, seen_gpu, drivers.unfit(node, seen, seen_gpu))
        self.host_named: Mapping[str, Host] = {host.name: host for host in self.hosts}
        self.kinds = sorted(self._kinds.values(), key=lambda kind: kind.size_rank)

    def _add_gpu(self, host: Host, seen_gpu: SeenGpu, unfit: Unfit) -> None:
        key = gpu_class_of(seen_gpu.name, seen_gpu.memory_mib), seen_gpu.compute_capability, host.labels, unfit
        kind = self._kinds.get(key) or self._kinds.setdefault(key, GpuKind(*key, gib(seen_gpu.memory_mib)))
        usable = not seen_gpu.error and not (host.node.excluded and host.node.excludes(seen_gpu.index, seen_gpu.uuid))
        usable_mib = seen_gpu.memory_mib - seen_gpu.foreign_mib - host.node.reserve_mib
        gpu = host.gpus[seen_gpu.index] = Gpu(len(self.gpus), host, seen_gpu, kind, usable, usable_mib, usable_mib)
        self.gpus.append(gpu)
        if usable:
            host.by_kind.setdefault(kind, []).append(gpu)

    def index(self) -> None:
        """Called once, when every host's `closed` is final and what runs already is booked."""
        for host in self.hosts:
            if host.closed:
                continue
            self.cpu_queues.setdefault(host.labels, []).append(host.cpu_rank)
            for kind, gpus in host.by_kind.items():
                kind.hosts.append(host)
                kind.gpu_count += len(gpus)
                kind.widest = max(kind.widest, len(gpus))
                kind.largest = max(kind.largest, *(gpu.usable_mib for gpu in gpus))
                partials = [gpu for gpu in gpus if not gpu.whole]
                kind.partials += [(gpu.free, gpu.order) for gpu in partials]
                kind.whole_count[host.order] = len(gpus) - len(partials)
                kind.wholes.append((len(gpus) - len(partials), host.order))
        for queue in self.cpu_queues.values():
            queue.sort()
        for kind in self.kinds:
            kind.wholes.sort()
            kind.partials.sort()
        self._indexed = True
        self.journal.clear()

    @contextmanager
    def lacking(self, host: Host) -> Iterator[None]:
        """Closes a host for a trial, which must leave it booked as it found it."""
        entries: list[tuple[list[Any], Any]] = [] if host.closed else [(self.cpu_queues[host.labels], host.cpu_rank)]
        for kind, gpus in host.by_kind.items() if entries else ():
            entries.append((kind.wholes, (kind.whole_count[host.order], host.order)))
            entries += [(kind.partials, (gpu.free, gpu.order)) for gpu in gpus if not gpu.whole]
        kinds, closed, host.closed = list(host.by_kind) if entries else [], host.closed, "lost"
        for ordered, key in entries:
            del ordered[bisect_left(ordered, key)]
        for kind in kinds:
            kind.hosts.remove(host)
        yield
        host.closed = closed
        for ordered, key in entries:
            insort(ordered, key)
        for kind in kinds:
            insort(kind.hosts, host, key=lambda other: other.order)

    def book(self, allocation: Allocation) -> None:
        self.journal.append((allocation, True))
        self._change(allocation, True)

    def unbook(self, allocation: Allocation) -> None:
        self.journal.append((allocation, False))
        self._change(allocation, False)

    def mark(self) -> int:
        return len(self.journal)

    def undo(self, mark: int) -> list[tuple[Allocation, bool]]:
        """Goes back to the mark, and returns what `redo` needs to come forward again."""
        undone = self.journal[mark:]
        del self.journal[mark:]
        for allocation, booked in reversed(undone):
            self._change(allocation, not booked)
        return undone

    def redo(self, changes: Iterable[tuple[Allocation, bool]]) -> None:
        for allocation, booked in changes:
            (self.book if booked else self.unbook)(allocation)

    def _change(self, allocation: Allocation, booked: bool) -> None:
        for host, gpus in allocation.spots:
            indexed = self._indexed and not host.closed
            if not gpus:
                before = host.cpu_rank
                host.cpu_allocations += 1 if booked else -1
                if indexed:
                    _move(self.cpu_queues[host.labels], before, host.cpu_rank)
            for gpu in gpus:
                was_whole, was_free = gpu.whole, gpu.free
                if booked:
                    gpu.allocations.append(allocation)
                    gpu.free -= gpu.cost(allocation.limit_mib)
                else:
                    gpu.allocations.remove(allocation)
                    gpu.free += gpu.cost(allocation.limit_mib)
                if indexed and gpu.usable:
                    _reindex(gpu, was_whole, was_free)

    def candidates(self, kind: GpuKind, width: int, limit_mib: int | None) -> Iterator[Spot]:
        """Where one node's part fits, the tightest fit first. A host may come more than once."""
        if limit_mib:
            partials = kind.partials
            for at in range(bisect_left(partials, (limit_mib, -1)), len(partials)):
                gpu = self.gpus[partials[at][1]]
                if gpus := (gpu,) if width == 1 else room_on(gpu.host, kind, width, limit_mib):
                    yield gpu.host, gpus
        wholes = kind.wholes
        for at in (
            range(bisect_left(wholes, (width, -1)), len(wholes)) if not limit_mib or limit_mib <= kind.largest else ()
        ):
            host = self.hosts[wholes[at][1]]
            if gpus := room_on(host, kind, width, limit_mib):
                yield host, gpus


def room_on(
    host: Host, kind: GpuKind, width: int, limit_mib: int | None, without: frozenset[Gpu] = frozenset()
) -> tuple[Gpu, ...]:
    """The host's GPUs that fit most tightly, or none if it has too few."""
    gpus = [gpu for gpu in host.by_kind.get(kind, ()) if gpu.fits(limit_mib) and gpu not in without]
    if len(gpus) < width:
        return ()
    if limit_mib and len(gpus) > width:
        gpus = sorted(sorted(gpus, key=lambda gpu: (gpu.whole, gpu.free))[:width], key=lambda gpu: gpu.order)
    return tuple(gpus[:width])


def _reindex(gpu: Gpu, was_whole: bool, was_free: int) -> None:
    kind, host, whole = gpu.kind, gpu.host.order, gpu.whole
    if not was_whole:
        del kind.partials[bisect_left(kind.partials, (was_free, gpu.order))]
    if not whole:
        insort(kind.partials, (gpu.free, gpu.order))
    if whole != was_whole:
        before = kind.whole_count[host]
        kind.whole_count[host] += 1 if whole else -1
        _move(kind.wholes, (before, host), (kind.whole_count[host], host))


def _move(ordered: list[Key], old: Key, new: Key) -> None:
    del ordered[bisect_left(ordered, old)]
    insort(ordered, new)
