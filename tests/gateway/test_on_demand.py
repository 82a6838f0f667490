import json
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

from llmgw.gateway.demand import Usage
from llmgw.model.desired import Model
from tests.support.client import http, metric, post, talk
from tests.support.offline import A100
from tests.support.tools import eventually, free_port


def with_a_controller(live):
    sha = live.push()
    loop = live.controller()
    loop.until("applied", sha)
    return loop, live.gateway()


def test_a_hundred_requests_wake_one_replica_and_idleness_counts_from_the_last_end(live):
    live.node().model(
        replicas={"min": 0, "max": 4, "idle_after": "2s"}, env={"STANDIN_RESUME": str(live.root / "resume")}
    )
    live.profile("m")["env"]["STANDIN_GATE"] = str(live.root / "loaded")
    loop, gateway = with_a_controller(live)
    with ThreadPoolExecutor(100) as pool:
        answers = [pool.submit(post, gateway, talk("hello")) for _ in range(100)]
        eventually(lambda: metric(gateway, "queued") == 100 and live.replicas("starting"))
        threading.Event().wait(3)
        assert len(loop.events("step_began", "start")) == 1
        (live.root / "loaded").touch()
        assert {answer.result()[0] for answer in answers} == {200}
    with http(gateway, body=talk("first wait last", stream=True)) as response:
        threading.Event().wait(4)
        assert live.replicas("ready")
        (live.root / "resume").touch()
        assert response.read().endswith(b"[DONE]\n\n")
    loop.until("step_began", "0 are wanted by the requests of the last 2s")
    eventually(lambda: not live.replicas())
    assert post(gateway, talk("again"))[0] == 200


def test_it_scales_up_to_its_maximum_by_requests_in_flight_and_down_again(live):
    scale = {"min": 1, "max": 3, "idle_after": "1s", "requests_per_replica": 2}
    _, gateway = with_a_controller(live.node().model(replicas=scale, env={"STANDIN_RESUME": str(live.root / "resume")}))
    with ThreadPoolExecutor(10) as pool:
        answers = [pool.submit(post, gateway, talk("wait")) for _ in range(10)]
        eventually(lambda: metric(gateway, "replicas") == 3)
        (live.root / "resume").touch()
        assert {answer.result()[0] for answer in answers} == {200}
    eventually(lambda: len(live.replicas()) == 1)


def test_two_models_that_share_a_gpu_swap_only_between_requests(live, driver):
    live.node(**driver.gpus(A100))
    for name in "mn":
        live.model(name, {"min": 0}, gpu={}, env={"STANDIN_RESUME": str(live.root / "resume")})
    loop, gateway = with_a_controller(live)
    with ThreadPoolExecutor(1) as pool, http(gateway, body=talk("first wait last", stream=True)) as response:
        other = pool.submit(post, gateway, talk("hello", "n"))
        eventually(lambda: "once m is idle" in live.run("plan").stdout)
        (live.root / "resume").touch()
        assert response.read().endswith(b"[DONE]\n\n") and other.result()[0] == 200
    assert loop.events("step_began", "preempted by n (it is idle)") and live.ready()["model"] == "n"


def test_a_wake_that_fails_is_tried_elsewhere_and_then_parks(live):
    live.policy(park_after=2)
    live.node("a", env={"STANDIN_EXITS": "1"}).node("b").model(replicas={"min": 0})
    _, gateway = with_a_controller(live.model("bad", {"min": 0}, env={"STANDIN_EXITS": "3"}))
    assert post(gateway, talk("hello"))[0] == 200 and live.ready()["node"] == "b"
    status, answer = post(gateway, talk("hello", "bad"))
    assert (status, answer["error"]["code"]) == (503, "model_parked") and "exited with code 3" in answer["error"][
        "message"
    ]


def test_with_no_controller_a_request_is_told_that_nobody_would_wake_the_model(live):
    gateway = live.node().model(replicas={"min": 0}).gateway()
    assert "no `llmgw run` is there" in post(gateway, talk("hello"))[1]["error"]["message"]


def test_a_request_outwaits_the_moment_between_two_controllers(live):
    loop, gateway = with_a_controller(live.node().model(replicas={"min": 0}))
    loop.stop()
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(post, gateway, talk("hello"))
        eventually(lambda: answer.done() or live.plan()["steps"])
        threading.Event().wait(2)
        live.controller()
        assert answer.result()[0] == 200


def test_only_load_that_lasts_counts_and_it_is_remembered_from_its_end(monkeypatch):
    model, usage, clock = Model("m", (), min_replicas=0, max_replicas=9, idle_after=60), Usage(), [1000.0]
    monkeypatch.setattr("time.monotonic", lambda: clock[0])

    def peak_after(seconds):
        for _ in range(int(2 * seconds)):
            clock[0] += 0.5
            demand = usage.demand(model, served=True)
        return demand.peak

    for _ in range(20):
        usage.begin()
    assert (peak_after(1), peak_after(300)) == (1, 20)
    for _ in range(20):
        usage.end()
    assert (peak_after(59), peak_after(3)) == (20, 0)


def test_gateways_with_one_host_name_and_address_keep_their_demand_apart(lab):
    """As in containers, or on machines that were cloned."""
    lab.host("a").model(replicas={"min": 0}).push()
    loop = lab.controller()
    loop.until("applied")
    lab.gateway(inside=lab.controller_host("idle"))
    url = f"{lab.gateway().url}/v1/chat/completions"
    request = [*lab.inside, "curl", "--silent", url, "--data", json.dumps(talk("hello"))]
    assert "hello" in subprocess.check_output(request, text=True, timeout=60)
    assert len(lab.json("observe")["record"]["demand"]["m"]) == 2 and len(loop.events("step_began")) == 1


def test_a_second_gateway_does_not_add_the_running_replicas_to_the_demand(live):
    loop, _ = with_a_controller(live.node().model(replicas={"min": 1, "max": 3}))

    def demands():
        return live.json("observe")["record"].get("demand", {}).get("m", ())

    eventually(demands)
    with http(live.gateway("--listen", f"127.0.0.1:{free_port()}"), body=talk("first wait", stream=True)):
        eventually(lambda: len(demands()) == 2 and any(demand.get("busy") for demand in demands()))
        assert not live.plan()["steps"] and len(loop.events("step_began")) == 1
