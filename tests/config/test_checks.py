"""A model's `kind`, `checks`, `rollout` and `spread`."""

import pytest

from llmgw.config.problems import ConfigError
from llmgw.model.desired import Check
from tests.engines.test_comfyui import comfy
from tests.support.offline import A100

MODEL = "name: m\nsource: /m\nprofiles: [{name: p, engine: llamacpp}]\n"


def read(site, text):
    site.node("a").files["catalog/m.yaml"] = MODEL + text
    return site.desired().models[0]


def test_a_body_is_typed_as_json_would_be_and_a_prompt_stays_text(site):
    model = read(
        site,
        """checks:
  - {prompt: 2, contains: 4}
  - {prompt: no, contains: [010, 3.10]}
  - path: /v1/rerank
    body: {query: no, top_n: 2, on: true, stop: null, documents: [007, "1", 1e-3, -0.5, {a: 2026-01-01}]}
    json: {results.0.index: 1}
rollout: {soak: 1h30m}
spread: node""",
    )
    body = {
        "query": "no",
        "top_n": 2,
        "on": True,
        "stop": None,
        "documents": ["007", "1", 0.001, -0.5, {"a": "2026-01-01"}],
    }
    assert model.checks == (
        Check(prompt="2", contains=("4",)),
        Check(prompt="no", contains=("010", "3.10")),
        Check(path="/v1/rerank", body=body, json={"results.0.index": 1}),
    )
    assert (model.soak, model.spread) == (5400, True)


@pytest.mark.parametrize(
    "text, line, cause",
    [
        ("kind: chatt", 4, "chat"),
        ("spread: rack", 4, "node"),
        ("rollout: {soak: 10}", 4, "a duration has a unit"),
        ("checks:\n  - {contains: Paris}", 5, 'either "prompt" or "path"'),
        ("checks:\n  - {prompt: a, path: /b}", 5, 'either "prompt" or "path"'),
        ("checks:\n  - prompt: a\n    contain: b", 6, 'did you mean "contains"'),
        ("checks:\n  - prompt: a\n    contains: ''", 6, "contains"),
        ("checks:\n  - prompt: a\n    contains:", 6, "contains"),
        ("checks:\n  - prompt: a\n    body: {}", 6, '"body" does nothing'),
        ("checks:\n  - {prompt: Hello, who is it, contains: a}", 5, "put the prompt in quotes"),
        ("checks:\n  - path: /x\n    json: {'data[0].id': a}", 6, 'write "data.0.id"'),
        ("checks:\n  - path: v1/x", 5, 'a path begins with "/"'),
        ('checks:\n  - path: "/x HTTP/1.1\\r\\nHost: y"', 5, "no space"),
        ("checks:\n  - {path: /x, body: [1]}", 5, "body"),
        ("checks:\n  - {path: /x, body: {stream: true}, json: {a: 1}}", 5, "streamed"),
        ("checks:\n  - {prompt: a, adapter: typo}", 5, 'no adapter or job named "typo"'),
        ("kind: embedding\nchecks:\n  - {prompt: a}", 6, "needs a chat or completion model"),
        pytest.param(f"checks:\n  - prompt: {'x' * 300_000}", 5, "limit of 256 KiB", id="large"),
    ],
)
def test_a_mistake_is_named_with_its_line(site, text, line, cause):
    with pytest.raises(ConfigError) as caught:
        read(site, text)
    [problem] = caught.value.problems
    assert (problem.file, problem.line) == ("catalog/m.yaml", line) and cause in f"{problem.message} {problem.hint}"


def test_a_workflow_is_no_chat_model(site):
    comfy(site.node("a")).models["m"]["kind"] = "chat"
    with pytest.raises(ConfigError, match="comfyui runs no chat model"):
        site.desired()


def test_editing_them_restarts_nothing_and_ends_a_halt(site):
    site.node("a", A100).model("m").apply()
    site.models["m"] |= {"kind": "chat", "checks": [{"prompt": "Hi"}], "rollout": {"soak": "1m"}, "spread": "node"}
    assert site.plan().made.in_sync
    site.profile("m")["args"] = ["--new"]
    site.fail(site.apply().one("start").replica, ready_at=None)
    site.apply()
    site.wait(100)
    assert site.plan().wait("m", "halted")
    site.models["m"]["checks"] = [{"prompt": "Hello"}]
    assert site.plan().all("start")
