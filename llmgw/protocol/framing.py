"""How messages are written to a connection: one JSON object per line, behind a mark.

Anything else on the stream, such as a login banner, lacks the mark and is ignored. An agent first sends `Boot`
messages. From then on the controller sends `Request`s, and the agent sends `Message`s. The agent's own child processes
use the same framing.
"""

import json
from collections.abc import Mapping
from typing import Any, Literal, Optional, TypedDict, TypeVar

from llmgw.protocol.check import NotRequired, checked
from llmgw.protocol.errors import Failure
from llmgw.protocol.report import Report

T = TypeVar("T")
MARK = b"@llmgw "
MAX_FRAME_BYTES = 64 * 2**20


class Boot(TypedDict):
    boot: Literal["send", "refused", "ready"]  # "send": the node does not have this agent's code yet
    message: NotRequired[str]  # why it refused
    identity: NotRequired[str]  # the same for two agents only if they use the same records on the same machine
    port: NotRequired[Optional[int]]  # on which a relay serves peers


class Request(TypedDict):
    id: int
    op: str  # a method of `Agent`
    args: Mapping[str, Any]


class Message(TypedDict, total=False):
    """A request gets any number of `chunk`s, then a `result` or a `failure`. A `report` answers no request."""

    id: int
    chunk: Any
    result: Any
    failure: Failure
    report: Report


def frame(message: Mapping[str, object]) -> bytes:
    # The leading newline ends any noise that lacked its own.
    return b"\n" + MARK + json.dumps(message, separators=(",", ":")).encode() + b"\n"


def unframe(line: bytes, kind: type[T]) -> Optional[T]:
    """None for a line without the mark. Raises ValueError for a message that is not of this kind."""
    return checked(json.loads(line[len(MARK) :]), kind) if line.startswith(MARK) else None
