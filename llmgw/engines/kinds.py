"""The kinds of model, and for each about the least work that an engine can be asked for."""

from collections.abc import Mapping
from typing import Any

from llmgw.engines.api import CHAT, COMPLETIONS, MESSAGES, TRANSCRIPTIONS
from llmgw.protocol.readiness import EngineCheck

OTHER = "other"
WORKFLOW_KINDS = ("image", "mesh", "audio", "video")
_HELLO = [{"role": "user", "content": "Hello"}]


def _small(kind: str, path: str, body: Mapping[str, Any]) -> EngineCheck:
    return {"name": f"a small {kind} request", "path": path, "body": body}


# Meshes, audio and video have no route that engines agree on.
SMALL_REQUESTS: Mapping[str, EngineCheck] = {
    "chat": {**_small("chat", CHAT, {"messages": _HELLO, "max_tokens": 1}), "required": "choices.0"},
    "completion": {**_small("completion", COMPLETIONS, {"prompt": "Hello", "max_tokens": 1}), "required": "choices.0"},
    "embedding": {**_small("embedding", "/v1/embeddings", {"input": "Hello"}), "required": "data.0.embedding.0"},
    "rerank": {**_small("rerank", "/v1/rerank", {"query": "Hello", "documents": ["Hello"]}), "required": "results.0"},
    "transcription": {**_small("transcription", TRANSCRIPTIONS, {}), "audio": True, "required": "text"},
    "speech": _small("speech", "/v1/audio/speech", {"input": "Hello"}),
    "image": {**_small("image", "/v1/images/generations", {"prompt": "A grey square"}), "required": "data.0"},
}
NEVER_CERTAIN = ("speech",)  # many engines insist on a voice, and only the site knows its name

_QUICK = {kind: request for kind, request in SMALL_REQUESTS.items() if kind != "image"}
_QUICK_BY_ROUTE: Mapping[str, EngineCheck] = {
    **{request["path"]: request for kind, request in _QUICK.items() if kind not in NEVER_CERTAIN},
    "/v1/responses": _small("chat", "/v1/responses", {"input": "Hello", "max_output_tokens": 16}),
    MESSAGES: _small("chat", MESSAGES, {"messages": _HELLO, "max_tokens": 1}),
}


def trial_request(path: str, proved_kind: str | None) -> EngineCheck | None:
    """What a gateway tries a replica with: a request on the clients' route, or else the one that made it ready."""
    return _QUICK_BY_ROUTE.get(path) or _QUICK.get(proved_kind or "")


def prompt_check(name: str, kind: str | None, prompt: str, max_tokens: int) -> EngineCheck:
    """Asks for the likeliest answer. The caller adds what it expects."""
    check: EngineCheck = {"name": name, "path": CHAT, "body": None, "prompt": prompt}
    settings = {"max_tokens": max_tokens, "temperature": 0}
    if kind == "completion":
        return {**check, "path": COMPLETIONS, "body": {"prompt": prompt, **settings}, "text": "choices.0.text"}
    messages = [{"role": "user", "content": prompt}]
    return {**check, "body": {"messages": messages, **settings}, "text": "choices.0.message.content"}
