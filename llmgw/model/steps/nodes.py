"""Steps that mark a node as draining, and unmark it."""

from dataclasses import dataclass

from llmgw.model.codec import always
from llmgw.model.steps.base import Prediction, Step, predicts


@dataclass(frozen=True, kw_only=True, slots=True)
class Drain(Step):
    """Starts the node's `drain_grace` clock."""

    past = "drained"

    action: str = always("drain")


@predicts(Drain)
def _drain(prediction: Prediction, step: Drain) -> None:
    prediction.change(step.node, draining_since=prediction.now)


@dataclass(frozen=True, kw_only=True, slots=True)
class Undrain(Step):
    past = "undrained"

    action: str = always("undrain")


@predicts(Undrain)
def _undrain(prediction: Prediction, step: Undrain) -> None:
    prediction.change(step.node, draining_since=None)
