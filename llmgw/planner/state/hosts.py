"""The nodes of the config joined with what was observed of them, and their GPUs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from operator import attrgetter
from typing import NamedTuple

from llmgw.model.desired import Model, Node, NodeState
from llmgw.model.gpus import gib, gpu_class_of
from llmgw.model.snapshot import SeenGpu, SeenNode, Snapshot
from llmgw.model.training import Job, Resources
from llmgw.planner.state.drivers import Drivers, Unfit
from llmgw.planner.state.priority import Priority
from llmgw.protocol.admission import Vram

Labels = tuple[tuple[str, str], ...]
HostGroup = tuple[Labels, Unfit]  # hosts that every workload on the CPU treats alike


class Closed(StrEnum):
    """Why nothing new is placed on a host. Each value completes the sentence "the node is ..."."""

    UNREACHABLE = "unreachable"
    CORDONED = "cordoned"
    DRAINED = "drained"
    SLURM_UNKNOWN = "in an unknown state in Slurm"
    LENDING = "being lent to Slurm"
    LENT = "lent to Slurm"
    SLURM_JOBS = "still running Slurm jobs"
    SLURM_DRAINED = "drained in Slurm by somebody else"


_CLOSED_BY_STATE = {NodeState.CORDONED: Closed.CORDONED, NodeState.DRAINED: Closed.DRAINED}


class CpuRank(NamedTuple):
    """The lowest is the best host for work on the CPU."""

    load: float  # allocations per CPU
    has_gpus: bool
    order: int


class SizeRank(NamedTuple):
    memory_gib: int
    capability: float


@dataclass(eq=False, slots=True)
class Host:
    order: int  # its place among the hosts
    name: str
    node: Node
    seen: SeenNode
    labels: Labels  # only those that some node_selector asks about
    lacking: Unfit  # the engines for which it lacks the software
    state: NodeState  # by the config or by an operator's request
    lost_at: float | None = None  # when its replicas are given up. None: it is reachable
    closed: Closed | None = None
    leaving: str | None = None  # why its replicas must move off
    undecided: bool = False  # it cannot be told whether its replicas must move off
    gpus: dict[int, "Gpu"] = field(default_factory=dict)  # by index
    by_kind: dict["GpuKind", list["Gpu"]] = field(default_factory=dict)  # only the usable GPUs
    cpu_allocations: int = 0
    jobs: dict[str, tuple[str, Resources]] = field(default_factory=dict)  # by run, once the steps so far are done

    @property
    def group(self) -> HostGroup:
        return self.labels, self.lacking

    def why_leave(self, gpus: Iterable["Gpu"]) -> str | None:
        """Why the work on these of its GPUs must move off."""
        return self.leaving or next((gpu.leaving for gpu in gpus if gpu.leaving), None)

    def withhold(self, gpu: "Gpu") -> None:
        """Keeps new work off a GPU that is Slurm's."""
        if gpu.usable:
            gpu.usable, gpu.withheld = False, True
            self.by_kind[gpu.kind].remove(gpu)
            if not self.by_kind[gpu.kind]:
                del self.by_kind[gpu.kind]

    @property
    def cpu_rank(self) -> CpuRank:
        return CpuRank(self.cpu_allocations / max(self.seen.cpus, 1), bool(self.gpus), self.order)


class Gpu(Vram):
    """A GPU of the fleet. Whether something fits on it is decided by the admission rule, which it inherits."""

    __slots__ = ("allocations", "host", "kind", "leaving", "order", "seen", "usable", "withheld")

    def __init__(self, order: int, host: Host, seen: SeenGpu, kind: "GpuKind") -> None:
        node = host.node
        Vram.__init__(self, seen.memory_mib, seen.foreign_mib, node.reserve_mib)
        self.order, self.host, self.seen, self.kind = order, host, seen, kind
        self.usable = not seen.error and not (node.excluded and node.excludes(seen.index, seen.uuid))
        self.withheld = False  # it is unusable only because Slurm has it
        self.leaving: str | None = None  # why its work must move off, though the host's other work may stay
        self.allocations: list[Allocation] = []


class GpuKind:
    """GPUs that every workload treats alike: one class, one capability, the same labels and the same driver limits."""

    def __init__(self, gpu_class: str, capability: str | None, labels: Labels, unfit: Unfit, memory_gib: int) -> None:
        self.gpu_class, self.capability, self.labels, self.unfit = gpu_class, capability, labels, dict(unfit)
        self.size_rank = SizeRank(memory_gib, float(capability or 0))
        # Capacity keeps the rest, which covers only usable GPUs of open hosts.
        self.hosts: list[Host] = []
        self.gpu_count = 0
        self.most_per_host = 0
        self.largest_mib = 0
        self.whole_count: dict[int, int] = {}  # by host's order, the GPUs that can be taken whole
        self.wholes: list[tuple[int, int]] = []  # a sorted index of (that count, host's order)
        self.partials: list[tuple[int, int]] = []  # a sorted index of (free MiB, GPU's order), of the other GPUs


by_size = attrgetter("size_rank", "gpu_class", "labels")  # a sort key for kinds

Spot = tuple[Host, tuple[Gpu, ...]]  # where one node's part runs; it has no GPUs if it runs on the CPU


@dataclass(eq=False, slots=True)
class Allocation:
    """The room that a replica or a job takes."""

    owner: str  # the model's name, or "the job NAME"
    priority: Priority
    limit_mib: int | None  # None: it takes its GPUs whole
    spots: tuple[Spot, ...]

    @property
    def first_host(self) -> Host:
        return self.spots[0][0]

    @property
    def gpus(self) -> list[Gpu]:
        return [gpu for _, gpus in self.spots for gpu in gpus]


def read_hosts(
    nodes: Iterable[Node], models: Sequence[Model], snapshot: Snapshot, lost_after: float, jobs: Sequence[Job] = ()
) -> list[Host]:
    """The models and jobs decide which labels and driver limits tell kinds of GPU apart."""
    drivers = Drivers(models, jobs)
    selected = sorted(
        {key for model in models for key in model.node_selector}.union(*(job.node_selector for job in jobs))
    )
    kinds: dict[object, GpuKind] = {}
    hosts: list[Host] = []
    gpu_count = 0
    for node in nodes:
        labels = tuple([(key, node.labels[key]) for key in selected if key in node.labels])
        host = _host(len(hosts), node, labels, drivers, snapshot, lost_after)
        hosts.append(host)
        for index, seen in sorted({gpu.index: gpu for gpu in host.seen.gpus}.items()):
            unfit = drivers.unfit(node, host.seen, seen) + host.lacking
            key = gpu_class_of(seen.name, seen.memory_mib), seen.compute_capability, labels, unfit
            kind = kinds.get(key) or kinds.setdefault(key, GpuKind(*key, gib(seen.memory_mib)))
            gpu = host.gpus[index] = Gpu(gpu_count, host, seen, kind)
            gpu_count += 1
            if gpu.usable:
                host.by_kind.setdefault(kind, []).append(gpu)
    return hosts


def _host(order: int, node: Node, labels: Labels, drivers: Drivers, snapshot: Snapshot, lost_after: float) -> Host:
    seen = snapshot.node_named.get(node.name) or SeenNode(node.name, reachable=False)
    state = NodeState.DRAINED if node.name in snapshot.cluster_state.drains else node.state
    host = Host(
        order, node.name, node, seen, labels, drivers.lacking(node, seen), state, closed=_CLOSED_BY_STATE.get(state)
    )
    if not seen.reachable:
        host.closed = Closed.UNREACHABLE
        host.lost_at = (seen.silent_since or seen.last_seen or snapshot.taken_at) + lost_after
    if state is NodeState.DRAINED:
        host.leaving = f"{node.name} is drained"
    return host
