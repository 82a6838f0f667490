"""Sorts the replicas that exist by what should become of them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from math import inf

from llmgw.model.desired import Desired, Model, Node, Profile
from llmgw.model.digest import definition_digest, digest, launch_digest
from llmgw.model.gpus import shortfall
from llmgw.model.plan import Forget
from llmgw.model.snapshot import SeenReplica, Snapshot, State
from llmgw.model.text import span
from llmgw.planner.jobs.adapters import Serving
from llmgw.planner.state.autoscaling import IDLE, TURN, ScaleTarget, scale_target
from llmgw.planner.state.capacity import Allocation, Capacity, Host
from llmgw.planner.state.failures import NO_FAILURES, Failed, Failures, judge, was_steady

Parts = list[tuple[Host, SeenReplica]]
BEING_REPLACED = "another was started to take its place"


@dataclass(eq=False, slots=True)
class Replica:
    id: str
    parts: Parts  # those that hold GPUs
    allocation: Allocation
    ready: bool
    profile: Profile | None = None  # None: the config no longer asks for what it runs
    why: str = ""  # why it must go

    @property
    def first(self) -> SeenReplica:
        return self.parts[0][1]

    @property
    def hosts(self) -> list[Host]:
        return [host for host, _ in self.parts]

    @property
    def leaving(self) -> bool:
        return any(host.leaving for host, _ in self.parts)


@dataclass(eq=False)
class ReplicaSet:
    """One model's replicas."""

    name: str
    model: Model | None  # None: it is not in the catalog
    wanted: int = 0
    kept: list[Replica] = field(default_factory=list)  # up to date and well placed
    old: list[Replica] = field(default_factory=list)  # serving until they are replaced, the first to go first
    unreachable: list[Replica] = field(default_factory=list)  # on a node that is unreachable but not yet lost
    lost: list[Replica] = field(default_factory=list)
    to_stop: list[Replica] = field(default_factory=list)  # to be stopped, whatever else happens
    standby: list[Replica] = field(default_factory=list)
    failures: Failures = NO_FAILURES
    serving: Serving | None = None
    scale_target: ScaleTarget | None = None

    @property
    def missing(self) -> int:
        return max(0, self.wanted - len(self.kept) - len(self.unreachable) - len(self.old))

    @property
    def starting(self) -> list[Replica]:
        return [replica for replica in self.kept + self.old if not replica.ready]

    @property
    def unreplaced(self) -> list[Replica]:
        """The old replicas that no starting or silent one is about to stand in for."""
        return self.old[max(0, len(self.kept) + len(self.unreachable) + len(self.old) - self.wanted) :]

    @property
    def spare(self) -> list[Replica]:
        """Those that only demand asks for."""
        return self.kept[self.model.min_replicas :] if self.model and self.scale_target else []

    @cached_property
    def definition(self) -> str:
        assert self.model
        own, adapters = definition_digest(self.model), self.serving and self.serving.adapters
        return digest([own, adapters]) if adapters else own


class Digests:
    """Most nodes have the same settings, so a profile has few digests however large the fleet."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        alike: dict[object, int] = {}
        self._group = {
            node.name: alike.setdefault(repr((node.env, node.engines, node.run_as, node.direct)), len(alike))
            for node in nodes
        }
        self._known: dict[tuple[int, int], str] = {}

    def of(self, profile: Profile, node: Node) -> str:
        key = id(profile), self._group[node.name]
        return self._known.get(key) or self._known.setdefault(key, launch_digest(profile, node))


class Classifier:
    """Books every replica that holds GPUs on the board."""

    def __init__(
        self, desired: Desired, snapshot: Snapshot, capacity: Capacity, servings: Mapping[str, Serving]
    ) -> None:
        self._servings = servings
        self.digests = Digests(desired.nodes)
        self.forget: list[Forget] = []
        self.ids: set[str] = set()
        self._desired, self._snapshot, self._capacity, self._now = desired, snapshot, capacity, snapshot.taken_at
        found: dict[str, dict[str, Parts]] = defaultdict(lambda: defaultdict(list))
        standby: dict[str, dict[str, Parts]] = defaultdict(lambda: defaultdict(list))
        for host in capacity.hosts:
            for replicas, by_model in (host.seen.replicas, found), (host.seen.standby, standby):
                for replica in replicas:
                    by_model[replica.model][replica.id].append((host, replica))
                    self.ids.add(replica.id)
        names = sorted({*desired.model_named, *found, *standby})
        self.replica_sets = [self._replica_set(name, found.get(name, {}), standby.get(name, {})) for name in names]
        self._give_way([replica_set for replica_set in self.replica_sets if replica_set.scale_target])

    def _give_way(self, replica_sets: list[ReplicaSet]) -> None:
        """Lowers the priority of replicas above their model's `min`, so that they can be preempted."""
        due = (
            replica_set.model.priority
            for replica_set in replica_sets
            if replica_set.model
            and replica_set.scale_target
            and replica_set.missing == replica_set.wanted
            and replica_set.scale_target.starved_since + TURN <= self._now
        )
        awaited = max(due, default=-inf)
        for replica_set in replica_sets:
            assert replica_set.model and replica_set.scale_target
            for replica in replica_set.spare:
                if not replica_set.scale_target.busy:
                    replica.allocation.priority = IDLE + replica_set.scale_target.used_at
                elif (
                    awaited >= replica_set.model.priority
                    and replica.ready
                    and (replica.first.ready_at or 0) + TURN <= self._now
                ):
                    replica.allocation.priority -= 0.5

    def _replica_set(self, name: str, found: dict[str, Parts], standby: dict[str, Parts]) -> ReplicaSet:
        replica_set = ReplicaSet(name, self._desired.model_named.get(name), serving=self._servings.get(name))
        failed: list[Failed] = []
        for id in sorted(found):
            live = [part for part in found[id] if part[1].live]
            if len(live) < len(found[id]):
                failed += [part for part in found[id] if part[1].state is State.FAILED]
            if live:
                replica = self._replica(replica_set, id, live)
                self._capacity.book(replica.allocation)
                self._sort(replica_set, replica, whole=len(live) == len(found[id]) >= replica.first.parts)
        if replica_set.model:
            present = max(len(replica_set.kept) + len(replica_set.unreachable), len(replica_set.old))
            replica_set.wanted = min(max(present, replica_set.model.min_replicas), replica_set.model.max_replicas)
            if demands := self._snapshot.cluster_state.demand.get(name):
                replica_set.scale_target = scale_target(replica_set.model, demands, self._now)
                replica_set.wanted = (
                    replica_set.scale_target.wanted(replica_set.model, present)
                    if replica_set.scale_target
                    else replica_set.wanted
                )
        if failed:
            self._judge_failures(replica_set, failed)
        self._trim(replica_set)
        if standby:
            self._sort_standby(replica_set, standby, failed)
        return replica_set

    def _replica(self, replica_set: ReplicaSet, id: str, parts: Parts) -> Replica:
        if len(parts) > 1:
            parts.sort(key=lambda part: part[1].rank)
        first = parts[0][1]
        profile = self._profile(replica_set.model, parts) if replica_set.model else None
        named = replica_set.model.profile(first.profile) if replica_set.model and first.digest is None else None
        limit_mib = first.share_mib or (named.share_mib if named else None)
        spots = tuple((host, tuple([host.gpus[i] for i in part.gpus if i in host.gpus])) for host, part in parts)
        allocation = Allocation(
            replica_set.name, replica_set.model.priority if replica_set.model else 0, limit_mib, spots
        )
        return Replica(id, parts, allocation, all(part.state is State.READY for _, part in parts), profile)

    def _profile(self, model: Model, parts: Parts) -> Profile | None:
        """The profile that would start it just as it runs, on the GPUs that it has, whatever it is called by now."""
        return next(
            (profile for profile in model.profiles if self._runs(model, profile, parts) and meets(profile, parts)), None
        )

    def _runs(self, model: Model, profile: Profile, parts: Parts) -> bool:
        for host, part in parts:
            if part.digest is None:
                if profile is not (model.profile(part.profile) if part.profile else model.profiles[0]):
                    return False
            elif part.digest != self.digests.of(profile, host.node):
                return False
        return True

    def _sort(self, replica_set: ReplicaSet, replica: Replica, whole: bool) -> None:
        lost_at = [host.lost_at for host, _ in replica.parts if host.lost_at is not None]
        replica.why = _why_stop(replica_set, replica, whole)
        if lost_at and not replica.why:
            (replica_set.unreachable if min(lost_at) > self._now else replica_set.lost).append(replica)
            if min(lost_at) > self._now:
                return
            replica.why = "another of its nodes is lost"
        if not replica.why:
            assert replica_set.model
            replica.why = _staleness(replica_set.model, replica) or _lacks_adapters(replica_set, replica)
            if not replica.why or replica.ready or replica.first.restored:
                (replica_set.old if replica.why else replica_set.kept).append(replica)
                return
            replica.why += ", and it was not ready yet"
        replica_set.to_stop.append(replica)

    def _trim(self, replica_set: ReplicaSet) -> None:
        """Decides which copies stay when there are too many: the same ones, whoever asks and whenever."""
        if len(replica_set.kept) > replica_set.wanted:
            # An id comes back once its replica is gone, so only an older replica can be the one that is meant.
            began = {replica.id: replica.first.started_at or 0 for replica in replica_set.kept}
            named = ((replica.first.replaces or "", began[replica.id]) for replica in replica_set.kept)
            replaced = {id for id, successor_began in named if began.get(id, 0) <= successor_began}
            for replica in [replica for replica in replica_set.kept if replica.ready and replica.id in replaced][
                : len(replica_set.kept) - replica_set.wanted
            ]:
                replica.why = BEING_REPLACED
                replica_set.kept.remove(replica)
                replica_set.old.append(replica)
        if len(replica_set.kept) > replica_set.wanted:
            assert replica_set.model
            profiles = replica_set.model.profiles
            replica_set.kept.sort(
                key=lambda replica: (replica.first.started_at or replica.first.since or 0, replica.id)
            )
            on_host: dict[Host, int] = defaultdict(int)
            ranks = {}
            for replica in replica_set.kept:
                ranks[replica] = not replica.ready, profiles.index(replica.profile), on_host[replica.hosts[0]]
                on_host[replica.hosts[0]] += replica.ready
            replica_set.kept.sort(key=ranks.__getitem__)
            for replica in replica_set.kept[replica_set.wanted :]:
                wanted = replica_set.wanted
                replica.why = f"{len(replica_set.kept)} run, and {wanted} {'is' if wanted == 1 else 'are'} wanted"
                if replica_set.scale_target and replica_set.wanted < replica_set.model.max_replicas:
                    replica.why += f" by the requests of the last {span(replica_set.model.idle_after)}"
            replica_set.to_stop += replica_set.kept[replica_set.wanted :]
            del replica_set.kept[replica_set.wanted :]
        if replica_set.old:
            replica_set.old.sort(key=lambda replica: (replica.ready, not replica.leaving, replica.id))
            spare = max(
                0, len(replica_set.old) + sum(replica.ready for replica in replica_set.kept) - replica_set.wanted
            )
            for replica in replica_set.old[:spare]:
                replica.why += ", and enough others are ready"
            replica_set.to_stop += replica_set.old[:spare]
            del replica_set.old[:spare]

    def _judge_failures(self, replica_set: ReplicaSet, failed: list[Failed]) -> None:
        model = replica_set.model
        failed.sort(key=lambda part: (part[1].since or 0, part[1].id, part[0].order))
        ours = [part for part in failed if model and any(self._runs(model, p, [part]) for p in model.profiles)]
        came_up = [replica.first for replica in replica_set.kept if replica.ready] + [
            r for _, r in ours if r.ready_at is not None
        ]
        latest = max((r.started_at or r.ready_at or r.since or 0 for r in came_up), default=None)
        open_ = [
            part for part in ours if model and model.max_replicas and (latest is None or latest <= (part[1].since or 0))
        ]
        if open_:
            retry = self._snapshot.cluster_state.retries.get(replica_set.name)
            replica_set.failures = judge(
                open_, replica_set.definition, retry.at if retry else None, self._desired.policy, self._now
            )
        # A later failure in the same place carries the count on, so that a parked model's records do not pile up.
        needed = {(host, r.gpus, r.attempt is None and r.id): r for host, r in open_}
        keep = {(host, r.id) for (host, _, _), r in needed.items()}
        self._drop(part for part in failed if (part[0], part[1].id) not in keep)

    def _sort_standby(self, replica_set: ReplicaSet, standby: dict[str, Parts], failed: list[Failed]) -> None:
        """It is kept until the version that took its place has served for a minute."""
        steady = sum(replica.ready and was_steady(replica.first, self._now) for replica in replica_set.kept)
        steady += len({r.id for _, r in failed if was_steady(r, r.since or self._now)})
        for id, parts in sorted(standby.items()):
            if steady + len(replica_set.old) >= replica_set.wanted or len(parts) < parts[0][1].parts:
                self._drop(parts)
            else:
                replica_set.standby.append(self._replica(replica_set, id, parts))

    def _drop(self, parts: Iterable[Failed]) -> None:
        self.forget += [Forget(host.name, replica.id) for host, replica in parts if host.seen.reachable]


def meets(profile: Profile, parts: Parts) -> bool:
    """Whether the GPUs meet the profile's need. One that errs or is gone is given the benefit of the doubt."""
    for host, part in parts:
        if bool(part.gpus) != bool(profile.need):
            return False
        for index in part.gpus:
            gpu = host.gpus.get(index)
            if (
                profile.need
                and gpu
                and not gpu.seen.error
                and shortfall(profile.need, gpu.kind.gpu_class, gpu.kind.capability)
            ):
                return False
    return True


def _why_stop(replica_set: ReplicaSet, replica: Replica, whole: bool) -> str:
    if any(part.state is State.DRAINING for _, part in replica.parts):
        return "its stop has begun"
    if not replica_set.model:
        return f"{replica_set.name} is no longer in the catalog"
    return "" if whole else "another of its parts has failed or is gone"


def _lacks_adapters(replica_set: ReplicaSet, replica: Replica) -> str:
    assert replica.profile
    concerned = replica_set.serving or replica.first.adapters
    stale = concerned and (replica_set.serving or Serving()).needs_restart(replica.profile.engine, replica.first)
    return "its adapters changed" if stale else ""


def _staleness(model: Model, replica: Replica) -> str:
    for host, gpus in replica.allocation.spots:
        if host.leaving:
            return host.leaving
        if model.node_selector and not host.node.matches(model.node_selector):
            return f"{host.name} no longer matches its node_selector"
        for gpu in gpus:
            if not gpu.usable and not gpu.seen.error:
                return f"GPU {gpu.seen.index} of {host.name} is excluded"
    return "" if replica.profile else "its launch settings or pins changed"
