"""Outside servers behind the gateway, and who answers when a model cannot."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from llmgw.model.gateway import key_hash
from tests.standins.upstream import Proxy, Upstream
from tests.support.client import client, http, metric, post, streams, talk
from tests.support.tools import eventually

THEIR_KEY = "sk-the-sites-own-key"


@pytest.fixture
def outside(monkeypatch):
    monkeypatch.setenv("THEIR_KEY", THEIR_KEY)
    for name in "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY":
        monkeypatch.delenv(name, raising=False), monkeypatch.delenv(name.lower(), raising=False)
    with Upstream() as server:
        yield server


def hosted(live, url, name="hosted", **settings):
    upstream = {"url": f"{url}/openai/v1/", "model": "their-name", "api_key": {"env": "THEIR_KEY"}}
    live.models[name] = {"name": name, "upstream": upstream, **settings}
    return live


def served_by(gateway, body, **options):
    with http(gateway, body=body, **options) as response:
        return response.headers["X-Llmgw-Served-By"] or json.load(response)["error"]["code"]


def test_an_upstream_gets_the_body_and_its_own_key_and_nothing_else(live, outside):
    live.cluster["gateway"]["keys"] = [{"name": "ci", "hash": key_hash("the-clients-key"), "operator": True}]
    gateway = hosted(live.node(), outside.url, aliases=["gpt"]).gateway()
    api = client(gateway, "the-clients-key")
    assert [model.id for model in api.models.list()] == ["gpt", "hosted"]
    answer = api.chat.completions.create(**talk("hello", "gpt"), seed=1, extra_headers={"Cookie": "a=the-clients-key"})
    assert (answer.model, answer.choices[0].message.content) == ("hosted", "from outside")
    assert [chunk.model for chunk in api.chat.completions.create(**talk("hello", "hosted"), stream=True)] == ["hosted"]
    first, second = outside.seen
    assert (first["path"], first["body"]) == ("/openai/v1/chat/completions", talk("hello", "their-name", seed=1))
    assert first["headers"]["Authorization"] == f"Bearer {THEIR_KEY}" and "Cookie" not in second["headers"]
    assert "the-clients-key" not in json.dumps(outside.seen)
    assert metric(gateway, "upstream_requests_total", upstream="hosted", key="ci", outcome="answered") == 2
    assert metric(gateway, "tokens_total", model="hosted", kind="prompt") == 10
    assert "is an upstream" in live.run("restart", "gpt", code=1).stderr
    assert f"their-name at {outside.url}" in live.run("status").stdout


def test_an_upstreams_failures_are_named_and_its_key_follows_no_redirect_and_reaches_no_client_or_log(live, outside):
    hosted(live.node(), outside.url), hosted(live, "http://127.0.0.1:1", "down")
    hosted(live, outside.url, "keyless").models["keyless"]["upstream"]["api_key"] = {"file": "/no/such/key"}
    gateway = live.gateway()
    assert "/no/such/key" in gateway.until("upstream_failed", "keyless")["message"]
    with Upstream() as other:
        outside.elsewhere = f"{other.url}/v1/chat/completions"
        answers = [
            post(gateway, talk(status, "hosted")) for status in ("307", "400", "401", "404", "429", "500", "login")
        ]
        assert not other.seen
    answers += [post(gateway, talk("hello", name)) for name in ("down", "keyless")]
    failed, codes = (502, "upstream_failed"), [(status, body["error"]["code"]) for status, body in answers]
    own = [(400, "engine_error"), failed, failed, (429, "upstream_busy")]
    assert codes == [failed, *own, failed, failed, failed, failed]
    assert answers[1][1]["error"]["message"] == "no luck with [secret]"
    assert "stream_broken" in http(gateway, body=talk("break", "hosted", stream=True)).read().decode()
    assert THEIR_KEY not in json.dumps(answers) + gateway.log.read_text() + json.dumps(live.plan())


def test_tls_is_verified_and_a_proxy_is_honoured(live, outside, tmp_path):
    with Upstream(tls_in=tmp_path) as secure, Proxy() as proxy:
        hosted(live.node(), secure.url)
        assert "certificate is not trusted" in post(live.gateway(), talk("hello", "hosted"))[1]["error"]["message"]
        assert not secure.seen
        env = {"SSL_CERT_FILE": str(secure.certificate), "HTTPS_PROXY": proxy.url}
        assert post(live.gateway(env=env), talk("hello", "hosted"))[0] == 200
        assert post(live.gateway(env=env | {"NO_PROXY": "127.0.0.1"}), talk("hello", "hosted"))[0] == 200
        assert len(proxy.seen) == 1 and THEIR_KEY not in json.dumps(proxy.seen)


def test_fallbacks_are_asked_in_turn_and_only_for_api_keys_that_may_use_them(live, outside):
    allowed = {"all": None, "inside": ["m", "small"], "skips": ["m", "hosted"], "only-m": ["m"]}
    keys = [
        {"name": name, "hash": key_hash(name), **({"models": models} if models else {})}
        for name, models in allowed.items()
    ]
    live.cluster["gateway"]["keys"] = keys
    hosted(live.node(), outside.url), hosted(live, "http://127.0.0.1:1", "down")
    live.model(gpu={}).model("small").model("alone", gpu={}).model("big", gpu={})
    live.models["m"]["fallback"], live.models["big"]["fallback"] = ["down", "big", "small"], ["hosted"]
    live.apply(code=None)
    gateway = live.gateway()
    answerers = {key: served_by(gateway, talk("hello"), key=key) for key in allowed}
    assert answerers == {
        "all": "hosted",
        "inside": "small",
        "skips": "model_unavailable",
        "only-m": "model_unavailable",
    }
    assert served_by(gateway, talk("hello", "alone"), key="all") == "model_unavailable" and len(outside.seen) == 1
    assert served_by(gateway, talk("hello"), key="all", path="/v1/audio/speech") == "not_supported"
    assert served_by(gateway, talk("400"), key="all") == "engine_error"  # that is the upstream's answer
    outside.status = 503
    assert served_by(gateway, talk("hello"), key="all") == "small"
    message = post(gateway, talk("hello", "big"), key="all")[1]["error"]["message"]
    assert message.startswith("big has no replica") and message.endswith("hosted failed: it answers 503")
    assert [metric(gateway, "fallbacks_total", model="m", served_by=name) for name in ("hosted", "small")] == [1, 2]
    assert live.json("status")["fallbacks"]["big"] == ["hosted"]


def test_a_sleeping_model_whose_start_fails_falls_back_without_waiting_for_its_retries(live, outside):
    live.policy(max_backoff="1h", park_after=100)
    live.node().model(env={"STANDIN_EXITS": "1"}, replicas={"min": 0, "max": 1}).models["m"]["fallback"] = ["hosted"]
    hosted(live, outside.url).controller().until("applied")
    assert served_by(live.gateway(), talk("hello")) == "hosted"


def test_a_full_queue_and_a_parked_model_fall_back_and_a_sleeping_model_is_woken(live, outside, tmp_path):
    live.cluster["gateway"] |= {"max_per_replica": 1, "max_queue": 1}
    live.policy(park_after=1)
    asleep = {"replicas": {"min": 0, "max": 1}}
    live.node().model(env={"STANDIN_RESUME": str(tmp_path / "resume")}, **asleep)
    live.model("broken", env={"STANDIN_EXITS": "1"}, **asleep)
    live.models["m"]["fallback"] = live.models["broken"]["fallback"] = ["hosted"]
    hosted(live, outside.url).push()
    controller, gateway = live.controller(), live.gateway()
    assert served_by(gateway, talk("hello")) == "m" and served_by(gateway, talk("fail")) == "engine_error"
    assert not outside.seen
    with ThreadPoolExecutor() as pool:
        waiting = [pool.submit(served_by, gateway, talk("wait")) for _ in range(2)]
        eventually(lambda: metric(gateway, "queued", model="m"))
        assert served_by(gateway, talk("hello")) == "hosted"
        (tmp_path / "resume").touch()
        assert [each.result() for each in waiting] == ["m", "m"]
    assert served_by(gateway, talk("hello", "broken")) == "hosted"
    controller.until("model_parked")
    del live.models["broken"]["fallback"]
    live.run("pause")
    live.push()
    eventually(lambda: served_by(gateway, talk("hello", "broken")) == "model_parked")


def test_requests_move_to_an_upstream_and_back_while_slurm_has_the_node_and_none_fails(slurm, outside):
    slurm.policy(drain_grace="1s")
    slurm.head().machine("a").model(env={"STANDIN_LOADS": "1"}).models["m"]["fallback"] = ["hosted"]
    with (desk := slurm.desk).submit(Upstream).result() as outside:
        hosted(slurm, outside.url).push()
        slurm.apply()
        controller, gateway, done = slurm.controller(), slurm.gateway(), threading.Event()
        load = desk.submit(streams, gateway, talk("pause " * 20), 4, lambda _: not done.is_set())

        def until_served_by(name):
            eventually(lambda: desk.submit(served_by, gateway, talk("hello")).result() == name, 60)

        try:
            until_served_by("m")
            assert not outside.seen
            slurm.slurm["lent"], job = ["a"], slurm.submit("night")
            slurm.push("Lend a")
            eventually(lambda: slurm.began("night"), 60)
            until_served_by("hosted")
            assert slurm.json("status")["health"]["level"] == "degraded"
            slurm.slurm["lent"] = []
            controller.until("applied", slurm.push("Take a back"))
            slurm.finish("night", job)
            until_served_by("m")
            sent = desk.submit(metric, gateway, "tokens_total", model="m").result()
            eventually(lambda: desk.submit(metric, gateway, "tokens_total", model="m").result() > sent + 100)
        finally:
            done.set()
        outcomes = load.result()
    print(outcomes)
    assert all(isinstance(answerer, int) for answerer in outcomes) and len(outcomes) == 3 and outcomes[0]
