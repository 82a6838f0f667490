"""The checkpoints that a job writes as it trains. Each is copied to another node, so that it outlasts its own.

A trainer's node keeps its oldest and its newest, and replaces the newest. So only the oldest is ever copied, and it is
deleted once it has been.
"""

from collections.abc import Iterator, Mapping
from math import inf

from llmgw.model.plan import Forget
from llmgw.model.steps.jobs import Replicate
from llmgw.model.training import checkpoint_order
from llmgw.planner.builder import PlanBuilder
from llmgw.planner.jobs.runs import RunState
from llmgw.planner.state.hosts import Host


def _order(name: str) -> tuple[int, float]:
    return checkpoint_order(name) or (0, 0)


def latest_checkpoint(run: RunState) -> str | None:
    """Of those that a reachable node has."""
    names = (name for name, nodes in run.checkpoints.items() if any(node.reachable for node in nodes))
    return max(names, key=_order, default=None)


def _by_place(run: RunState) -> tuple[list[str], list[str]]:
    """Those on the trainer's node, and those on other reachable nodes, each from the oldest."""
    source, names = run.entry.nodes[0], sorted(run.checkpoints, key=_order)
    here = [name for name in names if any(node.name == source and node.reachable for node in run.checkpoints[name])]
    away = [name for name in names if any(node.name != source and node.reachable for node in run.checkpoints[name])]
    return here, away


def replicate(run: RunState, host_named: Mapping[str, Host], builder: PlanBuilder) -> None:
    here, away = _by_place(run)
    lacking = [name for name in here if not away or _order(name) > _order(away[-1])]
    others = [host for host in host_named.values() if host.seen.reachable and host.name != run.entry.nodes[0]]
    if lacking and others and run.resumes:
        # The choice must not change while a copy is under way.
        target = min(others, key=lambda host: (bool(host.closed), host.order))
        reason = f"keeps its checkpoint in case {run.entry.nodes[0]} is lost"
        builder.add(Replicate, node=target.name, reason=reason, job=run.entry.job, run=run.id, checkpoint=lacking[0])


def outdated(run: RunState) -> Iterator[Forget]:
    """The checkpoints for which the same side has a later one."""
    if not (run.active and run.checkpoints and run.resumes):
        return
    (here, away), source = _by_place(run), run.entry.nodes[0]
    copied = _order(away[-1]) if away else (0, -inf)
    yield from (Forget(source, name) for name in here[:-1] if _order(name) <= copied)
    for name in away[:-1]:
        yield from (Forget(node.name, name) for node in run.checkpoints[name] if node.reachable and node.name != source)
