"""Lending by demand. Whether a change is worth making is found by planning with it."""

from collections.abc import Callable

from llmgw.model.plan import Why
from llmgw.model.slurm import Phase, Queue
from llmgw.model.snapshot import Snapshot
from llmgw.model.steps.replicas import Start, Stop
from llmgw.model.text import count, some
from llmgw.planner.lending.lend_state import Demand, LendState
from llmgw.planner.state.plan_state import PlanState

Replan = Callable[[Demand], PlanState]
_TRIALS = 3


def reconsider(plan_state: PlanState, snapshot: Snapshot, replan: Replan) -> PlanState:
    """The draft, or one in which a node of the pool is taken back or offered. Models come first."""
    pool = [
        t
        for t in plan_state.lending.lend_states
        if t.host.name in plan_state.lending.slurm.pool and t.host.seen.reachable
    ]
    if withdrawn := _stranding(plan_state, pool) or (plan_state.unplaced and _needed(plan_state, pool, replan)):
        return replan(Demand({}, withdrawn))
    queues = (seen.slurm.queue for seen in snapshot.nodes if seen.reachable and seen.slurm and seen.slurm.queue)
    queue = max(queues, key=lambda queue: queue.starved, default=Queue())
    # What has just been offered, and runs nothing yet, may be all that the jobs need.
    coming = sum(
        t.by_demand and not t.standing.busy and plan_state.now < plan_state.lending.stays_until(t) for t in pool
    )
    if not queue.starved or coming >= max(queue.widest, 1):
        return plan_state
    reason = f"Slurm has {count(queue.starved, 'job')} pending for lack of nodes"
    for lend_state in _spare(plan_state, pool)[:_TRIALS]:
        trial = replan(Demand({lend_state.host.name: reason}, {}))
        if _cost(trial) <= _cost(plan_state) and not _stranding(trial, trial.lending.lend_states):
            return trial
    return plan_state


def _stranding(plan_state: PlanState, pool: list[LendState]) -> dict[str, str]:
    """No replica is stopped for the sake of pending jobs."""
    stranded = {
        host
        for replica_set in plan_state.classifier.replica_sets
        if replica_set.old
        for host in plan_state.stranded(replica_set)
    } | plan_state.evicted
    return {
        t.host.name: "its replicas no longer fit elsewhere"
        for t in pool
        if t.by_demand and t.host in stranded and not t.standing.busy
    }


def _needed(plan_state: PlanState, pool: list[LendState], replan: Replan) -> dict[str, str]:
    """The nodes that are on their way back are counted on first, and then the idle ones."""
    due = [t for t in pool if t.by_demand and t.phase is not Phase.UNKNOWN]
    due = [t for t in due if plan_state.now >= plan_state.lending.stays_until(t)]
    if not due:
        return {}
    back = frozenset(t.host.name for t in plan_state.lending.lend_states if t.phase is Phase.RECLAIMING)
    short = len(replan(Demand({}, {}, back)).unplaced) if back else len(plan_state.unplaced)
    for group in [t for t in due if not t.standing.busy], due:
        names = {t.host.name for t in group}
        if short and names and len((trial := replan(Demand({}, {}, back | names))).unplaced) < short:
            reason = (
                f"{some(sorted({request.model.name for request in plan_state.unplaced}))} no longer fits without it"
            )
            return {s.node: reason for s in trial.builder.steps if isinstance(s, Start) and s.node in names}
    return {}


def _spare(plan_state: PlanState, pool: list[LendState]) -> list[LendState]:
    """Those with the least on them first. One that trains is left alone."""
    lending, starts = plan_state.lending, {step.node for step in plan_state.builder.steps if isinstance(step, Start)}
    spare = [
        t
        for t in pool
        if t.phase is Phase.LLMGW and t.standing.ours and not t.host.closed and plan_state.now >= lending.stays_until(t)
        if (t.seen.containers or not lending.slurm.containers) and t.host.name not in plan_state.runs.busy
    ]
    return sorted(spare, key=lambda t: (t.host.seen.occupants, t.host.name in starts))


def _cost(plan_state: PlanState) -> int:
    preempted = sum(isinstance(step, Stop) and bool(step.room_for) for step in plan_state.builder.steps)
    return len(plan_state.unplaced) + preempted + sum(wait.code is Why.NO_FIT for wait in plan_state.builder.waiting)
