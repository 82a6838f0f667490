"""The official clients, through the gateway and a real sshd, to the real llama.cpp."""

import json
import math

import anthropic
import openai
import pytest

from tests.real.test_main_job import QUESTION, SMOL
from tests.support.client import client, http, metric, post, talk

pytestmark = [pytest.mark.real, pytest.mark.slow]


# SmolLM2's own template knows nothing of tools. This one is the same for a request that has none.
TOOLS_TEMPLATE = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by "
    "Hugging Face<|im_end|>\n{% endif %}"
    "{% if tools %}<|im_start|>system\n<tools>{{ tools | tojson }}</tools><|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content or '' }}"
    "{% for call in message.tool_calls or [] %}<tool_call>\n"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}\n</tool_call>'
    "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CITY = {"type": "object", "properties": {"city": {"enum": ["Paris"]}}, "required": ["city"]}


def tokens(gateway):
    return sum(metric(gateway, "tokens_total", model="smol", kind=kind) for kind in ("prompt", "completion"))


def check_the_other_routes(gateway):
    ids = post(gateway, {"model": "smol", "content": "a cat"}, "/tokenize")[1]["tokens"]
    assert post(gateway, {"model": "smol", "tokens": ids}, "/detokenize")[1] == {"content": "a cat"}
    before, request = (
        tokens(gateway),
        {"model": "smol", "prompt": ids, "n_predict": 3, "ignore_eos": True, "stream": True},
    )
    assert b'"error"' not in http(gateway, "/completion", request).read() and tokens(gateway) - before == len(ids) + 3
    with pytest.raises(openai.BadRequestError) as refusal:
        client(gateway).chat.completions.create(**talk("word " * 2000, "smol"))
    assert (refusal.value.code, refusal.value.type) == ("context_length_exceeded", "exceed_context_size_error")


def check_anthropics_client(gateway):
    api, before = anthropic.Anthropic(base_url=gateway.url, api_key="none", max_retries=0), tokens(gateway)
    request = talk(QUESTION, "smol", max_tokens=16, extra_body={"temperature": 0})
    answer = api.beta.messages.create(**request)  # which asks for /v1/messages?beta=true
    with api.messages.stream(**request) as stream:
        assert "".join(stream.text_stream) == answer.content[0].text and "Paris" in answer.content[0].text
    prompt = api.messages.count_tokens(**talk(QUESTION, "smol")).input_tokens
    assert tokens(gateway) - before == 2 * (prompt + answer.usage.output_tokens)
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        api.messages.create(**talk("word " * 2000, "smol", max_tokens=1))


def check_tool_calls(gateway):
    """So small a model would not think of a call, so it is shown one."""
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "Paris"}}\n</tool_call>'
    question = {"role": "user", "content": "What is the weather in Paris?"}
    request = {"model": "smol", "messages": [*[question, {"role": "assistant", "content": call}] * 2, question]}
    request |= {"max_tokens": 60, "extra_body": {"temperature": 0}}
    tools = {
        "tools": [{"type": "function", "function": {"name": "weather", "parameters": CITY}}],
        "tool_choice": "required",
    }
    made = client(gateway).chat.completions.create(**request, **tools).choices[0].message.tool_calls[0].function
    assert (made.name, json.loads(made.arguments)) == ("weather", {"city": "Paris"})
    events = client(gateway).chat.completions.create(**request, **tools, stream=True)
    pieces = [call.function.arguments or "" for event in events for call in event.choices[0].delta.tool_calls or ()]
    assert "".join(pieces).startswith(made.arguments)
    api = anthropic.Anthropic(base_url=gateway.url, api_key="none", max_retries=0)
    request |= {"tools": [{"name": "weather", "input_schema": CITY}], "tool_choice": {"type": "any"}}
    with api.messages.stream(**request) as stream:
        for answer in stream.get_final_message(), api.messages.create(**request):
            used = next(block for block in answer.content if block.type == "tool_use")
            assert (used.name, used.input) == ("weather", {"city": "Paris"})


def test_the_official_clients_list_chat_stream_embed_call_tools_and_wake_a_model(real, sshd, workdir):
    real.node(via=sshd, workdir=workdir).model("smol", {"min": 0}, source=SMOL, context_length=1024)
    real.profile("smol")["args"] = ["--chat-template", TOOLS_TEMPLATE]
    real.model("vectors", source=SMOL, context_length=512, args=["--embeddings", "--pooling", "mean"])
    real.model("ranks", source="hf://cross-encoder/ms-marco-MiniLM-L6-v2", args=["--reranking"]).push()
    real.apply()
    controller = real.controller(gateway=True)
    controller.url = controller.until("gateway_listening")["url"]
    controller.until("role", "active")
    api, request = client(controller), talk(QUESTION, "smol", temperature=0, max_tokens=16)
    assert [model.id for model in api.models.list()] == ["ranks", "smol", "vectors"] and len(real.replicas()) == 2

    answer = api.chat.completions.create(**request)
    assert "Paris" in answer.choices[0].message.content
    pieces = [event.choices[0].delta.content or "" for event in api.chat.completions.create(**request, stream=True)]
    assert len(pieces) > 3 and "".join(pieces) == answer.choices[0].message.content
    assert metric(controller, "tokens_total", model="smol", kind="prompt") == 2 * answer.usage.prompt_tokens
    assert metric(controller, "tokens_total", model="smol", kind="completion") == 2 * answer.usage.completion_tokens

    assert api.completions.create(model="smol", prompt="One, two,", max_tokens=4, temperature=0).choices[0].text
    same = {"model": "smol", "input": QUESTION, "temperature": 0, "max_output_tokens": 16}
    assert "Paris" in api.responses.create(**same).output_text
    assert list(api.responses.create(**same, stream=True))[-1].type == "response.completed"
    first, second = (item.embedding for item in api.embeddings.create(model="vectors", input=["a cat", "a dog"]).data)
    assert len(first) == 576 and first != second and math.isclose(math.hypot(*first), 1, rel_tol=1e-3)
    documents = {"model": "ranks", "query": QUESTION, "documents": ["Cats purr.", "Paris is the capital of France."]}
    assert (
        max(post(controller, documents, "/v1/rerank")[1]["results"], key=lambda result: result["relevance_score"])[
            "index"
        ]
        == 1
    )
    assert metric(controller, "errors_total") == 0
    before = metric(controller, "tokens_total", model="vectors", kind="prompt")
    told = api.embeddings.create(model="vectors", input="a cat").usage.prompt_tokens
    assert metric(controller, "tokens_total", model="vectors", kind="prompt") - before == told > 0
    assert [(model.kind, model.context_length) for model in api.models.list()][1:] == [
        ("chat", 1024),
        ("embedding", 512),
    ]
    assert 'llamacpp:requests_deferred{model="smol",node="a",replica=' in http(controller, "/metrics").read().decode()
    check_the_other_routes(controller)
    check_anthropics_client(controller)
    check_tool_calls(controller)

    real.cluster["gateway"]["direct"] = True
    controller.until("applied", real.push())
    assert api.embeddings.create(model="vectors", input="a cat").data[0].embedding == pytest.approx(first, abs=1e-2)
