"""Lending by demand. Whether a change is worth making is found by planning with it."""

from collections.abc import Callable

from llmgw.model.plan import Start, Stop, Why
from llmgw.model.slurm import Phase, Queue
from llmgw.model.snapshot import Snapshot
from llmgw.model.words import count, some
from llmgw.planner.draft import Draft
from llmgw.planner.slurm.lending import Demand, Tenancy

Redraft = Callable[[Demand], Draft]
_TRIALS = 3


def reconsider(draft: Draft, snapshot: Snapshot, redraft: Redraft) -> Draft:
    """The draft, or one in which a node of the pool is taken back or offered. Models come first."""
    pool = [t for t in draft.lending.tenancies if t.host.name in draft.lending.slurm.pool and t.host.seen.reachable]
    if withdrawn := _stranding(draft, pool) or (draft.unplaced and _needed(draft, pool, redraft)):
        return redraft(Demand({}, withdrawn))
    queues = (seen.slurm.queue for seen in snapshot.nodes if seen.reachable and seen.slurm and seen.slurm.queue)
    queue = max(queues, key=lambda queue: queue.starved, default=Queue())
    # What has just been offered, and runs nothing yet, may be all that the jobs need.
    coming = sum(t.by_demand and not t.standing.busy and draft.now < draft.lending.stays_until(t) for t in pool)
    if not queue.starved or coming >= max(queue.widest, 1):
        return draft
    reason = f"Slurm has {count(queue.starved, 'job')} pending for lack of nodes"
    for tenancy in _spare(draft, pool)[:_TRIALS]:
        trial = redraft(Demand({tenancy.host.name: reason}, {}))
        if _harm(trial) <= _harm(draft) and not _stranding(trial, trial.lending.tenancies):
            return trial
    return draft


def _stranding(draft: Draft, pool: list[Tenancy]) -> dict[str, str]:
    """No replica is stopped for the sake of pending jobs."""
    stranded = {host for herd in draft.census.herds if herd.old for host in draft.stranded(herd)} | draft.evicted
    return {
        t.host.name: "its replicas no longer fit elsewhere"
        for t in pool
        if t.by_demand and t.host in stranded and not t.standing.busy
    }


def _needed(draft: Draft, pool: list[Tenancy], redraft: Redraft) -> dict[str, str]:
    """The nodes that are on their way back are counted on first, and then the idle ones."""
    due = [t for t in pool if t.by_demand and t.phase is not Phase.UNKNOWN]
    due = [t for t in due if draft.now >= draft.lending.stays_until(t)]
    if not due:
        return {}
    back = frozenset(t.host.name for t in draft.lending.tenancies if t.phase is Phase.RECLAIMING)
    short = len(redraft(Demand({}, {}, back)).unplaced) if back else len(draft.unplaced)
    for group in [t for t in due if not t.standing.busy], due:
        names = {t.host.name for t in group}
        if short and names and len((trial := redraft(Demand({}, {}, back | names))).unplaced) < short:
            reason = f"{some(sorted({want.model.name for want in draft.unplaced}))} no longer fits without it"
            return {s.node: reason for s in trial.script.steps if isinstance(s, Start) and s.node in names}
    return {}


def _spare(draft: Draft, pool: list[Tenancy]) -> list[Tenancy]:
    """Those with the least on them first. One that trains is left alone."""
    lending, starts = draft.lending, {step.node for step in draft.script.steps if isinstance(step, Start)}
    spare = [
        t
        for t in pool
        if t.phase is Phase.LLMGW and t.standing.ours and not t.host.closed and draft.now >= lending.stays_until(t)
        if (t.seen.containers or not lending.slurm.containers) and t.host.name not in draft.runs.busy
    ]
    return sorted(spare, key=lambda t: (t.host.seen.occupants, t.host.name in starts))


def _harm(draft: Draft) -> int:
    displaced = sum(isinstance(step, Stop) and bool(step.room_for) for step in draft.script.steps)
    return len(draft.unplaced) + displaced + sum(wait.code is Why.NO_FIT for wait in draft.script.waiting)
