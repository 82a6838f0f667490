"""Engines that run a workflow from the config repo, and answer with files."""

from abc import abstractmethod
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from threading import Event
from typing import Any, NamedTuple, Protocol

from llmgw.engines.base import Engine
from llmgw.model.desired import Workflow
from llmgw.model.errors import LlmgwError
from llmgw.model.text import count, did_you_mean

OWN_FIELDS = ("model", "n", "size", "stream", "response_format", "output_format", "output_compression")
PICTURE_FIELDS = ("image", "images", "mask")
MAX_SEED = 2**64 - 1
Value = str | int | float | bool


class Picture(NamedTuple):
    name: str  # only its suffix is used
    content: bytes


class Output(NamedTuple):
    name: str  # with no folder
    content: Iterator[bytes]  # to be read before the next output is asked for
    seed: int | None


Outputs = Generator[Output, None, None]  # closing it cancels what has not run, and deletes the request's files


@dataclass(frozen=True)
class WorkflowRequest:
    values: Mapping[str, Value] = field(default_factory=dict)  # by field. Without a seed, each run gets a new one
    pictures: Sequence[Picture] = ()
    mask: Picture | None = None
    runs: int = 1
    convert: tuple[str, int] | None = None  # the format and the quality in which to fetch PNG images


@dataclass
class Attempt:
    """A request on one replica."""

    timeout: float  # for each run
    cancelled: Event = field(default_factory=Event)  # set once the client no longer waits
    accepted: bool = False  # by the engine


class UnsupportedRequest(LlmgwError):
    """A client's mistake."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class BadStatus(LlmgwError):
    def __init__(self, replica: str, status: object, body: bytes) -> None:
        super().__init__(f"{replica} answers {status}: {body.decode(errors='replace')[:2000]}")
        self.status, self.body = status, body


class Client(Protocol):
    """Reaches one replica."""

    @property
    def replica(self) -> str: ...
    def request(self, method: str, path: str, body: bytes = ..., kind: str = ...) -> Iterator[bytes]: ...
    def json(self, method: str, path: str, body: Any = ...) -> Any: ...
    def discard(self, paths: Sequence[str], stale: Sequence[str]) -> None: ...


def value_fields(workflow: Workflow) -> list[str]:
    """The fields in which a request can give the workflow a value."""
    return [name for name in workflow.inputs if name not in ("checkpoint", *PICTURE_FIELDS)]


def picture_targets(workflow: Workflow) -> list[list[str]]:
    """The inputs for each picture that the workflow takes."""
    return [[each] for each in workflow.targets("images")] or list(filter(None, [workflow.targets("image")]))


def require_supported(workflow: Workflow, request: WorkflowRequest) -> None:
    known = value_fields(workflow)
    for name in (name for name in request.values if name not in known):
        others = [each for each in (*known, *OWN_FIELDS, *PICTURE_FIELDS) if each != name]
        hint = did_you_mean(name, others) or f"its values are: {', '.join(known) or 'none'}"
        raise UnsupportedRequest(f"the workflow takes no {name[:60]}; {hint}", name[:60])
    if request.mask and "mask" not in workflow.inputs:
        raise UnsupportedRequest("the workflow takes no mask", "mask")
    if len(request.pictures) > (most := len(picture_targets(workflow))):
        takes = count(most, "image") if most else "no image"
        raise UnsupportedRequest(f"the workflow takes {takes}, and the request has {len(request.pictures)}", "image")


class WorkflowEngine(Engine):
    """Its profiles name their workflow in a block that has the engine's name as its key."""

    @abstractmethod
    def graph_problem(self, graph: object) -> tuple[str, str] | None:
        """Why this content of a file is no workflow that the engine can run, and a hint. None if it is one."""

    @abstractmethod
    def input_names(self, graph: Mapping[str, Any]) -> list[str]:
        """The inputs that a request's fields can be sent to."""

    @abstractmethod
    def default_inputs(self, graph: Mapping[str, Any]) -> dict[str, str]:
        """By field, the input that it goes to unless the config names another."""

    @abstractmethod
    def run(self, client: Client, workflow: Workflow, request: WorkflowRequest, attempt: Attempt) -> Outputs: ...
