"""Reaching a replica's engine through its node's link."""

import base64
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from llmgw.control.fleet.connections import Fleet
from llmgw.control.fleet.session import NodeSession
from llmgw.engines import api_of
from llmgw.engines.workflows import BadStatus
from llmgw.model.desired import Desired, Model
from llmgw.model.errors import LlmgwError
from llmgw.model.text import did_you_mean, some
from llmgw.protocol.agent import Agent
from llmgw.protocol.launch import addressed
from llmgw.protocol.report import ReplicaView

ANSWER_TIMEOUT = 600.0


def find_model(desired: Desired, name: str) -> Model:
    if any(name in upstream.names for upstream in desired.upstreams):
        raise LlmgwError(f"{name} is an upstream, which has no replicas; send requests for it to the gateway")
    names = {alias: model for model in desired.models for alias in model.names}
    if name not in names:
        hint = did_you_mean(name, names) or f"it has {some(list(desired.model_named), 8) or 'none'}"
        raise LlmgwError(f'the catalog has no model named "{name}"; {hint}')
    return names[name]


@dataclass(frozen=True)
class EngineClient:
    session: NodeSession
    view: ReplicaView

    @property
    def replica(self) -> str:
        return self.view["id"]

    def addressed(self, adapter: str | None) -> dict[str, Any]:
        return addressed(api_of(self.view), self.view["model"], adapter, self.view["adapters"])

    def request(self, method: str, path: str, body: bytes = b"", kind: str = "application/json") -> Iterator[bytes]:
        """The answer as it comes. Raises unless its status is 200."""
        call = self.session.require_link().submit(
            Agent.http,
            id=self.replica,
            method=method,
            path=path,
            headers={"Content-Type": kind},
            body=base64.b64encode(body).decode(),
            timeout=ANSWER_TIMEOUT,
        )
        chunks = call.chunks()
        status = next(chunks)
        data = (base64.b64decode(str(chunk)) for chunk in chunks)
        if status != 200:
            raise BadStatus(self.replica, status, b"".join(data))
        return data

    def json(self, method: str, path: str, body: Any = None) -> Any:
        answer = b"".join(self.request(method, path, b"" if body is None else json.dumps(body).encode()))
        try:
            return json.loads(answer)
        except ValueError:
            raise LlmgwError(f"the answer of {self.replica} to {path} is not JSON") from None

    def discard(self, paths: Sequence[str], stale: Sequence[str]) -> None:
        self.session.require_link().call(Agent.discard, id=self.replica, paths=paths, stale=stale)

    def chat(self, request: dict[str, Any]) -> Iterator[str]:
        """The pieces of the answer. Raises if the stream ends before the answer has."""
        pending, finished = b"", False
        for data in self.request("POST", "/v1/chat/completions", json.dumps({**request, "stream": True}).encode()):
            *lines, pending = (pending + data).split(b"\n")
            for payload in (line[5:].strip() for line in lines if line.startswith(b"data:")):
                if payload == b"[DONE]":
                    return
                event = json.loads(payload)
                if "error" in event:
                    raise LlmgwError(f"{self.replica} failed: {event['error']}")
                yield from (choice["delta"].get("content") or "" for choice in event["choices"])
                finished = finished or any(choice.get("finish_reason") for choice in event["choices"])
        if not finished:
            raise LlmgwError(f"{self.replica} broke off its answer")


def serving(fleet: Fleet, model: Model) -> list[tuple[NodeSession, ReplicaView]]:
    """Its ready replicas. Those from before it was renamed come last."""
    views = [(session, view) for session in fleet.reachable() for view in session.serving()]
    return [pair for name in model.names for pair in views if pair[1]["model"] == name]


def ready_engine(fleet: Fleet, model: Model, adapter: str | None = None) -> EngineClient:
    ready = serving(fleet, model)
    for session, view in ready:
        if not adapter or adapter in view["adapters"]:
            return EngineClient(session, view)
    if ready:
        served = sorted({name for _, view in ready for name in view["adapters"]})
        hint = did_you_mean(adapter or "", served) or "see `llmgw train list`, and apply once the job is done"
        raise LlmgwError(f'no replica of {model.name} serves an adapter named "{adapter}"; {hint}')
    raise none_ready(fleet, model)


def none_ready(fleet: Fleet, model: Model) -> LlmgwError:
    views = [
        (session, view)
        for session in fleet.reachable()
        for view in session.report["replicas"]
        if view["model"] == model.name
    ]
    notes = [f"{v['id']} on {session.name} is {v['state']} ({v['message'] or 'no message'})" for session, v in views]
    notes += [
        f"{session.name} is unreachable ({session.error})"
        for session in fleet.sessions.values()
        if not session.reachable
    ]
    return LlmgwError(f"{model.name} has no ready replica: {some(notes) or 'none is started; see `llmgw plan`'}")
