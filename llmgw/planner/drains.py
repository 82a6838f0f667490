"""Deals with replicas that must leave their nodes and have nowhere to go."""

from collections import defaultdict
from collections.abc import Iterable

from llmgw.model.plan import Wait, Why
from llmgw.model.steps.nodes import Drain, Undrain
from llmgw.model.text import clock, count, some
from llmgw.planner.builder import PlanBuilder
from llmgw.planner.state.hosts import Host
from llmgw.planner.state.replicas import Replica, ReplicaSet


def plan_drains(
    hosts: Iterable[Host], replica_sets: Iterable[ReplicaSet], drain_grace: float, now: float, builder: PlanBuilder
) -> set[Host]:
    """Returns the hosts with such a replica, whether it is stopped now or later.

    The replicas that could move have their steps by now. The others get `drain_grace`, which the node itself times.
    """
    stranded = _stranded(replica_sets, builder.stopped)
    evicted = set()
    for host in hosts:
        since = host.seen.draining_since
        if not host.seen.reachable:
            continue
        if since is not None and not (host.why_leave(host.gpus.values()) or host.undecided):
            builder.add(Undrain, node=host.name, reason="its replicas no longer have to leave")
        if host not in stranded:
            continue
        if since is None and drain_grace:
            builder.add(Drain, node=host.name, reason="starts the drain_grace of replicas with nowhere to go")
        ends = (now if since is None else since) + drain_grace
        replicas = [replica for replica in stranded[host] if replica not in builder.stopped]
        if now >= ends:
            for replica in replicas:
                evicted.add(host)
                why = host.why_leave(dict(replica.allocation.spots)[host])
                builder.stop(replica, f"{why}, and it has nowhere to go: drain_grace ended at {clock(ends)}")
        elif replicas:
            left = f"{count(len(replicas), 'replica')} left with nowhere to go ({some([each.id for each in replicas])})"
            builder.waiting.append(Wait("node", host.name, Why.DRAIN_GRACE, f"{left}; stopped at {clock(ends)}", ends))
    return evicted | {host for host, replicas in stranded.items() if not builder.stopped.issuperset(replicas)}


def _stranded(replica_sets: Iterable[ReplicaSet], stopped: set[Replica]) -> dict[Host, list[Replica]]:
    found = defaultdict(list)
    for replica_set in replica_sets:
        for replica in replica_set.unreplaced:
            for host, gpus in replica.allocation.spots:
                if host.why_leave(gpus) and replica not in stopped:
                    found[host].append(replica)
    return found
