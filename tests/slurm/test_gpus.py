"""Lending some of a node's GPUs, on the real Slurm. The GPUs are device files, and the driver is a stand-in."""

import pytest

from llmgw.agent.slurm.guard import prolog_line
from tests.support.offline import A100, RTX3090
from tests.support.tools import eventually

GPUS = "SelectType=select/cons_tres", "SelectTypeParameters=CR_Core_Memory", "GresTypes=gpu", "DefMemPerCPU=100"
REQUEUES = "SchedulerParameters=sched_interval=1,nohold_on_prolog_fail"


def lend(slurm, gpus, **options):
    slurm.slurm["lent"] = [{"node": "a", "gpus": gpus}] if gpus else []
    return slurm.apply(**options)


def engines(slurm):
    """The process on each GPU."""
    return {index: replica["pid"] for replica in slurm.replicas("ready") for index in replica["gpus"]}


def site(slurm, driver, *settings, partitions=("all Nodes=ALL Default=YES MaxTime=60",), prolog=None):
    slurm.head().with_gpus(driver, "a").as_operator(driver)
    node, gres = "CPUs=16 RealMemory=4000 Gres=gpu:a100:4", ["Name=gpu Type=a100 File=/dev/nvidia[0-3]"]
    prolog = prolog_line() if prolog is None else prolog
    slurm.by_hand({"a": "a"}, *GPUS, REQUEUES, *settings, node=node, gres=gres, partitions=partitions, prolog=prolog)
    return slurm


def serve_on(slurm, *indexes):
    slurm.declared("a")["gpus"] = {"exclude": [index for index in range(4) if index not in indexes]}
    slurm.model(replicas=len(indexes), gpu={}).apply()
    del slurm.declared("a")["gpus"]
    return engines(slurm)


@pytest.mark.parametrize(
    "managed", [True, pytest.param(False, marks=pytest.mark.long)], ids=["llmgw's own Slurm", "a site's own"]
)
def test_srun_gets_exactly_the_lent_gpus_and_no_count_restarts_a_replica_that_can_stay(slurm, driver, managed):
    if managed:
        slurm.head().with_gpus(driver, "a").apply()
    else:
        site(slurm, driver, "PrivateData=jobs,nodes")
    before = serve_on(slurm, 1, 3)
    assert "without ConstrainDevices" in lend(slurm, 2).stdout
    assert engines(slurm) == before and slurm.placeholders().keys() == {1, 3} and not slurm.plan()["steps"]
    assert slurm.shell("head", "srun -D /tmp --gres=gpu:2 printenv SLURM_STEP_GPUS") == "0,2\n"
    assert "Unable to allocate" in slurm.shell("head", "srun -D /tmp -I1 --gres=gpu:3 true 2>&1")
    assert "Unable to allocate" in slurm.shell("head", "srun -D /tmp -I1 -c9 true 2>&1")
    memory = int(slurm.shell("head", "sinfo -h -o %m"))
    assert "Unable to allocate" in slurm.shell("head", f"srun -D /tmp -I1 --mem={memory * 6 // 10} true 2>&1")
    assert slurm.shell("head", "squeue -h -o %l").split() == ["UNLIMITED"] * 2
    assert "GPUs 1,3 for llmgw, GPUs 0,2 for Slurm" in slurm.run("plan").stdout
    [node] = [node for node in slurm.json("status")["nodes"] if node["name"] == "a"]
    assert [gpu["owner"] for gpu in node["gpus"]] == ["slurm", "llmgw", "slurm", "llmgw"]

    job = slurm.submit("batch", "--gres=gpu:1")
    assert slurm.gpus_of("batch") == {0}
    slurm.model(replicas=3, gpu={})
    lend(slurm, 1)
    assert engines(slurm).items() > before.items() and slurm.placeholders().keys() == {1, 2, 3}
    slurm.model(replicas=4, gpu={})
    assert "1 Slurm job still on it" in lend(slurm, 0).stdout and engines(slurm).keys() == {1, 2, 3}
    slurm.finish("batch", job)
    slurm.apply("--wait")
    assert len(engines(slurm)) == 4 and engines(slurm).items() > before.items() and not slurm.placeholders()
    assert slurm.sinfo("a") == "drained llmgw: serving models" and slurm.phases() == {"a": "llmgw"}

    slurm.policy(drain_grace="0s")
    before = engines(slurm)
    lend(slurm, 3)
    assert len(engines(slurm)) == 1 and engines(slurm).items() < before.items()
    slurm.run("destroy", "--auto-approve")
    assert not slurm.pids("a", "slurmstepd") and "llmgw:lent" not in slurm.shell("a", "cat /proc/net/unix")
    assert not slurm.pids("a", "slurmd") if managed else slurm.sinfo("a") == "idle none"


@pytest.mark.parametrize(
    "ending", ["scancel {}", "scontrol update JobId={} EndTime=now+1"], ids=["cancelled", "timed out"]
)
def test_no_job_gets_a_replicas_gpu_when_its_placeholder_job_ends(slurm, driver, ending):
    before = serve_on(site(slurm, driver), 2)
    lend(slurm, 2)
    job = slurm.submit("batch", "--gres=gpu:3")
    slurm.shell("head", ending.format(slurm.placeholders()[2]))
    eventually(lambda: slurm.sinfo("a").endswith("llmgw: serving models") and slurm.job(job) == "PENDING", 120)
    slurm.apply("--wait")
    assert not slurm.began("batch") and engines(slurm) == before and 2 in slurm.placeholders()
    assert slurm.phases() == {"a": "lent"} and len(slurm.placeholders()) == 2


def test_a_replica_moves_off_the_gpu_for_which_its_placeholder_job_was_preempted(slurm, driver):
    partitions = "all Nodes=ALL Default=YES PriorityTier=1", "urgent Nodes=ALL PriorityTier=9"
    site(slurm, driver, "PreemptType=preempt/partition_prio", "PreemptMode=CANCEL", partitions=partitions)
    slurm.slurm["placeholder_args"] = ["--partition=all"]
    serve_on(slurm, 2)
    lend(slurm, 3)
    job = slurm.submit("urgent", "-p", "urgent", "--gres=gpu:4")
    eventually(lambda: slurm.sinfo("a").endswith("llmgw: serving models") and slurm.job(job) == "PENDING", 120)
    assert not slurm.began("urgent")
    slurm.shell("head", f"scancel {job}")
    assert "GPU 2 of a is being lent to Slurm" in slurm.apply().stdout
    assert engines(slurm).keys() == slurm.placeholders().keys() == {0}


def test_the_split_outlasts_a_restart_of_slurmctld_and_is_made_again_after_a_reboot(slurm, driver):
    slurm.head().with_gpus(driver, "a").model(replicas=2, gpu={}).slurm["lent"] = [{"node": "a", "gpus": 2}]
    sha = slurm.push()
    controller = slurm.controller()
    controller.until("applied", sha)
    eventually(lambda: slurm.phases() == {"a": "lent"}, 90)
    before, held = engines(slurm), slurm.placeholders()
    [first] = slurm.pids("head", "slurmctld")
    slurm.shell("head", f"kill {first}")
    eventually(lambda: slurm.pids("head", "slurmctld") not in ([], [first]), 60)
    assert slurm.shell("head", "srun -D /tmp --gres=gpu:2 printenv SLURM_STEP_GPUS") == "2,3\n"
    assert (engines(slurm), slurm.placeholders()) == (before, held)

    slurm.reboot("a")  # Slurm marks a machine so when its boot time has changed, which a test host's does not
    slurm.shell("head", "scontrol update NodeName=a State=DOWN Reason='Node unexpectedly rebooted'")
    eventually(lambda: len(now := slurm.placeholders()) == 2 and not set(now.values()) & set(held.values()), 120)
    eventually(lambda: engines(slurm).keys() == slurm.placeholders().keys() and slurm.phases() == {"a": "lent"}, 90)
    slurm.submit("batch", "--gres=gpu:2")
    assert slurm.gpus_of("batch") == set(range(4)) - engines(slurm).keys()
    controller.stop()
    [hours] = slurm.json("usage", "--gpus")["usage"]
    assert hours["node"] == "a" and min(hours["serving_hours"], hours["slurm_hours"]) > 0 == hours["training_hours"]


def test_a_sites_gpus_are_not_lent_until_its_prolog_has_the_line(slurm, driver):
    serve_on(site(slurm, driver, prolog=f"# {prolog_line()}"), 0)
    shown = " ".join(lend(slurm, 2).stdout.split())
    line = prolog_line("/usr/bin/scontrol")
    assert f"begin it with this line: {line}" in shown and slurm.sinfo("a") == "drained llmgw: serving models"
    assert "no Prolog that keeps jobs off" in slurm.run("doctor", code=1).stdout
    slurm.shell("a", f"cat >>/etc/slurm/prolog <<'END'\n{line}\nEND")
    slurm.slurm["placeholder_args"] = ["--partition=none"]
    assert "nvalid partition" in slurm.apply(code=1).stderr and slurm.sinfo("a") == "drained llmgw: serving models"
    assert slurm.model("other", gpu={}).apply() and len(engines(slurm)) == 2
    del slurm.slurm["placeholder_args"]
    slurm.apply()
    assert slurm.placeholders().keys() == engines(slurm).keys()


def test_llmgw_gets_a_gpu_back_when_its_job_ends_or_is_requeued_and_the_other_jobs_go_on(slurm, driver):
    site(slurm, driver).slurm["lent"] = ["a"]
    slurm.apply()
    jobs = {slurm.gpus_of(name).pop(): (name, job) for name in "wxyz" for job in [slurm.submit(name, "--gres=gpu:1")]}
    waiting = slurm.submit("waiting", "--gres=gpu:1")
    assert "llmgw waits for 1 GPU" in lend(slurm.model(gpu={}), 3).stdout and slurm.phases() == {"a": "reclaiming"}
    slurm.finish(*jobs[2])
    slurm.apply("--wait")
    assert engines(slurm).keys() == {2} and slurm.job(waiting) == "PENDING"
    slurm.slurm["requeue_after"] = "0s"
    lend(slurm.model(replicas=2, gpu={}), 2)
    slurm.apply("--wait")
    assert engines(slurm).keys() == {0, 2}
    assert [slurm.job(jobs[index][1]) for index in (0, 1, 3)] == ["PENDING", "RUNNING", "RUNNING"]


def test_gpus_are_lent_on_demand_and_slurms_indexes_are_not_taken_for_the_drivers(slurm, driver):
    """Slurm counts the two A100s first, and the first GPU has the last device file."""
    slurm.head().with_gpus(driver, "a", (*RTX3090, "reordered"), A100, RTX3090, A100)
    slurm.slurm["on_demand"] = {"nodes": [{"node": "a", "gpus": 2}], "min_stay": "0s"}
    slurm.model(replicas=2, gpu={"min_memory_gb": 70}).apply()
    assert engines(slurm).keys() == {1, 3}
    large = slurm.submit("large", "--gres=gpu:3")
    eventually(lambda: slurm.shell("head", "squeue -h -o %r").strip() != "None")
    assert not slurm.plan()["steps"]
    slurm.shell("head", f"scancel {large}")
    slurm.submit("small", "--gres=gpu:rtx3090:2")
    eventually(lambda: slurm.plan()["steps"])
    slurm.apply()
    assert slurm.gpus_of("small") == {2, 3} and slurm.placeholders().keys() == {0, 1}
    assert slurm.plan()["slurm"]["nodes"]["a"]["kept_gpus"] == [1, 3]
