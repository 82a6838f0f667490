"""The executor: runs each step as soon as the steps that it depends on have succeeded.

`llmgw apply` submits a whole plan and waits for it. The controller submits only the steps that wait for nothing, and
plans again as they end. The executor never blocks, so its caller calls `advance` whenever a node has sent something.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from llmgw.control.fleet.observe import Observer
from llmgw.control.steps.context import PlanContext
from llmgw.control.task import Outcome, Result, Task
from llmgw.model.errors import LlmgwError
from llmgw.model.plan import Plan
from llmgw.model.steps.base import Step
from llmgw.protocol.agent import Agent

LEFT_TO_THE_NODE = "the node carries on with it"


class _Submission:
    """Steps of one plan that were submitted together. Step ids mean something only within it."""

    def __init__(self, context: PlanContext, steps: Iterable[Step]) -> None:
        self.context = context
        self.waiting = {step.id: step for step in steps}
        self.succeeded: set[int] = set()
        self.followers: dict[int, list[Step]] = defaultdict(list)
        for step in self.waiting.values():
            for id in step.after:
                self.followers[id].append(step)


class Executor:
    def __init__(self, ended: Callable[[Outcome], None], began: Callable[[Step], None] = lambda _: None) -> None:
        """Every submitted step is passed to `ended` exactly once, whether or not it began."""
        self._ended, self._began = ended, began
        self._tasks: dict[Task, _Submission] = {}

    @property
    def tasks(self) -> list[Task]:
        """The running tasks. When there are none, no submitted step is left."""
        return list(self._tasks)

    def submit(self, context: PlanContext, steps: Iterable[Step]) -> None:
        """Submitting a step also submits the other steps of its group."""
        submission = _Submission(context, steps)
        self._begin_ready(submission, list(submission.waiting.values()))

    def advance(self) -> bool:
        """Does all that can be done now. Returns whether a task ended or had a request answered."""
        moved, queue = False, self.tasks
        for task in queue:
            was_requesting, outcomes = task.requesting, task.advance()
            moved |= outcomes is not None or (was_requesting and not task.requesting)
            if outcomes is not None:
                queue += self._end(task, outcomes)
        return moved

    def until_done(self) -> Iterator[None]:
        """Advances, and yields whenever it has to wait for a node."""
        self.advance()
        while self._tasks:
            yield
            self.advance()

    def withdraw(self, tasks: Iterable[Task], why: str) -> None:
        """Skips tasks that have not changed their nodes yet."""
        for task in tasks:
            self._end(task, task.ending(Result.SKIPPED, why))

    def abandon(self, why: str, why_skipped: str = "") -> None:
        """Stops following every task, and skips the steps that have not begun. The nodes finish what they have."""
        tasks, self._tasks = self._tasks, {}
        for task in tasks:
            for outcome in task.ending(Result.ABANDONED, why):
                self._ended(outcome)
        for submission in dict.fromkeys(tasks.values()):
            for step in submission.waiting.values():
                self._ended(Outcome(step, Result.SKIPPED, message=why_skipped or why))

    def _begin_ready(self, submission: _Submission, candidates: Iterable[Step]) -> list[Task]:
        begun = []
        for step in candidates:
            if step.id in submission.waiting and submission.succeeded.issuperset(step.after):
                task = Task(submission.context, step)
                self._tasks[task] = submission
                begun.append(task)
                for part in task.steps:
                    submission.waiting.pop(part.id, None)
                    self._began(part)
        return begun

    def _end(self, task: Task, outcomes: list[Outcome]) -> list[Task]:
        """Returns the tasks that could begin as a result."""
        submission = self._tasks.pop(task)
        for outcome in outcomes:
            self._ended(outcome)
        if outcomes[0].result is Result.DONE:
            submission.succeeded.update(step.id for step in task.steps)
            return self._begin_ready(
                submission, [then for step in task.steps for then in submission.followers[step.id]]
            )
        for step in task.steps:
            followers = list(submission.followers[step.id])
            for follower in followers:  # the list grows
                if submission.waiting.pop(follower.id, None):
                    self._ended(Outcome(follower, Result.SKIPPED, message=f"step {step.id} did not succeed"))
                    followers += submission.followers[follower.id]
        return []


def forget_records(observer: Observer, plan: Plan) -> Iterator[None]:
    """Removes the records in `plan.forget`. A failure is ignored, since the next plan lists the record again."""
    ids = defaultdict(list)
    for record in plan.forget:
        observer.forget_refusal(record)
        ids[record.node].append(record.replica)
    for session in [observer.fleet.sessions[node] for node in ids]:
        with suppress(LlmgwError):
            yield from session.change(Agent.forget, ids=ids[session.name])
