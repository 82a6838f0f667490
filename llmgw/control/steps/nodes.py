"""What each step about a whole node does."""

from llmgw.control.steps.context import StepContext, Waiting, handles
from llmgw.model.steps.nodes import Drain, Undrain


@handles(Drain)
def drain(context: StepContext, step: Drain) -> Waiting:
    yield from context.order(step.node, "drain", on=True)


@handles(Undrain)
def undrain(context: StepContext, step: Undrain) -> Waiting:
    yield from context.order(step.node, "drain", on=False)
