"""The controller on test hosts, beside pyinfra and Ansible.

As root: `python -m benchmarks.loop [hosts|idle|memory]`.
"""

import gc
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest.mock import patch

from benchmarks.measure import LLMGW, in_turns, once, pip_program
from llmgw.config.load import load
from llmgw.control.fleet.connections import Fleet
from llmgw.control.loop.controller import Controller
from llmgw.control.loop.monitor import Monitor
from llmgw.control.loop.poller import ConfigPoller
from llmgw.model.codec import read_time
from llmgw.source.origin import Origin
from tests.support.lab import Lab
from tests.support.live import Live, kill
from tests.support.sshd import Sshd
from tests.support.tools import PYTHON, descendants, eventually

DEPLOY = """
from pyinfra import host
from pyinfra.facts.files import File
from pyinfra.facts.server import Command
host.get_fact(File, "/etc/passwd")
host.get_fact(Command, "kill -0 1")
"""
PLAYBOOK = "- {hosts: all, gather_facts: false, tasks: [{stat: {path: /etc/passwd}}, {command: kill -0 1}]}"
# The script reads the clock itself, so that its own start-up is not counted.
WEBHOOK = """
import sys, time, urllib.request
request = urllib.request.Request(sys.argv[1], b"", {"X-Gitlab-Token": "secret"})
print(time.time())
urllib.request.urlopen(request)
"""


def peers(lab):
    keys, addresses = lab.root / "keys", [node["host"] for node in lab.cluster["nodes"]]
    login = {"ssh_user": "root", "ssh_key": f"{keys}/id", "ssh_known_hosts_file": f"{keys}/known_hosts"}
    (lab.root / "inventory.py").write_text(f"hosts = {[(address, login) for address in addresses]}")
    (lab.root / "deploy.py").write_text(DEPLOY)
    (lab.root / "playbook.yaml").write_text(PLAYBOOK)
    pyinfra = [pip_program("pyinfra", "pyinfra"), "--dry", "inventory.py", "deploy.py"]
    ansible = [pip_program("ansible-core", "ansible-playbook"), "-i", ",".join(addresses), "-u", "root", "-f", "20"]
    ansible += ["--key-file", f"{keys}/id", "-e", f"ansible_python_interpreter={PYTHON}", "playbook.yaml"]
    # From cold like the others: each run opens its own connections, and shares them between its tasks.
    ssh = f"-o UserKnownHostsFile={keys}/known_hosts -o ControlMaster=auto -o ControlPersist=60"
    runs = iter(range(100))

    def run_ansible():
        env = {
            "ANSIBLE_SSH_ARGS": ssh,
            "ANSIBLE_SSH_CONTROL_PATH_DIR": f"{lab.root}/{next(runs)}",
            "ANSIBLE_HOME": str(keys),
        }
        return once([*lab.inside, *ansible], lab.root, env)

    return {"pyinfra": partial(once, [*lab.inside, *pyinfra], lab.root), "ansible": run_ansible}


def hosts(root):
    with Lab(root) as lab:
        lab.cluster["ssh"]["timeout"] = "30s"
        lab.policy(lost_after="2m", lease_timeout="30s", max_backoff="5m")
        for number in range(20):
            lab.host(f"h{number}")
        lab.model(replicas=20).push()
        lab.apply()
        plan = partial(once, [*lab.inside, *LLMGW, "plan", "--detailed-exitcode", "-C", lab.folder])
        results = in_turns({"llmgw": plan, **peers(lab)}, 3)
        cold = results["llmgw"][0]
        for name, (seconds, _) in results.items():
            print(f"{name:8} {seconds:5.2f} s  {seconds / cold:5.2f} times llmgw's")
        controller = lab.controller("--interval", "1h", env={"LLMGW_WEBHOOK_SECRET": "secret"})
        controller.until("applied")
        to_step, to_replan = [], []
        for number in range(1, 6):
            sha = lab.model(f"n{number}").push()
            hook = subprocess.run(
                [*lab.inside, PYTHON, "-c", WEBHOOK, f"{controller.url}/webhook"], capture_output=True, check=True
            )
            time.sleep(1)
            to_step.append(read_time(controller.until("step_began", f"start n{number}")["time"]) - float(hook.stdout))
            controller.until("applied", sha)
            [engine] = [
                pid
                for host, _ in lab.hosts.values()
                for pid in descendants(host.process.pid)
                if f"\0n{number}\0" in _command(pid)
            ]
            killed_at = time.time()
            kill(engine)
            time.sleep(1)
            to_replan.append(read_time(controller.until("model_short", f"n{number} has")["time"]) - killed_at)
            lab.models.pop(f"n{number}")
        for name, found in ("webhook to first step", to_step), ("engine death to replan", to_replan):
            print(f"{name}: {statistics.median(found):.3f} s, {statistics.median(found) / cold:.2f} of the cold plan")


def _command(pid):
    try:
        return Path(f"/proc/{pid}/cmdline").read_text()
    except OSError:
        return ""


def _resident(pid="self"):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def _many(live, sshd, size):
    for number in range(size):
        live.node(f"n{number}", via=sshd, ssh=sshd.settings | {"timeout": "60s"})
    return live.model(replicas=10)


def idle(root, seconds=60):
    def busy():
        fields = Path(f"/proc/{controller.process.pid}/stat").read_text().rpartition(")")[2].split()
        return sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")  # git's time too

    with Sshd(root / "sshd", "MaxStartups 300") as sshd, Live(root) as live:
        _many(live, sshd, 200).push()
        controller = live.controller("--interval", "30s")
        eventually(lambda: controller.events("applied"), 300)
        time.sleep(5)
        before = busy()
        time.sleep(seconds)
        load_, size = (busy() - before) / seconds, _resident(controller.process.pid)
        print(f"{len(sshd.agents())} agents: {load_:.1%} of a core, {size:.0f} MB")


def memory(root, passes=10_000):
    """Every pass observes, plans and measures, with its links pinging meanwhile."""
    with Sshd(root / "sshd", "MaxStartups 300") as sshd, Live(root) as live:
        _many(live, sshd, 200).push()
        poller = ConfigPoller(Origin(live.source), root / "cache", 30)
        poller.start()
        desired = load(live.folder)
        monitor, fleet = Monitor(None), Fleet(desired, watch=True)
        controller = Controller(poller, fleet, desired, monitor)
        eventually(lambda: controller.turn() or (monitor.snapshot and monitor.snapshot.cluster_state.applied), 300)
        with patch("llmgw.control.loop.controller.PLAN_AT_LEAST_EVERY", 0):
            controller.due_at = 0
            for number in range(1, passes + 1):
                controller.turn()
                if number % (passes // 5) == 0 or number == passes // 10:
                    print(f"pass {number}: {_resident():.1f} MB, {len(gc.get_objects())} objects", flush=True)
        assert monitor.metrics.registry.get_sample_value("llmgw_plans_total") >= passes
        controller.close()


if __name__ == "__main__":
    for part in sys.argv[1:] or ["hosts", "idle", "memory"]:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["LLMGW_STATE_DIR"] = f"{folder}/state"
            {"hosts": hosts, "idle": idle, "memory": memory}[part](Path(folder))
