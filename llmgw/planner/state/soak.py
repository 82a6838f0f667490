"""Whether a model's present version must still take traffic for a while before it replaces the old one.

The clock is the time at which a replica became ready, which its node keeps. So no controller has to.
"""

from llmgw.model.desired import Node
from llmgw.model.digest import digest, launch_digest
from llmgw.planner.state.replicas import LaunchDigests, Replica, ReplicaSet


def version_of(replica_set: ReplicaSet, digests: LaunchDigests) -> str:
    """Unlike a launch's digest, it is the same for every profile and node, so that a rollout has only one soak.

    It tells the replicas of a rollout from those that stay through it, as when only one node's settings change.
    """
    assert replica_set.model
    profiles = sorted(launch_digest(profile, Node("", "")) for profile in replica_set.model.profiles)
    return digest([profiles, digests.of_nodes])


def decide_soak(replica_set: ReplicaSet, now: float) -> None:
    """Sets `soak` and `soaking`."""
    assert replica_set.model
    seconds, version = replica_set.model.soak, replica_set.version
    passed = not replica_set.failures.failed_soak and any(
        _has_passed(replica, version, seconds, now) for replica in replica_set.kept
    )
    replica_set.soak = seconds if replica_set.outdated and not passed else 0
    kept = replica_set.kept if replica_set.soak else []
    replica_set.soaking = [replica for replica in kept if replica.first.version == version or in_soak(replica, now)]


def in_soak(replica: Replica, now: float) -> bool:
    """Whether it was started for a soak that it has not finished, whatever the config has asked for since."""
    first = replica.first
    return bool(first.soak) and (first.ready_at is None or now < first.ready_at + first.soak)


def _has_passed(replica: Replica, version: str | None, seconds: float, now: float) -> bool:
    """A replica with no version was started before the model had a soak."""
    first = replica.first
    if first.version == version and not first.soak:
        return True  # it was started after the soak, or when there was nothing to replace
    return first.version in (version, None) and replica.ready and (first.ready_at or 0) + seconds <= now
