"""A replica that exists, and a model's replicas grouped by what should become of them."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from llmgw.model.desired import Model, Node, Profile
from llmgw.model.digest import definition_digest, digest, launch_digest
from llmgw.model.gpus import shortfall
from llmgw.model.snapshot import SeenReplica
from llmgw.planner.state.adapters import NO_ADAPTERS, AdapterSet
from llmgw.planner.state.autoscaling import ScaleTarget
from llmgw.planner.state.failures import NO_FAILURES, Failures
from llmgw.planner.state.hosts import Allocation, Host

Parts = list[tuple[Host, SeenReplica]]  # by rank


@dataclass(eq=False, slots=True)
class Replica:
    id: str
    parts: Parts  # only those that hold GPUs
    allocation: Allocation
    ready: bool
    profile: Profile | None = None  # None: the config no longer asks for what it runs
    outdated: str = ""  # why it is of an old version
    why: str = ""  # why it must go
    superseded: bool = False  # it is up to date, but another replica was started to take its place

    @property
    def first(self) -> SeenReplica:
        return self.parts[0][1]

    @property
    def hosts(self) -> list[Host]:
        return [host for host, _ in self.parts]

    @property
    def leaving(self) -> str | None:
        """Why it must move off one of its nodes."""
        return next((why for host, gpus in self.allocation.spots if (why := host.why_leave(gpus))), None)


@dataclass(eq=False, slots=True)
class ReplicaSet:
    """One model's replicas."""

    name: str
    model: Model | None  # None: it is not in the catalog
    adapters: AdapterSet = field(default_factory=lambda: NO_ADAPTERS)
    wanted: int = 0
    kept: list[Replica] = field(default_factory=list)  # up to date and well placed
    old: list[Replica] = field(default_factory=list)  # serving until they are replaced, the first to go first
    unreachable: list[Replica] = field(default_factory=list)  # on a node that is unreachable but not yet lost
    lost: list[Replica] = field(default_factory=list)
    to_stop: list[Replica] = field(default_factory=list)  # to be stopped, whatever else happens
    standby: list[Replica] = field(default_factory=list)  # of an old version, ended, and able to be brought back
    failures: Failures = NO_FAILURES
    scale_target: ScaleTarget | None = None  # None: it is not autoscaled, or no gateway has reported demand
    may_take_turn: bool = True  # False: it is autoscaled, and has not waited a whole turn for its first replica
    generation: int = 0  # these two are for its new replicas
    version: str | None = None
    soak: float = 0  # not 0: the present version must take traffic for so long before it replaces an old one
    soaking: list[Replica] = field(default_factory=list)  # the kept replicas that do so
    _definition: str = ""

    @property
    def priority(self) -> int:
        return self.model.priority if self.model else 0

    @property
    def missing(self) -> int:
        return max(0, self.wanted - len(self.kept) - len(self.unreachable) - len(self.old))

    @property
    def starting(self) -> list[Replica]:
        return [replica for replica in self.kept + self.old if not replica.ready]

    @property
    def unreplaced(self) -> list[Replica]:
        """The old replicas for which no replacement exists yet, not even a starting or unreachable one."""
        return self.old[max(0, len(self.kept) + len(self.unreachable) + len(self.old) - self.wanted) :]

    @property
    def outdated(self) -> list[Replica]:
        """The replicas of an old version that serve, or can be brought back."""
        return [replica for replica in self.old + self.standby if replica.outdated]

    @property
    def halted(self) -> bool:
        """A version that failed its soak gets no further traffic while the old version serves."""
        return self.failures.failed_soak and any(replica.outdated for replica in self.old)

    @property
    def above_min(self) -> list[Replica]:
        """The replicas that only autoscaling asks for."""
        return self.kept[self.model.min_replicas :] if self.model and self.scale_target else []

    @property
    def definition(self) -> str:
        """The digest whose change is a reason to try a parked model again."""
        if not self._definition:
            assert self.model
            own, adapters = definition_digest(self.model), self.adapters.available
            self._definition = digest([own, adapters]) if adapters else own
        return self._definition


class LaunchDigests:
    """Most nodes have the same settings, so a profile has few digests however large the fleet."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        self._alike: dict[str, Node] = {}
        self._group = {node.name: self._alike.setdefault(repr(_launch_part(node)), node).name for node in nodes}
        self._known: dict[tuple[int, str], str] = {}

    @cached_property
    def of_nodes(self) -> str:
        """Changes with any node's part in a launch."""
        return digest(sorted({digest(_launch_part(node)) for node in self._alike.values()}))

    def of(self, profile: Profile, node: Node) -> str:
        key = id(profile), self._group[node.name]
        return self._known.get(key) or self._known.setdefault(key, launch_digest(profile, node))


def _launch_part(node: Node) -> object:
    return node.env, node.engines, node.run_as, node.direct, *filter(None, [node.container_runtime])


def meets(profile: Profile, parts: Parts) -> bool:
    """Whether the parts' GPUs meet the profile's need. A GPU that is faulty or gone is assumed to meet it."""
    need = profile.need
    for host, part in parts:
        if bool(part.gpus) != bool(need):
            return False
        for index in part.gpus:
            gpu = host.gpus.get(index)
            if need and gpu and not gpu.seen.error and shortfall(need, gpu.kind.gpu_class, gpu.kind.capability):
                return False
    return True
