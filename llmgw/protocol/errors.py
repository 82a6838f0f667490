"""Errors that have a kind. Code decides by the kind and never by the message, so a message can be reworded freely."""

from enum import Enum
from typing import TypedDict


class ErrorKind(str, Enum):
    # An agent was reached, and did not do what it was asked.
    REFUSED = "refused"  # for a reason that no code needs to tell apart
    MOVED = "moved"  # the node changed after it was observed; nothing failed, and the next plan allows for it
    HELD = "held"  # another controller holds the lease
    FENCED = "fenced"  # this controller has lost the lease
    RIVAL = "rival"  # the cluster runs on this machine under another user or workdir, or under another node's name
    DENIED = "denied"  # Slurm does not permit this user to run the command
    BUG = "bug"

    # A replica or a job failed.
    DOWNLOAD = "download"  # something could not be fetched, installed or stored
    WEIGHTS = "weights"  # the same, for weights from the hub
    NODE = "node"  # the machine is at fault, so another node may work
    ENGINE = "engine"  # the engine or its settings are at fault

    # No agent was reached.
    CONNECTION = "connection"
    HANDSHAKE = "handshake"  # the server answered, and no session was agreed with it
    HOST_KEY = "host_key"
    LOGIN = "login"
    PYTHON = "python"  # the login worked, and the agent did not start
    WORKDIR = "workdir"


class Failure(TypedDict):
    """An error as it is sent."""

    cause: str
    kind: ErrorKind
    fix: str


class KindedError(Exception):
    """What went wrong, in words for an operator, and how to fix it if that is known."""

    def __init__(self, cause: str, kind: ErrorKind = ErrorKind.REFUSED, fix: str = "") -> None:
        super().__init__(f"{cause}; {fix}" if fix else cause)
        self.cause, self.kind, self.fix = cause, ErrorKind(kind), fix

    def failure(self) -> Failure:
        return {"cause": self.cause, "kind": self.kind, "fix": self.fix}


class Refusal(KindedError):
    """Raised on a node, for something that cannot be done there."""
