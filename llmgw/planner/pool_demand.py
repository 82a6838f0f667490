"""Lending by demand. Whether a change to the pool is worth making is found by planning with it."""

from collections.abc import Callable, Iterable, Mapping
from math import inf
from typing import NamedTuple

from llmgw.model.plan import Why
from llmgw.model.slurm import Phase, Queue, Slurm
from llmgw.model.snapshot import SeenNode
from llmgw.model.steps.replicas import Start, Stop
from llmgw.model.text import count
from llmgw.planner.lending.lend_state import Lending, LendState, PoolChange
from llmgw.planner.plan_state import PlanState
from llmgw.planner.state.hosts import Host

Replan = Callable[[PoolChange], PlanState]
_TRIALS = 3  # how many nodes are tried for one offer


class _OfferRank(NamedTuple):
    """The lowest is offered first."""

    workloads: int
    gets_a_replica: bool  # from this plan


def adjust_pool(plan_state: PlanState, nodes: Iterable[SeenNode], replan: Replan) -> PlanState:
    """The same plan, or one in which nodes of the pool are taken back or one is offered. Models come first."""
    lending = plan_state.fleet.lending
    names = set(lending.slurm.pool)
    pool = [node for node in lending.nodes if node.host.name in names and node.host.seen.reachable]
    if withdrawn := _would_strand(plan_state, pool) or _needed_back(plan_state, pool, replan):
        return replan(PoolChange(withdraw=withdrawn))
    queues = (seen.slurm.queue for seen in nodes if seen.reachable and seen.slurm and seen.slurm.queue)
    queue = max(queues, key=lambda queue: queue.starved, default=Queue())
    # The nodes that have just been offered, and run nothing yet, may be all that the jobs need.
    coming = sum(
        node.by_demand
        and _is_idle(node)
        and lending.now < lending.stays_until(node)
        and _is_wanted(node, lending, queue)
        for node in pool
    )
    if not queue.starved or coming >= max(queue.widest, 1):
        return plan_state
    reason = f"Slurm has {count(queue.starved, 'job')} pending for lack of nodes"
    for node in _spare(plan_state, pool, queue)[:_TRIALS]:
        trial = replan(PoolChange(offer={node.host.name: reason}))
        if _harm(trial) <= _harm(plan_state) and not _would_strand(trial, trial.fleet.lending.nodes):
            return trial
    return plan_state


def queue_warnings(slurm: Slurm, host_named: Mapping[str, Host]) -> list[str]:
    reports = [host.seen.slurm for host in host_named.values() if host.seen.reachable and host.seen.slurm]
    if not slurm.pool or any(report.queue for report in reports):
        return []
    errors = [report.queue_error for report in reports if report.queue_error]
    return [f"on_demand lends nothing, since Slurm's queue cannot be read: {error}" for error in errors[:1]]


def _is_idle(node: LendState) -> bool:
    """Whether no job has yet what the node lends on demand."""
    if node.split and node.gpus:
        return len(node.split.taken) < node.gpus
    return not node.in_slurm.busy


def _is_wanted(node: LendState, lending: Lending, queue: Queue) -> bool:
    return queue.wanted is None or lending.slurm.nodes[node.host.name] in queue.wanted


def _has_more_to_lend(node: LendState, slurm: Slurm) -> bool:
    if node.phase is Phase.LENT and node.gpus:
        return node.gpus < slurm.pool_gpus.get(node.host.name, inf)
    return node.phase is Phase.LLMGW and node.in_slurm.ours and not node.refusal


def _would_strand(plan_state: PlanState, nodes: list[LendState]) -> dict[str, str]:
    """The offers to withdraw, since no replica is stopped for the sake of pending jobs."""
    return {
        node.host.name: "its replicas no longer fit elsewhere"
        for node in nodes
        if node.by_demand and node.host in plan_state.stranded and (node.seen.sharing or not node.in_slurm.busy)
    }


def _needed_back(plan_state: PlanState, pool: list[LendState], replan: Replan) -> dict[str, str]:
    """The nodes that models need. Those already on their way back are counted on first, and then the idle nodes."""
    lending = plan_state.fleet.lending
    due = [
        node
        for node in pool
        if node.by_demand and node.phase is not Phase.UNKNOWN and lending.now >= lending.stays_until(node)
    ]
    if not (plan_state.unplaced and due):
        return {}
    back = frozenset(node.host.name for node in lending.nodes if node.phase is Phase.RECLAIMING and not node.by_demand)
    short = len((replan(PoolChange(as_if_back=back)) if back else plan_state).unplaced)
    for group in [node for node in due if not node.in_slurm.busy], due:
        names = {node.host.name for node in group}
        if short and names and len((trial := replan(PoolChange(as_if_back=back | names))).unplaced) < short:
            reason = f"{plan_state.unplaced_models} no longer fits without it"
            return dict.fromkeys(names & _nodes_with_starts(trial), reason)
    return {}


def _spare(plan_state: PlanState, pool: list[LendState], queue: Queue) -> list[LendState]:
    """The nodes that could be offered, the best first. A node that trains is left alone."""
    lending, starts = plan_state.fleet.lending, _nodes_with_starts(plan_state)
    spare = [
        node
        for node in pool
        if _has_more_to_lend(node, lending.slurm) and _is_wanted(node, lending, queue)
        if lending.now >= lending.stays_until(node)
        if not (node.host.closed or node.host.jobs or lending.lacks_containers(node))
    ]
    return sorted(spare, key=lambda node: _OfferRank(node.host.seen.occupants, node.host.name in starts))


def _nodes_with_starts(plan_state: PlanState) -> set[str]:
    return {step.node for step in plan_state.builder.steps if isinstance(step, Start)}


def _harm(plan_state: PlanState) -> int:
    """How many replicas are unplaced or stopped to make room, and how many models are short of room."""
    preempted = sum(isinstance(step, Stop) and bool(step.room_for) for step in plan_state.builder.steps)
    return len(plan_state.unplaced) + preempted + sum(wait.code is Why.NO_FIT for wait in plan_state.builder.waiting)
