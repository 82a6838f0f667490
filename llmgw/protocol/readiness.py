"""What a replica must answer before it takes traffic. It is a part of the launch, so its keys are a released format."""

from collections.abc import Mapping, Sequence
from typing import Any, Optional, TypedDict

from llmgw.protocol.check import NotRequired


class EngineCheck(TypedDict):
    """A request to an engine, and what its answer must be. A field of an answer is named as in `choices.0.text`."""

    name: str  # for messages
    path: str
    body: Optional[Mapping[str, Any]]  # None: it is a GET. The node adds the fields that name the model
    audio: NotRequired[bool]  # the body is sent as a form, with a second of sound as its `file`
    adapter: NotRequired[str]
    prompt: NotRequired[str]  # quoted in messages instead of the body
    hint: NotRequired[str]  # what to do if its failure is intended
    required: NotRequired[str]  # a field that must be there, and not be null
    json: NotRequired[Mapping[str, Any]]  # the values that fields must have
    contains: NotRequired[Sequence[str]]
    text: NotRequired[str]  # the field that `contains` is about. Absent: the whole answer
    graph: NotRequired[Mapping[str, Any]]  # a ComfyUI workflow, whose node classes and files the answer must list


class Readiness(TypedDict):
    requests: Mapping[str, EngineCheck]  # a small request of each kind that the model may be, the likeliest first
    certain: bool  # of the kind. Otherwise a refusal of every request is only a warning
    must_serve: bool  # one of the requests, even if the kind is not certain
    questions: Mapping[str, EngineCheck]  # by kind, a question that shows whether its answers make sense
    must_make_sense: bool  # otherwise the result is only noted, for the replica's successors to be held to
    checks: Sequence[EngineCheck]  # the catalog's
    adapters: Sequence[str]  # those that it may not become ready without


class Proof(TypedDict):
    """What a replica has shown before it became ready."""

    kind: Optional[str]  # of the small request that it served
    sensible: bool  # it answered the question
    warning: str  # why it served none


class CheckResult(TypedDict):
    name: str
    passed: bool
    status: Optional[int]  # None: there was no answer
    asked: str
    expected: str
    got: str
    hint: NotRequired[str]


def failure_text(result: CheckResult) -> str:
    text = f"{result['name']} failed: asked {result['asked']}; expected {result['expected']}; got {result['got']}"
    return f"{text}; {result['hint']}" if "hint" in result else text
