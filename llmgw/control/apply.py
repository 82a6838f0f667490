"""Plans and applies, in rounds, until no step is left."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, suppress
from dataclasses import dataclass, field
from math import inf
from typing import Protocol

from llmgw.control import housekeeping, saved
from llmgw.control.executor import LEFT_TO_THE_NODE, Executor, forget_records
from llmgw.control.fleet.connections import Fleet
from llmgw.control.fleet.lease import Lease
from llmgw.control.fleet.observe import Observer
from llmgw.control.journal import Entry
from llmgw.control.relay.relays import Relays
from llmgw.control.steps.context import PlanContext
from llmgw.control.steps.replicas import ReplicaFailed
from llmgw.control.task import Outcome, Result
from llmgw.model.changes import Change
from llmgw.model.desired import Desired
from llmgw.model.errors import LlmgwError
from llmgw.model.plan import Plan, Wait, Why
from llmgw.model.snapshot import Snapshot, State
from llmgw.model.steps.base import Step
from llmgw.model.steps.jobs import Conclude, Train
from llmgw.model.steps.replicas import Await, Start
from llmgw.model.text import count
from llmgw.planner.mass_stop import mass_stop
from llmgw.planner.plan import plan as make_plan
from llmgw.planner.review import with_changes, with_fetches

Planner = Callable[[Desired, Snapshot], Plan]
# Every apply waits out _BRIEF and _FORMING. Only --wait waits out _LONG and _ENDLESS.
_BRIEF: tuple[Why, ...] = Why.BACKOFF, Why.SOAK, Why.NO_HARDWARE, Why.SLURM_UNKNOWN
_LONG: tuple[Why, ...] = Why.DRAIN_GRACE, Why.UNREACHABLE
_FORMING: tuple[Why, ...] = (Why.FORMING,)  # a gang needs a controller to release it
_ENDLESS: tuple[Why, ...] = Why.SLURM_JOBS, Why.TRAINING, Why.NODE_BUSY
_REPLAN_EVERY = 10.0


class Listener(Protocol):
    def doing(self, step: Step, what: str, progress: tuple[int, int] | None) -> None: ...

    def ended(self, outcome: Outcome) -> None: ...


class Operator(Protocol):
    """The user interface of an apply."""

    def approve(self, plan: Plan) -> None:
        """Shows the plan, and raises unless it may go ahead."""

    def following(self, steps: Sequence[Step]) -> AbstractContextManager[Listener]: ...

    def waiting_for(self, wait: Wait) -> None: ...

    def recovering(self, steps: Sequence[Step]) -> None: ...


@dataclass
class Apply:
    desired: Desired
    operator: Operator
    command: str = "apply"
    planner: Planner = make_plan
    whole: bool = True  # it applies the whole config, unlike a drain, a cancel or a destroy
    destroys: bool = False  # its config has no catalog, and the nodes are to forget the last
    allow_mass_stop: bool = False
    wait: bool = False  # also wait for drains, and for unreachable nodes that are not yet lost
    timeout: float | None = None
    reviewed: saved.SavedPlan | None = None  # carry out exactly this, in one round
    outcomes: list[Outcome] = field(default_factory=list)
    last_plan: Plan = field(default_factory=Plan)
    changes: tuple[Change, ...] = ()  # to settings, that no step shows

    def run(self) -> None:
        """Raises LlmgwError unless it reached a plan with no steps."""
        self._ends = self.timeout and time.monotonic() + self.timeout
        self._entry: Entry | None = None
        self._waiting_for: object = None
        with Fleet(self.desired, watch=True) as self._fleet:
            self._fleet.connect()
            require_a_node(self._fleet)
            self._observer = Observer(self._fleet)
            with Lease(self._fleet, self.command) as self._lease, closing(Relays(self._fleet)) as self._relays:
                ending = "interrupted"
                try:
                    self._carry_out(self.reviewed) if self.reviewed else self._converge()
                    ending = "done"
                except LlmgwError as error:
                    ending = "failed"
                    if isinstance(error, _RoundFailed):
                        self._roll_back()
                    raise
                finally:
                    if self._entry:
                        self._entry.close(ending, self.outcomes)
                    # Store what runs now in the cluster state, in case a node is unreachable the next time.
                    with suppress(LlmgwError):
                        self._observer.snapshot()
            if rivals := self._fleet.rivals():
                raise LlmgwError(rivals)

    def _converge(self) -> None:
        while True:
            snapshot, plan = self._plan()
            self._check_started()
            if plan.steps:
                if self.outcomes and self._time_left() == 0:  # steps that never wait would not notice
                    raise self._timed_out()
                self._approve(snapshot, plan)
                self._execute(snapshot, plan.steps)
            elif starting := _starting(snapshot, plan):
                self._execute(snapshot, starting)
            elif wait := self._next_wait(plan):
                self._wait_for(wait)
                self._fleet.connect()
                self._lease.take()
            else:
                self._finish(snapshot, plan)
                self._check_jobs(plan)
                self._check_soaks(plan)
                return
            self._fleet.refresh()

    def _carry_out(self, reviewed: saved.SavedPlan) -> None:
        snapshot = self._observer.snapshot()
        saved.refuse_if_stale(reviewed, self.desired, snapshot, self._observer.cluster_state)
        self.last_plan, self.changes = reviewed.plan, reviewed.plan.changes
        self._approve(snapshot, reviewed.plan)
        self._observer.cluster_state.put(f"plan/{reviewed.id}", snapshot.taken_at)
        self._execute(snapshot, reviewed.plan.steps)
        self._fleet.refresh()
        snapshot, plan = self._plan()
        self._check_started()
        self._finish(snapshot, plan)

    def _plan(self) -> tuple[Snapshot, Plan]:
        self._planned_on = self._fleet.changes
        snapshot = self._observer.snapshot()
        self.last_plan = with_fetches(self.planner(self.desired, snapshot), self.desired, snapshot)
        if self.whole:
            self.last_plan = with_changes(self.last_plan, self.desired, snapshot.cluster_state)
            self.changes = self.changes or self.last_plan.changes
        return snapshot, self.last_plan

    def _approve(self, snapshot: Snapshot, plan: Plan) -> None:
        if self.whole and not self.allow_mass_stop and (why := mass_stop(self.desired, snapshot, plan)):
            raise LlmgwError(
                f"this config needs approval, and nothing was changed: {why}. If that is meant, pass --allow-mass-stop"
            )
        PlanContext(self._observer, self.desired, snapshot, plan.steps, print).check()
        self.operator.approve(plan)
        if self.whole:
            self._observer.note_target(self.desired)
        self._entry = self._entry or Entry(self.desired, self.command)
        self._drive(forget_records(self._observer, plan))

    def _finish(self, snapshot: Snapshot, plan: Plan) -> None:
        self._drive(forget_records(self._observer, plan))
        sessions = self._fleet.reachable()
        is_applied = self.whole and not plan.steps and not mass_stop(self.desired, snapshot, plan)
        calls = housekeeping.evict_weights(sessions)
        if is_applied or self.destroys:
            calls += housekeeping.uninstall_engines(sessions, self.desired, snapshot, deletes=not self.destroys)
        for call in calls:
            with suppress(LlmgwError):
                list(call.chunks())  # deleting can take longer than a time-out
        if is_applied:
            self._observer.note_target(self.desired)
            if plan.settled:
                self._observer.cluster_state.note("applied", self.desired)

    def _check_jobs(self, plan: Plan) -> None:
        """A failed job fails this apply only if the apply started the job, or saw it end under --wait."""
        kinds = (Train, Conclude) if self.wait else (Train,)
        own = {outcome.step.subject for outcome in self.outcomes if isinstance(outcome.step, kinds)}
        if failed := [wait for wait in plan.waiting if wait.code is Why.FAILED and wait.name in own]:
            raise LlmgwError("\n".join(f"the job {wait.name} failed: {wait.reason}" for wait in failed))

    def _check_soaks(self, plan: Plan) -> None:
        """For a soak that an earlier apply or a controller began."""
        soaked = {model.name for model in self.desired.models if model.soak and self.whole}
        if halted := [wait for wait in plan.waiting if wait.code is Why.HALTED and wait.name in soaked]:
            raise LlmgwError("\n".join(f"the rollout of {wait.name} has halted: {wait.reason}" for wait in halted))

    def _check_started(self) -> None:
        """An engine that crashes just after it was ready fails this apply, which does not wait for the backoff."""
        for step in (outcome.step for outcome in self.outcomes):
            view = self._fleet.sessions[step.node].replica(step.replica) if isinstance(step, Start | Await) else None
            if view and view["state"] == "failed":
                failure = ReplicaFailed(step.node, view)
                self.outcomes.append(Outcome(step, Result.FAILED, 0, str(failure), failure))
                with self.operator.following([]) as listener:
                    listener.ended(self.outcomes[-1])
                raise _RoundFailed(
                    f"{view['id']} failed {'in its soak' if view['soak'] else 'just after it was ready'}"
                )

    def _execute(self, snapshot: Snapshot, steps: Sequence[Step]) -> None:
        self._observer.cluster_state.write()
        outcomes: list[Outcome] = []
        with self.operator.following(steps) as listener:

            def ended(outcome: Outcome) -> None:
                outcomes.append(outcome)
                listener.ended(outcome)

            executor = Executor(ended)
            executor.submit(PlanContext(self._observer, self.desired, snapshot, steps, listener.doing), steps)
            try:
                self._drive(executor.until_done())
            finally:
                executor.abandon(LEFT_TO_THE_NODE, "the apply ended first")
                self.outcomes += sorted(outcomes, key=lambda outcome: outcome.step.id)
        results = [outcome.result for outcome in outcomes]
        if failed := len(results) - results.count(Result.DONE) - results.count(Result.SKIPPED):
            skipped = results.count(Result.SKIPPED)
            raise _RoundFailed(f"{count(failed, 'step')} failed" + (f", {skipped} skipped" if skipped else ""))

    def _drive(self, work: Iterator[object]) -> None:
        for _ in work:
            if self._time_left() == 0:
                raise self._timed_out()
            self._relays.follow(self.desired)
            self._fleet.changed.wait(0.25)
            self._fleet.changed.clear()

    def _roll_back(self) -> None:
        """Restarts the old version's standbys, after the new version has failed."""
        self._fleet.refresh()
        snapshot, plan = self._plan()
        if steps := plan.needed_for(lambda step: isinstance(step, Start) and step.restored):
            self.operator.recovering(steps)
            with suppress(_RoundFailed):
                self._execute(snapshot, steps)

    def _next_wait(self, plan: Plan) -> Wait | None:
        timed, endless = (_BRIEF + _LONG, _FORMING + _ENDLESS) if self.wait else (_BRIEF, _FORMING)
        waits = [wait for wait in plan.waiting if wait.code in endless or (wait.code in timed and wait.until)]
        return min(waits, key=lambda wait: wait.until or inf, default=None)

    def _wait_for(self, wait: Wait) -> None:
        """Waits until `wait.until`, or until a node reports a change that the last plan did not know."""
        if wait != self._waiting_for:
            self._waiting_for = wait
            self.operator.waiting_for(wait)
        ends = time.monotonic() + min((wait.until or inf) - time.time(), _REPLAN_EVERY)
        self._drive(iter(lambda: time.monotonic() > ends or self._fleet.changes != self._planned_on, True))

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
        reasons = [f"  {session.name}: {session.error}" for session in fleet.sessions.values()]
        raise LlmgwError("\n".join(["no node is reachable", *reasons[:10]]))


def _starting(snapshot: Snapshot, plan: Plan) -> list[Step]:
    models = {wait.name for wait in plan.waiting if wait.code is Why.STARTING}
    found = [
        (n.name, r)
        for n in snapshot.nodes
        if n.reachable
        for r in n.replicas
        if r.state is State.STARTING and r.model in models
    ]
    return [
        Await(id=id, node=node, reason="it was starting already", model=replica.model, replica=replica.id)
        for id, (node, replica) in enumerate(found, 1)
    ]
