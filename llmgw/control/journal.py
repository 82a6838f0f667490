"""Writes applies into the history."""

import logging
from collections.abc import Sequence
from typing import Any

from llmgw.control.fleet.lease import whoami
from llmgw.control.task import Outcome
from llmgw.model.codec import encode
from llmgw.model.desired import Desired
from llmgw.model.digest import revision
from llmgw.model.errors import LlmgwError
from llmgw.store.history import History

log = logging.getLogger("llmgw")


def outcome_data(outcome: Outcome) -> dict[str, Any]:
    ending = {"result": outcome.result, "seconds": round(outcome.seconds, 2), "message": outcome.message}
    return {**encode(outcome.step), **ending, "last_lines": list(outcome.last_lines)}


class Entry:
    """One apply in the history. If the history cannot be written, it logs a warning and the apply goes on."""

    def __init__(self, desired: Desired, command: str) -> None:
        self._id: int | None = None
        try:
            self._id = History().begin(desired.name, revision(desired), desired.commit, command, whoami())
        except LlmgwError as error:
            log.warning("%s", error)

    def close(self, ending: str, outcomes: Sequence[Outcome]) -> None:
        try:
            if self._id is not None:
                History().end(self._id, ending, [outcome_data(outcome) for outcome in outcomes])
        except LlmgwError as error:
            log.warning("%s", error)
