"""One replica or one request costs only itself."""

import io
import wave
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import openai
import pytest

from tests.support.client import client, post, talk
from tests.support.live import from_clients
from tests.support.tools import eventually, running


@pytest.fixture
def served(live, tmp_path):
    def serve(replicas, **env):
        live.policy(hung_after="3s")
        env = {"STANDIN_FAULTS": str(tmp_path), "STANDIN_RESUME": str(tmp_path / "resume"), **env}
        live.node().model(replicas=replicas, env=env).apply()
        return live.gateway(), live.replicas("ready")

    return serve


def answers(gateway, number, text="hello"):
    with ThreadPoolExecutor(8) as pool:
        replies = pool.map(lambda at: post(gateway, talk(f"{text} {at}")), range(number))
    return Counter(status for status, _ in replies)


def test_a_replica_that_fails_at_once_costs_no_request_and_is_ejected_and_then_ended(live, served, tmp_path):
    gateway, [bad, *good] = served(4)
    (tmp_path / str(bad["pid"])).write_text("fail")
    assert answers(gateway, 200) == {200: 200}
    gateway.until("replica_ejected", bad["id"])
    [failed] = eventually(lambda: live.replicas("failed"))
    assert failed["id"] == bad["id"] and "llmgw's own: /v1/chat/completions answers 500" in failed["message"]
    assert 180 <= sum(len(from_clients(replica)) for replica in good) <= 205


def test_requests_that_fail_everywhere_eject_and_restart_nothing(served):
    gateway, replicas = served(2)
    assert answers(gateway, 30, "fail") == {500: 30}
    assert post(gateway, talk("fail"))[1]["error"] | {"type": ""} == {
        "message": "it failed",
        "code": "engine_error",
        "param": None,
        "type": "",
    }
    assert not gateway.events("replica_ejected") and all(running(replica["pid"]) for replica in replicas)


def test_the_last_replica_keeps_getting_requests_however_it_fails(served, tmp_path):
    gateway, [only] = served(1)
    (tmp_path / str(only["pid"])).write_text("fail")
    assert answers(gateway, 20) == {500: 20}
    (tmp_path / str(only["pid"])).unlink()
    assert answers(gateway, 5) == {200: 5}


def test_requests_on_a_replica_that_answers_nothing_are_served_elsewhere_and_it_is_ended(live, served, tmp_path):
    gateway, [bad, _] = served(2)
    (tmp_path / str(bad["pid"])).write_text("hang")
    assert answers(gateway, 20) == {200: 20}
    gateway.until("replica_ejected", "has sent nothing")
    [failed] = eventually(lambda: live.replicas("failed"))
    assert failed["id"] == bad["id"] and "the engine hung" in failed["message"]


def transcribe(gateway):
    with wave.open(sound := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, 16000, 0, "NONE", ""))
        writer.writeframes(bytes(64000))
    return client(gateway).audio.transcriptions.create(model="m", file=("a.wav", sound.getvalue()), timeout=30)


@pytest.mark.parametrize("fault", ["hang", "fail"])
@pytest.mark.parametrize(
    "path, tried_on",
    [
        ("/v1/messages", "/v1/messages"),
        pytest.param("/v1/messages/count_tokens", "/v1/chat/completions", marks=pytest.mark.long),
        pytest.param("/v1/audio/transcriptions", "/v1/audio/transcriptions", marks=pytest.mark.long),
    ],
)
def test_a_bad_replica_is_ended_whichever_route_its_clients_use(live, tmp_path, fault, path, tried_on):
    hears = "audio" in path
    live.policy(hung_after="3s")
    live.node().model(replicas=2, engine="vllm", source=str(tmp_path), env={"STANDIN_FAULTS": str(tmp_path)})
    if hears:
        live.profile("m")["env"]["STANDIN_SERVES"], live.models["m"]["kind"] = path, "transcription"
    live.apply()
    gateway, [bad, good] = live.gateway(), live.replicas("ready")
    (tmp_path / str(bad["pid"])).write_text(fault)

    def is_served(at):
        return transcribe(gateway).text if hears else post(gateway, talk(f"hi {at}"), path, timeout=30)[0] == 200

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(is_served, range(40)))
    [failed] = eventually(lambda: live.replicas("failed"))
    assert failed["id"] == bad["id"] and f"{tried_on} " in failed["message"] and running(good["pid"])


def test_a_silent_replica_that_has_no_small_request_is_ejected_and_left_running(live, tmp_path):
    live.policy(hung_after="2s")
    live.node().model(replicas=2, env={"STANDIN_FAULTS": str(tmp_path)}).models["m"]["kind"] = "other"
    live.apply()
    gateway, [bad, good] = live.gateway(), live.replicas("ready")
    (tmp_path / str(bad["pid"])).write_text("hang")

    def answerer(at):
        with suppress(TimeoutError):
            return post(gateway, talk(f"hi {at}"), "/tokenize", timeout=1)[1]["id"]

    with ThreadPoolExecutor(8) as pool:
        eventually(lambda: None in set(pool.map(answerer, range(8))) and gateway.events("replica_ejected"))
        assert set(pool.map(answerer, range(40))) == {str(good["pid"])} and running(bad["pid"])


def test_an_only_replica_that_answers_nothing_is_ended_once_its_clients_have_left(live, served, tmp_path):
    gateway, [only] = served(1)
    (tmp_path / str(only["pid"])).write_text("hang")
    with pytest.raises(openai.APITimeoutError):
        client(gateway).chat.completions.create(**talk("hello"), timeout=0.5)
    assert "the engine hung" in eventually(lambda: live.replicas("failed"))[0]["message"]


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_long_request_that_fills_the_only_slot_restarts_nothing(served, tmp_path, replicas):
    gateway, engines = served(replicas, STANDIN_SLOTS="1")
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(post, gateway, talk("wait"))
        with pytest.raises(TimeoutError):
            reply.result(timeout=10)
        (tmp_path / "resume").touch()
    assert reply.result()[0] == 200 and all(running(engine["pid"]) for engine in engines)


def test_a_request_that_crashes_engines_takes_down_three_even_with_a_client_that_retries(live, served):
    gateway, replicas = served(8)
    assert answers(gateway, 32) == {200: 32}  # so that the gateway has idle connections to all of them
    with pytest.raises(openai.InternalServerError, match="no replica of m answered"):
        client(gateway).with_options(max_retries=2).chat.completions.create(**talk("crash"))
    assert sum(not running(replica["pid"]) for replica in replicas) == 3
