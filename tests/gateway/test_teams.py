"""Limits and usage, over several gateways and workers."""

import csv
import json
import random
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.client import HTTPConnection

from tests.gateway.test_keys import new_key
from tests.support.client import client, http, metric, outcome, post, talk
from tests.support.live import kill
from tests.support.tools import descendants, eventually, running

COUNTS = ("requests", "prompt_tokens", "completion_tokens")


def usage(live, *by):
    rows = live.json("usage", *(word for group in by for word in ("--by", group)))["usage"]
    return {tuple(row[group] for group in by): [row[name] for name in COUNTS] for row in rows}


def workers_of(gateway):
    pids = descendants(gateway.process.pid)
    return [pid for pid in pids if running(pid) and b"--worker" in open(f"/proc/{pid}/cmdline", "rb").read()]


def test_usage_is_the_sum_of_what_clients_were_told_over_two_gateways_a_restart_and_a_kill(live, sshd):
    live.cluster["gateway"]["teams"] = {"bio": {}, "007": {}}
    live.node("a", via=sshd).node("b").model(engine="vllm").model("n", engine="vllm")
    keys = {
        (team, name): new_key(live, name, "--team", team)
        for team, name in (("bio", "ci"), ("bio", "MAR1"), ("007", "lab"))
    }
    new_key(live, "unused", "--tokens-per-day", "5000", "--expires", "2000-01-01")
    live.apply()
    gateways, told, rng = [live.gateway(), live.gateway()], {}, random.Random(0)

    def traffic():
        for _ in range(25):
            (who, key), model = rng.choice(list(keys.items())), rng.choice("mn")
            create = client(rng.choice(gateways), key).chat.completions.create
            request = talk("word " * rng.randint(1, 9), model)
            streamed = {"stream": True, "stream_options": {"include_usage": True}}
            counts = (list(create(**request, **streamed))[-1] if rng.random() < 0.5 else create(**request)).usage
            before = told.get((*who, model), [0, 0, 0])
            told[*who, model] = [before[0] + 1, before[1] + counts.prompt_tokens, before[2] + counts.completion_tokens]
        assert outcome(gateways[0], key, "refuse") == "engine_error"

    traffic()
    gateways[0].stop()
    gateways[0] = live.gateway()
    traffic()
    eventually(lambda: usage(live, "team", "key", "model") == told)
    for gateway in gateways:
        gateway.process.kill()
    for sheet in sorted((live.root / "node-a").glob("machines/*/*/records/usage/*.json"))[:2]:
        sheet.write_text("{")
    assert usage(live, "team", "key", "model") == told
    total = [sum(column) for column in zip(*told.values(), strict=True)]
    assert [sum(column) for column in zip(*usage(live, "day").values(), strict=True)] == total
    assert live.run("usage").stdout.splitlines()[-1].split() == ["total", *map(str, total)]
    assert live.json("usage", "--since", "2999-01-01")["usage"] == live.json("usage", "--until", "2d")["usage"] == []
    table = list(csv.DictReader(live.run("usage", "--csv", "--by", "team", "--by", "key").stdout.splitlines()))
    assert [(row["team"], row["key"]) for row in table] == [("'007", "lab"), ("bio", "'MAR1"), ("bio", "ci")]

    live.run("key", "revoke", "lab")
    listed = {
        key["name"]: (key["team"], key["state"], bool(key["last_used"])) for key in live.json("key", "list")["keys"]
    }
    assert (listed["ci"], listed["lab"]) == (("bio", "valid", True), ("007", "revoked", True))
    assert "tokens_per_day 5,000" in live.run("key", "list").stdout and listed["unused"] == (None, "expired", False)

    live.node("c").gateway()
    eventually(lambda: len(list((live.root / "node-c").glob("machines/*/*/records/usage/*.json"))) >= 3)
    del live.cluster["nodes"][:2]
    assert usage(live, "team", "key", "model") == told


def test_limits_hold_across_gateways_and_restarts_and_say_when_they_lift(live):
    live.cluster["gateway"]["teams"] = {"bio": {"tokens_per_day": 10, "models": ["m"]}, "few": {"max_concurrent": 1}}
    live.node().model(engine="vllm", env={"STANDIN_RESUME": str(live.root / "resume")}).model("n", 0)
    first, second = new_key(live, "first", "--team", "bio"), new_key(live, "second", "--team", "bio")
    alone, one = new_key(live, "alone", "--tokens-per-day", "30"), new_key(live, "one", "--team", "few")
    live.apply()
    here, there = live.gateway(), live.gateway()
    assert outcome(here, first, model="n") == "model_not_allowed"
    assert [outcome(here, key) for key in (first, second, first, second)] == [200, 200, 200, "insufficient_quota"]
    refused = eventually(lambda: (answer := http(there, body=talk("refuse"), key=second)).status == 429 and answer)
    assert abs(int(refused.headers["Retry-After"]) - (86400 - time.time() % 86400)) < 60
    message = json.load(refused)["error"]["message"]
    assert "the team bio has used 12 of its 10 tokens" in message and "00:00:00 UTC" in message

    with http(here, body=talk("a b c d e f wait " + "word " * 20, stream=True), key=alone) as abandoned:
        assert [abandoned.readline() for _ in range(12)][-1] == b"\n"
    eventually(lambda: outcome(here, alone, "refuse") == "insufficient_quota")

    with http(here, body=talk("a wait", stream=True), key=one) as held:
        assert "the team few may have 1 request at a time" in post(here, talk("hi"), key=one)[1]["error"]["message"]
        eventually(lambda: outcome(there, one) == "concurrency_limit_exceeded")
        (live.root / "resume").touch()
        held.read()
    assert outcome(there, one) == 200  # although it has not heard yet that the other request has ended

    here.stop(), there.stop()
    assert [outcome(again, key) for again in [live.gateway()] for key in (first, alone)] == ["insufficient_quota"] * 2


def test_one_teams_backlog_neither_starves_another_team_nor_fills_its_place_in_the_queue(live):
    live.cluster["gateway"] |= {"teams": {"bulk": {}, "chat": {}}, "max_queue": 10}
    live.node().model(env={"STANDIN_RESUME": str(live.root / "resume"), "STANDIN_SLOTS": "1"})
    bulk, chat = new_key(live, "bulk", "--team", "bulk"), new_key(live, "chat", "--team", "chat")
    live.cluster["gateway"]["access_log"] = "stderr"
    live.apply()
    gateway = live.gateway()
    with ThreadPoolExecutor(13) as pool:
        backlog = [pool.submit(outcome, gateway, bulk, "wait" + " pause" * 5) for _ in range(12)]
        eventually(lambda: metric(gateway, "queued") == 10)
        late = pool.submit(outcome, gateway, chat)
        eventually(lambda: metric(gateway, "queued", key="chat") == 1)
        (live.root / "resume").touch()
    assert late.result() == 200 and Counter(each.result() for each in backlog) == {200: 11, "queue_full": 1}
    gateway.until("request", "completions 200", 12)
    assert [line["team"] for line in gateway.events("request", "completions 200")].index("chat") <= 3


def test_workers_share_limits_usage_and_metrics_and_come_and_go_without_a_loss(live, sshd):
    live.cluster["gateway"]["workers"] = 3
    live.node(via=sshd).model(engine="vllm", env={"STANDIN_RESUME": str(live.root / "resume")})
    key, few = new_key(live, "many"), new_key(live, "few", "--max-concurrent", "2")
    new = new_key(live, "new")
    live.apply()
    gateway = live.gateway()
    gateway.until("worker_started", number=2)

    def only_to(worker):
        """The others, the first process included, accept nothing while they are stopped."""
        others = {gateway.process.pid, *workers_of(gateway)} - {worker}
        with ExitStack() as stack:
            for pid in others:
                kill(pid, signal.SIGSTOP)
                stack.callback(kill, pid, signal.SIGCONT)
            connection = HTTPConnection(gateway.url[7:], timeout=60)
            connection.request("GET", "/healthz")
            connection.getresponse().read()
        return connection

    def stream(connection, key, text="a wait"):
        connection.request("POST", "/v1/chat/completions", json.dumps(talk(text, stream=True)), {"x-api-key": key})
        return connection.getresponse()

    doomed, lasting = workers_of(gateway)
    held = [stream(only_to(worker), few) for worker in (doomed, lasting)]
    assert [each.status for each in held] == [200, 200] and outcome(gateway, few) == "concurrency_limit_exceeded"
    assert stream(only_to(doomed), key, "a b").read().endswith(b"[DONE]\n\n")
    assert metric(gateway, "in_flight") == 2 and metric(gateway, "requests_total", key="many") == 1

    (live.folder / "cluster.yaml").write_text("[")
    gateway.until("gateway_config_rejected", "cluster.yaml")
    kill(doomed)
    gateway.until("worker_started", number=3)
    assert outcome(gateway, few) == 200 and metric(gateway, "requests_total", key="many") == 1

    idle, live.cluster["gateway"]["workers"] = only_to(lasting), 1
    live.write()
    eventually(lambda: workers_of(gateway) == [lasting])
    assert idle.sock.recv(1) == b"" and outcome(gateway, key) == 200
    (live.root / "resume").touch()
    assert held[1].read().endswith(b"[DONE]\n\n")
    eventually(lambda: not workers_of(gateway))

    (live.root / "resume").unlink()
    live.policy(request_grace="1s")
    live.cluster["gateway"]["workers"] = 2
    live.write()
    gateway.until("worker_started", number=4)
    cut = stream(only_to(*workers_of(gateway)), new)
    gateway.stop()
    assert b"gateway_stopped" in cut.read()
    counted = usage(live, "key")
    assert counted.pop(("new",))[::2] == [1, 2] and counted == {("few",): [2, 6, 3], ("many",): [2, 6, 3]}
