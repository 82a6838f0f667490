"""The guides about nodes and controllers, on test hosts with a real sshd and the stand-in engine."""

import json
import shlex
from concurrent.futures import ThreadPoolExecutor, wait

from tests.guides.reader import REMOTE, Reader
from tests.support.client import talk
from tests.support.tools import eventually

NEW_BOOT_ID = (
    "cat /proc/sys/kernel/random/uuid >/run/boot_id; mount --bind /run/boot_id /proc/sys/kernel/random/boot_id"
)
HEALTH = "curl -s http://127.0.0.1:9180/healthz"


def test_a_node_is_added_another_is_decommissioned_and_a_dead_one_is_forgotten(lab):
    lab.host("gpu1").host("gpu2").host("gpu3").cluster["nodes"].pop()
    with Reader("nodes.md", lab, replicas=2) as reader:
        reader.start_controller()
        reader.follow("Add a node")
        reader.follow("Decommission a node")
        assert lab.engines() == {"gpu1": 0, "gpu2": 1}

        lab.partition("gpu2")
        reader.step("Remove a node that is gone"), reader.step("Remove a node that is gone")
        assert "llmgw node forget gpu2" in str(lab.plan()["warnings"])
        reader.follow("Remove a node that is gone")
        assert not lab.plan()["warnings"] and [replica["node"] for replica in lab.replicas("ready")] == ["gpu3"] * 2


def test_every_node_is_rebooted_and_none_while_it_runs_an_engine(lab):
    lab.host("gpu1").host("gpu2")
    request, engines_at_reboot = lab.root / "reboot", []
    with Reader("patch-and-reboot.md", lab) as reader:
        # Test hosts share this machine's files, so nothing with sudo may reach them.
        reader.prelude = f"""
            sleep() {{ command sleep 0.2; }}
            ssh() {{
              case "$*" in
                *"systemctl reboot") echo "$1" >{shlex.quote(str(request))} ;;
                *sudo*) ;;
                *) command ssh -F {shlex.quote(str(reader.ssh_config))} "$@" ;;
              esac
            }}"""
        reader.start_controller()
        reader.follow("Check that there is spare capacity")
        reader.follow("Drain one node")
        # This thread does the reboots, because a test host ends with the thread that made it.
        with ThreadPoolExecutor() as pool:
            script = pool.submit(reader.follow, "Patch every node in turn")
            while not wait([script], 0.05).done:
                if request.exists() and (name := request.read_text().strip()):
                    request.unlink()
                    engines_at_reboot.append(lab.engines())
                    lab._mounts[name] = NEW_BOOT_ID
                    lab.reboot(name)
        script.result()
        assert engines_at_reboot == [{"gpu1": 0, "gpu2": 1}, {"gpu1": 1, "gpu2": 0}]
        assert lab.engines() == {"gpu1": 1, "gpu2": 0} and not lab.json("status")["drains"]


def test_a_standby_takes_over_and_no_replica_restarts(lab):
    with Reader("standby.md", lab.host("gpu1")) as reader:
        command = reader.take("Start a second controller")[1]
        active = reader.start(command=command)
        reader.until("curl -s http://127.0.0.1:9180/metrics", "llmgw_in_sync 1.0")
        before = lab.replicas("ready")

        reader.inside = lab.controller_host("second")
        reader.start(command=command, LLMGW_STATE_DIR=str(lab.root / "second"))
        reader.until(f"{HEALTH} && curl -s http://127.0.0.1:8080/healthz", "standby")
        reader.follow("Start a second controller")
        reader.follow("Put both gateways behind one address")

        active.terminate()
        reader.until(HEALTH, "active")
        reader.follow("Test the failover")
        assert before and lab.replicas() == before


def test_a_new_controller_takes_over_the_replicas_and_the_drains_of_a_lost_one(lab):
    with Reader("recover-a-controller.md", lab.host("gpu1").host("gpu2")) as reader:
        reader.start_controller()
        lab.run("node", "drain", "gpu2")
        before = lab.replicas()
        reader.controller.process.kill()

        reader.inside, reader.folder = lab.controller_host("new"), lab.root
        reader.env["LLMGW_STATE_DIR"] = str(lab.root / "new")
        assert "In sync." in reader.step("Start a new controller")
        reader.start("Start a new controller")
        reader.until(HEALTH, "active")
        reader.until(f"curl -s http://127.0.0.1:8080/v1/chat/completions -d '{json.dumps(talk('Hi', 'smol'))}'", "Hi")
        assert lab.replicas() == before and list(lab.json("status")["drains"]) == ["gpu2"]


def test_a_pull_request_is_planned_against_the_published_snapshot(lab):
    with Reader("ci.md", lab.host("gpu1")) as reader:
        reader.spellings["--publish-branch"] = "--publish-branch --interval 0.5"
        reader.start("Publish the snapshot")
        reader.until(f"git ls-remote {reader.spellings[REMOTE]}", "llmgw-snapshot")
        reader.edit("catalog/smol.yaml", "replicas: 1", "replicas: 2")
        reader.follow("Add the CI job")
        assert "to start" in (reader.clone / "plan.md").read_text() and (reader.clone / "plan.html").exists()


def test_a_node_is_lent_to_slurm_runs_a_job_and_is_reclaimed(slurm):
    without_cgroups = {key: slurm.slurm[key] for key in ("settings", "cgroup")}
    del slurm.head().machine("gpu1").machine("gpu2").cluster["slurm"]
    with Reader("slurm.md", slurm) as reader:
        reader.start_controller()
        reader.step("Set Slurm up")
        more = "".join(f"  {key}: {value}\n" for key, value in without_cgroups.items())
        reader.edit("cluster.yaml", "slurm:\n", f"slurm:\n{more}")
        reader.follow("Set Slurm up")
        reader.follow("Lend a node")
        assert slurm.engines() == {"head": 0, "gpu1": 0, "gpu2": 1}
        reader.follow("Reclaim the node")
        eventually(lambda: slurm.phases() == {"gpu1": "llmgw", "gpu2": "llmgw"})
