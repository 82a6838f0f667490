"""The Slurm that llmgw manages: which machine gets which role and files, and in which order."""

from llmgw.model.slurm import Attempt, Queue, SeenSlurm
from tests.planner.test_lending import OURS, actions, hear, managed, with_slurm
from tests.support.offline import A100, NOON, T4


def unconfigured(site, **settings):
    head = site.node("head", seen={"slurm": SeenSlurm(jobs=0)})
    return with_slurm(head, "a", managed=True, controller="head", **settings)


def lines(plan, name):
    return plan.one("slurm_configure", controller=True).files[name].splitlines()[1:]


def test_the_controller_is_set_up_before_the_nodes(site):
    head, node = unconfigured(site).apply().steps
    assert (head.node, head.controller, head.slurmd, head.reason) == ("head", True, False, "it is to run slurmctld")
    assert (node.node, node.controller, node.slurmd, node.reason) == ("a", False, True, "it is to run slurmd")
    assert (node.after, node.conf_server, node.head, node.files) == ((head.id,), "head:6817", "head", {})
    assert not site.plan().steps and site.plan().made.slurm.containers == "off"


def test_a_node_is_declared_with_its_usable_gpus_and_a_little_less_than_its_memory(site):
    unconfigured(site).node("b", A100, A100, A100, T4, seen={"slurm": OURS}, gpus={"exclude": [1]})
    site.slurm["nodes"] = ["b"]
    site.see_gpu("b", 0, minor=5), site.see_gpu("b", 2, error="it fell off the bus")
    assert "NodeName=b NodeAddr=b CPUs=8 RealMemory=970 Gres=gpu:t4:1,gpu:a100:1" in lines(site.plan(), "slurm.conf")
    assert lines(site.plan(), "gres.conf") == [
        "NodeName=b Name=gpu Type=t4 File=/dev/nvidia3",
        "NodeName=b Name=gpu Type=a100 File=/dev/nvidia5",
    ]


def test_a_sites_settings_win_whatever_their_case_and_keep_what_llmgw_needs(site):
    managed(site).slurm.update(
        settings={"mpidefault": "pmix", "SchedulerParameters": "bf_continue", "TaskPlugin": ""},
        partition={"MaxTime": "60"},
        cgroup={"ConstrainCores": "no"},
    )
    plan = site.plan()
    conf = lines(plan, "slurm.conf")
    assert conf[:2] == ["ClusterName=test", "SlurmctldHost=head(head)"]
    assert conf[-1] == "PartitionName=llmgw Nodes=ALL Default=YES MaxTime=60 State=UP"
    assert {"mpidefault=pmix", "SchedulerParameters=nohold_on_prolog_fail,bf_continue"} <= set(conf)
    assert not any(line.startswith(("MpiDefault", "TaskPlugin")) for line in conf)
    assert lines(plan, "cgroup.conf") == ["ConstrainCores=no", "ConstrainDevices=yes"]
    assert plan.one("slurm_configure").reason == "its files changed"


def test_a_node_enters_slurm_conf_once_it_has_reported_its_hardware(site):
    unconfigured(site).see("a", slurm=SeenSlurm(jobs=0))
    assert any("llmgw-placeholder" in line for line in lines(site.apply(), "slurm.conf"))
    reason = "it enters slurm.conf once it has reported its hardware"
    assert site.plan().waits == [("node", "a", "no_hardware", reason, NOON + 60)]
    site.wait(60)
    assert site.plan().wait("a", "no_hardware").until is None


def test_a_failed_setup_is_tried_again_after_a_minute(site):
    first = unconfigured(site).plan().steps[0]
    hear(site, "head", failed=Attempt(first.digest, NOON, "no package"))
    reason = "setting up Slurm failed (no package); tried again at 2026-06-01 12:01:00 UTC"
    assert not site.plan().steps and site.plan().waits == [("node", "head", "backoff", reason, NOON + 60)]
    site.wait(60)
    assert site.plan().steps[0] == first


def test_a_node_that_leaves_slurm_stops_its_slurmd_before_it_loses_its_line(site):
    managed(site).node("b", A100, seen={"slurm": OURS}).slurm["nodes"] = ["a", "b"]
    site.apply()
    site.slurm["nodes"] = ["b"]
    hear(site, "a", jobs=1)
    assert not site.plan().steps
    hear(site, "a", jobs=0)
    plan = site.plan()
    off = plan.one("slurm_configure", node="a", slurmd=False, reason="it is no longer in slurm.nodes")
    head = plan.one("slurm_configure", node="head", slurmd=False)
    assert plan.orders(off, head) and "NodeName=a" not in head.files["slurm.conf"]


def test_a_node_that_left_the_config_keeps_its_line_while_it_runs_jobs(site):
    managed(site).cluster["nodes"].pop()
    site.slurm["nodes"] = ["head"]
    hear(site, "head", queue=Queue(1, busy=("a",)))
    assert any(line.startswith("NodeName=a ") for line in lines(site.plan(), "slurm.conf"))
    assert site.plan().warnings[0].startswith("a stays in slurm.conf while it runs jobs")


def test_when_slurm_is_turned_off_the_controller_stops_last_and_only_once_the_nodes_are_empty(site):
    managed(site).slurm["enabled"] = False
    hear(site, "a", jobs=1)
    assert not site.plan().steps
    hear(site, "a", jobs=0)
    plan = site.apply()
    assert actions(plan) == [("slurm_configure", "a"), ("slurm_configure", "head")] and plan.orders(*plan.steps)
    assert {(step.reason, step.detail) for step in plan.steps} == {("Slurm is turned off", "off")}
    assert not site.plan().steps


def test_the_controller_moves_only_once_its_queue_is_empty(site):
    managed(site).slurm["controller"] = "a"
    hear(site, "head", queue=Queue(2))
    [(kind, name, code, reason, until)] = site.plan().waits
    assert (kind, name, code, until) == ("node", "a", "slurm_queue", None) and not site.plan().steps
    assert reason.startswith("slurmctld stays on head, whose queue holds 2 jobs")
    hear(site, "head", queue=Queue())
    old, new = site.plan().steps
    assert (old.node, old.detail, old.reason) == ("head", "off", "slurmctld moves to a")
    assert (new.after, new.reason) == ((old.id,), "it is to run slurmctld and slurmd")


def test_containers_are_on_once_every_machine_has_the_tools(site):
    plan = unconfigured(site, containers=True).apply()
    assert [warning.split()[0] for warning in plan.warnings] == ["enroot", "pyxis"]
    assert "plugstack.conf" not in plan.steps[0].files and plan.made.slurm.containers == "installing"
    plan = site.apply()
    assert "plugstack.conf" in plan.one("slurm_configure").files and not plan.warnings
    assert site.plan().made.slurm.containers == "on"


def test_a_controller_that_is_also_a_node_keeps_its_slurmd_while_it_has_jobs(site):
    with_slurm(site, "a", "b", managed=True, controller="a").apply()
    site.slurm["nodes"] = ["b"]
    hear(site, "a", state="COMPLETING+DRAIN")
    assert not site.plan().steps
    site.slurm["enabled"] = False
    assert actions(site.plan()) == [("slurm_configure", "b")]
    hear(site, "a", state="IDLE+DRAIN")
    assert actions(site.plan()) == [("slurm_configure", "b"), ("slurm_configure", "a")]
    site.slurm["enabled"] = True
    assert site.plan().one("slurm_configure", node="a", controller=True, slurmd=False)


def test_the_controller_leaves_a_machine_that_does_not_answer_only_if_its_queue_is_abandoned(site):
    managed(site).slurm["controller"] = "a"
    hear(site, "head", queue=Queue())
    site.disconnect("head")
    assert "cannot be asked for its jobs" in site.plan().wait("a", "slurm_queue").reason and not site.plan().steps
    site.slurm["abandon_queue_of"] = "head"
    assert site.plan().one("slurm_configure", node="a").controller
