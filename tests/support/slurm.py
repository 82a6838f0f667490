"""Test hosts for the real Slurm, each with a system of its own to configure."""

import os
import re
import shlex

from tests.support.lab import Lab
from tests.support.offline import A100
from tests.support.tools import STANDINS, eventually, program

# These hosts have no cgroups.
SETTINGS = {
    "ProctrackType": "proctrack/linuxproc",
    "TaskPlugin": "task/none",
    "SchedulerParameters": "sched_interval=1",
}
SYSTEM = os.environ.get("LLMGW_TEST_SYSTEM", "")  # a root file system with a later Slurm, as `./check slurm` makes one
CGROUP = {"CgroupPlugin": "disabled"} if SYSTEM else {"CgroupPlugin": "cgroup/v1", "CgroupAutomount": "no"}


class SlurmLab(Lab):
    def __init__(self, root):
        for name in "munged", "slurmctld", "slurmd", "scontrol":
            program(name)
        super().__init__(root)
        self.cluster["ssh"]["timeout"] = "20s"
        self.policy(lost_after="30s", lease_timeout="30s")
        self.slurm = self.cluster["slurm"] = {"managed": True, "controller": "head", "nodes": []}
        self.slurm |= {"settings": dict(SETTINGS), "cgroup": CGROUP}

    def machine(self, name, member=True, system=SYSTEM, **settings):
        self.host(name, own=("/etc", "/var", "/usr", "/dev"), system=system, **settings)
        self.slurm["nodes"] += [name] if member else []
        return self

    def head(self, **settings):
        return self.machine("head", member=False, state="cordoned", **settings)

    def upgrade(self, name, system):
        """Boots the machine on another release of its system, with its own files and users as they were."""
        self.shell(name, "touch /etc/passwd /etc/group /etc/shadow /etc/munge /var/l{ib,og}/munge")
        self._mounts[name] = re.sub(r"lowerdir=(?=/(etc|var|usr))", f"lowerdir={system}", self._mounts[name])
        self.reboot(name)

    def with_gpus(self, driver, name, *gpus, **settings):
        """A machine with 16 CPUs, as far as Slurm can tell, and a device file for each GPU."""
        gpus = gpus or [A100] * 4
        self.slurm["settings"]["SlurmdParameters"] = "config_overrides"
        self.machine(name, env={"HWLOC_SYNTHETIC": "pack:1 core:16 pu:1"}, **driver.gpus(*gpus), **settings)
        self.shell(name, "for minor in 0 1 2 3 7; do mknod /dev/nvidia$minor c 1 3; done")
        return self

    def as_operator(self, driver=None):
        """The SSH user becomes one who has sudo for scontrol alone, and sees no other user's processes."""
        program("sudo")
        engine = ["/usr/bin/python3", "/var/tmp/engine.py"]
        self.cluster["engines"] = {"llamacpp": {"command": engine}}
        self.weights = "/var/tmp/tiny.gguf"
        variables, copies = "", ":"
        if driver:
            variables = "LD_LIBRARY_PATH=/var/tmp/nvml STANDIN_NVML=/var/tmp/driver"
            copies = f"cp -r {driver.folder} /var/tmp/driver; cp -r {driver.env['LD_LIBRARY_PATH']} /var/tmp/nvml"
        python = f'#!/bin/sh\n{variables} exec python3 "$@"'
        for node in self.cluster["nodes"]:
            node |= {"ssh": {"user": "ops"}, "workdir": "/var/tmp/llmgw", "python": "/var/tmp/python"}
            self.shell(
                node["name"],
                f"""useradd -u 2345 -p '*' -s /bin/sh ops; echo 127.0.0.1 {node["name"]} >>/etc/hosts
                echo 'ops ALL=(root) NOPASSWD: /usr/bin/scontrol' >/etc/sudoers.d/ops
                cp {STANDINS}/engine.py /var/tmp; printf GGUF >{self.weights}; {copies}
                echo {shlex.quote(python)} >/var/tmp/python; chmod -R a+rwX /var/tmp/*; chmod +x /var/tmp/python
                mount -o remount,hidepid=2 /proc""",
            )
        return self

    def phases(self):
        return {name: loan["phase"] for name, loan in self.plan()["slurm"]["nodes"].items()}

    def sinfo(self, node):
        """The node's state and reason, without the `*` of a recent change, or the reason that 24.11 never clears."""
        shown = self.shell("head", f"sinfo -a -h -N -n {node} -o '%T %E' | head -1").strip().replace("*", "")
        return shown.replace("idle Not responding", "idle none")

    def submit(self, name, *options):
        """A job that notes where it began, and ends when the test lets it."""
        began, gpus, end = (shlex.quote(str(self.root / f"{name}.{what}")) for what in ("began", "gpus", "end"))
        script = f"hostname >>{began}; echo $SLURM_JOB_GPUS >>{gpus}; until [ -e {end} ]; do sleep 0.1; done"
        args = ["sbatch", "--parsable", "-D", "/tmp", "-o", "/dev/null", *options, "--wrap", script]
        return int(self.shell("head", shlex.join(args)))

    def began(self, name):
        path = self.root / f"{name}.began"
        return path.read_text().split() if path.exists() else []

    def gpus_of(self, name):
        """The GPUs that a job got, by Slurm's indexes."""
        path = self.root / f"{name}.gpus"
        return {int(index) for index in eventually(lambda: path.exists() and path.read_text().strip(), 60).split(",")}

    def placeholders(self, node="a"):
        """The running placeholder jobs, by Slurm's index of the GPU that each has."""
        shown = self.shell("head", "scontrol -d -o show job").splitlines()
        running = (line for line in shown if f"JobName=llmgw-{node} " in line and "JobState=RUNNING" in line)
        return {int(re.search(r"IDX:(\d+)", line)[1]): line.split()[0].partition("=")[2] for line in running}

    def job(self, id):
        return self.shell("head", f"squeue -h -t all -j {id} -o %T").strip()

    def finish(self, name, id):
        (self.root / f"{name}.end").touch()
        eventually(lambda: self.job(id) == "COMPLETED", 60)

    def pids(self, host, daemon):
        return self.shell(host, f"grep -lxE '{daemon}(-wlm)?' /proc/[0-9]*/comm | cut -d/ -f3").split()

    def by_hand(self, names, *more, node="CPUs=1", partitions=("all Nodes=ALL Default=YES",), gres=(), prolog=None):
        """Sets up a Slurm that llmgw does not manage. `names` maps each host to its name in Slurm."""
        lines = ["ClusterName=site", f"SlurmctldHost=head({self.address('head')})", "SlurmUser=root", "MpiDefault=none"]
        lines += ["StateSaveLocation=/var/spool/site", "SlurmdSpoolDir=/var/spool/slurmd", "ReturnToService=1"]
        lines += [f"{key}={value}" for key, value in SETTINGS.items()]
        lines += ["SlurmdParameters=config_overrides", *more, *["Prolog=/etc/slurm/prolog"] * (prolog is not None)]
        lines += [f"NodeName={theirs} NodeAddr={self.address(name)} {node}" for name, theirs in names.items()]
        files = {"slurm.conf": [*lines, *(f"PartitionName={line}" for line in partitions)]}
        files |= {"gres.conf": gres or ["#"], "prolog": ["#!/bin/sh", prolog or ""]}
        files["cgroup.conf"] = [f"{key}={value}" for key, value in CGROUP.items()]
        write = "; ".join(f"printf '%s\\n' {shlex.join(text)} >/etc/slurm/{name}" for name, text in files.items())
        munge = "install -d -o munge /run/munge; setpriv --reuid munge --regid munge --init-groups munged"
        for name, daemon in {"head": "slurmctld", **{name: f"slurmd -N {names[name]}" for name in names}}.items():
            self.shell(
                name,
                f"{write}; chmod +x /etc/slurm/prolog; mkdir -p /var/spool/site /var/spool/slurmd; {munge}; {daemon}",
            )
        eventually(lambda: all(self.sinfo(theirs).startswith("idle ") for theirs in names.values()), 60)
        self.slurm = self.cluster["slurm"] = {"managed": False, "nodes": list(names), "names": names}
