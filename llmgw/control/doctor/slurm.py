"""The doctor's checks of Slurm on one node."""

from collections.abc import Iterator

from llmgw.control.doctor.findings import Finding, Level, finding
from llmgw.model.slurm import Slurm
from llmgw.protocol.doctor import Examination, Findings
from llmgw.protocol.slurm import release


def uses_cgroups(slurm: Slurm) -> bool:
    own = {key.lower(): value for key, value in slurm.settings.items()}
    return any("cgroup" in own.get(key, "cgroup") for key in ("proctracktype", "taskplugin"))


def slurm_findings(request: Examination, facts: Findings) -> Iterator[Finding]:
    user = facts["user"]
    if request["slurm"]:
        fix = f"put `{user} ALL=(ALL) NOPASSWD: ALL` in /etc/sudoers.d/llmgw, or log in as root"
        bad = f"{user} cannot set Slurm up: it has no passwordless sudo"
        yield finding("sudo", not facts["root"], f"{user} can set Slurm up", bad, fix)
    if request["cgroups"]:
        is_recent = release(facts["slurm_version"] or "") >= (24, 11)
        fix = "set slurm.settings to {ProctrackType: proctrack/linuxproc, TaskPlugin: task/none}, and slurm.cgroup to "
        fix += "{CgroupPlugin: disabled}" if is_recent else "{CgroupPlugin: cgroup/v1, CgroupAutomount: no}"
        bad = "it has none that Slurm can write, so no job could start"
        yield finding("cgroups", not facts["cgroups"], "Slurm can hold jobs in them", bad, fix)
    for note in facts["site"]:
        level = Level.PROBLEM if note["refuses"] else Level.WARNING if note["fix"] else Level.OK
        yield Finding(f"slurm {note['setting']}", level, note["message"], note["fix"])
