"""Soaks and renames, with a gateway and clients."""

import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest

from llmgw.gateway.soak import Tally, clearly_worse
from llmgw.model.codec import read_time
from llmgw.model.gateway import key_hash
from tests.support.client import http, post, talk
from tests.support.live import kill
from tests.support.tools import eventually, running


@contextmanager
def load(gateway, *bodies, **options):
    """One client for each request. Counts the answers by their status."""
    statuses, done = Counter(), threading.Event()

    def send(body):
        while not done.wait(0.02):
            statuses[post(gateway, body, **options)[0]] += 1

    clients = [threading.Thread(target=send, args=(body,)) for body in bodies]
    for client in clients:
        client.start()
    try:
        yield statuses
    finally:
        done.set()
        for client in clients:
            client.join()


def soaking(live, soak, replicas=2):
    live.cluster["gateway"]["affinity"] = False
    live.node().model(replicas=replicas).models["m"]["rollout"] = {"soak": soak}
    live.apply()
    return {replica["pid"] for replica in live.replicas()}


def pids(live):
    return {replica["pid"] for replica in live.replicas("ready")}


def canary(live):
    return eventually(lambda: [replica for replica in live.replicas("ready") if "soak" in replica])[0]


def test_a_fault_that_only_traffic_shows_is_withdrawn_costs_no_request_and_a_revert_restarts_nothing(live, chat):
    old = soaking(live, "10m")
    live.push()
    controller, gateway = live.controller(env=chat.env), live.gateway()
    with load(gateway, talk("weather"), talk("hello"), talk("weather")) as statuses:
        live.profile("m")["env"] = {"STANDIN_FAILS_ON": "weather"}
        live.push()
        said = controller.until("rollout_halted")["message"]
        assert "withdrawn in its soak: it failed" in said and "it answers 500" in said
        time.sleep(3)  # longer than any backoff
        assert pids(live) == old and len(controller.events("step_began")) == 1
        assert "rollout_halted m" in chat.posted and live.json("status")["health"]["level"] == "degraded"
        del live.profile("m")["env"]
        controller.until("applied", live.push())
    assert list(statuses) == [200] and pids(live) == old and live.json("status")["health"]["level"] == "healthy"
    eventually(lambda: "cleared rollout_halted m" in chat.posted)


def test_clients_own_errors_do_not_halt_a_rollout(live):
    old = soaking(live, "4s")
    with load(live.gateway(), talk("refuse"), talk("fail"), talk("hello")) as statuses:
        live.profile("m")["args"] = ["--new"]
        live.apply()
    assert min(statuses[400], statuses[500], statuses[200]) > 20 and len(pids(live) - old) == 2


def test_streams_that_break_off_count_as_failures_and_a_gateway_withdraws_with_no_controller(live):
    old = soaking(live, "10m")
    live.profile("m")["env"] = {"STANDIN_BREAKS_STREAMS": "1"}
    live.apply("--timeout", "3s", code=1)
    new, gateway = canary(live), live.gateway()
    eventually(lambda: http(gateway, body=talk("hello", stream=True)).read() and not running(new["pid"]))
    assert "withdrawn in its soak" in eventually(lambda: live.replicas("failed"))[0]["message"] and pids(live) == old


@pytest.mark.parametrize("patience", [2.5, 60])
def test_a_replica_that_leaves_requests_unanswered_is_withdrawn_whether_its_clients_leave_or_wait(live, patience):
    live.policy(hung_after="12s", request_grace="1s")
    old = soaking(live, "10m")
    live.profile("m")["env"] = {"STANDIN_HANGS_ON": "weather"}
    live.apply("--timeout", "3s", code=1)
    new, gateway = canary(live), live.gateway()

    def send(_):
        while running(new["pid"]):
            with suppress(TimeoutError):
                http(gateway, body=talk("weather"), timeout=patience).read()
            time.sleep(0.05)

    with ThreadPoolExecutor(12) as clients:
        sent = clients.map(send, range(12))
        [failed] = eventually(lambda: live.replicas("failed"), 60)
    assert len(list(sent)) == 12 and "it leaves requests unanswered" in failed["message"] and pids(live) == old


@pytest.mark.parametrize("resumed", [False, True])
def test_a_death_in_the_soak_fails_the_apply(live, resumed):
    old = soaking(live, "10m")
    live.profile("m")["args"] = ["--new"]
    if resumed:
        live.apply("--timeout", "3s", code=1)
    applying = live.spawn("apply", "--auto-approve")
    next(line for line in applying.stderr if "(rollout.soak)" in line)
    kill(canary(live)["pid"])
    assert "killed by signal 9" in applying.stderr.read() and applying.wait() == 1 and pids(live) == old
    assert "the rollout of m has halted" in live.apply(code=1).stderr


def test_the_soak_outlasts_its_controller_and_ends_with_no_traffic(live):
    old = soaking(live, "8s")
    live.profile("m")["args"] = ["--new"]
    sha = live.push()
    first = live.controller()
    first.until("step_ended", "done")
    [wait] = live.plan()["waiting"]
    first.process.kill()
    second = live.controller(state_dir="second")
    second.until("applied", sha)
    began = second.events("step_began")
    assert 0 <= read_time(began[0]["time"]) - read_time(wait["until"]) + 0.5 < 7 and len(pids(live) - old) == 2
    assert not any("soak" in event["step"] for event in began)


def test_a_rename_costs_no_request_under_either_name_and_locks_no_api_key_out(live, tmp_path):
    live.cluster["gateway"]["keys"] = [{"name": "team", "hash": key_hash("secret"), "models": ["m"]}]
    later = tmp_path / "later"
    live.node().model(replicas=2).push()
    controller = live.controller()
    controller.until("applied")
    old, gateway = pids(live), live.gateway()
    with load(gateway, talk("hello"), talk("hi"), key="secret") as statuses:
        live.models["n"] = live.models.pop("m") | {"name": "n", "aliases": ["m"]}
        live.profile("n")["env"] = {"STANDIN_GATE": str(later)}
        sha = live.push()
        eventually(lambda: live.replicas("starting"))
        eventually(lambda: post(gateway, talk("hello", "n"), key="secret")[0] == 200)
        assert int(post(gateway, talk("hello"), key="secret")[1]["id"]) in old
        assert live.json("status")["health"]["level"] == "changing"
        later.touch()
        controller.until("applied", sha)
    assert list(statuses) == [200] and [replica["model"] for replica in live.replicas()] == ["n", "n"]


@pytest.mark.parametrize(
    "new, old, worse",
    [
        ((3, 3), (0, 0), True),
        ((2, 2), (5000, 0), False),
        ((100, 10), (300, 0), True),
        ((100, 10), (300, 15), False),
        ((300, 3), (900, 0), False),
        ((50, 50), (150, 150), False),
        ((9000, 80), (9000, 0), False),
        ((9000, 900), (9000, 500), False),
    ],
)
def test_only_a_large_difference_that_chance_does_not_explain_is_clearly_worse(new, old, worse):
    assert clearly_worse(Tally(*new), Tally(*old)) is worse
