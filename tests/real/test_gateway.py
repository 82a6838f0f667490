"""The official client, through the gateway and a real sshd, to the real llama.cpp."""

import math

import pytest

from tests.real.test_main_job import QUESTION, SMOL
from tests.support.client import client, metric, post, talk

pytestmark = [pytest.mark.real, pytest.mark.slow]


def test_the_openai_client_lists_chats_streams_embeds_and_wakes_a_model(real, sshd, workdir):
    real.node(via=sshd, workdir=workdir).model("smol", {"min": 0}, source=SMOL, context_length=1024)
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

    real.cluster["gateway"]["direct"] = True
    controller.until("applied", real.push())
    assert api.embeddings.create(model="vectors", input="a cat").data[0].embedding == pytest.approx(first, abs=1e-2)
