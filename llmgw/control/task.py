"""Carries out one step, or those that succeed only together.

A task never blocks and has no thread. It is a generator that yields whenever it must wait for a node, so one caller
can drive thousands, and a simulation can drive them in its own time.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from llmgw.control.steps import jobs as training
from llmgw.control.steps import replicas, slurm
from llmgw.control.steps.context import PlanContext, StepContext, Waiting
from llmgw.control.steps.replicas import Withdrawn
from llmgw.model.errors import LlmgwError
from llmgw.model.plan import Await, Drain, JobStep, Load, SlurmConfigure, Start, Step, Stop, Undrain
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
    last_lines: Sequence[str] = ()


class Task(StepContext):
    def __init__(self, plan_context: PlanContext, step: Step) -> None:
        super().__init__(plan_context, step)
        self._began = time.monotonic()
        self._work = self._run(step)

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
            return self.ending(Result.FAILED, str(error), getattr(error, "last_lines", ()))
        return None

    def ending(self, result: Result, message: str = "", last_lines: Sequence[str] = ()) -> list[Outcome]:
        return [Outcome(step, result, time.monotonic() - self._began, message, last_lines) for step in self.steps]

    def _run(self, step: Step) -> Waiting:
        if isinstance(step, Start):
            yield from replicas.start(self, self.plan_context.starts[step.replica])
        elif isinstance(step, Stop):
            yield from replicas.stop(self, step)
        elif isinstance(step, Await):
            yield from replicas.await_(self, step)
        elif isinstance(step, Load):
            yield from replicas.load(self, step)
        elif isinstance(step, Drain | Undrain):
            yield from self.order(step.node, "drain", on=isinstance(step, Drain))
        elif isinstance(step, JobStep):
            yield from training.carry_out(self, step)
        elif isinstance(step, SlurmConfigure):
            yield from slurm.configure(self, step)
        else:
            yield from self.order(step.node, "slurm", action=step.action, **slurm.terms(step))
