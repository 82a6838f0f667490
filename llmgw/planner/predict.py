"""Snapshots that have not happened: after a plan, or after the loss of a node."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

from llmgw.model.desired import Desired
from llmgw.model.plan import Forget, Plan
from llmgw.model.settings import config_settings
from llmgw.model.snapshot import Revision, SeenNode, Snapshot, State
from llmgw.model.steps.base import EFFECTS, Prediction
from llmgw.planner.fleet_state import read_fleet


def predict(desired: Desired, snapshot: Snapshot, plan: Plan) -> Snapshot:
    """The fleet if every step succeeds and every starting replica comes up, all in no time."""
    now = snapshot.taken_at
    nodes = {seen.name: _all_up(seen, now) if seen.reachable else seen for seen in snapshot.nodes}
    fleet = Prediction(desired, plan.steps, plan.commit, now, nodes, snapshot.cluster_state, dict(snapshot.launches))
    for step in plan.steps:
        EFFECTS[type(step)](fleet, step)
    digests = {replica.digest for seen in nodes.values() for replica in (*seen.replicas, *seen.standby)}
    launches = {digest: settings for digest, settings in fleet.launches.items() if digest in digests}
    predicted = replace(snapshot, nodes=tuple(nodes.values()), cluster_state=fleet.cluster_state, launches=launches)
    predicted = _without_records(predicted, plan.forget)
    if not any(seen.standby or not all(replica.live for replica in seen.replicas) for seen in predicted.nodes):
        return predicted
    # Apply ends by removing the records that its steps have made needless.
    return _without_records(predicted, read_fleet(desired, predicted).replicas.forget)


def as_applied(snapshot: Snapshot, desired: Desired) -> Snapshot:
    """With the config as the target revision, as an apply records it. A later plan lists its changes against that."""
    settings, state = config_settings(desired), snapshot.cluster_state
    is_new = state.attempted and state.attempted.revision != settings.revision
    attempted = Revision(settings.revision, snapshot.taken_at) if is_new else state.attempted
    return replace(snapshot, cluster_state=replace(state, attempted=attempted, settings=settings))


def without(snapshot: Snapshot, names: Collection[str], lost_after: float) -> Snapshot:
    """The fleet once these nodes have been unreachable for `lost_after`."""
    silent_since = snapshot.taken_at - lost_after
    lost = {"reachable": False, "silent_since": silent_since, "error": "taken as lost, for --without"}
    nodes = (replace(seen, **lost) if seen.name in names else seen for seen in snapshot.nodes)  # type: ignore[arg-type]
    return replace(snapshot, nodes=tuple(nodes))


def _all_up(seen: SeenNode, now: float) -> SeenNode:
    replicas = (
        replace(replica, state=State.READY, since=now, ready_at=now, message="", gated=False)
        if replica.state is State.STARTING
        else replica
        for replica in seen.replicas
    )
    return replace(seen, last_seen=now, replicas=tuple(replicas), weights=tuple(sorted(seen.weights)))


def _without_records(snapshot: Snapshot, records: Collection[Forget]) -> Snapshot:
    gone: dict[str, set[str]] = defaultdict(set)
    for record in records:
        gone[record.node].add(record.replica)

    def cleared(seen: SeenNode, ids: set[str]) -> SeenNode:
        return replace(
            seen,
            replicas=tuple(replica for replica in seen.replicas if replica.live or replica.id not in ids),
            standby=tuple(replica for replica in seen.standby if replica.live or replica.id not in ids),
            trainers=tuple(trainer for trainer in seen.trainers if trainer.id not in ids),
            artifacts=tuple(artifact for artifact in seen.artifacts if artifact not in ids),
        )

    nodes = (cleared(seen, gone[seen.name]) if seen.name in gone else seen for seen in snapshot.nodes)
    return replace(snapshot, nodes=tuple(nodes))
