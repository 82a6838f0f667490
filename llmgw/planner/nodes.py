"""What a plan does and says about nodes: drains, silence, and faults of their cards."""

from collections import defaultdict
from dataclasses import replace

from llmgw.model.plan import Drain, Undrain, Wait, Why
from llmgw.model.snapshot import Request, Snapshot
from llmgw.model.words import clock, count, some
from llmgw.planner.board import Host
from llmgw.planner.census import Unit
from llmgw.planner.draft import Draft


def plan_drains(draft: Draft) -> None:
    """Replicas that could move have their steps by now. The others get `drain_grace`, which the node itself times."""
    stranded: dict[Host, list[Unit]] = defaultdict(list)
    for herd in draft.census.herds:
        for host, units in draft.stranded(herd).items() if herd.old else ():
            stranded[host] += units
    for host in draft.board.hosts:
        since = host.seen.draining_since
        if not host.seen.reachable:
            continue
        if not host.leaving:
            if since is not None and not host.undecided:
                draft.script.add(Undrain, node=host.name, reason="its replicas no longer have to leave")
            continue
        if since is None and stranded[host] and draft.desired.policy.drain_grace:
            draft.script.add(Drain, node=host.name, reason="starts the drain_grace of replicas with nowhere to go")
        _grace(draft, host, stranded[host], (draft.now if since is None else since) + draft.desired.policy.drain_grace)


def _grace(draft: Draft, host: Host, units: list[Unit], ends: float) -> None:
    units = [unit for unit in units if unit.claim in draft.residents]
    if draft.now >= ends:
        for unit in units:
            draft.evicted.add(host)
            draft.stop(unit, f"{host.leaving}, and it has nowhere to go: drain_grace ended at {clock(ends)}")
    elif units:
        left = f"{count(len(units), 'replica')} left with nowhere to go ({some([unit.id for unit in units])})"
        draft.script.waiting.append(Wait("node", host.name, Why.DRAIN_GRACE, f"{left}; stopped at {clock(ends)}", ends))


def report_nodes(draft: Draft, snapshot: Snapshot) -> None:
    script, record = draft.script, snapshot.record
    if snapshot.cluster not in (None, draft.desired.name):
        names = f'the snapshot is of the cluster "{snapshot.cluster}", and the config names "{draft.desired.name}"'
        script.warnings.append(f"{names}: a new name is a second cluster, and a running loop rejects it")
    if record.pause:
        script.warnings.append(f"the loop is paused {_by(record.pause)}; `llmgw resume` ends that")
    for name, request in sorted(record.drains.items()):
        script.warnings.append(f"{name} is drained {_by(request)}; `llmgw node undrain {name}` ends that")
    for host in draft.board.hosts:
        seen = host.seen
        if host.lost_at is not None:
            script.waiting.append(_silence(host, host.lost_at, draft.now))
            continue
        if seen.strays:
            script.warnings.append(
                f"this cluster also runs on {host.name} as user {some(seen.strays)}, under another node name and "
                "workdir; to stop that, put those back in cluster.yaml with `state: drained`"
            )
        for entry in host.node.excluded if not seen.driver_error else ():
            if not any(replace(host.node, excluded=(entry,)).excludes(card.index, card.uuid) for card in seen.gpus):
                script.warnings.append(f"{host.name} has no card {entry}, so gpus.exclude protects nothing with it")
        if seen.driver_error:
            script.warnings.append(f"{host.name} shows no cards: {seen.driver_error}")
        for slot in host.slots.values():
            if slot.card.error and not host.node.excludes(slot.card.index, slot.card.uuid):
                script.warnings.append(f"card {slot.card.index} of {host.name} is not used: {slot.card.error}")
    for seen in sorted(snapshot.nodes, key=lambda seen: seen.name):
        running = sorted(
            [*(one.id for one in seen.replicas if one.live), *(one.id for one in seen.trainers if one.live)]
        )
        if running and seen.name not in draft.desired.node_named:
            script.warnings.append(
                f"{seen.name} is not in cluster.yaml, but was last seen running {some(running)}; "
                f"to stop them, put it back with `state: drained`; if it is gone, run `llmgw node forget {seen.name}`"
            )


def _by(request: Request) -> str:
    return f"by {request.by} since {clock(request.at)}" + (f" ({request.reason})" if request.reason else "")


def _silence(host: Host, lost_at: float, now: float) -> Wait:
    seen = host.seen
    reason = seen.error or "it does not answer"
    running = sum(replica.live for replica in seen.replicas)
    if running and now < lost_at:
        reason += f"; what ran there ({count(running, 'replica')}) is replaced at {clock(lost_at)}"
    elif seen.last_seen:
        reason += f"; last seen at {clock(seen.last_seen)}"
    return Wait("node", host.name, Why.UNREACHABLE, reason, lost_at if running and now < lost_at else None)
