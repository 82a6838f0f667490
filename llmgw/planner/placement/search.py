"""Finds room for one replica among what is free."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from heapq import merge
from itertools import chain, islice

from llmgw.model.desired import Model, Profile
from llmgw.planner.placement.options import Option, Options, Shape
from llmgw.planner.state.capacity import Allocation, Capacity, Gpu, GpuKind, Host, Spot, room_on
from llmgw.planner.state.classification import Replica, ReplicaSet

_LOOKS = 24  # how far a preference is searched for, so that a model with a replica on every node stays cheap
NOBODY: frozenset[Host] = frozenset()
NO_GPUS: frozenset[Gpu] = frozenset()


@dataclass(eq=False, slots=True)
class PlacementRequest:
    replica_set: ReplicaSet
    model: Model
    options: tuple[Option, ...]
    reason: str
    replaces: Replica | None = None
    held: bool = False  # it only keeps the room from lower models, while its own backs off


@dataclass(eq=False, slots=True)
class Placement(Allocation):
    request: PlacementRequest
    profile: Profile
    shape: Shape


def placement(request: PlacementRequest, option: Option, spots: tuple[Spot, ...]) -> Placement:
    return Placement(request.model.name, request.model.priority, option[1].limit_mib, spots, request, *option)


@dataclass(frozen=True)
class Strategy:
    """Which preferences a search indulges. Staying away from earlier failures is no matter of taste."""

    spread: bool = True  # distinct nodes for one model's replicas, and nodes that hold the weights
    smallest_profile: bool = False  # the profile that takes the least, before the preferred one
    # A replica that takes whole GPUs wastes what it does not need of them, and a share wastes nothing. These two
    # leave the small GPUs to the former.
    shares_on_large: bool = False
    wholes_first: bool = False
    fair: bool = False  # every model's first replica before any model's second


@dataclass
class Search:
    capacity: Capacity
    options: Options
    strategy: Strategy = Strategy()
    pressure: dict[GpuKind, float] = field(default_factory=dict)
    _ordered: dict[Shape, list[GpuKind]] = field(default_factory=dict)

    def find(self, request: PlacementRequest, siblings: Counter[Host]) -> Placement | None:
        """Another node than where it failed, else another GPU, else anywhere; within each, the best profile."""
        failures = request.replica_set.failures
        avoided = [(failures.hosts, NO_GPUS), (NOBODY, failures.gpus)] if failures.hosts else []
        options = sorted(request.options, key=_footprint_gib) if self.strategy.smallest_profile else request.options
        for hosts, gpus in (*avoided, (NOBODY, NO_GPUS)):
            for option in options:
                if spots := self._best(request, option, siblings, hosts, gpus):
                    return placement(request, option, spots)
        return None

    def kinds(self, shape: Shape) -> list[GpuKind]:
        """The humblest first, so that a GPU which few can do without is left to them."""
        if shape not in self._ordered:
            kinds = sorted(shape.kinds, key=lambda kind: self.pressure.get(kind, 0))
            if self.strategy.shares_on_large:
                kinds.sort(key=lambda kind: -kind.memory_gib if shape.limit_mib else kind.memory_gib)
            self._ordered[shape] = kinds
        return self._ordered[shape]

    def _best(
        self,
        request: PlacementRequest,
        option: Option,
        siblings: Counter[Host],
        hosts: frozenset[Host],
        gpus: frozenset[Gpu],
    ) -> tuple[Spot, ...]:
        profile, shape = option
        anywhere = _gather(shape, self._fits(shape, gpus), hosts)
        if not anywhere or not self.strategy.spread:
            return anywhere
        holders = self.options.holders(profile.source)
        rank = {}
        for spot in chain(
            anywhere, self._on_holders(shape, holders, len(siblings), gpus), self._fits(shape, gpus, _LOOKS)
        ):
            host = spot[0]
            if host not in hosts and spot not in rank:
                rank[spot] = siblings.get(host, 0), bool(holders) and profile.source not in host.seen.weights
                if shape.nodes == 1 and rank[spot] == (0, False):
                    return (spot,)
        found = _gather(shape, sorted(rank, key=rank.__getitem__), hosts)
        return tuple(_apart(spot, shape, request.model.name, gpus) for spot in found)

    def _fits(self, shape: Shape, avoided: frozenset[Gpu], looks: int | None = None) -> Iterator[Spot]:
        """With `looks`, only so many of each kind's tightest fits, and as many of its emptiest nodes."""
        if not shape.width:
            queues = (self.capacity.cpu_queues[labels] for labels in shape.cpu_groups)
            yield from ((self.capacity.hosts[order], ()) for _, _, order in islice(merge(*queues), looks))
        for kind in self.kinds(shape):
            for host, gpus in islice(self.capacity.candidates(kind, shape.width, shape.limit_mib), looks):
                if not avoided or avoided.isdisjoint(gpus):
                    yield host, gpus
                elif others := room_on(host, kind, shape.width, shape.limit_mib, avoided):
                    yield host, others
            emptiest = (
                (self.capacity.hosts[order] for wholes, order in kind.wholes[: -looks - 1 : -1] if wholes)
                if looks
                else ()
            )
            yield from _on(emptiest, kind, shape, avoided)

    def _on_holders(self, shape: Shape, holders: list[Host], turn: int, avoided: frozenset[Gpu]) -> Iterator[Spot]:
        """Of many holders, each of a model's replicas looks at a different few."""
        if len(holders) > _LOOKS:
            holders = [holders[(turn + at) % len(holders)] for at in range(_LOOKS)]
        if not shape.width:
            fitting = (host for host in holders if host.labels in shape.cpu_groups and not host.closed)
            yield from ((host, ()) for host in sorted(fitting, key=lambda host: host.cpu_rank))
        for kind in self.kinds(shape) if holders else ():
            yield from _on(holders, kind, shape, avoided)


def _on(hosts: Iterable[Host], kind: GpuKind, shape: Shape, avoided: frozenset[Gpu]) -> Iterator[Spot]:
    for host in hosts:
        if (
            kind in host.by_kind
            and not host.closed
            and (gpus := room_on(host, kind, shape.width, shape.limit_mib, avoided))
        ):
            yield host, gpus


def _gather(shape: Shape, spots: Iterable[Spot], avoided: Container[Host]) -> tuple[Spot, ...]:
    """The first spots that make a whole replica: on distinct nodes, and with GPUs of one class."""
    if shape.nodes == 1:
        for spot in spots:
            if spot[0] not in avoided:
                return (spot,)
        return ()
    by_class: dict[str, dict[Host, Spot]] = defaultdict(dict)
    for host, gpus in spots:
        if host not in avoided:
            gathered = by_class[gpus[0].kind.gpu_class if gpus else ""]
            gathered.setdefault(host, (host, gpus))
            if len(gathered) == shape.nodes:
                return tuple(gathered.values())
    return ()


def _apart(spot: Spot, shape: Shape, model: str, avoided: frozenset[Gpu]) -> Spot:
    """On the same node, GPUs that have no replica of the model yet, if it has such."""
    host, gpus = spot
    taken = avoided.union(
        gpu for gpu in host.gpus.values() if any(allocation.model == model for allocation in gpu.allocations)
    )
    if taken.isdisjoint(gpus):
        return spot
    return host, room_on(host, gpus[0].kind, shape.width, shape.limit_mib, taken) or gpus


def _footprint_gib(option: Option) -> float:
    """The CPU comes last even here: it is never short, so it would take every model that can run there."""
    shape = option[1]
    return min((shape.footprint(kind) * kind.memory_gib for kind in shape.kinds), default=float("inf"))


def pressure(requests: Iterable[PlacementRequest]) -> dict[GpuKind, float]:
    """How full each kind would be if every want spread itself evenly over the GPUs that it can use."""
    total: dict[GpuKind, float] = defaultdict(float)
    for shape, number in Counter(request.options[0][1] for request in requests if request.options).items():
        places = sum(kind.gpu_count / shape.footprint(kind) for kind in shape.kinds)
        for kind in shape.kinds:
            total[kind] += number / places
    return total


def occupied(allocations: Iterable[Allocation]) -> Counter[Host]:
    return Counter(host for allocation in allocations for host, _ in allocation.spots)
