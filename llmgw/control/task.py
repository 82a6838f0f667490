"""A task carries out one step, or a group of steps that succeed or fail together.

A task never blocks and has no thread. It is a generator that yields whenever it must wait for a node, so one caller
can drive thousands, and a simulation can drive them in its own time.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from llmgw.control.steps import HANDLERS
from llmgw.control.steps.context import PlanContext, StepContext, Waiting
from llmgw.control.steps.replicas import ReplicaFailed, Withdrawn
from llmgw.model.errors import LlmgwError
from llmgw.model.steps.base import Step
from llmgw.protocol.errors import ErrorKind
from llmgw.transport.link import Refused


class Result(StrEnum):
    DONE = "done"
    FAILED = "failed"
    SKIPPED = "skipped"
    ABANDONED = "abandoned"  # begun, and left to the node


@dataclass(frozen=True)
class Outcome:
    step: Step
    result: Result
    seconds: float = 0
    message: str = ""
    failure: ReplicaFailed | None = None  # set if an engine failed
    committed: bool = False  # the node had accepted the request

    @property
    def last_lines(self) -> Sequence[str]:
        """The end of the failed engine's log."""
        return self.failure.last_lines if self.failure else ()

    @property
    def cause(self) -> str:
        """The message, for showing beside the step's title, which names the replica and node already."""
        failure = self.failure
        own = failure and (failure.replica, failure.node) == (self.step.subject, self.step.node)
        return failure.cause if failure and own else self.message


class Task(StepContext):
    def __init__(self, plan_context: PlanContext, step: Step) -> None:
        super().__init__(plan_context, step)
        self._began = time.monotonic()
        self._work = self._run()

    def advance(self) -> list[Outcome] | None:
        """Does all that can be done now. Returns the outcomes once it has ended."""
        try:
            next(self._work)
        except StopIteration:
            return self.ending(Result.DONE)
        except Withdrawn as error:
            return self.ending(Result.ABANDONED, str(error))
        except LlmgwError as error:
            if isinstance(error, Refused) and error.kind is ErrorKind.MOVED:
                return self.ending(Result.SKIPPED, str(error))
            return self.ending(Result.FAILED, str(error), error if isinstance(error, ReplicaFailed) else None)
        return None

    def ending(self, result: Result, message: str = "", failure: ReplicaFailed | None = None) -> list[Outcome]:
        seconds = time.monotonic() - self._began
        return [Outcome(step, result, seconds, message, failure, self.committed) for step in self.steps]

    def _run(self) -> Waiting:
        first = self.steps[0]
        yield from HANDLERS[type(first)](self, first) or ()
