"""The steps that take nodes back from Slurm, and the steps that lend them."""

from collections import defaultdict
from collections.abc import Container, Iterator
from dataclasses import replace

from llmgw.model.plan import Wait, Why
from llmgw.model.slurm import Loan, Phase
from llmgw.model.steps.slurm import Lend, Offer, Reclaim, Requeue
from llmgw.model.text import clock, count, some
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
        fence = _needs_fence(node)
        if not (_needs_drain(lending, node) or (seen.state and fence != seen.fenced)):
            continue
        withdraw = node.withdrawn or not (node.lend or node.refusal)
        step = builder.add(Reclaim, node=host.name, reason=_why_drain(node), withdraw=withdraw, fence=fence)
        builder.gates[host] = (step,)
        reclaimed.add(host)
        is_first = not (seen.drained or seen.sharing or node.gpus) and seen.reclaimed_at is None
        if not lending.slurm.managed and node.in_slurm.takes_jobs and is_first:
            builder.warnings.append(
                f"{host.name} is drained in the site's own Slurm for the first time, and takes no job there "
                "until it is lent; `llmgw destroy` lifts llmgw's drains"
            )
    return reclaimed


def _needs_fence(node: LendState) -> bool:
    """Whoever has drained the node may lift that at any time, and llmgw overwrites nobody's drain."""
    return node.in_slurm.theirs and bool(node.host.seen.occupants) and not node.seen.sharing


def _needs_drain(lending: Lending, node: LendState) -> bool:
    seen, in_slurm, split = node.seen, node.in_slurm, node.split
    if node.withdrawn and seen.offered_at is not None:
        return True
    if node.lend and split:
        gets_more = node.gpus and split.missing and not in_slurm.busy
        return in_slurm.takes_jobs and not node.acquiring and bool(split.exposed or gets_more)
    if node.lend:
        return in_slurm.takes_jobs and bool(node.host.seen.occupants)
    if node.refusal:
        return in_slurm.takes_jobs
    # The step also starts the clock of `requeue_after`, and removes an offer or a reservation.
    needs_clock = in_slurm.busy and lending.slurm.requeue_after is not None and seen.reclaimed_at is None
    reserved = seen.reserved_from is not None and seen.state is not None and not seen.fenced
    return in_slurm.takes_jobs or (needs_clock and bool(seen.state)) or seen.offered_at is not None or reserved


def _why_drain(node: LendState) -> str:
    if _needs_fence(node):
        return "a reservation keeps jobs off, since its drain is not llmgw's"
    if node.seen.fenced and not node.in_slurm.takes_jobs:
        return "it needs its reservation no longer"
    if node.withdrawn and node.lend:
        return "models need the GPUs that it lent on demand"
    if node.gpus:
        return "keeps jobs off until llmgw holds its GPUs"
    return "keeps jobs off until llmgw's work has left" if node.lend else node.why


def lend_nodes(lending: Lending, reclaimed: Container[Host], builder: PlanBuilder) -> dict[str, Loan]:
    """Returns each node's loan. It comes after every stop, since a lend waits for the stops on its node."""
    for node in lending.nodes:
        if not node.host.seen.reachable:
            continue
        if node.phase is Phase.UNKNOWN:
            reason = node.seen.error or "Slurm has not said whether jobs run there"
            builder.waiting.append(_unknown(lending, node, f"{reason}; llmgw keeps off it, and moves nothing"))
            continue
        if node.in_slurm.theirs:
            drain = f"it is {node.seen.state} in Slurm, by a drain that is not llmgw's to lift: {node.seen.reason}"
            effect = "" if node.lend and not node.gpus else "; it gets no new replica meanwhile"
            builder.waiting.append(Wait("node", node.host.name, Why.SLURM_DRAINED, drain + effect))
        elif node.lend and not node.gpus:
            _lend(lending, node, node.host in reclaimed, builder)
        elif node.lend and not node.seen.state and not node.seen.error and lending.now < lending.joined_at:
            builder.waiting.append(_unknown(lending, node, "its GPUs are lent once its slurmd has joined Slurm"))
        if node.in_slurm.busy and not node.lend:
            wait_for_jobs(lending, node, builder)
    builder.warnings += _warnings(lending)
    return {node.host.name: _loan(lending, node) for node in lending.nodes}


def _warnings(lending: Lending) -> Iterator[str]:
    """A site's settings are the same for many nodes, and are told once. They cannot harm a node that is always lent."""
    nodes, always = defaultdict(list), set(lending.slurm.lent).difference(lending.slurm.lent_gpus)
    for node in lending.nodes:
        seen, name = node.seen, node.host.name
        if node.host.seen.reachable and node.phase is not Phase.UNKNOWN:
            for text in filter(None, (seen.error, *(() if name in always else seen.warnings))):
                nodes[text].append(name)
        if (asked := lending.slurm.lent_gpus.get(name, 0)) > (has := len(node.host.gpus)) > 0:
            yield f"slurm.lent asks for {asked} GPUs of {name}, which has {has}, so the whole node is lent"
    for text, names in nodes.items():
        yield f"Slurm on {some(names)}: {text}"


def _lend(lending: Lending, node: LendState, reclaimed: bool, builder: PlanBuilder) -> None:
    host, seen, in_slurm, reserve_from = node.host, node.seen, node.in_slurm, lending.reserve_from(node)
    keeps_jobs_off = in_slurm.ours or in_slurm.absent or reclaimed or seen.sharing
    if not seen.state:
        if node.phase is Phase.LENDING and (seen.hardware or not lending.slurm.managed):
            builder.waiting.append(_unknown(lending, node, "it is lent once its slurmd has joined Slurm"))
    elif keeps_jobs_off and lending.lacks_containers(node):
        builder.waiting.append(Wait("node", host.name, Why.NO_CONTAINERS, "it is lent once it has pyxis and enroot"))
    elif (keeps_jobs_off or reserve_from != seen.reserved_from) and len(builder.stops[host]) >= host.seen.occupants:
        after = (*builder.stops[host], *builder.gates.get(host, ()))
        reason = "it is back after an absence" if in_slurm.absent else node.why
        builder.add(Lend, after, node=host.name, reason=reason, reserve_from=reserve_from)


def wait_for_jobs(
    lending: Lending, node: LendState, builder: PlanBuilder, lead: str = "", gpus: tuple[int, ...] = ()
) -> None:
    """`lead` is for a node of which llmgw wants only some GPUs back, and `gpus` are those of them that jobs have."""
    host, seen, deadline = node.host, node.seen, _requeue_at(lending, node)
    jobs = f"{count(seen.jobs, 'Slurm job')} still on it" if seen.jobs else "its last Slurm job is completing"
    jobs = f"{lead}, with {jobs}" if lead else jobs
    if not (deadline and seen.jobs and (gpus or not lead)):
        limits = f", with time limits that end by {clock(seen.jobs_end)}" if seen.jobs_end else ""
        builder.waiting.append(Wait("node", host.name, Why.SLURM_JOBS, jobs + limits))
    elif lending.now < (due := max(deadline, (seen.requeued_at or 0) + REQUEUE_EVERY)):
        builder.waiting.append(Wait("node", host.name, Why.SLURM_JOBS, f"{jobs}; requeued at {clock(due)}", due))
    else:
        reason = f"slurm.requeue_after ended at {clock(deadline)}, {'and' if lead else 'with'} {jobs}"
        builder.add(Requeue, builder.gates.get(host, ()), node=host.name, reason=reason, gpus=gpus)


def _requeue_at(lending: Lending, node: LendState) -> float | None:
    if lending.slurm.requeue_after is None or not node.seen.state or node.refusal:
        return None
    return (
        (node.seen.short_since if node.gpus else node.seen.reclaimed_at) or lending.now
    ) + lending.slurm.requeue_after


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
    times = [next_edge, window and window.changes_at, lending.stays_until(node) if name in lending.slurm.pool else None]
    changes_at = min((time for time in times if time and time > lending.now), default=None)
    loan = Loan(node.phase, node.why, back_at, changes_at)
    if not (split := node.split) or (node.lend and not node.gpus):
        return loan
    kept = split.keep if node.lend else split.known - split.taken
    return replace(loan, lent_gpus=tuple(sorted(split.known - kept)), kept_gpus=tuple(sorted(kept)))
