"""The steps that take nodes back from Slurm, and the steps that lend them."""

from collections.abc import Container

from llmgw.model.plan import Wait, Why
from llmgw.model.slurm import Loan, Phase
from llmgw.model.steps.slurm import Lend, Offer, Reclaim, Requeue
from llmgw.model.text import clock, count
from llmgw.planner.builder import PlanBuilder
from llmgw.planner.lending.lend_state import Lending, LendState
from llmgw.planner.state.hosts import Host

REQUEUE_EVERY = 60


def reclaim_nodes(lending: Lending, builder: PlanBuilder) -> set[Host]:
    """Returns the hosts that it drains in Slurm. It comes before any start, since starts wait for its steps."""
    reclaimed = set()
    for node in lending.nodes:
        host, seen = node.host, node.seen
        if node.phase is Phase.UNKNOWN:
            continue
        if node.offered_now:
            builder.add(Offer, node=host.name, reason=node.why)
        if not _needs_drain(lending, node):
            continue
        reason = "keeps jobs off until llmgw's work has left" if node.lend else node.why
        builder.gates[host] = (builder.add(Reclaim, node=host.name, reason=reason, withdraw=not node.lend),)
        reclaimed.add(host)
        if not lending.slurm.managed and node.in_slurm.takes_jobs and not seen.drained and seen.reclaimed_at is None:
            builder.warnings.append(
                f"{host.name} is drained in the site's own Slurm for the first time, and takes no job there "
                "until it is lent; `llmgw destroy` lifts llmgw's drains"
            )
    return reclaimed


def _needs_drain(lending: Lending, node: LendState) -> bool:
    seen, in_slurm = node.seen, node.in_slurm
    if node.lend:
        return in_slurm.takes_jobs and bool(node.host.seen.occupants)
    # The step also starts the clock of `requeue_after`, and removes an offer or a reservation.
    needs_clock = in_slurm.busy and lending.slurm.requeue_after is not None and seen.reclaimed_at is None
    reserved = seen.reserved_from is not None and seen.state is not None
    return in_slurm.takes_jobs or (needs_clock and bool(seen.state)) or seen.offered_at is not None or reserved


def lend_nodes(lending: Lending, reclaimed: Container[Host], builder: PlanBuilder) -> dict[str, Loan]:
    """Returns each node's loan. It comes after every stop, since a lend waits for the stops on its node."""
    for node in lending.nodes:
        if not node.host.seen.reachable:
            continue
        if node.phase is Phase.UNKNOWN:
            reason = node.seen.error or "Slurm has not said whether jobs run there"
            builder.waiting.append(_unknown(lending, node, f"{reason}; llmgw keeps off it, and moves nothing"))
            continue
        if node.lend:
            _lend(lending, node, node.host in reclaimed, builder)
        elif node.in_slurm.busy:
            _wait_for_jobs(lending, node, builder)
        if node.seen.error:
            builder.warnings.append(f"Slurm on {node.host.name}: {node.seen.error}")
    return {node.host.name: _loan(lending, node) for node in lending.nodes}


def _lend(lending: Lending, node: LendState, reclaimed: bool, builder: PlanBuilder) -> None:
    host, seen, in_slurm, window = node.host, node.seen, node.in_slurm, node.window
    by_window = window and window.opens <= lending.now and host.name not in lending.slurm.lent
    reserve_from = window.closes if window and by_window and window.reserve else None
    keeps_jobs_off = in_slurm.ours or in_slurm.absent or reclaimed
    if in_slurm.theirs:
        reason = f"it is {seen.state} in Slurm, by a drain that is not llmgw's to lift: {seen.reason}"
        builder.waiting.append(Wait("node", host.name, Why.SLURM_DRAINED, reason))
    elif not seen.state:
        if node.phase is Phase.LENDING and (seen.hardware or not lending.slurm.managed):
            builder.waiting.append(_unknown(lending, node, "it is lent once its slurmd has joined Slurm"))
    elif keeps_jobs_off and lending.lacks_containers(node):
        builder.waiting.append(Wait("node", host.name, Why.NO_CONTAINERS, "it is lent once it has pyxis and enroot"))
    elif (keeps_jobs_off or reserve_from != seen.reserved_from) and len(builder.stops[host]) >= host.seen.occupants:
        after = (*builder.stops[host], *builder.gates.get(host, ()))
        reason = "it is back after an absence" if in_slurm.absent else node.why
        builder.add(Lend, after, node=host.name, reason=reason, reserve_from=reserve_from)


def _wait_for_jobs(lending: Lending, node: LendState, builder: PlanBuilder) -> None:
    host, seen, deadline = node.host, node.seen, _requeue_at(lending, node)
    jobs = f"{count(seen.jobs, 'Slurm job')} still on it" if seen.jobs else "its last Slurm job is completing"
    if not (deadline and seen.jobs):
        limits = f", with time limits that end by {clock(seen.jobs_end)}" if seen.jobs_end else ""
        builder.waiting.append(Wait("node", host.name, Why.SLURM_JOBS, jobs + limits))
    elif lending.now < (due := max(deadline, (seen.requeued_at or 0) + REQUEUE_EVERY)):
        builder.waiting.append(Wait("node", host.name, Why.SLURM_JOBS, f"{jobs}; requeued at {clock(due)}", due))
    else:
        reason = f"slurm.requeue_after ended at {clock(deadline)}, with {jobs}"
        builder.add(Requeue, builder.gates.get(host, ()), node=host.name, reason=reason)


def _requeue_at(lending: Lending, node: LendState) -> float | None:
    if lending.slurm.requeue_after is None or not node.seen.state:
        return None
    return (node.seen.reclaimed_at or lending.now) + lending.slurm.requeue_after


def _unknown(lending: Lending, node: LendState, reason: str) -> Wait:
    until = lending.joined_at if lending.now < lending.joined_at else None
    return Wait("node", node.host.name, Why.SLURM_UNKNOWN, reason, until)


def _loan(lending: Lending, node: LendState) -> Loan:
    window, name = node.window, node.host.name
    next_edge = None if not window else window.opens if window.opens > lending.now else window.closes
    back_at = None
    if node.phase is Phase.RECLAIMING:
        back_at = min(filter(None, (node.seen.jobs_end, _requeue_at(lending, node))), default=None)
    elif node.lend and not node.by_demand and name not in lending.slurm.lent:
        back_at = next_edge
    times = next_edge, lending.stays_until(node) if name in lending.slurm.pool else None
    changes_at = min((time for time in times if time and time > lending.now), default=None)
    return Loan(node.phase, node.why, back_at, changes_at)
