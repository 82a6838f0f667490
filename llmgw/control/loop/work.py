"""Decides which steps of each new plan the controller hands to the executor, and records them in the history."""

import time
from collections.abc import Callable, Hashable, Iterable, Iterator

from llmgw.control import housekeeping
from llmgw.control.executor import LEFT_TO_THE_NODE, Executor, forget_records
from llmgw.control.fleet.observe import Observer
from llmgw.control.journal import Entry
from llmgw.control.steps.context import PlanContext
from llmgw.control.task import Outcome, Result, Task
from llmgw.model.desired import Desired
from llmgw.model.digest import revision
from llmgw.model.plan import Plan
from llmgw.model.snapshot import Snapshot
from llmgw.model.steps.base import Step
from llmgw.model.steps.replicas import Await, Start

RETRY_AFTER = 10.0  # for a failed step that leaves no record for the planner to back off from
MAX_OUTCOMES = 20_000  # in one entry of the history


def _takes_a_task(step: Step, snapshot: Snapshot) -> bool:
    """An Await needs a task only for a part that waits for `release`. Otherwise a later plan sees the replica ready."""
    if not isinstance(step, Await):
        return True
    return any(part.gated and part.id == step.replica for part in snapshot.node_named[step.node].replicas)


class Work:
    def __init__(self, observer: Observer, began: Callable[[Step], None], ended: Callable[[Outcome], None]) -> None:
        self.executor = Executor(self._note_outcome, began)
        self.retry_at: dict[Hashable, float] = {}  # by the step's key
        self._observer, self._ended = observer, ended
        self._forgetting: Iterator[None] | None = None
        self._entry: tuple[str, Entry] | None = None  # the open entry of the history, with its config's revision
        self._outcomes: list[Outcome] = []
        self._told: dict[str, str] = {}  # by node, the revision whose catalog it knows

    def advance(self) -> bool:
        """Says whether a step has got further, so that there is reason to plan again."""
        moved = self.executor.advance()
        if self._forgetting and next(self._forgetting, "done") == "done":
            self._forgetting = None
        return moved

    def follow(self, desired: Desired, snapshot: Snapshot, plan: Plan) -> None:
        """Withdraws uncommitted tasks that the new plan lacks, and begins the steps that depend on no other step."""
        now, own = time.monotonic(), revision(desired)
        self.retry_at = {key: time for key, time in self.retry_at.items() if time > now}
        ready = {step.key: step for step in plan.steps if not step.after and _takes_a_task(step, snapshot)}
        wanted = {(step.key, step.purpose) for step in ready.values()}
        stale = [task for task in self._revocable() if (task.steps[0].key, task.steps[0].purpose) not in wanted]
        self.executor.withdraw(stale, "a later plan does not have it")
        busy = bool(self.executor.tasks)
        if self._entry and (self._entry[0] != own or not (busy or ready) or len(self._outcomes) > MAX_OUTCOMES):
            self._close("superseded" if busy else "done")
            if not busy:
                self._keep_house(desired, snapshot, own, has_worked=True)
        elif not (busy or ready):
            self._keep_house(desired, snapshot, own, has_worked=False)

        context = PlanContext(self._observer, desired, snapshot, plan.steps, lambda *_: None)
        if steps := self._may_begin(context, ready.values()):
            self._entry = self._entry or (own, Entry(desired, "run"))
            self.executor.submit(context, steps)
        if plan.forget and not self._forgetting:
            self._forgetting = forget_records(self._observer, plan)

    def _keep_house(self, desired: Desired, snapshot: Snapshot, own: str, has_worked: bool) -> None:
        """Steps may have left something unused. A new revision may need fewer engines, without any step."""
        sessions = self._observer.fleet.reachable()
        if has_worked:
            housekeeping.evict_weights(sessions)
        due = [
            session
            for session in sessions
            if self._told.get(session.name) != own or (has_worked and session.node.engines_budget_gb is not None)
        ]
        housekeeping.uninstall_engines(due, desired, snapshot)
        self._told |= {session.name: own for session in due}

    def withdraw_pending(self) -> None:
        """Called when there is no valid config. Withdraws uncommitted tasks, so that no serving replica is stopped."""
        self.executor.withdraw(self._revocable(), "the controller has no valid config")

    def abandon(self, why: str) -> None:
        self.executor.abandon(why)
        self._forgetting = None
        self._close("interrupted")

    def _revocable(self) -> list[Task]:
        return [task for task in self.executor.tasks if not (task.committed or task.requesting)]

    def _may_begin(self, context: PlanContext, ready: Iterable[Step]) -> list[Step]:
        """The snapshot does not show a request that is on its way, so steps on its node, model or job must wait."""
        tasks, aliased = self.executor.tasks, context.desired.aliased
        unseen = [step for task in tasks if task.requesting for step in task.steps]
        nodes, owners = {step.node for step in unseen}, {step.owner(aliased) for step in unseen} - {None}
        under_way = {step.key for task in tasks for step in task.steps} | self.retry_at.keys()
        return [
            step
            for step in ready
            if step.key not in under_way
            and not any(part.node in nodes or part.owner(aliased) in owners for part in context.groups[step.group])
        ]

    def _note_outcome(self, outcome: Outcome) -> None:
        planner_backs_off = isinstance(outcome.step, Start) and outcome.committed  # the node recorded the failure
        if outcome.result is Result.FAILED and not planner_backs_off:
            self.retry_at[outcome.step.key] = time.monotonic() + RETRY_AFTER
        self._outcomes.append(outcome)
        self._ended(outcome)

    def _close(self, ending: str) -> None:
        if self._entry:
            failed = any(outcome.result is Result.FAILED for outcome in self._outcomes)
            going_on = [o for task in self.executor.tasks for o in task.ending(Result.ABANDONED, LEFT_TO_THE_NODE)]
            self._entry[1].close("failed" if failed else ending, self._outcomes + going_on)
        self._entry, self._outcomes = None, []
