"""What each kind of step does. Importing a module here registers its handlers in `HANDLERS`."""

from llmgw.control.steps import jobs, nodes, replicas, slurm
from llmgw.control.steps.context import HANDLERS
from llmgw.model.steps.base import Step

__all__ = ["HANDLERS", "jobs", "kind_of", "nodes", "replicas", "slurm"]


def kind_of(action: str) -> type[Step]:
    """The class of the steps that a saved plan calls this. Raises KeyError if there is none."""
    return {kind.__dataclass_fields__["action"].default: kind for kind in HANDLERS}[action]
