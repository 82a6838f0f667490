"""Test hosts for the real Slurm, each with a system of its own to configure."""

import shlex

from tests.support.lab import Lab
from tests.support.tools import eventually, program

# These hosts have no cgroups.
SETTINGS = {
    "ProctrackType": "proctrack/linuxproc",
    "TaskPlugin": "task/none",
    "SchedulerParameters": "sched_interval=1",
}
CGROUP = {"CgroupPlugin": "cgroup/v1", "CgroupAutomount": "no"}


class SlurmLab(Lab):
    def __init__(self, root):
        for name in "munged", "slurmctld", "slurmd", "scontrol":
            program(name)
        super().__init__(root)
        self.cluster["ssh"]["timeout"] = "20s"
        self.policy(lost_after="30s", lease_timeout="30s")
        self.slurm = self.cluster["slurm"] = {"managed": True, "controller": "head", "nodes": []}
        self.slurm |= {"settings": dict(SETTINGS), "cgroup": CGROUP}

    def machine(self, name, member=True, **settings):
        self.host(name, own=("/etc", "/var", "/usr", "/dev"), **settings)
        self.slurm["nodes"] += [name] if member else []
        return self

    def head(self, **settings):
        return self.machine("head", member=False, state="cordoned", **settings)

    def phases(self):
        return {name: loan["phase"] for name, loan in self.plan()["slurm"]["nodes"].items()}

    def sinfo(self, node):
        """The node's state and reason, without the `*` that Slurm shows for a moment after any change."""
        return self.shell("head", f"sinfo -h -N -n {node} -o '%T %E'").strip().replace("*", "")

    def submit(self, name, *options):
        """A job that notes where it began, and ends when the test lets it."""
        began, end = (shlex.quote(str(self.root / f"{name}.{what}")) for what in ("began", "end"))
        script = f"hostname >>{began}; until [ -e {end} ]; do sleep 0.1; done"
        args = ["sbatch", "--parsable", "-D", "/tmp", "-o", "/dev/null", *options, "--wrap", script]
        return int(self.shell("head", shlex.join(args)))

    def began(self, name):
        path = self.root / f"{name}.began"
        return path.read_text().split() if path.exists() else []

    def job(self, id):
        return self.shell("head", f"squeue -h -t all -j {id} -o %T").strip()

    def finish(self, name, id):
        (self.root / f"{name}.end").touch()
        eventually(lambda: self.job(id) == "COMPLETED", 60)

    def pids(self, host, daemon):
        return self.shell(host, f"grep -lx {daemon} /proc/[0-9]*/comm | cut -d/ -f3").split()

    def by_hand(self, names):
        """Sets up a Slurm that llmgw does not manage. `names` maps each host to its name in Slurm."""
        lines = ["ClusterName=site", f"SlurmctldHost=head({self.address('head')})", "SlurmUser=root", "MpiDefault=none"]
        lines += ["StateSaveLocation=/var/spool/site", "SlurmdSpoolDir=/var/spool/slurmd", "ReturnToService=1"]
        lines += [f"{key}={value}" for key, value in SETTINGS.items()]
        lines += [f"NodeName={theirs} NodeAddr={self.address(name)} CPUs=1" for name, theirs in names.items()]
        files = {"slurm.conf": [*lines, "PartitionName=all Nodes=ALL Default=YES"]}
        files["cgroup.conf"] = [f"{key}={value}" for key, value in CGROUP.items()]
        write = "; ".join(f"printf '%s\\n' {shlex.join(text)} >/etc/slurm/{name}" for name, text in files.items())
        munge = "install -d -o munge /run/munge; setpriv --reuid munge --regid munge --init-groups munged"
        for name, daemon in {"head": "slurmctld", **{name: f"slurmd -N {names[name]}" for name in names}}.items():
            self.shell(name, f"{write}; mkdir -p /var/spool/site /var/spool/slurmd; {munge}; {daemon}")
        eventually(lambda: all(self.sinfo(theirs).startswith("idle ") for theirs in names.values()), 60)
        self.slurm = self.cluster["slurm"] = {"managed": False, "nodes": list(names), "names": names}
