"""How requests reach an engine. Each engine states this as data, and its launch carries it to the gateway."""

import re

from llmgw.protocol.launch import EngineApi

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
MESSAGES, TRANSCRIPTIONS = "/v1/messages", "/v1/audio/transcriptions"
OPENAI: EngineApi = {
    "routes": (CHAT, COMPLETIONS, "/v1/responses", "/v1/embeddings", "/v1/rerank"),
    "workflows": {},
}
ANTHROPIC_ROUTES = (MESSAGES, f"{MESSAGES}/count_tokens")
AUDIO_ROUTES = (TRANSCRIPTIONS, "/v1/audio/translations")
# These run the model, and their answers may have no token counts. Each with whether it generates text.
UNCOUNTED_ROUTES = {
    "/embedding": False,
    "/embeddings": False,
    "/completion": True,
    "/completions": True,
    "/infill": True,
}

# How engines say that a prompt is too long: OpenAI and vLLM, vLLM again, llama.cpp, and SGLang.
PAST_CONTEXT = re.compile(
    "context_length_exceeded|maximum context length|longer than the maximum model length"
    "|exceed_context_size_error|longer than the model's context length"
)


def paths(api: EngineApi) -> set[str]:
    return {*api["routes"], *api["workflows"]}
