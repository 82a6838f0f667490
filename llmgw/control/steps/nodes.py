"""What each step about a whole node does."""

from llmgw.control.steps.context import StepContext, Waiting, handles
from llmgw.model.steps.nodes import Drain, Undrain
from llmgw.protocol.agent import Agent


@handles(Drain)
def drain(context: StepContext, step: Drain) -> Waiting:
    yield from context.change(step.node, Agent.drain, on=True)


@handles(Undrain)
def undrain(context: StepContext, step: Undrain) -> Waiting:
    yield from context.change(step.node, Agent.drain, on=False)
