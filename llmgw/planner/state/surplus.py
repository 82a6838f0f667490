"""Picks the replicas that a model has too many of, in all or on one node."""

from collections import Counter
from typing import NamedTuple

from llmgw.model.text import span
from llmgw.planner.state.hosts import Host
from llmgw.planner.state.replicas import Replica, ReplicaSet
from llmgw.planner.state.soak import in_soak


class _KeepRank(NamedTuple):
    """When a model has too many replicas, the lowest stay."""

    unready: bool
    profile: int  # its place among the model's profiles
    crowding: int  # how many older ready replicas of the model its node has


class _ReplaceRank(NamedTuple):
    """Of a model's old replicas, the lowest is replaced first."""

    ready: bool
    proven: bool  # it is not in the soak of a version that has been given up since
    # With `spread`, a replica shares its node only with its own replacement, and is the one to stop for it.
    no_ready_neighbour: bool
    no_neighbour: bool
    may_stay_on_node: bool
    id: str


def mark_superseded(replica_set: ReplicaSet) -> None:
    """Moves to `old` the surplus replicas that another was started to replace."""
    kept = replica_set.kept
    # An id is used again once its replica is gone, so `replaces` can only mean a replica that is older.
    began = {replica.id: replica.first.started_at or 0 for replica in kept}
    replaced = {new.first.replaces for new in kept if began.get(new.first.replaces or "", 0) <= began[new.id]}
    superseded = [replica for replica in kept if replica.ready and replica.id in replaced]
    for replica in superseded[: len(kept) - replica_set.wanted]:
        replica.superseded, replica.why = True, "another was started to take its place"
        kept.remove(replica)
        replica_set.old.append(replica)


def scale_down(replica_set: ReplicaSet) -> None:
    """Stops the surplus replicas. Every controller chooses the same ones, whenever it plans."""
    model, kept, wanted = replica_set.model, replica_set.kept, replica_set.wanted
    assert model
    kept.sort(key=lambda replica: (replica.first.started_at or replica.first.since or 0, replica.id))
    ready_on: Counter[Host] = Counter()
    ranks = {}
    for replica in kept:
        host = replica.allocation.first_host
        ranks[replica] = _KeepRank(not replica.ready, model.profiles.index(replica.profile), ready_on[host])
        ready_on[host] += replica.ready
    kept.sort(key=ranks.__getitem__)
    why = f"{len(kept)} run, and {wanted} {'is' if wanted == 1 else 'are'} wanted"
    if replica_set.scale_target and wanted < model.max_replicas:
        why += f" by the requests of the last {span(model.idle_after)}"
    for replica in kept[wanted:]:
        replica.why = why
    replica_set.to_stop += kept[wanted:]
    del kept[wanted:]


def spread_out(replica_set: ReplicaSet) -> None:
    """Of the replicas that share a node, one is kept and the others are replaced."""
    taken: set[Host] = set()
    for replica in sorted(replica_set.kept, key=lambda each: (not each.ready, each.first.started_at or 0, each.id)):
        if shared := next((host for host in replica.hosts if host in taken), None):
            replica.why = f"{shared.name} has another of the model's replicas (spread: node)"
            replica.why += "" if replica.ready else ", and it was not ready yet"
            replica_set.kept.remove(replica)
            (replica_set.old if replica.ready else replica_set.to_stop).append(replica)
        else:
            taken.update(replica.hosts)


def trim_old(replica_set: ReplicaSet, now: float) -> None:
    """Stops the old replicas whose replacements are ready, and have passed their soak. A drain waits for no soak."""
    assert replica_set.model
    old, kept = replica_set.old, replica_set.kept
    neighbours = {host: each.ready for each in kept for host in each.hosts} if replica_set.model.spread else {}

    def rank(replica: Replica) -> _ReplaceRank:
        beside = [neighbours[host] for host in replica.hosts if host in neighbours]
        return _ReplaceRank(
            replica.ready, not in_soak(replica, now), not any(beside), not beside, not replica.leaving, replica.id
        )

    old.sort(key=rank)
    surplus = max(0, len(old) + sum(replica.ready for replica in kept) - replica_set.wanted)
    soaking = sum(replica.ready for replica in replica_set.soaking)
    staying = [replica for replica in old[:surplus] if not replica.leaving]
    awaiting_soak = staying[max(0, len(staying) - soaking) :]
    for replica in old[:surplus]:
        if replica not in awaiting_soak:
            replica.why += ", and enough others are ready"
            replica_set.to_stop.append(replica)
            old.remove(replica)
