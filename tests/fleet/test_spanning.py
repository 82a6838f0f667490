"""Replicas that span nodes, and how long an engine may take to start."""

import time

import pytest

from tests.standins.hub import Hub
from tests.support.tools import eventually

WEIGHTS = {"config.json": b"{}", "model.safetensors": b"tensors"}


@pytest.fixture
def slow(live, hub):
    """A hub for the second part's node, which delays its downloads."""
    with Hub() as slow:
        for one in hub, slow:
            one.publish("org/m", WEIGHTS)
        slow.flowing.clear()
        live.node("a", env=hub.env).node("b", env=slow.env)
        live.model(engine="vllm", nodes=2, source="hf://org/m", start_timeout="10s")
        yield slow


def waiting(live):
    return [part["node"] for part in live.replicas("starting") if part.get("gated")]


def test_a_parts_timeout_does_not_run_while_another_part_downloads(live, slow):
    apply = live.spawn("apply", "--auto-approve")
    assert eventually(lambda: waiting(live)) == ["a"]
    time.sleep(11)
    assert [(part["state"], part["pid"]) for part in live.replicas()] == [("starting", None)] * 2
    slow.flowing.set()
    assert apply.wait() == 0 and len(live.replicas("ready")) == 2


@pytest.mark.parametrize("successor", ["apply", "run"])
def test_parts_whose_controller_has_gone_are_started_by_the_next_controller(live, slow, successor):
    apply = live.spawn("apply", "--auto-approve")
    eventually(lambda: waiting(live) and len(live.replicas()) == 2)
    apply.kill()
    slow.flowing.set()
    eventually(lambda: waiting(live) == ["a", "b"])
    began = [part["started_at"] for part in live.replicas()]
    live.apply() if successor == "apply" else live.controller()
    assert eventually(lambda: len(live.replicas("ready")) == 2)
    assert [part["started_at"] for part in live.replicas()] == began


def test_a_profiles_start_timeout_wins_over_the_policys(live):
    live.policy(start_timeout="1s")
    live.node().model(start_timeout="2s", env={"STANDIN_LOADS": "600"})
    assert "not ready after 2s (the profile's start_timeout)" in live.apply(code=1).stderr
    live.model(start_timeout="1m", env={"STANDIN_LOADS": "2"}).apply()
    assert live.ready()
