"""How requests reach an engine. Each engine states this as data, and its launch carries it to the gateway."""

from llmgw.protocol.launch import EngineApi

CHAT = "/v1/chat/completions"
OPENAI: EngineApi = {
    "routes": (CHAT, "/v1/completions", "/v1/responses", "/v1/embeddings", "/v1/rerank"),
    "workflows": {},
}


def paths(api: EngineApi) -> set[str]:
    return {*api["routes"], *api["workflows"]}
