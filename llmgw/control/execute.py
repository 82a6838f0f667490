"""Runs a plan's steps, each as soon as those before it have succeeded."""

from collections import defaultdict
from collections.abc import Callable

from llmgw.control.steps.context import PlanContext
from llmgw.control.task import Outcome, Result, Task
from llmgw.model.plan import Step


class Execution:
    def __init__(self, plan_context: PlanContext, ended: Callable[[Outcome], None]) -> None:
        self.outcomes: dict[int, Outcome] = {}
        self._setting, self._ended = plan_context, ended
        self._tasks: list[Task] = []
        self._begun: set[int] = set()
        self._followers: dict[int, list[Step]] = defaultdict(list)
        for step in plan_context.steps.values():
            for id in step.after:
                self._followers[id].append(step)
            self._consider(step)

    def advance(self) -> bool:
        """Does all that can be done now, and says whether anything is left."""
        waiting = []
        for task in self._tasks:  # it grows as steps succeed
            outcomes = task.advance()
            if outcomes is None:
                waiting.append(task)
                continue
            for outcome in outcomes:
                self._record(outcome)
            for outcome in outcomes:
                self._go_on_from(outcome)
        self._tasks = waiting
        return bool(waiting)

    def abandon(self, why: str) -> None:
        for task in self._tasks:
            for outcome in task.ending(Result.ABANDONED, "the node carries on with it"):
                if outcome.step.id not in self.outcomes:
                    self._record(outcome)
        for step in self._setting.steps.values():
            if step.id not in self.outcomes:
                self._record(Outcome(step, Result.SKIPPED, message=why))

    def _consider(self, step: Step) -> None:
        done = (id in self.outcomes and self.outcomes[id].result is Result.DONE for id in step.after)
        if step.id not in self._begun and all(done):
            self._tasks.append(Task(self._setting, step))
            self._begun.update(part.id for part in self._tasks[-1].steps)

    def _go_on_from(self, outcome: Outcome) -> None:
        followers = list(self._followers[outcome.step.id])
        for step in followers:
            if outcome.result is Result.DONE:
                self._consider(step)
            elif step.id not in self._begun:
                self._begun.add(step.id)
                self._record(Outcome(step, Result.SKIPPED, message=f"step {outcome.step.id} did not succeed"))
                followers += self._followers[step.id]

    def _record(self, outcome: Outcome) -> None:
        self.outcomes[outcome.step.id] = outcome
        self._ended(outcome)
