"""Which side each of Slurm's nodes should be on, and the steps that take it there."""

from collections.abc import Mapping
from dataclasses import dataclass

from llmgw.agent.rules import Standing
from llmgw.model.desired import Desired, NodeState
from llmgw.model.plan import Lend, Offer, Reclaim, Requeue, Wait, Why
from llmgw.model.slurm import Loan, Phase, SeenSlurm, Slurm
from llmgw.model.snapshot import SeenNode, Snapshot
from llmgw.model.words import clock, count
from llmgw.planner.board import Board, Host
from llmgw.planner.script import Script
from llmgw.planner.slurm.windows import Span, spans

JOINING_TAKES = 60  # from a configuration to every slurmd having registered
REQUEUE_EVERY = 60
_UNHEARD = SeenSlurm()


@dataclass(frozen=True)
class Demand:
    """What lending by demand changes, by node and with the reason."""

    offer: Mapping[str, str]
    withdraw: Mapping[str, str]
    as_if_back: frozenset[str] = frozenset()  # for a trial: these take replicas, whatever Slurm runs there


AS_IT_IS = Demand({}, {})


@dataclass(eq=False)
class Tenancy:
    host: Host
    seen: SeenSlurm
    standing: Standing
    span: Span | None
    lend: bool = False
    why: str = ""
    by_demand: bool = False
    phase: Phase = Phase.UNKNOWN


class Lending:
    """Made before the board is indexed, since it closes hosts."""

    def __init__(self, desired: Desired, snapshot: Snapshot, board: Board, demand: Demand) -> None:
        self.slurm, self.now, self._demand = desired.slurm or Slurm(), snapshot.taken_at, demand
        self._lent, self._pool = set(self.slurm.lent), set(self.slurm.pool)
        self._asked: set[Tenancy] = set()  # those that this plan drains
        windows = spans(self.slurm.windows, self.now)
        self.tenancies = [
            Tenancy(host, seen, Standing(seen.state, seen.reason, seen.jobs), windows.get(host.name))
            for host in board.hosts
            if (seen := host.seen.slurm or _UNHEARD) and (host.name in self.slurm.nodes or _was_in(host.seen))
        ]
        setups = (tenancy.seen.setup for tenancy in self.tenancies)
        head = snapshot.node_named.get(self.slurm.controller or "")
        times = [setup.at for setup in (*setups, head and head.slurm and head.slurm.setup) if setup and setup.at]
        self._settled_at = max(times, default=0) + JOINING_TAKES
        self._headless = self.slurm.managed and bool(
            not head or not head.reachable or (head.slurm and head.slurm.failed)
        )
        for tenancy in self.tenancies:
            self._choose(tenancy)
            self._close(tenancy)

    def _choose(self, tenancy: Tenancy) -> None:
        host, seen, span = tenancy.host, tenancy.seen, tenancy.span
        name, demand = host.name, self._demand
        if name not in self.slurm.nodes:
            tenancy.why = "it is no longer in Slurm"
        elif host.state is NodeState.DRAINED:
            tenancy.why = "it is drained"
        elif name in self._lent:
            tenancy.lend, tenancy.why = True, "it is in slurm.lent"
        elif span and span.opens <= self.now:
            tenancy.lend, tenancy.why = True, "its window is open"
        elif name in demand.withdraw:
            tenancy.why = demand.withdraw[name]
        elif name in demand.offer or (name in self._pool and seen.offered_at is not None):
            tenancy.lend = tenancy.by_demand = True
            tenancy.why = demand.offer.get(name, "Slurm had jobs pending for lack of nodes")
        else:
            tenancy.why = f"its window opens at {clock(span.opens)}" if span else "it is not in slurm.lent"

    def _close(self, tenancy: Tenancy) -> None:
        host, seen, standing = tenancy.host, tenancy.seen, tenancy.standing
        if not host.seen.reachable:
            return
        closed = None
        if not standing.known:
            host.undecided, closed = True, "in an unknown state in Slurm"
        elif tenancy.lend and not (seen.state or standing.busy) and (seen.error or seen.failed or self._headless):
            tenancy.phase = Phase.LLMGW
        elif tenancy.lend:
            pending = standing.ours or standing.absent or not seen.state or host.seen.occupants
            tenancy.phase = Phase.LENDING if pending else Phase.LENT
            closed = "being lent to Slurm" if pending else "lent to Slurm"
            if seen.state and not (self._lacks_containers(seen) and not standing.takes_jobs):
                host.leaving = host.leaving or f"{host.name} is being lent"
        else:
            tenancy.phase = Phase.LLMGW if standing.free else Phase.RECLAIMING
            closed = "still running Slurm jobs" if standing.busy else None
        if standing.busy:
            host.leaving = host.leaving or f"Slurm runs jobs on {host.name}"
        if host.name in self._demand.as_if_back:
            closed, host.leaving = None, None
        host.closed = host.closed or closed

    def _lacks_containers(self, seen: SeenSlurm) -> bool:
        return bool(self.slurm.containers and not seen.containers)

    def reclaim(self, script: Script) -> None:
        """Before any start, since starts wait for these steps."""
        for tenancy in self.tenancies:
            host, seen, standing = tenancy.host, tenancy.seen, tenancy.standing
            if tenancy.phase is Phase.UNKNOWN:
                continue
            if host.name in self._demand.offer:
                script.add(Offer, node=host.name, reason=tenancy.why)
            if tenancy.lend:
                needed, why = standing.takes_jobs and host.seen.occupants, "keeps jobs off until llmgw's work has left"
            else:
                untimed = standing.busy and self.slurm.requeue_after is not None and seen.reclaimed_at is None
                left = seen.offered_at is not None or (seen.reserved_from is not None and seen.state is not None)
                needed, why = bool(standing.takes_jobs or (untimed and seen.state) or left), tenancy.why
            if needed:
                script.gates[host.name] = (script.add(Reclaim, node=host.name, reason=why, withdraw=not tenancy.lend),)
                self._asked.add(tenancy)
                if not self.slurm.managed and standing.takes_jobs and not seen.drained and seen.reclaimed_at is None:
                    script.warnings.append(
                        f"{host.name} is drained in the site's own Slurm for the first time, and takes no job there "
                        "until it is lent; `llmgw destroy` lifts llmgw's drains"
                    )

    def lend(self, script: Script) -> None:
        """After every stop has been written."""
        for tenancy in self.tenancies:
            if not tenancy.host.seen.reachable:
                continue
            if tenancy.phase is Phase.UNKNOWN:
                reason = tenancy.seen.error or "Slurm has not said whether jobs run there"
                self._wait(script, tenancy, Why.SLURM_UNKNOWN, f"{reason}; llmgw keeps off it, and moves nothing")
            elif tenancy.lend:
                self._hand_over(script, tenancy)
            elif tenancy.standing.busy:
                self._outwait(script, tenancy)
            if tenancy.seen.error and tenancy.phase is not Phase.UNKNOWN:
                script.warnings.append(f"Slurm on {tenancy.host.name}: {tenancy.seen.error}")

    def _hand_over(self, script: Script, tenancy: Tenancy) -> None:
        host, seen, standing, span = tenancy.host, tenancy.seen, tenancy.standing, tenancy.span
        in_window = span and span.opens <= self.now and host.name not in self._lent
        reserve_from = span.closes if span and in_window and span.reserve else None
        shut = standing.ours or standing.absent or tenancy in self._asked
        if standing.theirs:
            reason = f"it is {seen.state} in Slurm, by a drain that is not llmgw's to lift: {seen.reason}"
            self._wait(script, tenancy, Why.SLURM_DRAINED, reason)
        elif not seen.state:
            if tenancy.phase is Phase.LENDING and (seen.hardware or not self.slurm.managed):
                self._wait(script, tenancy, Why.SLURM_UNKNOWN, "it is lent once its slurmd has joined Slurm")
        elif shut and self._lacks_containers(seen):
            self._wait(script, tenancy, Why.NO_CONTAINERS, "it is lent once it has pyxis and enroot")
        elif (shut or reserve_from != seen.reserved_from) and len(script.stops[host]) >= host.seen.occupants:
            after = (*script.stops[host], *script.gates.get(host.name, ()))
            reason = "it is back after an absence" if standing.absent else tenancy.why
            script.add(Lend, after, node=host.name, reason=reason, reserve_from=reserve_from)

    def _outwait(self, script: Script, tenancy: Tenancy) -> None:
        seen, deadline = tenancy.seen, self._deadline(tenancy)
        jobs = f"{count(seen.jobs, 'Slurm job')} still on it" if seen.jobs else "its last Slurm job is completing"
        if deadline and seen.jobs:
            due = max(deadline, (seen.requeued_at or 0) + REQUEUE_EVERY)
            if self.now >= due:
                reason = f"slurm.requeue_after ended at {clock(deadline)}, with {jobs}"
                script.add(Requeue, script.gates.get(tenancy.host.name, ()), node=tenancy.host.name, reason=reason)
                return
            jobs, deadline = f"{jobs}; requeued at {clock(due)}", due
        elif seen.jobs_end:
            jobs += f", with time limits that end by {clock(seen.jobs_end)}"
        until = deadline if seen.jobs else None
        script.waiting.append(Wait("node", tenancy.host.name, Why.SLURM_JOBS, jobs, until))

    def _deadline(self, tenancy: Tenancy) -> float | None:
        after = self.slurm.requeue_after
        return None if after is None or not tenancy.seen.state else (tenancy.seen.reclaimed_at or self.now) + after

    def _wait(self, script: Script, tenancy: Tenancy, code: Why, reason: str) -> None:
        joining = code is Why.SLURM_UNKNOWN and self.now < self._settled_at
        script.waiting.append(Wait("node", tenancy.host.name, code, reason, self._settled_at if joining else None))

    def stays_until(self, tenancy: Tenancy) -> float:
        """The earliest that lending by demand moves it to the other side."""
        since = tenancy.seen.offered_at if tenancy.by_demand else tenancy.seen.reclaimed_at
        return 0 if since is None else since + self.slurm.min_stay

    def loans(self) -> dict[str, Loan]:
        return {tenancy.host.name: self._loan(tenancy) for tenancy in self.tenancies}

    def _loan(self, tenancy: Tenancy) -> Loan:
        span, name = tenancy.span, tenancy.host.name
        edge = None if not span else span.opens if span.opens > self.now else span.closes
        back_at = None
        if tenancy.phase is Phase.RECLAIMING:
            back_at = min(filter(None, (tenancy.seen.jobs_end, self._deadline(tenancy))), default=None)
        elif tenancy.lend and not tenancy.by_demand and name not in self._lent:
            back_at = edge
        times = edge, name in self._pool and self.stays_until(tenancy)
        changes_at = min((time for time in times if time and time > self.now), default=None)
        return Loan(tenancy.phase, tenancy.why, back_at, changes_at)


def _was_in(seen: SeenNode) -> bool:
    """A machine that only runs the controller reports no job and no state."""
    slurm = seen.slurm
    return bool(slurm and (slurm.state or slurm.jobs or (slurm.jobs is None and slurm != _UNHEARD)))
