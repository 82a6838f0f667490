"""Runs a plan's steps, each as soon as those before it have succeeded."""

import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Protocol

from llmgw.control.actions import Abandoned, Actions
from llmgw.control.fleet import Fleet
from llmgw.model.desired import Desired
from llmgw.model.errors import LlmgwError
from llmgw.model.plan import Step
from llmgw.model.snapshot import Snapshot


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


class Listener(Protocol):
    """Called from many threads."""

    def doing(self, step: Step, what: str, progress: tuple[int, int] | None) -> None: ...

    def ended(self, outcome: Outcome) -> None: ...


class Execution:
    def __init__(
        self, fleet: Fleet, desired: Desired, snapshot: Snapshot, steps: Sequence[Step], listener: Listener
    ) -> None:
        self.steps = steps
        self.outcomes: dict[int, Outcome] = {}
        self.finished = threading.Event()
        self._fleet, self._listener = fleet, listener
        self._actions = Actions(fleet, desired, snapshot, steps, listener.doing)
        self._lock = threading.RLock()
        self._begun: set[int] = set()
        self._followers: dict[int, list[Step]] = defaultdict(list)
        for step in steps:
            for id in step.after:
                self._followers[id].append(step)

    def check(self) -> None:
        for step in self.steps:
            self._actions.check(step)

    def begin(self) -> None:
        with self._lock:
            for step in self.steps:
                self._consider(step)
        if not self.steps:
            self.finished.set()

    def abandon(self, why: str) -> None:
        """Begins nothing more, and stops following what has begun."""
        with self._lock:
            self._actions.abandoned.set()
            for step in self.steps:
                if step.id not in self._begun:
                    self._begun.add(step.id)
                    self._record(Outcome(step, Result.SKIPPED, message=why))

    def _consider(self, step: Step) -> None:
        if step.id not in self._begun and all(id in self.outcomes for id in step.after):
            together = self._actions.together(step)
            self._begun.update(part.id for part in together)
            threading.Thread(target=self._run, args=(together,), daemon=True).start()

    def _run(self, together: Sequence[Step]) -> None:
        began = time.monotonic()
        result, message, lines = Result.DONE, "", ()
        try:
            self._actions.run(together[0])
        except Exception as error:  # even a bug must end its step, or the apply would wait for ever
            result = Result.ABANDONED if isinstance(error, Abandoned) else Result.FAILED
            message = str(error) if isinstance(error, LlmgwError) else f"a fault in llmgw: {error!r}"
            lines = getattr(error, "last_lines", ())
        with self._lock:
            outcomes = [Outcome(step, result, time.monotonic() - began, message, lines) for step in together]
            for outcome in outcomes:
                self._record(outcome)
            for outcome in outcomes:
                self._go_on_from(outcome)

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
        self._listener.ended(outcome)
        self.outcomes[outcome.step.id] = outcome
        if len(self.outcomes) == len(self.steps):
            self.finished.set()
        self._fleet.changed.set()
