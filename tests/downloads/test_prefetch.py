import signal

from tests.standins.hub import Hub
from tests.support.offline import A100
from tests.support.tools import eventually

WEIGHTS = b"GGUF" + bytes(1_000_000)


def test_it_warms_the_nodes_that_could_run_a_model_and_starts_nothing(live, hub, driver):
    for name in "big", "other":
        hub.publish(f"org/{name}", {"w.gguf": WEIGHTS})
    live.cluster["download_env"] = hub.env
    live.node("a", **driver.gpus(A100)).node("b").model("other", source="hf://org/other", replicas=0)
    live.model("big", source="hf://org/big", gpu={})
    assert live.json("prefetch", "big")["prefetched"] == [{"node": "a", "model": "big", "profile": "p", "error": None}]
    assert live.seen("a")["weights"] == ["hf://org/big"] and not live.seen("b").get("weights") and not live.replicas()
    hub.requests.clear()
    assert "fetch" not in live.apply().stdout and not hub.requests


def test_it_works_beside_a_controller_for_a_model_that_is_not_merged_yet(live, hub):
    hub.publish("org/next", {"w.gguf": WEIGHTS})
    live.node(download_env=hub.env, weights={"fetch": "controller"}).model().push()
    live.controller()
    eventually(lambda: live.replicas("ready"))
    replica, live.source = live.ready(), None
    assert "Nothing was started" in live.model("next", source="hf://org/next").run("prefetch").stdout
    assert live.seen()["weights"] == ["hf://org/next"] and live.replicas() == [replica]


def test_one_failure_costs_only_itself_and_is_named(live, hub):
    hub.publish("org/tiny", {"w.gguf": WEIGHTS})
    live.node(download_env=hub.env).node("down", python="/no/python")
    live.model("absent", source="hf://org/absent").model(source="hf://org/tiny").model("large", gpu={})
    errors = {row["model"]: row["error"] for row in live.json("prefetch", "absent", "m", "large", code=1)["prefetched"]}
    assert errors["m"] is None and "answers 404" in errors["absent"] and "could run it" in errors["large"]
    assert "unreachable" in errors[None]
    assert "did you mean" in live.run("prefetch", "absnet", code=1).stderr


def test_it_says_when_the_budget_cannot_hold_all(live, hub):
    live.node(download_env=hub.env, weights={"budget_gb": 0.0015})
    for name in "one", "two":
        hub.publish(f"org/{name}", {"w.gguf": WEIGHTS})
        live.model(name, source=f"hf://org/{name}")
    assert "raise weights.budget_gb" in live.run("prefetch", code=1).stdout
    assert live.seen()["weights"] == ["hf://org/two"]


def test_ctrl_c_stops_it_and_the_next_resumes_by_its_own_settings(live, hub):
    hub.publish("org/tiny", {"w.gguf": WEIGHTS})
    hub.flowing.clear()
    prefetch = live.node(download_env=hub.env).model(source="hf://org/tiny").spawn("prefetch")
    eventually(hub.downloads)
    prefetch.send_signal(signal.SIGINT)
    assert prefetch.wait(30) == 1
    with Hub() as mirror:
        mirror.repos, live.declared("a")["download_env"] = hub.repos, mirror.env
        live.run("prefetch")
    assert mirror.sent == len(WEIGHTS) and len(live.records()) == 1  # the log of the first


def test_two_at_once_are_each_fetched_for_by_their_own_config(live, hub):
    hub.publish("org/slow", {"w.gguf": WEIGHTS})
    hub.flowing.clear()
    live.node(download_env=hub.env, weights={"fetch": "controller"})
    first = live.model(source="hf://org/slow").spawn("prefetch")
    eventually(hub.downloads)
    with Hub() as mirror:
        mirror.publish("org/fast", {"w.gguf": WEIGHTS})
        live.declared("a")["download_env"] = mirror.env | {"NO_PROXY": "*"}
        live.model(source="hf://org/fast").run("prefetch")
    hub.flowing.set()
    assert first.wait(60) == 0 and live.seen()["weights"] == ["hf://org/fast", "hf://org/slow"]
