import json

import pytest

from tests.standins.proxy import Proxy
from tests.support.live import ask

HUB = {"HF_ENDPOINT": "http://hub.example.org"}


@pytest.fixture
def site_proxy(hub):
    hub.publish("org/tiny", {"w.gguf": b"GGUF"})
    with Proxy({"hub.example.org": hub.url}, "me:pa55word") as server:
        yield server


def test_it_reaches_downloads_and_no_engine_plan_or_record(live, hub, site_proxy):
    hub.token, env = "hf_gated", {"PROXY": site_proxy.url, "TOKEN": "hf_gated"}
    live.node(env={"http_proxy": "http://old.example.org"}).model(source="hf://org/tiny")
    live.cluster["download_env"] = HUB | {"HTTP_PROXY": {"env": "PROXY"}, "HF_TOKEN": {"env": "TOKEN"}, "PATH": "/none"}
    assert "HTTP_PROXY is to come from the variable PROXY" in live.apply(code=1, env={"TOKEN": "x"}).stderr
    assert "it reaches the 1 source" in live.run("doctor", code=None, env=env).stdout
    shown = live.apply(env=env).stdout
    engine = ask(live.ready())["env"]
    assert not [name for name in engine if name.endswith(("HTTP_PROXY", "HF_TOKEN", "HF_ENDPOINT"))]
    assert engine["PATH"] != "/none" and engine["http_proxy"] == "http://old.example.org"
    stored = b"".join(path.read_bytes() for path in live.root.glob("node-a/machines/**/*") if path.is_file())
    assert "pa55word" not in shown + stored.decode(errors="replace")


def test_a_change_restarts_nothing_and_the_plan_hides_the_value(live):
    live.node().model().apply()
    live.cluster |= {"download_env": {"HTTPS_PROXY": "http://me:pa55word@proxy.example.org"}, "engines_budget_gb": 60}
    live.cluster["weights"] = {"peers": True, "fetch": "controller"}
    plan = live.plan()
    assert not plan["steps"] and "download_env.HTTPS_PROXY" in json.dumps(plan) and "pa55word" not in json.dumps(plan)


def test_a_profiles_own_variable_wins(live, hub):
    hub.publish("org/tiny", {"w.gguf": b"GGUF"})
    live.node(download_env={"HF_ENDPOINT": "http://127.0.0.1:1"}).model(source="hf://org/tiny", env=hub.env).apply()
    assert live.seen()["weights"] == ["hf://org/tiny"]


@pytest.mark.parametrize("fetch", ["node", "controller"])
def test_a_running_replica_gets_a_new_adapter_by_the_new_settings(live, hub, site_proxy, fetch):
    for name in "one", "two":
        hub.publish(f"org/{name}", {"adapter_config.json": b'{"r": 8}', "adapter_model.safetensors": b"x"})
    live.node(download_env=hub.env).model(engine="vllm")
    live.models["m"]["adapters"] = [{"name": "one", "source": "hf://org/one"}]
    live.apply()
    pid, hub.token = live.ready()["pid"], "hf_gated"
    live.declared("a")["download_env"] = HUB | site_proxy.env | {"HF_TOKEN": {"env": "TOKEN"}}
    live.declared("a")["weights"] = {"fetch": fetch}
    live.models["m"]["adapters"].append({"name": "two", "source": "hf://org/two"})
    live.apply(env={"TOKEN": hub.token})
    assert live.ready()["pid"] == pid and live.ready()["adapters"].keys() == {"one", "two"}
