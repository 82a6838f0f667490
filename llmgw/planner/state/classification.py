"""Sorts the replicas that exist by what should become of them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from math import inf
from typing import NamedTuple

from llmgw.model.desired import Model, Policy, Profile, aliased
from llmgw.model.plan import Forget
from llmgw.model.snapshot import ClusterState, State
from llmgw.planner.state import priority
from llmgw.planner.state.adapters import NO_ADAPTERS, AdapterSet
from llmgw.planner.state.autoscaling import TURN, scale_target
from llmgw.planner.state.failures import Failed, judge, was_steady
from llmgw.planner.state.hosts import Allocation, Host
from llmgw.planner.state.replicas import LaunchDigests, Parts, Replica, ReplicaSet, meets
from llmgw.planner.state.soak import decide_soak, version_of
from llmgw.planner.state.surplus import mark_superseded, scale_down, spread_out, trim_old


class Classification(NamedTuple):
    replica_sets: list[ReplicaSet]  # sorted by name, with the models that have left the catalog
    allocations: list[Allocation]  # of every replica that holds GPUs
    ids: set[str]  # of every replica that a node has a record of
    forget: list[Forget]  # the records that are no longer needed
    digests: LaunchDigests


def classify(
    models: Mapping[str, Model],
    policy: Policy,
    adapters: Mapping[str, AdapterSet],
    hosts: Sequence[Host],
    cluster_state: ClusterState,
    now: float,
) -> Classification:
    found: dict[str, dict[str, Parts]] = defaultdict(lambda: defaultdict(list))
    standby: dict[str, dict[str, Parts]] = defaultdict(lambda: defaultdict(list))
    result = Classification([], [], set(), [], LaunchDigests(host.node for host in hosts))
    renamed = aliased(models.values())
    for host in hosts:
        for replicas, by_model in (host.seen.replicas, found), (host.seen.standby, standby):
            for replica in replicas:
                by_model[renamed.get(replica.model, replica.model)][replica.id].append((host, replica))
                result.ids.add(replica.id)
    # Without the cluster state nothing tells what an unreachable node runs, so a missing part may be on any of them.
    may_hide_parts = cluster_state.partial and any(host.lost_at is not None and host.lost_at > now for host in hosts)
    classifier = _Classifier(policy, cluster_state, now, may_hide_parts, result)
    for name in sorted({*models, *found, *standby}):
        replica_set = ReplicaSet(name, models.get(name), adapters.get(name, NO_ADAPTERS))
        classifier.fill(replica_set, found.get(name, {}), standby.get(name, {}))
        result.replica_sets.append(replica_set)
    _lower_priorities(result.replica_sets, now)
    return result


def _lower_priorities(replica_sets: Iterable[ReplicaSet], now: float) -> None:
    """A replica above its model's `min` can be preempted once it is idle, or has had its turn while another waits."""
    autoscaled = [(each, each.model, each.scale_target) for each in replica_sets if each.model and each.scale_target]
    for replica_set, _, target in autoscaled:
        replica_set.may_take_turn = replica_set.missing == replica_set.wanted and target.starved_since + TURN <= now
    overdue = (model.priority for replica_set, model, _ in autoscaled if replica_set.may_take_turn)
    highest_overdue = max(overdue, default=-inf)
    for replica_set, model, target in autoscaled:
        for replica in replica_set.above_min:
            if not target.busy:
                replica.allocation.priority = priority.idle(target.used_at)
            elif highest_overdue >= model.priority and replica.ready and (replica.first.ready_at or 0) + TURN <= now:
                replica.allocation.priority = priority.turn_over(model.priority)


class _Classifier:
    def __init__(
        self, policy: Policy, cluster_state: ClusterState, now: float, may_hide_parts: bool, result: Classification
    ) -> None:
        self._policy, self._cluster_state, self._now, self._result = policy, cluster_state, now, result
        self._may_hide_parts = may_hide_parts

    def fill(self, replica_set: ReplicaSet, found: dict[str, Parts], standby: dict[str, Parts]) -> None:
        failed: list[Failed] = []
        restart = self._cluster_state.restarts.get(replica_set.name)
        # The replicas remember it too, so that none is started with a lower one while the cluster state is missing.
        seen = max([parts[0][1].generation for parts in found.values()], default=0)
        replica_set.generation = max(seen, restart.generation) if restart else seen
        for id, parts in sorted(found.items()):
            live = [(host, part) for host, part in parts if part.live]
            if len(live) < len(parts):
                failed += [(host, part) for host, part in parts if part.state is State.FAILED]
            if live:
                replica = self._replica(replica_set, id, live)
                self._result.allocations.append(replica.allocation)
                self._sort(replica_set, replica, all_live=len(live) == len(parts))
        if model := replica_set.model:
            present = max(len(replica_set.kept) + len(replica_set.unreachable), len(replica_set.old))
            demands = self._cluster_state.demand.get(model.name)
            replica_set.scale_target = target = scale_target(model, demands, self._now) if demands else None
            asked = target.wanted(present) if target else present
            replica_set.wanted = min(max(asked, model.min_replicas), model.max_replicas)
        if failed:
            standby = {**standby, **self._judge_failures(replica_set, failed)}
        if len(replica_set.kept) > replica_set.wanted:
            mark_superseded(replica_set)
        if len(replica_set.kept) > replica_set.wanted:
            scale_down(replica_set)
        if model and model.spread:
            spread_out(replica_set)
        if model and model.soak:
            replica_set.version = version_of(replica_set, self._result.digests)
            decide_soak(replica_set, self._now)
        if replica_set.old:
            trim_old(replica_set, self._now)
        if standby:
            self._sort_standby(replica_set, standby, failed)
        if replica_set.version:  # again, now that it is known which old replicas remain
            decide_soak(replica_set, self._now)

    def _replica(self, replica_set: ReplicaSet, id: str, parts: Parts) -> Replica:
        if len(parts) > 1:
            parts.sort(key=lambda part: part[1].rank)
        model, first = replica_set.model, parts[0][1]
        named = model.profile(first.profile) if model and first.digest is None else None
        limit_mib = first.share_mib or (named.share_mib if named else None)
        spots = tuple([(host, tuple([host.gpus[i] for i in part.gpus if i in host.gpus])) for host, part in parts])
        allocation = Allocation(replica_set.name, priority.normal(replica_set.priority), limit_mib, spots)
        ready = all(part.state is State.READY for _, part in parts)
        replica = Replica(id, parts, allocation, ready, self._profile(model, parts) if model else None)
        replica.outdated = self._why_outdated(replica_set, replica) if model else ""
        return replica

    def _why_outdated(self, replica_set: ReplicaSet, replica: Replica) -> str:
        first, adapters = replica.first, replica_set.adapters
        if first.model != replica_set.name:
            return f"{first.model} is now an alias of {replica_set.name}"
        if not replica.profile:
            return "its launch settings or pins changed"
        if (adapters.available or first.adapters) and adapters.needs_restart(replica.profile.engine, first):
            return "its adapters changed"
        restart = self._cluster_state.restarts.get(replica_set.name)
        return (
            f"{restart.by or 'an operator'} asked for a restart"
            if restart and first.generation < restart.generation
            else ""
        )

    def _profile(self, model: Model, parts: Parts) -> Profile | None:
        """The profile that would start the replica just as it runs, on the GPUs that it has, whatever its name."""
        for profile in model.profiles:
            if self._runs(model, profile, parts) and meets(profile, parts):
                return profile
        return None

    def _runs(self, model: Model, profile: Profile, parts: Parts) -> bool:
        for host, part in parts:
            if part.digest is None:
                if profile is not (model.profile(part.profile) if part.profile else model.profiles[0]):
                    return False
            elif part.digest != self._result.digests.of(profile, host.node):
                return False
        return True

    def _sort(self, replica_set: ReplicaSet, replica: Replica, all_live: bool) -> None:
        lost_at = [host.lost_at for host, _ in replica.parts if host.lost_at is not None]
        lacks_a_part = len(replica.parts) < replica.first.parts
        broken = not all_live or (lacks_a_part and not self._may_hide_parts)
        if why := _why_stop(replica_set, replica, broken):
            replica.why = why
            replica_set.to_stop.append(replica)
        elif lacks_a_part or (lost_at and min(lost_at) > self._now):
            replica_set.unreachable.append(replica)
        elif lost_at:
            replica.why = "another of its nodes is lost"
            replica_set.lost.append(replica)
            replica_set.to_stop.append(replica)
        elif not (why := _why_replace(replica_set, replica)):
            replica_set.kept.append(replica)
        elif replica.ready or replica.first.restored:
            replica.why = why
            replica_set.old.append(replica)
        else:
            replica.why = f"{why}, and it was not ready yet"
            replica_set.to_stop.append(replica)

    def _judge_failures(self, replica_set: ReplicaSet, failed: list[Failed]) -> dict[str, Parts]:
        """Returns the old version's failed replicas that are standbys, since the new version does not come up."""
        failed.sort(key=lambda failure: (failure[1].since or 0, failure[1].id, failure[0].order))
        unresolved = self._unresolved(replica_set, failed)
        if unresolved:
            retry = self._cluster_state.retries.get(replica_set.name)
            retried_at = retry.at if retry else None
            replica_set.failures = judge(unresolved, replica_set.definition, retried_at, self._policy, self._now)
        # A later failure in the same place carries the count on, so that a parked model's records do not pile up.
        latest = {(host, part.gpus, part.attempt is None and part.id): (host, part.id) for host, part in unresolved}
        needed = set(latest.values())
        fallen = self._fallen(replica_set, failed) if replica_set.failures.unproven else {}
        self._forget((host, part) for host, part in failed if (host, part.id) not in needed and part.id not in fallen)
        return fallen

    def _fallen(self, replica_set: ReplicaSet, failed: list[Failed]) -> dict[str, Parts]:
        """Bringing one back has no backoff. So one that was brought back already must have served steadily since."""
        fallen: dict[str, Parts] = defaultdict(list)
        for host, part in failed:
            must_be_steady = part.restored or part.soak
            served = was_steady(part, part.since or self._now) if must_be_steady else part.ready_at is not None
            if served and part.digest and not self._is_current(replica_set, (host, part)):
                fallen[part.id].append((host, part))
        return fallen

    def _is_current(self, replica_set: ReplicaSet, failed: Failed) -> bool:
        model = replica_set.model
        return bool(model and any(self._runs(model, profile, [failed]) for profile in model.profiles))

    def _unresolved(self, replica_set: ReplicaSet, failed: list[Failed]) -> list[Failed]:
        """The failures of the model's present version after which no replica has started and come up."""
        model = replica_set.model
        if not model or not model.max_replicas:
            return []
        current = [part for part in failed if self._is_current(replica_set, part)]
        came_up = [replica.first for replica in replica_set.kept if replica.ready]
        came_up += [part for _, part in current if part.ready_at is not None]
        latest = max((part.started_at or part.ready_at or part.since or 0 for part in came_up), default=-inf)
        return [(host, part) for host, part in current if latest <= (part.since or 0)]

    def _sort_standby(self, replica_set: ReplicaSet, standby: dict[str, Parts], failed: list[Failed]) -> None:
        """A standby replica is kept until the version that took its place has served steadily."""
        steady = sum(replica.ready and was_steady(replica.first, self._now) for replica in replica_set.kept)
        current = (part for host, part in failed if self._is_current(replica_set, (host, part)))
        steady += len({part.id for part in current if was_steady(part, part.since or self._now)})
        for id, parts in sorted(standby.items()):
            if steady + len(replica_set.old) >= replica_set.wanted or len(parts) < parts[0][1].parts:
                self._forget(parts)
            else:
                replica_set.standby.append(self._replica(replica_set, id, parts))

    def _forget(self, parts: Iterable[Failed]) -> None:
        self._result.forget.extend(Forget(host.name, part.id) for host, part in parts if host.seen.reachable)


def _why_stop(replica_set: ReplicaSet, replica: Replica, broken: bool) -> str | None:
    """Why the replica is stopped without waiting for a replacement."""
    for _, part in replica.parts:
        if part.state is State.DRAINING:
            return "its stop has begun"
        if part.orphan:
            return part.message
    if not replica_set.model:
        return f"{replica_set.name} is no longer in the catalog"
    return "another of its parts has failed or is gone" if broken else None


def _why_replace(replica_set: ReplicaSet, replica: Replica) -> str | None:
    assert replica_set.model
    if replica.leaving:  # on any of its nodes, this comes first, since it is why the replica waits for no soak
        return replica.leaving
    selector = replica_set.model.node_selector
    for host, gpus in replica.allocation.spots:
        if selector and not host.node.matches(selector):
            return f"{host.name} no longer matches its node_selector"
        for gpu in gpus:
            if not (gpu.usable or gpu.seen.error or gpu.withheld):
                return f"GPU {gpu.seen.index} of {host.name} is excluded"
    return replica.outdated or None
