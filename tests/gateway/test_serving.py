"""Requests through the gateway and a real sshd, to stand-in engines."""

import json
import signal
import socket
import ssl
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.client import client, http, metric, post, talk
from tests.support.live import ask, from_clients, kill
from tests.support.tools import descendants, eventually, program, running


@pytest.fixture
def served(live, sshd):
    live.node(via=sshd).model(env={"STANDIN_RESUME": str(live.root / "resume")}).models["m"]["aliases"] = ["org/m"]
    live.apply()
    return live.gateway()


def test_an_answer_comes_by_name_or_alias_and_is_counted(live, served):
    assert [model.id for model in client(served).models.list()] == ["m", "org/m"]
    big = "x" * 5_000_000  # larger than every buffer and SSH window on its way, in both directions
    for name, text in ("m", "hello"), ("org/m", big), ("m", "again"):
        assert client(served, "secret").chat.completions.create(**talk(text, name)).choices[0].message.content == text
    seen = from_clients(live.ready())
    assert [request["model"] for request in seen] == ["m"] * 3 and "secret" not in str(seen)
    assert (metric(served, "requests_total", model="m"), metric(served, "tokens_total", kind="prompt")) == (3, 9)
    assert "hello" not in served.log.read_text()


def test_errors_have_openais_shape_and_the_right_status(live, sshd):
    live.node(via=sshd).model().model("big", gpu={}).model("off", 0).cluster["gateway"]["max_body_mib"] = 1
    live.apply()
    gateway = live.gateway()
    for body, path, status, message in [
        (talk("hi", "bog"), "/v1/chat/completions", 404, 'did you mean "big"'),
        (talk("hi", "m:tone"), "/v1/chat/completions", 404, "no model named"),
        (talk("hi", "big"), "/v1/chat/completions", 503, "needs 1 whole GPU: 1 node has no GPU"),
        (talk("hi", "off"), "/v1/chat/completions", 503, "asks for none"),
        (talk("refuse"), "/v1/chat/completions", 400, "too long"),
        (talk("x" * 2**20), "/v1/chat/completions", 413, "limit of 1 MiB"),
        (b'{"model": "m", ', "/v1/chat/completions", 400, "must be a JSON object"),
        (b'{"model": "m", "x": ' + b"[" * 500_000, "/v1/chat/completions", 400, "must be a JSON object"),
        ({"model": 7}, "/v1/completions", 400, "must be a JSON object"),
        ({"model": "m", "input": "x"}, "/v1/embeddings", 400, "does not serve this request"),
        ({"model": "m"}, "/v1/images/generations", 400, "is served at /v1/chat/completions"),
        ({"model": "m"}, "/v1/load_lora_adapter", 404, "there is no route"),
        (None, "/v1/chat/completions", 405, "takes POST"),
    ]:
        found, answer = post(gateway, body, path)
        assert (found, set(answer["error"])) == (status, {"message", "type", "param", "code"}), answer
        assert message in answer["error"]["message"]
    error = post(gateway, talk("refuse"))[1]["error"]
    assert (error["code"], error["type"], error["param"]) == ("engine_error", "BadRequestError", "top_p")


def test_each_event_is_flushed_as_it_comes(live, served):
    with http(served, body=talk("first wait last", stream=True)) as response:
        assert response.headers["X-Accel-Buffering"] == "no" and b"first" in response.readline()
        (live.root / "resume").touch()
        assert response.read().endswith(b"data: [DONE]\n\n")
    assert eventually(lambda: metric(served, "tokens_total", kind="completion")) == 3
    assert metric(served, "first_token_seconds_count") == 1


@pytest.mark.parametrize("how", ["break", "wait"], ids=["a clean end of file", "a killed engine"])
def test_a_stream_that_breaks_ends_with_an_error(live, served, how):
    stream = client(served).chat.completions.create(**talk(f"first {how} last"), stream=True)
    assert next(stream).choices[0].delta.content == "first "
    if how == "wait":
        kill(live.ready()["pid"])
    with pytest.raises(openai.APIError, match="broke off its answer"):
        list(stream)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_is_no_longer_generated_for(live, served, stream):
    body = json.dumps(talk("wait", stream=stream))
    with socket.create_connection(("127.0.0.1", int(served.url.rpartition(":")[2]))) as leaver:
        leaver.sendall(
            f"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        replica = live.ready()
        eventually(lambda: from_clients(replica))
    eventually(lambda: ask(replica)["counts"].get("abandoned"))
    assert metric(served, "in_flight") == 0


def test_a_reader_that_stalls_holds_its_engine_back_and_no_other_request(live, served):
    replica = live.ready()

    def stalled():
        before = ask(replica)["counts"].get("flooded")
        time.sleep(0.5)
        return before and before == ask(replica)["counts"]["flooded"]

    with http(served, body=talk("flood", stream=True)) as response:
        sent = eventually(stalled) and ask(replica)["counts"]["flooded"]
        assert post(served, talk("hello"))[0] == 200
        response.read(sent + 1_000_000)


def test_a_request_that_fails_before_its_first_byte_goes_to_another_replica(live, sshd):
    live.node("a", via=sshd, env={"STANDIN_HANGS_UP_ON": "talk"}).node("b").model(replicas=2).apply()
    gateway = live.gateway()
    assert {post(gateway, talk(f"talk {number}"))[0] for number in range(20)} == {200}
    assert all(map(from_clients, live.replicas()))
    kill(next(replica["pid"] for replica in live.replicas() if replica["node"] == "b"))
    status, answer = post(gateway, talk("talk again"))
    assert status == 502 and "no replica of m answered" in answer["error"]["message"]


def test_a_conversation_stays_on_its_replica_through_any_gateway_unless_that_is_overloaded(live):
    live.node().model(replicas=3, env={"STANDIN_RESUME": str(live.root / "resume")}).apply()
    gateways, chosen = [live.gateway(), gateway := live.gateway()], set()
    for number in range(20):
        messages, engines = [{"role": "system", "content": "Be {brief}."}], set()
        for turn in range(3):
            messages.append({"role": "user", "content": f"talk {number} turn {turn}"})
            engines.add(post(gateways[turn % 2], {"model": "m", "messages": messages})[1]["id"])
            messages.append({"content": "So.", "role": "assistant"})
        assert len(engines) == 1
        chosen |= engines
    assert len(chosen) > 1
    with ThreadPoolExecutor(12) as pool:
        answers = [pool.submit(post, gateway, talk("wait")) for _ in range(12)]
        eventually(lambda: metric(gateway, "in_flight") == 12)
        (live.root / "resume").touch()
        engines = [answer.result()[1]["id"] for answer in answers]
    assert max(map(engines.count, engines)) <= 5


def test_a_full_queue_answers_429_with_retry_after(live):
    live.cluster["gateway"] |= {"max_per_replica": 1, "max_queue": 2}
    live.node().model(env={"STANDIN_RESUME": str(live.root / "resume")}).apply()
    gateway = live.gateway()
    with ThreadPoolExecutor(3) as pool:
        answers = [pool.submit(post, gateway, talk("wait")) for _ in range(3)]
        eventually(lambda: metric(gateway, "queued") == 2)
        refused = http(gateway, body=talk("hello"))
        (live.root / "resume").touch()
        assert [answer.result()[0] for answer in answers] == [200] * 3
    assert (refused.status, refused.headers["Retry-After"]) == (429, "1")


def test_the_tunnel_needs_only_a_login_and_direct_connections_carry_a_key(live, sshd):
    sshd.restart("AllowTcpForwarding no", "MaxSessions 1")
    live.node(via=sshd).model().apply()
    gateway = live.gateway()
    assert post(gateway, talk("hello"))[0] == 200
    live.cluster["gateway"]["direct"] = True
    live.apply()
    assert post(gateway, talk("hello"))[0] == 200 and live.run("chat", "m", "hi").stdout == "hi \n"
    own = ask(live.ready())
    assert "0.0.0.0" in own["argv"] and own["env"]["LLAMA_API_KEY"] not in str(own["argv"]) + live.run("observe").stdout


def test_a_stop_waits_for_a_gateway_that_has_not_withdrawn_the_route(live, served):
    replica = live.ready()
    eventually(lambda: "@llmgw:route:" in open("/proc/net/unix").read())  # noqa: SIM115
    served.process.send_signal(signal.SIGSTOP)
    stopping = live.spawn("destroy", "--auto-approve")
    eventually(lambda: "withdraw its route" in str(live.replicas()))
    assert running(replica["pid"])
    served.process.send_signal(signal.SIGCONT)
    assert stopping.wait(60) == 0


def test_it_serves_tls(live, tmp_path):
    files = {"certificate": str(tmp_path / "crt"), "key": str(tmp_path / "key")}
    args = [
        "req",
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
        "-subj",
        "/CN=test",
        "-addext",
        "subjectAltName=IP:127.0.0.1",
    ]
    live.node().cluster["gateway"]["tls"] = files
    assert "gateway.tls cannot use" in live.run("gateway", code=1).stderr
    subprocess.run([program("openssl"), *args, "-out", files["certificate"], "-keyout", files["key"]], check=True)
    context = ssl.create_default_context(cafile=files["certificate"])
    assert urllib.request.urlopen(f"{live.gateway().url}/healthz", context=context).url.startswith("https://")


SLOW_TO_EXIT = """
import os, time
from llmgw.cli.main import main
exit_now = os._exit
os._exit = lambda code: (time.sleep(1.5), exit_now(code))
os._exit(main())
"""


@pytest.mark.parametrize("how", ["it is stopped", "it cannot start"])
def test_a_gateway_that_is_slow_to_exit_reports_no_failure_of_its_threads(live, how):
    live.node().command = [sys.executable, "-c", SLOW_TO_EXIT]
    if how == "it is stopped":
        (gateway := live.gateway()).stop()
        assert "failed" not in gateway.log.read_text()
    else:
        live.cluster["gateway"]["tls"] = {"certificate": "/no/crt", "key": "/no/key"}
        [line] = live.run("gateway", code=1).stderr.splitlines()
        assert line.startswith("error: gateway.tls cannot use /no/crt")


def test_run_keeps_a_gateway_beside_it_that_ends_with_it(live):
    live.node().model().push()
    loop = live.controller(gateway=True)

    def child():
        return next(
            pid for pid in descendants(loop.process.pid) if b"--attached" in open(f"/proc/{pid}/cmdline", "rb").read()
        )

    loop.until("gateway_listening")
    kill(child())
    loop.url = loop.until("gateway_listening", number=2)["url"]
    assert post(loop, talk("hello"))[0] == 200
    second = child()
    loop.process.kill()
    eventually(lambda: not running(second))


def test_a_separate_gateway_keeps_serving_while_the_controller_restarts_and_lets_a_stream_end_on_sigterm(live, served):
    with http(served, body=talk("first wait last", stream=True)) as response:
        loop = live.controller()
        loop.until("applied")
        loop.stop()
        assert post(served, talk("hello"))[0] == 200
        served.process.terminate()
        time.sleep(0.3)
        (live.root / "resume").touch()
        assert response.read().endswith(b"data: [DONE]\n\n")
    assert served.process.wait(30) == 0
