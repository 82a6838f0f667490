"""The terminal side of `apply` and `destroy`: shows the plan, asks for approval, and reports the outcome."""

import sys
from argparse import ArgumentParser
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from llmgw.cli import options
from llmgw.cli.render import progress
from llmgw.cli.render.output import as_json, note, show
from llmgw.cli.render.plan import change_lines, plan_lines, step_lines, waiting_lines, without_steps
from llmgw.control.apply import Apply, Listener
from llmgw.control.journal import outcome_data
from llmgw.control.task import Result
from llmgw.model.codec import encode
from llmgw.model.desired import Desired
from llmgw.model.errors import LlmgwError
from llmgw.model.plan import Plan, Wait
from llmgw.model.steps.base import Step
from llmgw.model.text import clock


def add_apply_flags(parser: ArgumentParser) -> None:
    options.add_source(parser)
    options.add_json(parser)
    parser.add_argument("--auto-approve", action="store_true", help="do not ask")
    parser.add_argument("--timeout", type=options.duration, help="give up waiting after this long, as in 10m")


class Console:
    def __init__(self, desired: Desired, *, ask: bool, as_json: bool = False) -> None:
        self._desired, self._ask, self._as_json = desired, ask, as_json

    def approve(self, plan: Plan) -> None:
        show([*plan_lines(self._desired, plan), []], sys.stderr if self._as_json else sys.stdout)
        if not self._ask:
            return
        if not (sys.stdin and sys.stdin.isatty()):
            raise LlmgwError("there is no terminal to ask at, so nothing was changed; pass --auto-approve")
        print('Carry out these steps? Only "yes" does: ', end="", file=sys.stderr, flush=True)
        try:
            answer = sys.stdin.readline()
        except KeyboardInterrupt:
            answer = ""
            print(file=sys.stderr)
        if answer.strip().lower() != "yes":
            raise LlmgwError("the plan was not approved, and none of its steps was taken")

    def following(self, steps: Sequence[Step]) -> AbstractContextManager[Listener]:
        return progress.following(steps)

    def waiting_for(self, wait: Wait) -> None:
        note(f"Waiting{f' until {clock(wait.until)}' if wait.until else ''} for {wait.name}: {wait.reason}")

    def recovering(self, steps: Sequence[Step]) -> None:
        show([[], ["Bringing back the old version:"], *step_lines(steps), []], sys.stderr)

    def run_apply(self, apply: Apply) -> None:
        error = None
        try:
            apply.run()
        except KeyboardInterrupt:
            error = LlmgwError(
                "interrupted; the nodes carry on with what has begun, and the next apply finishes the rest"
            )
        except LlmgwError as failure:
            error = failure
        if self._as_json:
            sys.stdout.write(as_json(_data(apply, error)))
        if error:
            raise error
        if not self._as_json:
            done = Counter(outcome.step.past for outcome in apply.outcomes if outcome.result is Result.DONE)
            said = [f"{number} {what}" for what, number in done.items()]
            summary = f"Done: {', '.join(said)}" if done else without_steps(apply.changes)
            summary += ", now applied" if apply.changes and not done else ""
            waiting = apply.last_plan.waiting
            show(
                [
                    *change_lines(() if done else apply.changes),
                    *waiting_lines(apply.last_plan),
                    [(summary + (f"; {len(waiting)} waiting." if waiting else "."), "bold")],
                ]
            )


def _data(apply: Apply, error: LlmgwError | None) -> dict[str, Any]:
    return {
        "format": 1,
        "commit": apply.last_plan.commit,
        "ok": error is None,
        "error": error and str(error),
        "steps": [outcome_data(outcome) for outcome in apply.outcomes],
        "changes": [encode(change) for change in apply.changes],
        "waiting": [encode(wait) for wait in apply.last_plan.waiting],
        "warnings": list(apply.last_plan.warnings),
    }
