"""How requests reach an engine. Each engine states this as data, and its launch carries it to the gateway."""

from collections.abc import Mapping
from typing import Any

from llmgw.protocol.launch import EngineApi

CHAT = "/v1/chat/completions"
OPENAI: EngineApi = {
    "routes": (CHAT, "/v1/completions", "/v1/responses", "/v1/embeddings", "/v1/rerank"),
    "workflows": {},
}


def paths(api: EngineApi) -> set[str]:
    return {*api["routes"], *api["workflows"]}


def addressed(api: EngineApi, model: str, adapter: str | None, loaded: Mapping[str, str]) -> dict[str, Any]:
    """The fields of a request that ask a replica for one of its `loaded` adapters, or for the base model."""
    fields: dict[str, Any] = {"model": model}
    if adapter and "adapter_model" in api:
        fields["model"] = api["adapter_model"].format(model=model, id=loaded[adapter])
    if loaded and "adapter_scales" in api:
        # Every scale is given, zeros too, or the prompt cache would leak an adapter into another's answers.
        scales = [{"id": id, "scale": int(name == adapter)} for id, name in enumerate(sorted(loaded))]
        fields[api["adapter_scales"]] = scales
    return fields


# By route, about the least work that an engine can be asked for.
SMALL_REQUESTS: Mapping[str, Mapping[str, Any]] = {
    CHAT: {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1},
    "/v1/completions": {"prompt": "Hello", "max_tokens": 1},
    "/v1/responses": {"input": "Hello", "max_output_tokens": 16},
    "/v1/embeddings": {"input": "Hello"},
    "/v1/rerank": {"query": "Hello", "documents": ["Hello"]},
}
