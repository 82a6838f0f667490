"""Which side each of Slurm's nodes should be on, and the steps that take it there."""

from collections.abc import Mapping
from dataclasses import dataclass

from llmgw.model.desired import Desired, NodeState
from llmgw.model.plan import Wait, Why
from llmgw.model.slurm import Loan, Phase, SeenSlurm, Slurm
from llmgw.model.snapshot import SeenNode, Snapshot
from llmgw.model.steps.slurm import Lend, Offer, Reclaim, Requeue
from llmgw.model.text import clock, count
from llmgw.planner.builder import PlanBuilder
from llmgw.planner.lending.windows import Span, spans
from llmgw.planner.state.capacity import Capacity, Host
from llmgw.protocol.slurm import SlurmNodeState

JOINING_TAKES = 60  # from a configuration to every slurmd having registered
REQUEUE_EVERY = 60
_NOT_REPORTED = SeenSlurm()


@dataclass(frozen=True)
class Demand:
    """What lending by demand changes, by node and with the reason."""

    offer: Mapping[str, str]
    withdraw: Mapping[str, str]
    as_if_back: frozenset[str] = frozenset()  # for a trial: these take replicas, whatever Slurm runs there


AS_IT_IS = Demand({}, {})


@dataclass(eq=False)
class LendState:
    host: Host
    seen: SeenSlurm
    standing: SlurmNodeState
    span: Span | None
    lend: bool = False
    why: str = ""
    by_demand: bool = False
    phase: Phase = Phase.UNKNOWN


class Lending:
    """Made before the board is indexed, since it closes hosts."""

    def __init__(self, desired: Desired, snapshot: Snapshot, capacity: Capacity, demand: Demand) -> None:
        self.slurm, self.now, self._demand = desired.slurm or Slurm(), snapshot.taken_at, demand
        self._lent, self._pool = set(self.slurm.lent), set(self.slurm.pool)
        self._asked: set[LendState] = set()  # those that this plan drains
        windows = spans(self.slurm.windows, self.now)
        self.lend_states = [
            LendState(host, seen, SlurmNodeState(seen.state, seen.reason, seen.jobs), windows.get(host.name))
            for host in capacity.hosts
            if (seen := host.seen.slurm or _NOT_REPORTED) and (host.name in self.slurm.nodes or _was_in(host.seen))
        ]
        setups = (lend_state.seen.setup for lend_state in self.lend_states)
        head = snapshot.node_named.get(self.slurm.controller or "")
        times = [setup.at for setup in (*setups, head and head.slurm and head.slurm.setup) if setup and setup.at]
        self._settled_at = max(times, default=0) + JOINING_TAKES
        self._headless = self.slurm.managed and bool(
            not head or not head.reachable or (head.slurm and head.slurm.failed)
        )
        for lend_state in self.lend_states:
            self._choose(lend_state)
            self._close(lend_state)

    def _choose(self, lend_state: LendState) -> None:
        host, seen, span = lend_state.host, lend_state.seen, lend_state.span
        name, demand = host.name, self._demand
        if name not in self.slurm.nodes:
            lend_state.why = "it is no longer in Slurm"
        elif host.state is NodeState.DRAINED:
            lend_state.why = "it is drained"
        elif name in self._lent:
            lend_state.lend, lend_state.why = True, "it is in slurm.lent"
        elif span and span.opens <= self.now:
            lend_state.lend, lend_state.why = True, "its window is open"
        elif name in demand.withdraw:
            lend_state.why = demand.withdraw[name]
        elif name in demand.offer or (name in self._pool and seen.offered_at is not None):
            lend_state.lend = lend_state.by_demand = True
            lend_state.why = demand.offer.get(name, "Slurm had jobs pending for lack of nodes")
        else:
            lend_state.why = f"its window opens at {clock(span.opens)}" if span else "it is not in slurm.lent"

    def _close(self, lend_state: LendState) -> None:
        host, seen, standing = lend_state.host, lend_state.seen, lend_state.standing
        if not host.seen.reachable:
            return
        closed = None
        if not standing.known:
            host.undecided, closed = True, "in an unknown state in Slurm"
        elif lend_state.lend and not (seen.state or standing.busy) and (seen.error or seen.failed or self._headless):
            lend_state.phase = Phase.LLMGW
        elif lend_state.lend:
            pending = standing.ours or standing.absent or not seen.state or host.seen.occupants
            lend_state.phase = Phase.LENDING if pending else Phase.LENT
            closed = "being lent to Slurm" if pending else "lent to Slurm"
            if seen.state and not (self._lacks_containers(seen) and not standing.takes_jobs):
                host.leaving = host.leaving or f"{host.name} is being lent"
        else:
            lend_state.phase = Phase.LLMGW if standing.free else Phase.RECLAIMING
            closed = "still running Slurm jobs" if standing.busy else None
        if standing.busy:
            host.leaving = host.leaving or f"Slurm runs jobs on {host.name}"
        if host.name in self._demand.as_if_back:
            closed, host.leaving = None, None
        host.closed = host.closed or closed

    def _lacks_containers(self, seen: SeenSlurm) -> bool:
        return bool(self.slurm.containers and not seen.containers)

    def reclaim(self, builder: PlanBuilder) -> None:
        """Before any start, since starts wait for these steps."""
        for lend_state in self.lend_states:
            host, seen, standing = lend_state.host, lend_state.seen, lend_state.standing
            if lend_state.phase is Phase.UNKNOWN:
                continue
            if host.name in self._demand.offer:
                builder.add(Offer, node=host.name, reason=lend_state.why)
            if lend_state.lend:
                needed, why = standing.takes_jobs and host.seen.occupants, "keeps jobs off until llmgw's work has left"
            else:
                untimed = standing.busy and self.slurm.requeue_after is not None and seen.reclaimed_at is None
                left = seen.offered_at is not None or (seen.reserved_from is not None and seen.state is not None)
                needed, why = bool(standing.takes_jobs or (untimed and seen.state) or left), lend_state.why
            if needed:
                builder.gates[host.name] = (
                    builder.add(Reclaim, node=host.name, reason=why, withdraw=not lend_state.lend),
                )
                self._asked.add(lend_state)
                if not self.slurm.managed and standing.takes_jobs and not seen.drained and seen.reclaimed_at is None:
                    builder.warnings.append(
                        f"{host.name} is drained in the site's own Slurm for the first time, and takes no job there "
                        "until it is lent; `llmgw destroy` lifts llmgw's drains"
                    )

    def lend(self, builder: PlanBuilder) -> None:
        """After every stop has been written."""
        for lend_state in self.lend_states:
            if not lend_state.host.seen.reachable:
                continue
            if lend_state.phase is Phase.UNKNOWN:
                reason = lend_state.seen.error or "Slurm has not said whether jobs run there"
                self._wait(builder, lend_state, Why.SLURM_UNKNOWN, f"{reason}; llmgw keeps off it, and moves nothing")
            elif lend_state.lend:
                self._hand_over(builder, lend_state)
            elif lend_state.standing.busy:
                self._wait_for_jobs(builder, lend_state)
            if lend_state.seen.error and lend_state.phase is not Phase.UNKNOWN:
                builder.warnings.append(f"Slurm on {lend_state.host.name}: {lend_state.seen.error}")

    def _hand_over(self, builder: PlanBuilder, lend_state: LendState) -> None:
        host, seen, standing, span = lend_state.host, lend_state.seen, lend_state.standing, lend_state.span
        in_window = span and span.opens <= self.now and host.name not in self._lent
        reserve_from = span.closes if span and in_window and span.reserve else None
        shut = standing.ours or standing.absent or lend_state in self._asked
        if standing.theirs:
            reason = f"it is {seen.state} in Slurm, by a drain that is not llmgw's to lift: {seen.reason}"
            self._wait(builder, lend_state, Why.SLURM_DRAINED, reason)
        elif not seen.state:
            if lend_state.phase is Phase.LENDING and (seen.hardware or not self.slurm.managed):
                self._wait(builder, lend_state, Why.SLURM_UNKNOWN, "it is lent once its slurmd has joined Slurm")
        elif shut and self._lacks_containers(seen):
            self._wait(builder, lend_state, Why.NO_CONTAINERS, "it is lent once it has pyxis and enroot")
        elif (shut or reserve_from != seen.reserved_from) and len(builder.stops[host]) >= host.seen.occupants:
            after = (*builder.stops[host], *builder.gates.get(host.name, ()))
            reason = "it is back after an absence" if standing.absent else lend_state.why
            builder.add(Lend, after, node=host.name, reason=reason, reserve_from=reserve_from)

    def _wait_for_jobs(self, builder: PlanBuilder, lend_state: LendState) -> None:
        seen, deadline = lend_state.seen, self._deadline(lend_state)
        jobs = f"{count(seen.jobs, 'Slurm job')} still on it" if seen.jobs else "its last Slurm job is completing"
        if deadline and seen.jobs:
            due = max(deadline, (seen.requeued_at or 0) + REQUEUE_EVERY)
            if self.now >= due:
                reason = f"slurm.requeue_after ended at {clock(deadline)}, with {jobs}"
                builder.add(
                    Requeue, builder.gates.get(lend_state.host.name, ()), node=lend_state.host.name, reason=reason
                )
                return
            jobs, deadline = f"{jobs}; requeued at {clock(due)}", due
        elif seen.jobs_end:
            jobs += f", with time limits that end by {clock(seen.jobs_end)}"
        until = deadline if seen.jobs else None
        builder.waiting.append(Wait("node", lend_state.host.name, Why.SLURM_JOBS, jobs, until))

    def _deadline(self, lend_state: LendState) -> float | None:
        after = self.slurm.requeue_after
        return (
            None if after is None or not lend_state.seen.state else (lend_state.seen.reclaimed_at or self.now) + after
        )

    def _wait(self, builder: PlanBuilder, lend_state: LendState, code: Why, reason: str) -> None:
        joining = code is Why.SLURM_UNKNOWN and self.now < self._settled_at
        builder.waiting.append(Wait("node", lend_state.host.name, code, reason, self._settled_at if joining else None))

    def stays_until(self, lend_state: LendState) -> float:
        """The earliest that lending by demand moves it to the other side."""
        since = lend_state.seen.offered_at if lend_state.by_demand else lend_state.seen.reclaimed_at
        return 0 if since is None else since + self.slurm.min_stay

    def loans(self) -> dict[str, Loan]:
        return {lend_state.host.name: self._loan(lend_state) for lend_state in self.lend_states}

    def _loan(self, lend_state: LendState) -> Loan:
        span, name = lend_state.span, lend_state.host.name
        edge = None if not span else span.opens if span.opens > self.now else span.closes
        back_at = None
        if lend_state.phase is Phase.RECLAIMING:
            back_at = min(filter(None, (lend_state.seen.jobs_end, self._deadline(lend_state))), default=None)
        elif lend_state.lend and not lend_state.by_demand and name not in self._lent:
            back_at = edge
        times = edge, name in self._pool and self.stays_until(lend_state)
        changes_at = min((time for time in times if time and time > self.now), default=None)
        return Loan(lend_state.phase, lend_state.why, back_at, changes_at)


def _was_in(seen: SeenNode) -> bool:
    """A machine that only runs slurmctld reports no job and no state."""
    slurm = seen.slurm
    return bool(slurm and (slurm.state or slurm.jobs or (slurm.jobs is None and slurm != _NOT_REPORTED)))
