"""The workflow of a replica that makes images, meshes, audio or video."""

from llmgw.control.engine_client import EngineClient
from llmgw.engines import WORKFLOW_ENGINES
from llmgw.engines.workflows import WorkflowEngine
from llmgw.model.codec import decode
from llmgw.model.desired import Workflow
from llmgw.model.errors import LlmgwError
from llmgw.protocol.agent import Agent

MAX_IMAGE_BYTES = 32 * 2**20


def workflow_of(client: EngineClient) -> tuple[WorkflowEngine, Workflow]:
    """The one that the replica was started with, which during a rollout is not the config's."""
    launch = client.session.require_link().call(Agent.launch, id=client.replica)
    engine = WORKFLOW_ENGINES.get(launch.get("engine", ""))
    if not engine:
        raise LlmgwError(f"{client.replica} runs no workflow")
    return engine, decode(Workflow, launch["notes"]["workflow"])
