"""Plans and applies, in rounds, until no step is left."""

import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from typing import Protocol

from llmgw.control.actions import ReplicaFailed
from llmgw.control.execute import Execution, Listener, Outcome, Result
from llmgw.control.fleet import Fleet
from llmgw.control.lease import Lease, whoami
from llmgw.control.observe import Observer
from llmgw.model.desired import Desired
from llmgw.model.errors import LlmgwError
from llmgw.model.plan import Await, Plan, Start, Step, Wait, Why
from llmgw.model.snapshot import Applied, Snapshot, State
from llmgw.model.words import count, some
from llmgw.planner.plan import plan as make_plan
from llmgw.planner.plan import plan_destroy


class Operator(Protocol):
    """Whoever watches an apply."""

    def approve(self, plan: Plan) -> None:
        """Shows the plan, and raises unless it may go ahead."""

    def following(self, steps: Sequence[Step]) -> AbstractContextManager[Listener]: ...

    def sitting_out(self, wait: Wait) -> None: ...

    def recovering(self, steps: Sequence[Step]) -> None: ...


@dataclass
class Apply:
    desired: Desired
    operator: Operator
    destroy: bool = False
    wait: bool = False  # also sit out drains, and nodes that are not yet lost
    timeout: float | None = None
    outcomes: list[Outcome] = field(default_factory=list)
    last_plan: Plan = field(default_factory=Plan)

    def run(self) -> None:
        """Raises LlmgwError unless it reached a plan with no steps."""
        self._ends = self.timeout and time.monotonic() + self.timeout
        with Fleet(self.desired, watch=True) as self._fleet:
            self._fleet.connect()
            require_a_node(self._fleet)
            self._observer = Observer(self._fleet)
            with Lease(self._fleet, "destroy" if self.destroy else "apply") as lease:
                try:
                    self._converge(lease)
                except _RoundFailed:
                    self._recover()
                    raise
                finally:
                    # The keepers should know what runs now, in case a node is silent the next time.
                    with suppress(LlmgwError):
                        self._observer.snapshot()

    def _converge(self, lease: Lease) -> None:
        while True:
            snapshot, plan = self._plan()
            self._check_started()
            if plan.steps:
                self._execute(snapshot, plan.steps, approve=plan)
            elif starting := _starting(snapshot):
                self._execute(snapshot, starting)
            elif wait := self._next_wait(plan):
                self._sit_out(wait)
                self._fleet.connect()
                lease.take()
            else:
                forget(self._fleet, plan)
                evict(self._fleet)
                self._observer.record.note_applied(Applied(snapshot.taken_at, plan.commit, whoami()), lease.epoch)
                if self.destroy and (missed := [wait.name for wait in plan.waiting if wait.code is Why.UNREACHABLE]):
                    raise LlmgwError(f"nothing could be stopped on {some(missed)}: {plan.waiting[0].reason}")
                return
            self._fleet.refresh()

    def _plan(self) -> tuple[Snapshot, Plan]:
        snapshot = self._observer.snapshot()
        self.last_plan = (plan_destroy if self.destroy else make_plan)(self.desired, snapshot)
        return snapshot, self.last_plan

    def _check_started(self) -> None:
        """An engine that came up and then died at once is this apply's failure, and no backoff to sit out."""
        for step in (outcome.step for outcome in self.outcomes):
            view = self._fleet.members[step.node].replica(step.replica) if isinstance(step, Start | Await) else None
            if view and view["state"] == "failed":
                failure = ReplicaFailed(step.node, view)
                self.outcomes.append(Outcome(step, Result.FAILED, 0, str(failure), failure.last_lines))
                with self.operator.following([]) as listener:
                    listener.ended(self.outcomes[-1])
                raise _RoundFailed(f"{view['id']} failed just after it was ready")

    def _execute(self, snapshot: Snapshot, steps: Sequence[Step], approve: Plan | None = None) -> None:
        following = self.operator.following(steps)
        if approve:
            self.operator.approve(approve)
            forget(self._fleet, approve)
        with following as listener:
            execution = Execution(self._fleet, self.desired, snapshot, steps, listener)
            execution.check()
            try:
                execution.begin()
                if not execution.finished.wait(self._time_left()):
                    raise self._timed_out()
            finally:
                execution.abandon("the apply ended first")
                execution.finished.wait(2)
                self.outcomes += [outcome for _, outcome in sorted(execution.outcomes.items())]
        results = [outcome.result for outcome in execution.outcomes.values()]
        if failed := results.count(Result.FAILED):
            skipped = results.count(Result.SKIPPED)
            raise _RoundFailed(f"{count(failed, 'step')} failed" + (f", {skipped} skipped" if skipped else ""))

    def _recover(self) -> None:
        """Brings back what was stopped to make room for a version that failed, rather than leave the model down."""
        self._fleet.refresh()
        snapshot, plan = self._plan()
        wanted = {
            id for step in plan.steps if isinstance(step, Start) and step.restored for id in (step.id, *step.after)
        }
        if steps := [step for step in plan.steps if step.id in wanted]:
            self.operator.recovering(steps)
            with suppress(_RoundFailed):
                self._execute(snapshot, steps)

    def _next_wait(self, plan: Plan) -> Wait | None:
        codes = (Why.BACKOFF, Why.DRAIN_GRACE, Why.UNREACHABLE) if self.wait else (Why.BACKOFF,)
        timed = [wait for wait in plan.waiting if wait.code in codes and wait.until]
        return min(timed, key=lambda wait: wait.until or 0, default=None)

    def _sit_out(self, wait: Wait) -> None:
        self.operator.sitting_out(wait)
        pause, left = max(0, (wait.until or 0) - time.time()) + 0.01, self._time_left()
        time.sleep(pause if left is None else min(pause, left))
        if left is not None and left < pause:
            raise self._timed_out()

    def _time_left(self) -> float | None:
        return max(0, self._ends - time.monotonic()) if self._ends else None

    def _timed_out(self) -> LlmgwError:
        return LlmgwError(
            f"not done after {self.timeout:g}s; the nodes carry on, and the next apply takes it from there"
        )


class _RoundFailed(LlmgwError):
    pass


def require_a_node(fleet: Fleet) -> None:
    if not fleet.reachable():
        reasons = [f"  {member.name}: {member.error}" for member in fleet.members.values()]
        raise LlmgwError("\n".join(["no node is reachable", *reasons[:10]]))


def forget(fleet: Fleet, plan: Plan) -> None:
    """A record that stays does no harm, and the next plan lists it again."""
    ids = defaultdict(list)
    for record in plan.forget:
        ids[record.node].append(record.replica)
    for node in ids:
        with suppress(LlmgwError):
            fleet.members[node].change("forget", ids=ids[node])


def evict(fleet: Fleet) -> None:
    """Deleting can take longer than a time-out, so the answers are awaited without one."""
    calls = [member.link.submit("evict", weights=member.weights) for member in fleet.reachable() if member.link]
    for call in calls:
        with suppress(LlmgwError):
            list(call.chunks())


def _starting(snapshot: Snapshot) -> list[Step]:
    found = [(n.name, r) for n in snapshot.nodes if n.reachable for r in n.replicas if r.state is State.STARTING]
    return [
        Await(id=id, node=node, reason="it was starting already", model=replica.model, replica=replica.id)
        for id, (node, replica) in enumerate(found, 1)
    ]
