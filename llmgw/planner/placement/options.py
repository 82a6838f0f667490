"""Where a model could run, were the fleet empty."""

from collections import defaultdict
from dataclasses import dataclass

from llmgw.model.desired import Model, Profile
from llmgw.model.gpus import shortfall
from llmgw.planner.state.capacity import Capacity, GpuKind, Host
from llmgw.planner.state.drivers import Build, build

Labels = tuple[tuple[str, str], ...]


@dataclass(frozen=True, eq=False, slots=True)
class Shape:
    """All that placement needs to know of a profile. Profiles that ask for the same room share one shape."""

    width: int  # 0: the CPU
    nodes: int
    limit_mib: int | None
    kinds: tuple[GpuKind, ...]
    cpu_groups: tuple[Labels, ...] = ()

    def footprint(self, kind: GpuKind) -> float:
        """In GPUs."""
        return self.width * self.nodes * (self.limit_mib / kind.largest if self.limit_mib else 1)


Option = tuple[Profile, Shape]


class Options:
    def __init__(self, capacity: Capacity) -> None:
        self._capacity = capacity
        self._shapes: dict[object, Shape | None] = {}
        self._holders: dict[str, list[Host]] = defaultdict(list)
        self._labelled: dict[tuple[str, str], list[GpuKind]] = defaultdict(list)
        for host in capacity.hosts:
            for source in host.seen.weights if not host.closed else ():
                self._holders[source].append(host)
        self._troubled = {unfit for kind in capacity.kinds for unfit, _ in kind.unfit}
        for kind in capacity.kinds:
            for label in kind.labels:
                self._labelled[label].append(kind)

    def of(self, model: Model) -> tuple[Option, ...]:
        """The preferred first."""
        selector = tuple(sorted(model.node_selector.items()))
        shapes = ((profile, self._shape(profile, selector)) for profile in model.profiles)
        return tuple((profile, shape) for profile, shape in shapes if shape)

    def holders(self, source: str) -> list[Host]:
        """The open hosts that have downloaded it."""
        return self._holders.get(source, [])

    def _shape(self, profile: Profile, selector: Labels) -> Shape | None:
        if profile.obstacle:
            return None
        key = profile.need, selector, profile.gpus_per_node, profile.nodes, profile.share_mib, self._build(profile)
        if key not in self._shapes:
            self._shapes[key] = self._new_shape(profile, selector)
        return self._shapes[key]

    def _build(self, profile: Profile) -> Build | None:
        """It tells shapes apart only if some GPU cannot run it."""
        return build(profile) if build(profile) in self._troubled else None

    def _new_shape(self, profile: Profile, selector: Labels) -> Shape | None:
        if not profile.need:
            groups = tuple(labels for labels in self._capacity.cpu_queues if set(selector) <= set(labels))
            return Shape(0, profile.nodes, None, (), groups) if groups else None
        kinds = tuple(
            kind
            for kind in (self._labelled[selector[0]] if selector else self._capacity.kinds)
            if kind.widest >= profile.gpus_per_node
            and kind.largest >= (profile.share_mib or 1)
            and set(selector) <= set(kind.labels)
            and build(profile) not in dict(kind.unfit)
            and not shortfall(profile.need, kind.gpu_class, kind.capability)
        )
        return Shape(profile.gpus_per_node, profile.nodes, profile.share_mib, kinds) if kinds else None
