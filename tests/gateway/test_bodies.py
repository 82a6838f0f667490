"""Reading requests, answers and errors. The samples have the shapes that llama.cpp 9222 and vLLM 0.33.0 send."""

import json
import pickle

import pytest

from llmgw.config.problems import ConfigError
from llmgw.gateway import payload
from llmgw.gateway.errors import ApiError, engine_error
from llmgw.gateway.tokens import Tokens

CHAT = "/v1/chat/completions"
TIMINGS = {"timings": {"cache_n": 30, "prompt_n": 1, "prompt_ms": 5.1, "predicted_n": 2}}


@pytest.mark.parametrize(
    "answer, counts",
    [
        ({"usage": {"prompt_tokens": 7, "total_tokens": 7}, "data": [{"embedding": [0.5] * 5000}]}, (7, 0, 0)),
        (
            {"usage": {"prompt_tokens": 31, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 30}}},
            (31, 2, 30),
        ),
        (
            {"usage": {"input_tokens": 31, "output_tokens": 2, "input_tokens_details": {"cached_tokens": 30}}},
            (31, 2, 30),
        ),
        ({"usage": {"cache_read_input_tokens": 30, "input_tokens": 1, "output_tokens": 2}}, (31, 2, 30)),
        ({"usage": {"total_tokens": 12}, "results": []}, (12, 0, 0)),
        ([TIMINGS, TIMINGS], (62, 4, 60)),
        ({"input_tokens": 31}, (0, 0, 0)),
        ({"choices": [{"message": {"content": '"usage": {"prompt_tokens": 999}'}}], "usage": None}, (0, 0, 0)),
        ({"usage": {"prompt_tokens": -5, "completion_tokens": -1}}, (0, 0, 0)),
        ({"usage": "plenty"}, (0, 0, 0)),
    ],
)
def test_an_answer_is_counted_as_its_engine_counts_it(answer, counts):
    (tokens := Tokens()).read_answer(json.dumps(answer).encode())
    assert (tokens.prompt, tokens.completion, tokens.cached) == counts


def test_a_stream_for_several_prompts_counts_each_unless_it_ends_with_a_total():
    tokens, usage = Tokens(), {"prompt_tokens": 3, "completion_tokens": 4}
    for index in 0, 1, 1:
        assert not tokens.read_event(b"data: " + json.dumps({"choices": [{"index": index}], "usage": usage}).encode())
    assert (tokens.prompt, tokens.completion) == (6, 8)
    assert tokens.read_event(
        b"data: " + json.dumps({"choices": [], "usage": usage | {"completion_tokens": 8}}).encode()
    )
    assert (tokens.prompt, tokens.completion) == (3, 8)


def test_anthropics_stream_has_its_prompt_in_the_first_event_and_its_completion_near_the_last():
    tokens, begun = Tokens(), {"usage": {"cache_read_input_tokens": 30, "input_tokens": 1, "output_tokens": 0}}
    assert not tokens.read_event(f"event: message_start\ndata: {json.dumps({'message': begun})}\n\n".encode())
    assert (tokens.prompt, tokens.counted) == (31, False)
    assert not tokens.read_event(b'event: message_delta\ndata: {"usage": {"output_tokens": 2}}\n\n')
    assert (tokens.prompt, tokens.completion, tokens.counted) == (31, 2, True)


@pytest.mark.parametrize(
    "error",
    [
        {
            "code": 400,
            "message": "request (431 tokens) exceeds the available context size",
            "type": "exceed_context_size_error",
        },
        {"code": 400, "message": "This model's maximum context length is 256 tokens.", "type": "BadRequestError"},
        {"code": 400, "message": "The decoder prompt (length 431) is longer than the maximum model length of 256."},
        {"code": "context_length_exceeded", "message": "Your input is too big.", "type": "invalid_request_error"},
    ],
)
def test_a_prompt_past_the_context_gets_the_code_that_clients_know(error):
    found = engine_error(400, json.dumps({"error": error}).encode())
    assert found.body(CHAT)["error"]["code"] == "context_length_exceeded" and found.message == error["message"]
    assert found.body("/v1/messages")["error"]["message"].startswith("prompt is too long")


@pytest.mark.parametrize("body", [b"", b"[]", b"\xff", b'{"error": null}', b'{"error": {"type": 7, "param": {}}}'])
def test_any_other_error_keeps_the_released_code(body):
    error = pickle.loads(pickle.dumps(engine_error(400, body))).body(CHAT)["error"]
    assert (error["code"], error["type"], error["param"]) == ("engine_error", "invalid_request_error", None)


def form(*parts, end=b"--x--\r\n"):
    heads = (b'--x\r\nContent-Disposition: form-data; name="%b"\r\n\r\n%b\r\n' % part for part in parts)
    return payload.parse("/v1/audio/transcriptions", "multipart/form-data; boundary=x", b"".join(heads) + end)


def test_a_form_is_passed_on_unchanged_but_for_its_model():
    sound = bytes(range(256)) + b'\r\n\r\nname="model"\r\n--'
    parsed = form((b"file", sound), (b"model", b"whisper-1"), (b"prompt", b""))
    assert parsed.model == "whisper-1"
    assert parsed.encoded({"model": "m"}, False) == form((b"file", sound), (b"model", b"m"), (b"prompt", b"")).body


@pytest.mark.parametrize(
    "parts, end, cause",
    [
        ([(b"file", b"x")], b"--x--", 'one field named "model"'),
        ([(b"model", b"allowed"), (b"model", b"forbidden")], b"--x--", 'one field named "model"'),
        ([(b"model", b"m"), (b"file", b"x")], b"", "cut short"),
        ([], b"", "cut short"),
        ([(b"model", b"m")] + [(b"x", b"")] * 1000, b"--x--", "more than 100 parts"),
    ],
)
def test_a_bad_form_is_refused_with_its_cause(parts, end, cause):
    with pytest.raises(ApiError, match=cause):
        form(*parts, end=end)


def test_an_estimate_leaves_pictures_out():
    body = {"model": "m", "messages": ["word " * 80, "data:image/png;base64," + "QUJD" * 100_000]}
    assert 100 < payload.parse(CHAT, "", json.dumps(body).encode()).estimated_tokens() < 125


@pytest.mark.parametrize(
    "gateway, cause",
    [
        ({"keys": [{"name": "k", "hash": "sha256:" + "0" * 64, "team": "boi"}], "teams": {"bio": {}}}, 'mean "bio"'),
        ({"teams": {"=cmd": {}}}, "a team's name has"),
        ({"teams": {"bio": {"tokens_per_day": 0}}}, "tokens_per_day"),
        ({"cors": ["chat.example.org"]}, "a scheme and a host"),
        ({"cors": ["https://example.org/chat"]}, "with no path"),
        ({"cors": ["*"]}, "any web page"),
        ({"trust_loopback": False}, "nobody could see"),
        ({"access_log": "stdout"}, '"stderr", or a path'),
        ({"request_timeout": "0s"}, "request_timeout"),
    ],
)
def test_a_mistake_in_the_gateways_settings_is_named_with_its_line(site, gateway, cause):
    site.node("a").cluster["gateway"] = gateway
    with pytest.raises(ConfigError, match=r"cluster.yaml:\d+") as refusal:
        site.desired()
    assert cause in str(refusal.value)


def test_an_alias_may_have_a_colon_unless_it_would_hide_an_adapter(site):
    site.node("a").model("m").model("n").models["n"]["aliases"] = ["m:8b"]
    assert site.desired().aliased == {"m:8b": "n"}
    site.models["m"]["adapters"] = [{"name": "8b", "source": "/adapters/8b"}]
    with pytest.raises(ConfigError, match="also how clients ask m for its adapter 8b"):
        site.desired()


def test_a_team_that_names_an_unknown_model_gets_a_warning(site):
    site.node("a").model("smol").cluster["gateway"] = {"teams": {"bio": {"models": ["smoll", "smol:tone"]}}}
    assert site.desired().warnings == ('the team bio may use "smoll", which the catalog lacks. did you mean "smol"?',)
