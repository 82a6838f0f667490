import json
import os
import pty
import signal
from itertools import count
from unittest.mock import MagicMock

import pytest

from llmgw.config.load import load
from llmgw.control.apply import Apply
from llmgw.model.errors import LlmgwError
from llmgw.model.plan import Plan
from llmgw.model.steps.jobs import Promote
from tests.support.live import ask, kill
from tests.support.offline import A100
from tests.support.tools import eventually, running


def test_a_model_is_started_answers_and_leaves_nothing_to_do(live):
    live.node().model()
    assert [step["result"] for step in live.json("apply", "--auto-approve")["steps"]] == ["done"]
    assert live.run("chat", "m", "one two").stdout == "one two \n"
    assert live.run("plan", "--detailed-exitcode").stdout.endswith("No changes.\n")
    status = live.json("status")
    assert status["in_sync"] and status["models"][0]["ready"] == 1 and status["applied"]["by"]
    assert "1 of 1 ready" in live.run("status").stdout


def test_with_no_terminal_and_no_approval_it_refuses(live):
    live.node().model()
    assert "--auto-approve" in live.run("apply", code=1).stderr
    assert not live.replicas()


@pytest.mark.parametrize("answer, code, started", [("yes", 0, 1), ("y", 1, 0)])
def test_at_a_terminal_only_yes_approves(live, answer, code, started):
    ours, theirs = pty.openpty()
    os.write(ours, f"{answer}\n".encode())
    live.node().model().run("apply", code=code, stdin=theirs)
    assert len(live.replicas("ready")) == started


def test_independent_steps_run_at_once(live, tmp_path):
    live.node().model("m", 3, env={"STANDIN_GATE": str(tmp_path / "gate")})
    apply = live.spawn("apply", "--auto-approve")
    eventually(lambda: sum(bool(replica["pid"]) for replica in live.replicas("starting")) == 3)
    (tmp_path / "gate").touch()
    assert apply.wait() == 0
    assert len({replica["port"] for replica in live.replicas("ready")}) == 3


def test_a_failure_shows_exit_code_and_last_lines_and_skips_what_depended_on_it(live):
    live.node().model().apply()
    old = live.ready()
    live.model(env={"STANDIN_EXITS": "7"}).model("other")
    errors = live.apply(code=1).stderr
    assert "exited with code 7" in errors and "| out of memory, says the stand-in" in errors
    assert f"skipped  stop {old['id']}" in errors and "1 step failed, 1 skipped" in errors
    assert not live.json("status")["in_sync"]
    assert {replica["model"] for replica in live.replicas("ready")} == {"m", "other"} and running(old["pid"])


def test_ctrl_c_leaves_a_rollout_that_the_next_apply_finishes(live, tmp_path):
    live.node().model().apply()
    old = live.ready()
    live.model(env={"STANDIN_GATE": str(tmp_path / "gate")})
    apply = live.spawn("apply", "--auto-approve")
    [new] = eventually(lambda: live.replicas("starting"))
    apply.send_signal(signal.SIGINT)
    assert "interrupted" in apply.communicate()[1] and apply.returncode == 1
    plan = live.plan()
    assert not plan["steps"] and plan["waiting"][0]["code"] == "starting" and running(old["pid"])
    again = live.spawn("apply", "--auto-approve")
    (tmp_path / "gate").touch()
    assert again.wait() == 0
    assert [replica["id"] for replica in live.replicas()] == [new["id"]]


def test_a_timeout_ends_the_wait_and_not_the_start(live):
    live.node().model(env={"STANDIN_LOADS": "1000"})
    assert "not done after 2s" in live.apply("--timeout", "2s", code=1).stderr
    assert len(live.replicas("starting")) == 1


def test_a_timeout_ends_an_apply_whose_steps_never_wait_and_never_settle(live):
    rounds = count()

    def never_settled(desired, snapshot):
        assert next(rounds) < 1000, "it goes on for ever"
        return Plan(steps=(Promote(id=1, node="a", reason="", job="job", run="run"),))

    apply = Apply(load(live.node().write()), MagicMock(), planner=never_settled, timeout=0.2)
    with pytest.raises(LlmgwError, match="not done after"):
        apply.run()


def test_a_version_that_fails_after_the_old_one_was_stopped_is_rolled_back(live, driver):
    live.node(**driver.gpus(A100)).model(gpu={}, args=["--old"]).apply()
    old = live.ready()
    live.model(gpu={}, env={"STANDIN_EXITS": "1"})
    done = live.apply(code=1)
    assert "will be down" in done.stdout and "Bringing back" in done.stderr
    assert live.ready()["id"] == old["id"] and "--old" in ask(live.ready())["argv"]
    assert "halted" in {wait["code"] for wait in live.json("apply", "--auto-approve")["waiting"]}
    live.model(gpu={}, args=["--new"]).apply()
    assert [ask(replica)["argv"][-1] for replica in live.replicas()] == ["--new"]


def test_nothing_is_stopped_for_a_version_whose_weights_cannot_be_downloaded(live, driver, hub):
    live.node(**driver.gpus(A100), env=hub.env).model(gpu={}).apply()
    old = live.ready()
    live.model(gpu={}, source="hf://org/typo")
    assert "404" in live.apply(code=1).stderr
    assert live.ready()["pid"] == old["pid"]


def test_a_model_preempts_one_of_lower_priority(live, driver):
    live.node(**driver.gpus(A100)).model("low", gpu={}).apply()
    live.model("high", gpu={}).models["high"]["priority"] = 1
    assert "preempted by high" in live.apply().stdout
    assert [replica["model"] for replica in live.replicas()] == ["high"]


def test_failures_park_a_model_across_controllers_until_it_is_retried(live):
    live.policy(park_after=2)
    live.node().model(env={"STANDIN_EXITS": "1"})
    for attempt in range(2):
        live.apply(code=1, env={"LLMGW_STATE_DIR": str(live.root / f"empty-{attempt}")})
    assert [wait["code"] for wait in live.json("apply", "--auto-approve")["waiting"]] == ["parked"]
    live.run("retry", "m")
    assert [step.get("attempt", 1) for step in live.plan()["steps"]] == [1]


def test_a_drained_node_keeps_a_stranded_replica_for_the_grace_only(live):
    live.policy(drain_grace="3s")
    live.node().model().apply()
    live.declared("a")["state"] = "drained"
    assert [step["action"] for step in live.json("apply", "--auto-approve", "--wait")["steps"]] == ["drain", "stop"]
    del live.declared("a")["state"]
    live.apply()
    assert live.ready() and "draining_since" not in live.seen()


def test_the_parts_of_a_replica_start_together_and_know_their_head(live, driver):
    live.node("a", address="127.0.0.2").node("b", address="127.0.0.3").model(engine="vllm", nodes=2).apply()
    head, worker = sorted(live.replicas("ready"), key=lambda part: part.get("rank", 0))
    with open(f"/proc/{worker['pid']}/cmdline") as file:
        theirs = file.read().split("\0")
    ours = ask(head)["argv"]
    for flag in "--master-addr", "--master-port":
        assert ours[ours.index(flag) + 1] == theirs[theirs.index(flag) + 1]
    assert "--headless" in theirs and ask(head)["env"]["VLLM_HOST_IP"] == live.declared(head["node"])["address"]
    kill(worker["pid"])
    eventually(lambda: live.replicas("failed"))
    live.apply()
    assert not running(head["pid"]) and len(live.replicas("ready")) == 2


def test_one_failed_part_stops_the_others(live):
    faults = {"STANDIN_EXITS": "1", "STANDIN_ONLY_WITH": "--headless", "STANDIN_LOADS": "1000"}
    live.node("a").node("b").model(engine="vllm", nodes=2, env=faults).apply(code=1)
    eventually(lambda: [replica["state"] for replica in live.replicas()] == ["failed"])


def test_destroy_stops_everything_even_with_a_broken_catalog(live):
    live.node().model(replicas=2).apply()
    pids = [replica["pid"] for replica in live.replicas()]
    live.files["catalog/broken.yaml"] = "name: ["
    live.run("destroy", code=1)
    live.run("destroy", "--auto-approve")
    assert not any(map(running, pids)) and not live.records()


def test_logs_are_shown_and_followed_until_the_replica_stops(live):
    live.node().model().apply()
    assert live.run("logs", "m").stdout == "the stand-in is starting\n"
    following = live.spawn("logs", "m", "-f", "--json")
    following.stdout.readline()
    ask(live.ready(), "/say/later")
    assert json.loads(following.stdout.readline())["line"] == "later"
    live.run("destroy", "--auto-approve")
    assert following.wait(30) == 0
    assert "nothing runs" in live.run("logs", "m", code=1).stderr


def test_chat_says_why_there_is_no_answer(live):
    live.node().model("llama")
    assert 'did you mean "llama"' in live.run("chat", "lama", "hi", code=1).stderr
    assert "no ready replica" in live.run("chat", "llama", "hi", code=1).stderr
