"""Snapshots that have not happened: after a plan, or after the loss of a node."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

from llmgw.model.desired import Desired
from llmgw.model.plan import (
    Drain,
    Forget,
    JobStep,
    Lend,
    Load,
    Offer,
    Plan,
    Reclaim,
    Requeue,
    SlurmConfigure,
    Start,
    Step,
    Stop,
    Undrain,
)
from llmgw.model.slurm import SeenSlurm
from llmgw.model.snapshot import SeenNode, SeenReplica, Snapshot, State
from llmgw.model.source import hub_source
from llmgw.planner.state.plan_state import PlanState
from llmgw.planner.lending.lend_state import AS_IT_IS
from llmgw.planner.slurm.predict import slurm_after
from llmgw.planner.training.predict import node_after, record_after


def predict(desired: Desired, snapshot: Snapshot, plan: Plan) -> Snapshot:
    """The fleet if every step succeeds and every starting replica comes up, all in no time."""
    steps: dict[str, list[Step]] = defaultdict(list)
    for step in plan.steps:
        steps[step.node].append(step)
    nodes = [
        _after(desired, seen, steps[seen.name], snapshot.taken_at) if seen.reachable else seen
        for seen in snapshot.nodes
    ]
    record = record_after(desired, snapshot.cluster_state, plan, snapshot.taken_at)
    training = {step.node for step in plan.steps if isinstance(step, JobStep)}
    nodes = [
        node_after(seen, plan, record, snapshot.taken_at)
        if seen.reachable and (seen.trainers or seen.artifacts or seen.name in training)
        else seen
        for seen in nodes
    ]
    predicted = _without_records(replace(snapshot, nodes=tuple(nodes), cluster_state=record), plan.forget)
    if not any(seen.standby or not all(replica.live for replica in seen.replicas) for seen in predicted.nodes):
        return predicted
    # Apply ends by removing the records that its steps have made needless.
    return _without_records(predicted, PlanState(desired, predicted, AS_IT_IS, {}).classifier.forget)


def without(desired: Desired, snapshot: Snapshot, names: Collection[str]) -> Snapshot:
    """The fleet once these nodes have been silent for `lost_after`."""
    silent_since = snapshot.taken_at - desired.policy.lost_after
    lost = {"reachable": False, "silent_since": silent_since, "error": "taken as lost, for --without"}
    nodes = (replace(seen, **lost) if seen.name in names else seen for seen in snapshot.nodes)  # type: ignore[arg-type]
    return replace(snapshot, nodes=tuple(nodes))


def _after(desired: Desired, seen: SeenNode, steps: list[Step], now: float) -> SeenNode:
    up = {"state": State.READY, "since": now, "ready_at": now, "message": "", "gated": False}
    replicas = {r.id: replace(r, **up) if r.state is State.STARTING else r for r in seen.replicas}  # type: ignore[arg-type]
    standby = {replica.id: replica for replica in seen.standby}
    weights, draining_since = set(seen.weights), seen.draining_since
    slurm = seen.slurm
    for step in steps:
        if isinstance(step, SlurmConfigure | Lend | Reclaim | Offer | Requeue):
            slurm = slurm_after(desired, slurm or SeenSlurm(), step, now)
        elif isinstance(step, Start):
            standby.pop(step.replica, None)
            replicas[step.replica] = _started(step, now)
            weights.update([step.source] if step.source and hub_source(step.source) else [])
        elif isinstance(step, Stop):
            stopped = replicas.pop(step.replica)
            if step.standby:
                standby[stopped.id] = replace(stopped, state=State.STOPPED, since=now, pid=None, port=None)
        elif isinstance(step, Load):
            replicas[step.replica] = replace(replicas[step.replica], adapters=_ids(step), refused=None)
        elif isinstance(step, Drain | Undrain):
            draining_since = now if isinstance(step, Drain) else None
    return replace(
        seen,
        last_seen=now,
        replicas=tuple(replicas.values()),
        standby=tuple(standby.values()),
        weights=tuple(sorted(weights)),
        draining_since=draining_since,
        slurm=slurm,
    )


def _started(step: Start, now: float) -> SeenReplica:
    return SeenReplica(
        id=step.replica,
        model=step.model,
        profile=step.profile,
        gpus=step.gpus,
        since=now,
        digest=step.digest,
        definition=step.definition,
        share_mib=step.share_mib,
        rank=step.rank,
        parts=step.parts,
        started_at=now,
        ready_at=now,
        replaces=step.replaces,
        attempt=step.attempt,
        crashes=step.crashes,
        restored=step.restored,
        adapters=_ids(step),
        lora_rank=step.lora_rank,
    )


def _ids(step: Start | Load) -> dict[str, str]:
    return {name: adapter.id for name, adapter in step.adapters.items()}


def _without_records(snapshot: Snapshot, records: Collection[Forget]) -> Snapshot:
    gone: dict[str, set[str]] = defaultdict(set)
    for record in records:
        gone[record.node].add(record.replica)

    def kept(seen: SeenNode, replicas: tuple[SeenReplica, ...]) -> tuple[SeenReplica, ...]:
        return tuple(replica for replica in replicas if replica.live or replica.id not in gone[seen.name])

    nodes = (
        replace(seen, replicas=kept(seen, seen.replicas), standby=kept(seen, seen.standby))
        if seen.name in gone
        else seen
        for seen in snapshot.nodes
    )
    return replace(snapshot, nodes=tuple(nodes))
