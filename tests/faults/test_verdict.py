"""`status`, the page, the metrics and the notifications give one verdict, and it is true."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

from llmgw.control.loop.metrics import STALE_AFTER
from llmgw.control.loop.monitor import Monitor
from tests.loop.test_loop import http
from tests.support.client import post, talk
from tests.support.faults import agent_of
from tests.support.live import kill
from tests.support.tools import PYTHON, eventually


def shown_everywhere(live, controller, level, in_sync):
    def verdicts():
        metrics = http(f"{controller.url}/metrics")[1]
        page = json.loads(http(controller.until("gateway_listening")["url"] + "/fleet.json")[1])
        yield f'llmgw_health{{level="{level}"}} 1.0' in metrics and f"llmgw_in_sync {in_sync:.1f}" in metrics
        yield (page["health"]["level"], page["in_sync"]) == (level, in_sync)
        yield ((status := live.json("status"))["health"]["level"], status["in_sync"]) == (level, in_sync)

    eventually(lambda: all(verdicts()), 60)
    assert f"Health: {level} (" in live.run("status").stdout


def test_with_every_node_gone_nothing_is_green_and_the_return_is_notified_too(live, chat):
    python = live.root / "python"
    python.symlink_to(Path(PYTHON).resolve())
    live.node("a", python=str(python)).model().push()
    controller = live.controller(gateway=True, env=chat.env)
    shown_everywhere(live, controller, "healthy", True)
    python.rename(live.root / "gone")
    while agent := agent_of(controller.process.pid, live, "a"):
        kill(agent)
    shown_everywhere(live, controller, "unknown", False)
    assert 'llmgw_replicas_ready{model="m"} 0.0' in http(f"{controller.url}/metrics")[1]
    (live.root / "gone").rename(python)
    shown_everywhere(live, controller, "healthy", True)
    eventually(lambda: chat.posted == ["fleet_unreachable", "cleared fleet_unreachable"])


def test_a_paused_controller_still_sees_a_model_go_down_and_come_back(live, chat):
    live.node().model().push()
    controller = live.controller(gateway=True, env=chat.env)
    controller.until("applied")
    live.run("pause")
    shown_everywhere(live, controller, "degraded", True)
    kill(live.ready()["pid"])
    shown_everywhere(live, controller, "down", False)
    live.run("resume")
    shown_everywhere(live, controller, "healthy", True)
    eventually(lambda: chat.posted == ["model_short m", "cleared model_short m"])


def test_a_standby_shows_the_verdict_and_leaves_notifying_to_the_leader(live, chat):
    live.node().model().push()
    live.controller(state_dir="first", env=chat.env).until("applied")
    standby = live.controller(gateway=True, state_dir="second", env=chat.env)
    standby.until("role", "standby")
    live.model("huge", gpu={"min_memory_gb": 200}).push()
    shown_everywhere(live, standby, "down", False)
    del live.models["huge"]
    live.push()
    shown_everywhere(live, standby, "healthy", True)
    eventually(lambda: chat.posted == ["model_short huge", "cleared model_short huge"])


def test_a_model_whose_only_replica_fails_every_request_is_down_until_it_serves_one(live, chat, tmp_path):
    live.node().model(env={"STANDIN_FAULTS": str(tmp_path)}).push()
    controller = live.controller(gateway=True, env=chat.env)
    controller.until("applied")
    gateway, pid = SimpleNamespace(url=controller.until("gateway_listening")["url"]), live.ready()["pid"]
    assert {post(gateway, talk("fail"))[0] for _ in range(5)} == {500}  # these are the client's own fault
    shown_everywhere(live, controller, "healthy", True)
    (tmp_path / str(pid)).write_text("fail")
    assert {post(gateway, talk("hello"))[0] for _ in range(5)} == {500}
    shown_everywhere(live, controller, "down", False)
    (tmp_path / str(pid)).unlink()
    assert post(gateway, talk("hello"))[0] == 200
    shown_everywhere(live, controller, "healthy", True)
    eventually(lambda: chat.posted == ["model_failing m", "cleared model_failing m"])


def test_an_only_replica_that_is_silent_for_a_patient_client_is_not_green(live, tmp_path):
    live.policy(hung_after="3s")
    live.node().model(env={"STANDIN_FAULTS": str(tmp_path)}).push()
    controller = live.controller(gateway=True)
    controller.until("applied")
    gateway, fault = SimpleNamespace(url=controller.until("gateway_listening")["url"]), str(live.ready()["pid"])
    (tmp_path / fault).write_text("hang")
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(post, gateway, talk("hello"))
        try:
            shown_everywhere(live, controller, "degraded", False)
            assert conditions(live) == {"model_silent": "degraded"}
        finally:
            (tmp_path / fault).unlink()
    assert reply.result()[0] == 200
    shown_everywhere(live, controller, "healthy", True)


def conditions(live):
    return {condition["code"]: condition["level"] for condition in live.json("status")["health"]["conditions"]}


def test_a_rejected_commit_is_no_failed_fetch_and_is_cleared_by_a_restarted_controller(live, chat):
    live.node().model().push()
    controller = live.controller(env=chat.env)
    controller.until("applied")
    live.files["catalog/bad.yaml"] = "{"
    bad = live.push()
    eventually(lambda: chat.posted)
    assert conditions(live) == {"commit_rejected": "degraded"}
    controller.stop()
    assert conditions(live) == {"commit_rejected": "degraded"}
    del live.files["catalog/bad.yaml"]
    live.push()
    live.controller(env=chat.env)
    eventually(lambda: chat.posted == [f"commit_rejected {bad}", f"cleared commit_rejected {bad}"])


def test_steps_that_nobody_takes_and_a_node_that_left_with_its_replica_need_attention(live):
    live.node("a").node("b").model(replicas=2).apply()
    assert conditions(live) == {}
    live.model(replicas=1)
    assert conditions(live)["steps_pending"] == "degraded"
    live.cluster["nodes"].pop()
    assert conditions(live)["node_removed"] == "degraded"


def test_the_verdict_of_a_controller_that_is_stuck_turns_unknown(site, monkeypatch):
    now, monitor = [0.0], Monitor(None)
    monkeypatch.setattr("time.monotonic", lambda: now[0])
    site.node("a").model("m", gpu=None).apply()
    monitor.looked(site.desired(), site.snapshot)
    value = monitor.metrics.registry.get_sample_value
    assert value("llmgw_in_sync") == value("llmgw_health", {"level": "healthy"}) == 1
    now[0] += STALE_AFTER
    assert (value("llmgw_in_sync"), value("llmgw_health", {"level": "unknown"})) == (0, 1)
    assert value("llmgw_health_age_seconds") == STALE_AFTER
