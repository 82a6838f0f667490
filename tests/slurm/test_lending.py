"""Lending on the real munge, slurmctld and slurmd."""

from datetime import UTC, datetime, timedelta

import pytest

from tests.support.launches import replica_launch
from tests.support.tools import eventually


def actions(slurm, *args):
    return [(step["action"], step["node"]) for step in slurm.json("apply", "--auto-approve", *args)["steps"]]


@pytest.mark.parametrize("managed", [True, False], ids=["llmgw's own Slurm", "a site's own"])
def test_a_node_is_lent_and_comes_back_only_when_its_job_has_ended(slurm, managed):
    slurm.head().machine("a").machine("b").model()
    a, b = ("a", "b") if managed else ("gpu-a", "gpu-b")
    if not managed:
        slurm.by_hand({"a": a, "b": b})
        assert "drained in the site's own Slurm for the first time" in slurm.run("plan").stdout
    files = slurm.shell("a", "ls -lR /etc/slurm /etc/munge")
    slurm.push("Serve m")
    slurm.apply()
    assert slurm.engines() == {"head": 0, "a": 1, "b": 0} and slurm.phases() == {"a": "llmgw", "b": "llmgw"}
    assert slurm.sinfo(a) == slurm.sinfo(b) == "drained llmgw: serving models" and not slurm.plan()["steps"]
    job = slurm.submit("batch")
    assert slurm.job(job) == "PENDING"

    slurm.slurm["lent"] = ["a"]
    slurm.push("Lend a")
    assert actions(slurm) == [("start", "b"), ("stop", "a"), ("lend", "a")]
    assert eventually(lambda: slurm.began("batch"), 60) == ["a"] and slurm.engines() == {"head": 0, "a": 0, "b": 1}

    slurm.slurm["lent"] = []
    slurm.declared("b")["state"] = "cordoned"
    sha = slurm.model(replicas=2).push("Take a back")
    controller = slurm.controller()
    controller.until("applied", sha)
    assert "1 Slurm job still on it" in slurm.run("status").stdout and slurm.phases()["a"] == "reclaiming"
    assert slurm.engines()["a"] == 0 and slurm.job(job) == "RUNNING"
    (slurm.root / "seen.json").write_text(slurm.run("observe").stdout)
    assert slurm.json("plan", "--observed", "seen.json")["waiting"] == slurm.plan()["waiting"]
    slurm.finish("batch", job)
    slurm.until_engines(head=0, a=1, b=1)
    controller.stop()

    slurm.run("destroy", "--auto-approve")
    if managed:
        assert not any(slurm.pids(host, name) for host in ("head", "a") for name in ("slurmd", "slurmctld", "munged"))
    else:
        assert slurm.sinfo(a) == slurm.sinfo(b) == "idle none"
        assert slurm.shell("a", "ls -lR /etc/slurm /etc/munge") == files


def test_a_node_is_added_while_a_job_runs_and_takes_none_until_it_is_lent(slurm):
    slurm.head().machine("a").slurm["lent"] = ["a"]
    slurm.apply()
    first, second = slurm.submit("first", "--exclusive"), slurm.submit("second", "--exclusive")
    eventually(lambda: slurm.began("first"), 60)
    slurmd = slurm.pids("a", "slurmd")
    slurm.machine("b")
    assert actions(slurm) == [("slurm_configure", "b"), ("slurm_configure", "head")]
    assert slurm.sinfo("b") == "drained llmgw: serving models" and slurm.pids("a", "slurmd") == slurmd
    eventually(lambda: "NodeName=b" in slurm.shell("a", "cat /run/slurm/conf/slurm.conf"))
    assert (slurm.job(first), slurm.job(second)) == ("RUNNING", "PENDING") and "drain" not in slurm.sinfo("a")
    slurm.slurm["lent"] = "all"
    slurm.apply()
    assert eventually(lambda: slurm.began("second"), 60) == ["b"]
    slurm.finish("second", second)
    slurm.finish("first", first)
    assert slurm.shell("head", "srun -D /tmp -N2 hostname | sort").split() == ["a", "b"] and slurm.began("first") == [
        "a"
    ]

    key = slurm.shell("head", "od -An -v -tx1 /etc/munge/munge.key | tr -d ' \\n'")
    assert len(key) == 2048 and key == slurm.shell("b", "od -An -v -tx1 /etc/munge/munge.key | tr -d ' \\n'")
    written = [path.read_bytes() for top in slurm.root.glob("node-*") for path in top.rglob("*") if path.is_file()]
    written += [(slurm.root / "state/history.sqlite3").read_bytes(), slurm.run("observe").stdout.encode()]
    assert not any(key[:32].encode() in data or bytes.fromhex(key[:32]) in data for data in written)


def test_after_a_reboot_a_lent_node_is_resumed_but_never_over_an_administrators_drain(slurm):
    slurm.head().machine("a").machine("b").slurm["lent"] = "all"
    slurm.apply()
    for name in "ab":  # as Slurm marks a machine whose boot time has changed, which a test host's does not
        slurm.shell("head", f"scontrol update NodeName={name} State=DOWN Reason='Node unexpectedly rebooted'")
    slurm.shell("head", "scontrol update NodeName=b State=DRAIN Reason='bad fan'")
    slurm.reboot("a"), slurm.reboot("b")
    slurm.apply()
    eventually(lambda: slurm.sinfo("a") == "idle none")
    assert slurm.sinfo("b").endswith(" bad fan") and "not llmgw's to lift: bad fan" in slurm.run("plan").stdout
    slurm.slurm["lent"] = []
    slurm.apply()
    slurm.slurm["lent"] = "all"
    slurm.apply()
    assert slurm.sinfo("b").endswith(" bad fan")


def test_no_job_starts_beside_a_replica_even_when_the_drain_is_lifted_by_hand(slurm):
    slurm.head().machine("a").model().apply()
    job = slurm.submit("batch")
    slurm.shell("head", "scontrol update NodeName=a State=RESUME")
    eventually(lambda: slurm.sinfo("a") == "drained llmgw: serving models" and slurm.job(job) == "PENDING", 60)
    assert not slurm.began("batch") and slurm.engines()["a"] == 1


def test_a_lent_node_refuses_a_start_whoever_requests_it(slurm):

    slurm.head().machine("a").slurm["lent"] = ["a"]
    slurm.apply()
    script = (
        "import sys; from pathlib import Path; from llmgw.config.load import load\n"
        "from llmgw.control.fleet.connections import Fleet; from llmgw.control.fleet.lease import Lease\n"
        "fleet = Fleet(load(Path(sys.argv[-1]))); fleet.connect(); Lease(fleet, 'test').take()\n"
        "from llmgw.protocol.agent import Agent\n"
        f"try: fleet.sessions['a'].link.call(Agent.start, launch={replica_launch()}, secrets={{}})\n"
        "except Exception as error: print(error)"
    )
    slurm.command = [slurm.command[0], "-c", script]
    assert slurm.run().stdout == "Slurm has jobs on this node, or may start one\n"


def test_node_drain_empties_a_lent_node_and_a_deadline_requeues_its_job(slurm):
    slurm.head().machine("a").slurm |= {"lent": ["a"], "requeue_after": "3s"}
    slurm.apply()
    job = slurm.submit("batch")
    eventually(lambda: slurm.began("batch"), 60)
    done = slurm.run("node", "drain", "a", "--wait")
    assert "safe to reboot" in done.stdout and "requeued at" in done.stderr + done.stdout
    assert slurm.job(job) == "PENDING" and not slurm.pids("a", "slurmstepd")


def test_a_reserved_window_starts_only_the_jobs_that_fit(slurm):
    now = datetime.now(UTC)
    opens, closes = (f"{now + timedelta(hours=hours):%H:%M}" for hours in (-1, 2))
    window = {"nodes": ["a"], "from": opens, "to": closes, "timezone": "UTC", "reserve": True}
    slurm.head().machine("a").slurm["windows"] = [window]
    slurm.apply()
    long, short = slurm.submit("long", "--time=180"), slurm.submit("short", "--time=30")
    eventually(lambda: slurm.began("short"), 90)
    assert slurm.job(long) == "PENDING" and not slurm.plan()["steps"]
    assert f"{closes}:00 UTC" in slurm.run("status").stdout.partition("expected back at")[2]
    slurm.slurm["windows"] = []
    slurm.apply()
    assert "No reservations" in slurm.shell("head", "scontrol show reservation")
    back = datetime.fromisoformat(slurm.json("status")["slurm"]["nodes"]["a"]["back_at"])
    assert timedelta(minutes=29) < back - now < timedelta(minutes=35) and slurm.job(short) == "RUNNING"


def test_pending_jobs_get_a_spare_node_and_a_model_gets_it_back(slurm):
    slurm.head().machine("a", labels={"is": "a"}).machine("b").model()
    slurm.slurm["on_demand"] = {"nodes": ["a"], "min_stay": "1s"}
    sha = slurm.push()
    controller = slurm.controller()
    controller.until("applied", sha)
    job = slurm.submit("batch")
    assert eventually(lambda: slurm.began("batch"), 60) == ["a"] and slurm.engines() == {"head": 0, "a": 0, "b": 1}
    slurm.model("picky").models["picky"]["node_selector"] = {"is": "a"}
    slurm.push()
    controller.until("step_began", "picky no longer fits without it")
    slurm.finish("batch", job)
    slurm.until_engines(head=0, a=1, b=1)
