"""What clients other than a plain chat client need. tests/real has the official clients on llama.cpp."""

import io
import json
import urllib.request
import wave

import anthropic
import openai
import pytest

from tests.gateway.test_keys import new_key
from tests.support.client import client, http, metric, post, talk
from tests.support.live import ENGINE, ask, from_clients
from tests.support.tools import eventually


def send(gateway, method, path, **headers):
    try:
        return urllib.request.urlopen(urllib.request.Request(gateway.url + path, method=method, headers=headers))
    except urllib.error.HTTPError as error:
        return error


def test_sound_is_transcribed_and_an_engines_own_routes_are_open_only_for_inference(live, sshd):
    live.node(via=sshd).model("ears", engine="vllm", env={"STANDIN_SERVES": "/v1/audio/transcriptions"})
    live.models["ears"] |= {"kind": "transcription", "aliases": ["whisper-1"]}
    live.apply()
    with wave.open(sound := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, 16000, 0, "NONE", ""))
        writer.writeframes(bytes(32000 * 100))
    gateway, request = live.gateway(), {"model": "whisper-1", "file": ("a.wav", sound.getvalue())}
    assert client(gateway).audio.transcriptions.create(**request).text == "100.0 seconds"
    assert client(gateway).audio.transcriptions.create(**request, response_format="text") == "100.0 seconds"
    for path in "/v1/score", "/classify", "/tokenize":
        post(gateway, {"model": "ears"}, path)
        assert ask(live.ready())["seen"][-1]["path"] == path
    for path in "/sleep", "/collective_rpc", "/invocations", "/props", "/slots/0", "/lora-adapters", "/v1/../sleep":
        assert post(gateway, {"model": "ears"}, path)[1]["error"]["code"] == "unknown_url"


def test_speech_comes_back_as_sound(live):
    live.cluster["engines"]["tts"] = {"command": [*ENGINE, "--host", "{host}", "--port", "{port}"]}
    live.node().model(engine="tts", env={"STANDIN_SERVES": "/v1/audio/speech"}).models["m"]["kind"] = "speech"
    live.apply()
    spoken = client(live.gateway()).audio.speech.create(model="m", voice="any", input="Hello")
    assert (spoken.content, spoken.response.headers["Content-Type"]) == (b"RIFF Hello", "audio/wav")


def test_the_list_of_models_the_probes_cors_and_the_timeout(live):
    page = "https://chat.example.org"
    live.cluster["gateway"] |= {"cors": ["https://Chat.example.org:443/"], "request_timeout": "2s"}
    live.node().model(env={"STANDIN_CONTEXT": "777"}).model("asleep", {"min": 0}, context_length=4096)
    live.models["m"]["aliases"] = ["llama3.1:8b"]
    key = new_key(live, "web")
    live.apply()
    gateway = live.gateway()
    listed = {model.id: (model.kind, model.context_length) for model in client(gateway, key).models.list()}
    assert listed == {"asleep": (None, 4096), "llama3.1:8b": ("chat", 777), "m": ("chat", 777)}
    assert post(gateway, talk("hi", "llama3.1:8b"), **{"x-api-key": key})[0] == 200
    assert live.run("chat", "llama3.1:8b", "hi").stdout == "hi \n"
    assert [send(gateway, "HEAD", path).status for path in ("/healthz", "/readyz")] == [200, 200]

    asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,x-stainless-os"}
    allowed = send(gateway, "OPTIONS", "/v1/chat/completions", Origin=page, **asks)
    assert (allowed.status, allowed.headers["Access-Control-Allow-Headers"]) == (204, "authorization,x-stainless-os")
    streamed, refused = (
        http(gateway, body=talk("hi", stream=True), key=key, Origin=page),
        http(gateway, body={}, Origin=page),
    )
    assert [each.headers["Access-Control-Allow-Origin"] for each in (allowed, streamed, refused)] == [page] * 3
    other = send(gateway, "OPTIONS", "/v1/chat/completions", Origin="https://evil.example.org", **asks)
    for closed in other, http(gateway, "/fleet.json", Origin=page):
        assert "Access-Control-Allow-Origin" not in closed.headers

    status, answer = post(gateway, talk("wait"), key=key)
    assert (status, answer["error"]["code"]) == (504, "request_timeout")
    with pytest.raises(openai.APIError, match="request_timeout"):
        list(client(gateway, key).chat.completions.create(**talk("first wait"), stream=True))
    eventually(lambda: ask(live.ready())["counts"]["abandoned"] == 2)

    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        anthropic.Anthropic(base_url=gateway.url, api_key=key).messages.create(**talk("hi", "nope"), max_tokens=1)


def test_a_gateway_that_reaches_no_node_lives_but_is_not_ready(live, sshd):
    gateway = live.node(via=sshd, python="/no/python").gateway()
    assert http(gateway, "/healthz").status == 200
    assert post(gateway, None, "/readyz") == (503, {"ready": False, "reason": "no node is reachable"})


def test_a_stream_is_counted_by_its_engine_and_gets_the_counts_only_if_it_asked(live):
    live.node().model(engine="vllm").model("strict", engine="vllm", env={"STANDIN_STRICT": "1"}).apply()
    gateway = live.gateway()

    def events(model, **fields):
        lines = http(gateway, body=talk("one two", model, stream=True, **fields)).read().split(b"\n\n")
        return [json.loads(line[6:]) for line in lines[:-2]]

    assert [len(event["choices"]) for event in events("m")] == [1, 1]
    assert events("m", stream_options={"include_usage": True})[-1]["usage"]["prompt_tokens"] == 3
    assert [metric(gateway, "tokens_total", model="m", kind=kind) for kind in ("prompt", "completion")] == [6, 4]
    assert len(events("strict")) == len(events("strict")) == 2
    assert len(from_clients(next(each for each in live.replicas() if each["model"] == "strict"))) == 3
