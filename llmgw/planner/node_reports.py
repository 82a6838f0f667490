"""What a plan says about nodes: which are unreachable, paused or drained by request, and faults of their GPUs."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from llmgw.model.plan import Wait, Why
from llmgw.model.snapshot import Request, SeenNode, Snapshot
from llmgw.model.text import clock, count, some
from llmgw.planner.builder import PlanBuilder
from llmgw.planner.state.hosts import Host


def report_nodes(cluster: str, host_named: Mapping[str, Host], snapshot: Snapshot, builder: PlanBuilder) -> None:
    builder.warnings += _cluster_warnings(cluster, snapshot)
    for host in host_named.values():
        if host.lost_at is None:
            builder.warnings += _host_warnings(host)
        else:
            builder.waiting.append(_unreachable(host, host.lost_at, snapshot.taken_at))
    removed = [seen for seen in snapshot.nodes if seen.name not in host_named and seen.occupants]
    builder.warnings += [_removed(seen) for seen in sorted(removed, key=lambda seen: seen.name)]


def _cluster_warnings(cluster: str, snapshot: Snapshot) -> Iterator[str]:
    if snapshot.cluster not in (None, cluster):
        names = f'the snapshot is of the cluster "{snapshot.cluster}", and the config names "{cluster}"'
        yield f"{names}: a new name is a second cluster, and a running controller rejects it"
    if pause := snapshot.cluster_state.pause:
        yield f"the controller is paused {_by(pause)}; `llmgw resume` ends that"
    for name, request in sorted(snapshot.cluster_state.drains.items()):
        yield f"{name} is drained {_by(request)}; `llmgw node undrain {name}` ends that"


def _host_warnings(host: Host) -> Iterator[str]:
    seen = host.seen
    if seen.strays:
        yield (
            f"this cluster also runs on {host.name} as user {some(seen.strays)}, under another node name and "
            "workdir; to stop that, put those back in cluster.yaml with `state: drained`"
        )
    for damage in seen.damaged:
        yield f"on {host.name}, {damage}; llmgw does without it, and replaces it when it next writes there"
    if seen.driver_error:
        yield f"{host.name} shows no GPUs: {seen.driver_error}"
    else:
        for entry in host.node.excluded:
            if not any(replace(host.node, excluded=(entry,)).excludes(gpu.index, gpu.uuid) for gpu in seen.gpus):
                yield f"{host.name} has no GPU {entry}, so gpus.exclude protects nothing with it"
    for gpu in host.gpus.values():
        if gpu.seen.error and not host.node.excludes(gpu.seen.index, gpu.seen.uuid):
            yield f"GPU {gpu.seen.index} of {host.name} is not used: {gpu.seen.error}"


def _removed(seen: SeenNode) -> str:
    running = [replica.id for replica in seen.replicas if replica.live]
    running += [trainer.id for trainer in seen.trainers if trainer.live]
    return (
        f"{seen.name} is not in cluster.yaml, but was last seen running {some(sorted(running))}; "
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
