"""Engines that run a workflow from the config repo, and answer with files."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from threading import Event
from typing import Any, Protocol

from llmgw.engines.base import Engine
from llmgw.model.desired import Workflow
from llmgw.model.errors import LlmgwError

Outputs = Iterator[tuple[str, Iterator[bytes]]]  # each file's plain name, and its content as it comes


@dataclass(frozen=True)
class WorkflowRequest:
    prompt: str | None = None
    image: tuple[str, bytes] | None = None  # its file name and content
    seed: int | None = None  # None: a new one, if the workflow takes one
    output: str | None = None  # "images" or "meshes", which the workflow must make


class UnsupportedRequest(LlmgwError):
    """The workflow cannot do what was asked of it."""


class Client(Protocol):
    """Sends HTTP requests to one replica."""

    @property
    def replica(self) -> str: ...
    def request(self, method: str, path: str, body: bytes = ..., kind: str = ...) -> Iterator[bytes]: ...
    def json(self, method: str, path: str, body: Any = ...) -> Any: ...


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
    def run(
        self, client: Client, workflow: Workflow, request: WorkflowRequest, timeout: float, cancelled: Event
    ) -> Outputs:
        """`cancelled` is set once the client no longer waits for the result."""
