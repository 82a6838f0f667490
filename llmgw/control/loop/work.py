"""The steps that the controller has under way, and the apply that they belong to."""

import time
from collections.abc import Callable, Iterator

from llmgw.control.apply import forgetting
from llmgw.control.fleet.observe import Observer
from llmgw.control.journal import Entry
from llmgw.control.steps.context import PlanContext
from llmgw.control.task import Outcome, Result, Task
from llmgw.model.desired import Desired
from llmgw.model.digest import revision
from llmgw.model.plan import Await, JobStep, Plan, Start, Step
from llmgw.model.snapshot import Snapshot

RETRY_AFTER = 10.0  # for a failed step that leaves no record for the planner to back off from
MOST_OUTCOMES = 20_000  # in one apply of the history

Key = tuple[str, str, str]


def _key(step: Step) -> Key:
    return step.action, step.node, getattr(step, "trainer", None) or getattr(step, "run", None) or step.subject


def _owner(step: Step) -> object:
    return ("job", step.job) if isinstance(step, JobStep) else getattr(step, "model", None)


def _takes_a_task(step: Step, snapshot: Snapshot) -> bool:
    """The next plan sees a starting replica become ready, so only a part that waits for its order is awaited."""
    if not isinstance(step, Await):
        return True
    return any(part.gated and part.id == step.replica for part in snapshot.node_named[step.node].replicas)


class Work:
    def __init__(self, observer: Observer, began: Callable[[Step], None], ended: Callable[[Outcome], None]) -> None:
        self.tasks: list[Task] = []
        self.retry_at: dict[Key, float] = {}
        self._observer, self._began, self._ended = observer, began, ended
        self._chore: Iterator[None] | None = None
        self._entry: tuple[str, Entry] | None = None
        self._outcomes: list[Outcome] = []

    def advance(self) -> bool:
        """Says whether a step has got further, so that there is reason to plan again."""
        moved = False
        for task in list(self.tasks):
            was_ordering, outcomes = task.ordering, task.advance()
            moved |= outcomes is not None or (was_ordering and not task.ordering)
            if outcomes is not None:
                self._end(task, outcomes)
        if self._chore and next(self._chore, "done") == "done":
            self._chore = None
        return moved

    def follow(self, desired: Desired, snapshot: Snapshot, plan: Plan) -> None:
        """Drops what the plan no longer wants and has not reached its node, and begins what waits for nothing."""
        now, own = time.monotonic(), revision(desired)
        self.retry_at = {key: time for key, time in self.retry_at.items() if time > now}
        ready = {_key(step): step for step in plan.steps if not step.after and _takes_a_task(step, snapshot)}
        for task in [task for task in self.tasks if not (task.committed or task.ordering)]:
            wanted = ready.get(_key(task.steps[0]))
            if not wanted or getattr(wanted, "room_for", None) != getattr(task.steps[0], "room_for", None):
                self._end(task, task.ending(Result.SKIPPED, "a later plan does not have it"))
        if self._entry and (self._entry[0] != own or not (self.tasks or ready) or len(self._outcomes) > MOST_OUTCOMES):
            self._close("superseded" if self.tasks else "done")
        # The snapshot does not show an order that is on its way, so nothing that it may bear on is begun meanwhile.
        unseen = [step for task in self.tasks if task.ordering for step in task.steps]
        unsure = {step.node for step in unseen}, {_owner(step) for step in unseen} - {None}
        under_way = {_key(step) for task in self.tasks for step in task.steps} | self.retry_at.keys()
        plan_context = PlanContext(self._observer, desired, snapshot, plan.steps, lambda *_: None)
        for key, step in ready.items():
            task = Task(plan_context, step)
            if key in under_way or any(s.node in unsure[0] or _owner(s) in unsure[1] for s in task.steps):
                continue
            self._entry = self._entry or (own, Entry(desired, "run"))
            self.tasks.append(task)
            for part in task.steps:
                under_way.add(_key(part))
                self._began(part)
        if plan.forget and not self._chore:
            self._chore = forgetting(self._observer, plan)

    def hold_back(self) -> None:
        """With no config to go by, no replica that still serves is stopped."""
        for task in [task for task in self.tasks if not (task.committed or task.ordering)]:
            self._end(task, task.ending(Result.SKIPPED, "the controller has no valid config"))

    def abandon(self, why: str) -> None:
        for task in list(self.tasks):
            self._end(task, task.ending(Result.ABANDONED, why))
        self._chore = None
        self._close("interrupted")

    def _end(self, task: Task, outcomes: list[Outcome]) -> None:
        self.tasks.remove(task)
        for outcome in outcomes:
            if outcome.result is Result.FAILED and (not isinstance(outcome.step, Start) or not task.committed):
                self.retry_at[_key(outcome.step)] = time.monotonic() + RETRY_AFTER
            self._outcomes.append(outcome)
            self._ended(outcome)

    def _close(self, ending: str) -> None:
        if self._entry:
            failed = any(outcome.result is Result.FAILED for outcome in self._outcomes)
            going_on = [o for task in self.tasks for o in task.ending(Result.ABANDONED, "the node carries on with it")]
            self._entry[1].close("failed" if failed else ending, self._outcomes + going_on)
            for session in self._observer.fleet.reachable() if ending == "done" else ():
                session.require_link().submit("evict", weights=session.weights)
        self._entry, self._outcomes = None, []
