"""The controller on test hosts, under the faults that a site meets."""

import signal

import pytest

from tests.support.tools import eventually


@pytest.fixture
def serving(lab):
    """Two hosts, one replica on the first, and a controller that has applied that."""
    sha = lab.host("a").host("b").model().push("Serve m")
    controller = lab.controller()
    controller.until("applied", sha)
    assert lab.engines() == {"a": 1, "b": 0}
    return controller


def test_a_commit_is_converged_on_and_sigterm_leaves_the_engines(lab, serving):
    sha = lab.model(replicas=2, args=["--new"]).push("Two of m")
    serving.until("applied", sha)
    status = lab.json("status")
    assert [status[key]["revision"] for key in ("fetched", "attempted", "applied")] == [sha] * 3
    serving.stop()
    assert lab.engines() == {"a": 1, "b": 1} and not lab.json("status")["held_by"]
    latest = lab.json("history")["applies"][0]
    assert [latest[key] for key in ("revision", "subject", "author", "outcome")] == [sha, "Two of m", "Test", "done"]
    assert sorted(step["action"] for step in latest["steps"]) == ["start", "start", "stop"]


def test_a_killed_engine_is_replaced_elsewhere(lab, serving):
    lab.shell("a", f"kill -9 {lab.ready()['pid']}")
    serving.until("step_began", "killed by signal 9")
    lab.until_engines(a=0, b=1)


def test_a_rebooted_host_gets_its_replica_again(lab):
    controller = lab.host("a").model().push() and lab.controller()
    controller.until("applied")
    lab.reboot("a")
    assert lab.engines() == {"a": 0}
    controller.until("step_ended", "done", number=2)
    assert lab.run("chat", "m", "back").stdout == "back \n"


def test_a_replica_behind_a_partition_is_replaced_and_healing_leaves_no_duplicate(lab, serving):
    lab.partition("a")
    serving.until("node_lost", "a is lost")
    lab.until_engines(a=1, b=1)
    lab.partition()
    lab.until_engines(a=1, b=0)


def test_a_controller_killed_in_mid_apply_is_followed_by_one_with_an_empty_state_directory(lab, serving, tmp_path):
    sha = lab.model(env={"STANDIN_GATE": str(tmp_path / "gate")}).push()
    eventually(lambda: sum(lab.engines().values()) == 2)
    serving.process.kill()
    second = lab.controller(state_dir="empty")
    second.until("role", "active")
    assert sum(lab.engines().values()) == 2
    (tmp_path / "gate").touch()
    second.until("applied", sha)
    assert sum(lab.engines().values()) == 1 and not second.events("step_began", "start")


def test_a_second_controller_stands_by_and_takes_over_when_the_first_dies(lab, serving):
    second = lab.controller(state_dir="second")
    assert str(serving.process.pid) in second.until("role", "standby")["message"]
    assert "holds the fleet" in lab.apply(code=1).stderr
    serving.process.kill()
    second.until("applied", lab.model(replicas=2).push())
    assert lab.engines() == {"a": 1, "b": 1}


def test_a_frozen_controller_is_replaced_and_on_waking_changes_nothing(lab, serving):
    second = lab.controller(state_dir="second")
    second.until("role", "standby")
    serving.process.send_signal(signal.SIGSTOP)
    second.until("applied", lab.model(replicas=2).push())
    lab.folder.rename(lab.root / "away")  # so that the first still believes in one replica
    serving.process.send_signal(signal.SIGCONT)
    serving.until("role", "standby")
    second.stop()
    serving.until("standstill", "does not have")
    assert lab.engines() == {"a": 1, "b": 1} and len(serving.events("step_began")) == 1


def test_of_controllers_on_either_side_of_a_partition_one_leads_after_it_heals(lab, serving):
    second = lab.controller(state_dir="second", inside=lab.controller_host("far"))
    second.until("role", "standby")
    lab.partition("b", "far")
    second.until("role", "active")
    lab.until_engines(a=1, b=1)
    lab.partition()
    serving.until("role", "standby")
    lab.until_engines(a=1, b=0)
    assert str(second.process.pid) in lab.json("status")["held_by"]


def test_a_full_disk_stops_no_engine_and_new_replicas_go_elsewhere(lab):
    controller = lab.host("a", disk="8m").model().push() and lab.controller()
    controller.until("applied")
    first = lab.ready()
    fill = f"cat /dev/zero >>{lab.root}/node-a/filler"
    lab.shell("a", f"rm {lab.root}/node-a/machines/*/*/ballast; {fill}")
    lab.host("b").declared("b")["state"] = "cordoned"
    lab.model("n").push()
    controller.until("step_failed", "No space left")
    del lab.declared("b")["state"]
    controller.until("applied", lab.push())
    assert lab.engines() == {"a": 1, "b": 1} and first in lab.replicas("ready")


def test_a_replica_can_be_stopped_on_a_full_disk(lab):
    lab.host("a", disk="8m").model().apply()
    lab.shell("a", f"cat /dev/zero >{lab.root}/node-a/filler")
    lab.run("destroy", "--auto-approve")
    assert lab.engines() == {"a": 0}


def test_a_bad_commit_changes_nothing_even_across_a_restart_and_its_fix_is_applied(lab, serving):
    good = lab.json("status")["applied"]["revision"]
    lab.model(replicas=2).cluster["nodez"] = []
    bad = lab.push()
    assert 'no setting named "nodez"' in serving.until("commit_rejected", bad)["message"]
    status = lab.json("status")
    assert (status["fetched"]["revision"], status["attempted"]["revision"]) == (bad, good) and status["fetched"][
        "rejected"
    ]
    serving.stop()
    lab.shell("a", f"kill -9 {lab.ready()['pid']}")
    again = lab.controller(state_dir="empty")
    lab.until_engines(a=0, b=1)
    del lab.cluster["nodez"]
    again.until("applied", lab.push())
    assert sum(lab.engines().values()) == 2
