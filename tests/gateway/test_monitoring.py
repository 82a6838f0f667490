"""The access log, and the metrics and the dashboard in a real Prometheus."""

import json
import re
import subprocess
import urllib.parse
import urllib.request
from contextlib import contextmanager, suppress

from tests.gateway.test_keys import new_key
from tests.support.client import client, connect, http, outcome, talk
from tests.support.offline import A100
from tests.support.tools import ROOT, eventually, free_port, program

# As the engines write them, and three lines that Prometheus would refuse.
VLLM = """# HELP vllm:num_requests_waiting Number of requests waiting to be processed.
# TYPE vllm:num_requests_waiting gauge
vllm:num_requests_waiting{engine="0",model_name="m"} 2.0
# TYPE vllm:kv_cache_usage_perc gauge
vllm:kv_cache_usage_perc{engine="0",model_name="m",node="a \\"b\\""} 0.25
process_open_fds 12.0
llmgw_health{level="healthy"} 1
not a metric
broken{label="x} 1
worse{} one
"""
LLAMA_CPP = "# TYPE llamacpp:requests_deferred gauge\nllamacpp:requests_deferred 1\n"


def test_each_request_has_one_line_with_its_id_and_no_prompt(live, tmp_path):
    path = tmp_path / "access.jsonl"
    live.cluster["gateway"] |= {"access_log": str(path), "teams": {"bio": {}}}
    key = new_key(live.node().model(engine="vllm"), "ci", "--team", "bio")
    live.apply()
    gateway = live.gateway()
    answer = client(gateway, key).chat.completions.create(**talk("private words"))
    with http(gateway, body=talk("private wait", stream=True), key=key) as abandoned:
        abandoned.readline()
    eventually(lambda: path.exists() and len(path.read_text().splitlines()) == 2)
    whole, cut = map(json.loads, (text := path.read_text()).splitlines())
    assert (whole["request_id"], cut["request_id"]) == (answer._request_id, abandoned.headers["X-Request-Id"])
    wanted = {"key": "ci", "team": "bio", "served_by": "m", "status": 200, "completion_tokens": 2, "estimated": False}
    assert wanted.items() <= whole.items() and whole["replica"] == live.ready()["id"] and cut["estimated"]
    path.unlink()  # as by logrotate
    assert outcome(gateway, key, model="private") == "model_not_found"
    with connect(gateway) as raw:
        raw.sendall(b"GET /%0A\xff?key=private HTTP/1.1\r\nHost: x\r\n\r\n")
        raw.recv(100)
    gateway.stop()
    assert json.loads(path.read_text().splitlines()[0])["code"] == "model_not_found"
    assert "private" not in text + path.read_text() and key not in text


@contextmanager
def prometheus(folder, targets, key):
    job = {"job_name": "llmgw", "static_configs": [{"targets": targets}], "authorization": {"credentials": key}}
    (folder / "prometheus.yml").write_text(json.dumps({"global": {"scrape_interval": "2s"}, "scrape_configs": [job]}))
    address = f"127.0.0.1:{free_port()}"

    def query(expression):
        with suppress(urllib.error.URLError):
            url = f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': expression})}"
            return json.load(urllib.request.urlopen(url))["data"]["result"]

    command = [program("prometheus"), "--config.file=prometheus.yml", f"--web.listen-address={address}"]
    with subprocess.Popen([*command, "--storage.tsdb.path=data"], cwd=folder, stderr=subprocess.DEVNULL) as server:
        try:
            yield query
        finally:
            server.kill()


def test_every_query_of_the_dashboard_finds_data_in_a_real_prometheus(live, driver, tmp_path):
    live.cluster["gateway"]["trust_loopback"] = False
    live.node(**driver.gpus(A100, A100, (*A100, "lost")))
    live.model(
        replicas=2, engine="vllm", gpu={}, gpu_memory_mib=30000, env={"STANDIN_METRICS": VLLM, "STANDIN_HOLDS": "100"}
    )
    live.model("n", env={"STANDIN_METRICS": LLAMA_CPP})
    key, operator = new_key(live, "ci"), new_key(live, "ops", "--operator")
    controller = live.controller(gateway=True)
    targets = [controller.url[7:], controller.until("gateway_listening")["url"][7:]]
    controller.until("applied")
    controller.url = f"http://{targets[1]}"
    assert [
        http(controller, path, key=each).status for path in ("/metrics", "/fleet.json") for each in (None, key)
    ] == [401] * 4
    assert b"vllm:" not in http(controller, "/metrics?engines=false", key=operator).read()

    panels = json.loads((ROOT / "examples/grafana-dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    left = {re.sub(r"\$(model|node)", ".*", each).replace("$__rate_interval", "1m") for each in queries}
    with prometheus(tmp_path, targets, operator) as query:

        def all_have_data():
            http(controller, body=talk("hello", stream=True), key=key).read(), outcome(controller, key, "refuse")
            left.difference_update([each for each in left if any(r["value"][1] != "NaN" for r in query(each) or ())])
            return not left

        with suppress(AssertionError):
            eventually(all_have_data, 60)
        assert len(queries) >= 15 and not left
        cache = [found["metric"] for found in query("vllm:kv_cache_usage_perc")]
        assert {(each["model"], each["node"], each["exported_node"]) for each in cache} == {("m", "a", 'a "b"')}
        assert {each["replica"] for each in cache} == {r["id"] for r in live.replicas() if r["model"] == "m"}

        def by_gpu(name):
            return {found["metric"]["gpu"]: float(found["value"][1]) for found in query(f"llmgw_gpu_{name}")}

        assert by_gpu("faulty") == {"0": 0, "1": 0, "2": 1} and by_gpu("temperature_celsius") == {"0": 41, "1": 41}
        assert (
            max(by_gpu("utilization_ratio").values()) == 0.87
            and sum(by_gpu("memory_used_bytes").values()) == 200 * 2**20
        )
        assert by_gpu('memory_errors_total{kind="corrected"}') == {"0": 3, "1": 3}
        assert len(query('llmgw_health{level="healthy"}')) == 1
