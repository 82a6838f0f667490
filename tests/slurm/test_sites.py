"""A site's own Slurm, configured as real ones are. The SSH user has sudo for scontrol alone."""

from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from llmgw.agent.slurm.guard import prolog_line
from tests.support.tools import eventually

A, AB = {"a": "a"}, {"a": "a", "b": "b"}
PRIVATE = "PrivateData=jobs,nodes,partitions,reservations"
SHARED = "SelectType=select/cons_tres", "SelectTypeParameters=CR_Core"


def restarts(slurm):
    """By job as users name it, how often it was requeued."""
    listed = slurm.shell("head", "squeue -h -r -t all -O JobArrayID:0=,RestartCnt:0")
    return {id: int(number) for id, number in (line.split("=") for line in listed.split())}


def reclaim(slurm, *nodes, code=0):
    slurm.slurm |= {"lent": [name for name in slurm.slurm["nodes"] if name not in nodes], "requeue_after": "0s"}
    return slurm.apply(code=code)


@pytest.mark.parametrize("private", [[], [PRIVATE]], ids=["open", "private"])
def test_only_the_tasks_of_an_array_that_run_on_the_node_are_requeued(slurm, private):
    slurm.head().machine("a").machine("b").as_operator().by_hand(AB, *private)
    script = "[ $SLURM_ARRAY_TASK_ID = 1 ] || sleep 600"
    array = slurm.shell("head", f"sbatch --parsable -D /tmp -o /dev/null --array=1-3 --wrap '{script}'").strip()
    eventually(lambda: slurm.shell("head", "squeue -h -t R -o %K").split() in (["2", "3"], ["3", "2"]), 60)
    last, id = slurm.shell("head", f"squeue -h -j {array}_3 -o '%N %A'").split()
    assert id == array
    reclaim(slurm, last)
    assert restarts(slurm) == {f"{array}_1": 0, f"{array}_2": 0, f"{array}_3": 1}


def test_a_job_of_any_shape_is_requeued_whole_or_left_to_run(slurm):
    slurm.head().machine("a").machine("b").as_operator().by_hand(
        AB, *SHARED, "SchedulerParameters=bf_interval=1", node="CPUs=8"
    )
    quiet = "--parsable -D /tmp -o /dev/null"
    parts = int(slurm.shell("head", f"sbatch {quiet} --wrap 'sleep 600' -w b : -w a"))
    wide, suspended = slurm.submit("wide", "-N2"), slurm.submit("suspended", "-w", "a")
    fixed, elsewhere = slurm.submit("fixed", "-w", "a", "--no-requeue"), slurm.submit("elsewhere", "-w", "b")
    slurm.shell("head", "setsid srun -D /tmp -w a sleep 600 >/dev/null 2>&1 &")
    eventually(lambda: slurm.shell("head", "squeue -h -o %T").split() == ["RUNNING"] * 7, 60)
    slurm.shell("head", f"scontrol suspend {suspended}")
    assert "a job that cannot be requeued is left to run" in reclaim(slurm, "a", code=1).stderr
    requeued = {id for id, number in restarts(slurm).items() if number}
    assert requeued == {f"{parts}+0", f"{parts}+1", str(wide), str(suspended)}
    assert slurm.job(fixed) == slurm.job(elsewhere) == slurm.job(elsewhere + 1) == "RUNNING"


def test_no_replica_lands_beside_a_suspended_job_that_its_user_cannot_see(slurm):
    slurm.head().machine("a").as_operator().by_hand(A, "PrivateData=jobs")
    job = slurm.submit("batch", "--job-name", "x\n   JobState=COMPLETED\n   NodeList=elsewhere")
    eventually(lambda: slurm.began("batch"), 60)
    slurm.shell("head", f"scontrol suspend {job}")
    slurm.model().apply()
    assert slurm.engines()["a"] == 0 and slurm.phases() == {"a": "reclaiming"}
    slurm.shell("a", "rm /etc/sudoers.d/ops")
    plan = slurm.plan()
    assert not plan["steps"] and plan["slurm"]["nodes"]["a"]["phase"] == "unknown"
    assert any("passwordless sudo for scontrol" in wait["reason"] for wait in plan["waiting"])
    assert "NOPASSWD: /usr/bin/scontrol" in slurm.run("doctor", code=1).stdout


def test_no_job_starts_beside_a_replica_when_a_health_check_lifts_its_own_drain(slurm):
    slurm.head().machine("a").as_operator().by_hand(A)
    drain, resume = (f"scontrol update NodeName=a State={state}" for state in ("DRAIN Reason='NHC: disk'", "RESUME"))
    slurm.shell("head", drain)
    assert "NHC: disk; it gets no new replica" in slurm.model().apply().stdout and slurm.engines()["a"] == 0
    slurm.shell("head", resume)
    slurm.apply()
    replica = slurm.ready()

    slurm.shell("head", drain)
    slurm.apply()
    job = slurm.submit("batch")
    slurm.shell("head", resume)
    eventually(lambda: "ReqNodeNotAvail" in (why := slurm.shell("head", "squeue -h -o %r")) or "Resources" in why, 60)
    slurm.apply()
    assert slurm.sinfo("a") == "drained llmgw: serving models" and slurm.job(job) == "PENDING"
    assert "No reservations" in slurm.shell("head", "scontrol show reservation")
    assert not slurm.began("batch") and slurm.ready()["pid"] == replica["pid"]


def test_a_node_in_a_hidden_partition_serves_and_is_lent(slurm):
    slurm.head().machine("a").as_operator().by_hand(A, partitions=["all Nodes=ALL Default=YES Hidden=YES"])
    slurm.model().apply()
    assert slurm.engines()["a"] == 1 and slurm.sinfo("a") == "drained llmgw: serving models"
    slurm.slurm["lent"] = ["a"]
    slurm.model(replicas=0).apply()
    assert slurm.shell("head", "srun -D /tmp hostname") == "a\n"


@pytest.mark.parametrize("private", [[], [PRIVATE]], ids=["open", "private"])
def test_a_node_is_lent_on_demand_only_for_a_job_that_can_run_there(slurm, private):
    partitions = ["cpu Nodes=b Default=YES", "gpu Nodes=ALL"]
    slurm.head().machine("a").machine("b").as_operator().by_hand(AB, *private, partitions=partitions)
    slurm.slurm |= {"lent": ["b"], "on_demand": {"nodes": ["a"], "min_stay": "0s"}}
    slurm.apply()
    slurm.submit("first")
    eventually(lambda: slurm.began("first"), 60)

    def is_offered_for(name, *options):
        job = slurm.submit(name, *options)
        eventually(lambda: slurm.shell("head", f"squeue -h -j {job} -o %r").strip() not in ("None", "Priority"), 60)
        steps = slurm.apply().stdout
        slurm.shell("head", f"scancel --state=PENDING {job}") if "offer" not in steps else None
        return "offer" in steps

    assert not is_offered_for("cpu") and not is_offered_for("there", "-p", "gpu", "-w", "b")
    assert not is_offered_for("not here", "-p", "gpu", "-x", "a")
    assert is_offered_for("gpu", "-p", "gpu") and eventually(lambda: slurm.began("gpu"), 60) == ["a"]


def test_a_reserved_window_and_the_sites_reservations_do_not_keep_each_other_out(slurm):
    slurm.head().machine("a").as_operator().by_hand(A, PRIVATE)
    reserve = "scontrol create reservation ReservationName={} Nodes=a Users=root Duration=60 StartTime=now+{}days"
    assert "created" in slurm.shell("head", reserve.format("course", 30))
    opens, closes = (f"{datetime.now(UTC) + timedelta(hours=hours):%H:%M}" for hours in (-1, 2))
    slurm.slurm["windows"] = [{"nodes": ["a"], "from": opens, "to": closes, "timezone": "UTC", "reserve": True}]
    slurm.apply()
    assert slurm.phases() == {"a": "lent"} and "created" in slurm.shell("head", reserve.format("exam", 40))
    long, _ = slurm.submit("long", "--time=180"), slurm.submit("short", "--time=30")
    assert eventually(lambda: slurm.began("short"), 90) and slurm.job(long) == "PENDING"
    slurm.slurm["windows"] = []
    slurm.apply()
    assert slurm.shell("head", "scontrol -o show reservation | cut -d' ' -f1 | cut -d= -f2").split() == [
        "course",
        "exam",
    ]


def test_the_prolog_line_of_the_docs_refuses_a_job_and_llmgw_lifts_its_drain(slurm):
    assert f"\n{prolog_line()}\n" in (Path(__file__).parents[2] / "docs/reference/slurm.md").read_text()
    slurm.head().machine("a").as_operator()
    slurm.by_hand(A, "SchedulerParameters=sched_interval=1,nohold_on_prolog_fail", prolog=f"set -eu\n{prolog_line()}")
    slurm.model().apply()
    job = slurm.submit("batch")
    slurm.shell("head", "scontrol update NodeName=a State=RESUME")
    eventually(lambda: restarts(slurm)[str(job)] and slurm.sinfo("a") == "drained llmgw: serving models", 60)
    assert not slurm.began("batch")
    slurm.slurm["lent"] = ["a"]
    slurm.model(replicas=0).apply()
    assert slurm.shell("head", "srun -D /tmp hostname") == "a\n"


def test_doctor_names_each_setting_that_matters_and_the_plan_warns_of_power_saving(slurm):
    power = "SuspendTime=3600", "SuspendProgram=/bin/true", "ResumeProgram=/bin/true", "SuspendExcNodes=b"
    health = "HealthCheckProgram=/bin/true", "HealthCheckInterval=300", "JobRequeue=0", "PrivateData=jobs"
    earlier_line = "! grep -q ' @llmgw:busy:' /proc/net/unix || exit 1"
    slurm.head().machine("a").machine("b").as_operator()
    slurm.by_hand(AB, *power, *health, partitions=["all Nodes=ALL Hidden=YES"], prolog=earlier_line)
    [warning] = [text for text in slurm.plan()["warnings"] if "SuspendTime" in text]
    assert warning.startswith("Slurm on a: ") and "the node to SuspendExcNodes" in warning
    findings = [each for each in slurm.json("doctor", code=None)["findings"] if each["node"] == "a"]
    found = {each["check"][6:]: each for each in findings if each["check"].startswith("slurm ")}
    assert {name: each["level"] for name, each in found.items()} == {
        **dict.fromkeys(["sudo", "PrivateData", "Hidden", "HealthCheckProgram", "JobRequeue"], "ok"),
        **dict.fromkeys(["SuspendTime", "Prolog", "SchedulerParameters"], "warning"),
    }
    assert found["Prolog"]["fix"].endswith(prolog_line("/usr/bin/scontrol"))


def test_a_lend_leaves_a_reboot_that_an_administrator_asked_for(slurm):
    slurm.head().machine("a").as_operator().by_hand(A, "RebootProgram=/bin/true")
    slurm.submit("batch")
    eventually(lambda: slurm.began("batch"), 60)
    slurm.apply()
    slurm.shell("head", "scontrol reboot a")
    slurm.slurm["lent"] = ["a"]
    slurm.apply()
    state = slurm.shell("head", "scontrol show node a | grep -o ' State=[^ ]*'")
    assert "REBOOT_REQUESTED" in state and "DRAIN" not in state


def test_a_slurmd_that_has_executed_itself_again_is_still_seen(slurm):
    slurm.head().machine("a").by_hand(A)
    slurm.shell("head", "scontrol reconfigure; sleep 1")
    eventually(lambda: slurm.sinfo("a") == "idle none")
    assert [step["action"] for step in slurm.model().plan()["steps"]] == ["reclaim", "start"]
