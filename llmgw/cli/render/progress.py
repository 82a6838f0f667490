"""Steps as they run: bars on a terminal, and a line per change anywhere else."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from llmgw.cli.render.output import Line, sanitize, show, styled, supports_color
from llmgw.control.apply import Listener
from llmgw.control.task import Outcome, Result
from llmgw.model.steps.base import Step

_STYLES = {Result.DONE: "green", Result.FAILED: "bold red", Result.SKIPPED: "yellow", Result.ABANDONED: "yellow"}
_MAX_BARS = 20


def _outcome_lines(outcome: Outcome) -> list[Line]:
    detail = f": {outcome.cause}" if outcome.cause else f" ({outcome.seconds:.1f}s)"
    head: Line = ["  ", (f"{outcome.result:<8} ", _STYLES[outcome.result]), outcome.step.title, detail]
    return [head, *((("    | ", "dim"), line) for line in outcome.last_lines)]


def _size(progress: tuple[int, int]) -> str:
    return f"{progress[0] / 1e6:.0f} of {progress[1] / 1e6:.0f} MB"


class _Lines:
    def __init__(self) -> None:
        self._last_shown: dict[int, tuple[str, int]] = {}

    def doing(self, step: Step, what: str, progress: tuple[int, int] | None) -> None:
        quarter = 4 * progress[0] // progress[1] if progress and progress[1] else 0
        if self._last_shown.get(step.id) != (what, quarter):
            self._last_shown[step.id] = what, quarter
            show(
                [[f"  {'':<8} {step.title}: {what}", f", {_size(progress)}" if progress and quarter else ""]],
                sys.stderr,
            )

    def ended(self, outcome: Outcome) -> None:
        show(_outcome_lines(outcome), sys.stderr)


class _Bars:
    def __init__(self) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, SpinnerColumn, TaskID, TextColumn, TimeElapsedColumn

        self.display = Progress(
            SpinnerColumn(),
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=24),
            TextColumn("{task.fields[size]}", markup=False),
            TimeElapsedColumn(),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
        )
        self._tasks: dict[int, tuple[TaskID, str, bool]] = {}

    def doing(self, step: Step, what: str, progress: tuple[int, int] | None) -> None:
        if self._tasks.get(step.id, (None,))[1:] != (what, bool(progress)):
            self._remove(step)
            if len(self._tasks) >= _MAX_BARS:
                return
            task = self.display.add_task(sanitize(f"{step.title}: {what}"), total=None, size="")
            self._tasks[step.id] = task, what, bool(progress)
        if progress:
            self.display.update(self._tasks[step.id][0], completed=progress[0], total=progress[1], size=_size(progress))

    def _remove(self, step: Step) -> None:
        if step.id in self._tasks:
            self.display.remove_task(self._tasks.pop(step.id)[0])

    def ended(self, outcome: Outcome) -> None:
        self._remove(outcome.step)
        self.display.console.print(*map(styled, _outcome_lines(outcome)), sep="\n")


@contextmanager
def following(steps: Sequence[Step]) -> Iterator[Listener]:
    if not (steps and supports_color(sys.stderr)):
        yield _Lines()
        return
    bars = _Bars()
    with bars.display:
        yield bars
