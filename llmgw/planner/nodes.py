"""What a plan does and says about nodes: drains, silence, and faults of their GPUs."""

from collections import defaultdict
from dataclasses import replace

from llmgw.model.plan import Wait, Why
from llmgw.model.snapshot import Request, Snapshot
from llmgw.model.steps.nodes import Drain, Undrain
from llmgw.model.text import clock, count, some
from llmgw.planner.state.capacity import Host
from llmgw.planner.state.classification import Replica
from llmgw.planner.state.plan_state import PlanState


def plan_drains(plan_state: PlanState) -> None:
    """Replicas that could move have their steps by now. The others get `drain_grace`, which the node itself times."""
    stranded: dict[Host, list[Replica]] = defaultdict(list)
    for replica_set in plan_state.classifier.replica_sets:
        for host, replicas in plan_state.stranded(replica_set).items() if replica_set.old else ():
            stranded[host] += replicas
    for host in plan_state.capacity.hosts:
        since = host.seen.draining_since
        if not host.seen.reachable:
            continue
        if not host.leaving:
            if since is not None and not host.undecided:
                plan_state.builder.add(Undrain, node=host.name, reason="its replicas no longer have to leave")
            continue
        if since is None and stranded[host] and plan_state.desired.policy.drain_grace:
            plan_state.builder.add(
                Drain, node=host.name, reason="starts the drain_grace of replicas with nowhere to go"
            )
        _grace(
            plan_state,
            host,
            stranded[host],
            (plan_state.now if since is None else since) + plan_state.desired.policy.drain_grace,
        )


def _grace(plan_state: PlanState, host: Host, replicas: list[Replica], ends: float) -> None:
    replicas = [replica for replica in replicas if replica.allocation in plan_state.running]
    if plan_state.now >= ends:
        for replica in replicas:
            plan_state.evicted.add(host)
            plan_state.stop(replica, f"{host.leaving}, and it has nowhere to go: drain_grace ended at {clock(ends)}")
    elif replicas:
        left = (
            f"{count(len(replicas), 'replica')} left with nowhere to go ({some([replica.id for replica in replicas])})"
        )
        plan_state.builder.waiting.append(
            Wait("node", host.name, Why.DRAIN_GRACE, f"{left}; stopped at {clock(ends)}", ends)
        )


def report_nodes(plan_state: PlanState, snapshot: Snapshot) -> None:
    builder, cluster_state = plan_state.builder, snapshot.cluster_state
    if snapshot.cluster not in (None, plan_state.desired.name):
        names = f'the snapshot is of the cluster "{snapshot.cluster}", and the config names "{plan_state.desired.name}"'
        builder.warnings.append(f"{names}: a new name is a second cluster, and a running controller rejects it")
    if cluster_state.pause:
        builder.warnings.append(f"the controller is paused {_by(cluster_state.pause)}; `llmgw resume` ends that")
    for name, request in sorted(cluster_state.drains.items()):
        builder.warnings.append(f"{name} is drained {_by(request)}; `llmgw node undrain {name}` ends that")
    for host in plan_state.capacity.hosts:
        seen = host.seen
        if host.lost_at is not None:
            builder.waiting.append(_unreachable(host, host.lost_at, plan_state.now))
            continue
        if seen.strays:
            builder.warnings.append(
                f"this cluster also runs on {host.name} as user {some(seen.strays)}, under another node name and "
                "workdir; to stop that, put those back in cluster.yaml with `state: drained`"
            )
        for entry in host.node.excluded if not seen.driver_error else ():
            if not any(replace(host.node, excluded=(entry,)).excludes(one.index, one.uuid) for one in seen.gpus):
                builder.warnings.append(f"{host.name} has no GPU {entry}, so gpus.exclude protects nothing with it")
        if seen.driver_error:
            builder.warnings.append(f"{host.name} shows no GPUs: {seen.driver_error}")
        for gpu in host.gpus.values():
            if gpu.seen.error and not host.node.excludes(gpu.seen.index, gpu.seen.uuid):
                builder.warnings.append(f"GPU {gpu.seen.index} of {host.name} is not used: {gpu.seen.error}")
    for seen in sorted(snapshot.nodes, key=lambda seen: seen.name):
        running = sorted(
            [*(one.id for one in seen.replicas if one.live), *(one.id for one in seen.trainers if one.live)]
        )
        if running and seen.name not in plan_state.desired.node_named:
            builder.warnings.append(
                f"{seen.name} is not in cluster.yaml, but was last seen running {some(running)}; "
                f"to stop them, put it back with `state: drained`; if it is gone, run `llmgw node forget {seen.name}`"
            )


def _by(request: Request) -> str:
    return f"by {request.by} since {clock(request.at)}" + (f" ({request.reason})" if request.reason else "")


def _unreachable(host: Host, lost_at: float, now: float) -> Wait:
    seen = host.seen
    reason = seen.error or "it does not answer"
    running = sum(replica.live for replica in seen.replicas)
    if running and now < lost_at:
        reason += f"; what ran there ({count(running, 'replica')}) is replaced at {clock(lost_at)}"
    elif seen.last_seen:
        reason += f"; last seen at {clock(seen.last_seen)}"
    return Wait("node", host.name, Why.UNREACHABLE, reason, lost_at if running and now < lost_at else None)
