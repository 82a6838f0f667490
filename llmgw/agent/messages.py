"""What the agent and its child processes send each other over pipes."""

from collections.abc import Mapping, Sequence
from typing import Optional, TypedDict

from llmgw.protocol.errors import Failure


class Handover(TypedDict):
    """From the agent to a new supervisor: what must not be written to disk."""

    secrets: Mapping[str, str]
    claims: Sequence[int]  # the inherited descriptors of the sockets that hold its ports and the like


class PreparedCommand(TypedDict):
    """A launch's command, with every dependency replaced by its path."""

    argv: Sequence[str]
    env: Mapping[str, str]
    facts: Mapping[str, str]


class PreparerMessage(TypedDict, total=False):
    """From the preparer to its supervisor: any number with a `message`, then a `command` or a `failure`."""

    message: str
    progress: Optional[Sequence[int]]
    command: PreparedCommand
    failure: Failure


class SetupMessage(TypedDict, total=False):
    """A line in the log of Slurm's setup."""

    doing: str
    done: bool
    refusal: str
