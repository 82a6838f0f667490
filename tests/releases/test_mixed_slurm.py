"""`./check slurm`: llmgw's own Slurm where Debian 12's release meets Debian 13's."""

from tests.support.slurm import SYSTEM
from tests.support.tools import eventually

OLD_CGROUP = {"CgroupPlugin": "cgroup/v1", "CgroupAutomount": "no"}


def test_a_node_with_a_later_slurm_than_the_controllers_is_told_why_it_does_not_join(slurm):
    slurm.head(system="").machine("a").slurm |= {"lent": ["a"], "cgroup": OLD_CGROUP}
    slurm.apply("--timeout", "20s", code=None)
    [wait] = [wait for wait in slurm.plan()["waiting"] if wait["code"] == "slurm_version"]
    assert wait["name"] == "a" and "its Slurm 24.11" in wait["reason"] and "newer than the 22.05" in wait["reason"]


def test_after_an_upgrade_of_debian_the_old_queue_is_given_up_only_by_name(slurm):
    slurm.head(system="").slurm |= {"nodes": ["head"], "lent": ["head"], "cgroup": OLD_CGROUP}
    slurm.apply()
    assert slurm.shell("head", "srun -D /tmp hostname; scontrol shutdown slurmctld; sleep 3") == "head\n"
    slurm.upgrade("head", SYSTEM)
    slurm.slurm["cgroup"] = {"CgroupPlugin": "disabled"}
    assert "set slurm.abandon_queue_of: head to start with an empty queue" in slurm.apply(code=1).stderr
    slurm.slurm["abandon_queue_of"] = "head"
    slurm.apply()
    eventually(lambda: slurm.apply() and slurm.phases() == {"head": "lent"})
    assert slurm.shell("head", "srun -D /tmp hostname") == "head\n"
    assert "job_state" in slurm.shell("head", "ls /var/lib/llmgw-slurm/state.before-llmgw")
