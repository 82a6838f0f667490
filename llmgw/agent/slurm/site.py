"""The settings of a Slurm that matter to llmgw, for `llmgw doctor` and for the plan."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Iterator

from llmgw.agent import nvml, procs
from llmgw.agent.slurm import fields, gres, guard
from llmgw.agent.slurm.client import NEEDS_PRIVILEGE, Client
from llmgw.agent.slurm.fields import Fields
from llmgw.protocol.errors import ErrorKind, Refusal
from llmgw.protocol.slurm import SiteNote, SlurmInterest, release

OLDEST, OLDEST_FOR_GPUS = (20, 2), (22, 5)


def _note(setting: str, message: str, fix: str | None = None, *, refuses: bool = False) -> SiteNote:
    return {"setting": setting, "message": message, "fix": fix, "refuses": refuses}


class Site:
    """Each note with a fix names a risk. A note that `refuses` keeps llmgw from doing what the config asks."""

    def __init__(self, client: Client, node: Fields, *, managed: bool) -> None:
        self._client, self._config, self._node, self._managed = client, client.config, node, managed
        self._version = self._config.get("SLURM_VERSION", "")

    def _partitions(self) -> dict[str, Fields]:
        return {name: self._client.partitions.get(name, {}) for name in fields.words(self._node.get("Partitions", ""))}

    def power_saving(self) -> Iterator[SiteNote]:
        """A node that serves has no job, and so looks idle to Slurm."""
        config, name = self._config, self._node["NodeName"]
        if not config.get("SuspendProgram"):
            return
        partitions = self._partitions()
        own = [each.get("SuspendTime", "GLOBAL") for each in partitions.values()]
        times = [time for time in own if time != "GLOBAL"] or [config.get("SuspendTime", "")]
        # An entry such as `gpu[1-8]:2` spares any two of those nodes.
        excluded = config.get("SuspendExcNodes", "")
        is_spared = (
            not all(time[:1].isdigit() for time in times)
            or name in fields.hosts(excluded.rpartition(":")[2])
            or not partitions.keys().isdisjoint(fields.words(config.get("SuspendExcParts", "")))
            or "DRAIN" in config.get("SuspendExcStates", "").upper()
        )
        if is_spared:
            yield _note("SuspendTime", "Slurm's power saving spares this node")
        else:
            states = "drain to SuspendExcStates, or " * ("SuspendExcStates" in config)
            message = "with SuspendTime, Slurm powers off a node that is serving, since it looks idle"
            yield _note("SuspendTime", message, f"in slurm.conf, add {states}the node to SuspendExcNodes")

    def for_gpus(self) -> Iterator[SiteNote]:
        """What matters once the node lends only some of its GPUs."""
        config = self._config
        if release(self._version) < OLDEST_FOR_GPUS:
            yield _note("version", f"Slurm {self._version} is too old", "upgrade it to 22.05 or later", refuses=True)
        if "cons_" not in config.get("SelectType", "cons_tres"):
            fix = "set SelectType=select/cons_tres in slurm.conf"
            yield _note("SelectType", "Slurm gives each job whole nodes", fix, refuses=True)
        yield from self._prolog(by_gpu=True)
        if config.get("ConstrainDevices") != "yes" or "cgroup" not in config.get("TaskPlugin", ""):
            message = "without ConstrainDevices, a job can open a GPU that Slurm did not give it"
            yield _note("ConstrainDevices", message, "set that in cgroup.conf, with TaskPlugin=task/cgroup")
        if "MEMORY" not in config.get("SelectTypeParameters", "").upper() and not self._managed:
            message = "Slurm does not allocate memory, so none is kept for the engines"
            yield _note("SelectTypeParameters", message, "set it to CR_Core_Memory in slurm.conf")
        if config.get("PreemptMode", "OFF") != "OFF":
            message = "Slurm may preempt a placeholder job, and the replicas on its GPU must then move"
            fix = "name a partition or QOS that is never preempted in slurm.placeholder_args"
            yield {**_note("PreemptMode", message, fix), "quiet": True}

    def _prolog(self, *, by_gpu: bool) -> Iterator[SiteNote]:
        line = guard.prolog_line(self._client.path("scontrol"))
        fix = f"call {guard.SCRIPT} from a Prolog of your own" if self._managed else f"begin it with this line: {line}"
        try:
            text = guard.prolog_text(self._config, gres.config_folder(self._config))
        except OSError as error:
            message = f"the Prolog {error.filename} cannot be read: {error.strerror}"
            yield _note("Prolog", message, f"let the SSH user read it, and {fix}", refuses=by_gpu)
            return
        if guard.JUDGES_BY_GPU in text:
            yield _note("Prolog", "the Prolog keeps jobs off llmgw's GPUs")
        elif guard.JUDGES_BY_NODE in text and not self._managed:
            message = "the Prolog has llmgw's earlier line, which knows no GPUs and leaves the node drained"
            yield _note("Prolog", message, f"take that out, and {fix}", refuses=by_gpu)
        else:
            yield _note("Prolog", "the node has no Prolog that keeps jobs off llmgw's GPUs", fix, refuses=by_gpu)

    def everything(self, *, lends_gpus: bool) -> Iterator[SiteNote]:
        config = self._config
        if release(self._version) < OLDEST:
            yield _note("version", f"Slurm {self._version} is too old", "upgrade it to 20.02 or later", refuses=True)
        yield self._privilege()
        if self._client.is_blind:
            yield _note("PrivateData", f"PrivateData is {config['PrivateData']}, so llmgw looks through sudo scontrol")
        if hidden := [name for name, partition in self._partitions().items() if partition.get("Hidden") == "YES"]:
            yield _note("Hidden", f"the partition {hidden[0]} is Hidden, and llmgw sees the node all the same")
        yield from self.power_saving()
        yield from self.for_gpus() if lends_gpus else self._prolog(by_gpu=False)
        if "nohold_on_prolog_fail" not in config.get("SchedulerParameters", ""):
            message = "a job that the Prolog refuses is held until somebody releases it"
            yield _note("SchedulerParameters", message, "add nohold_on_prolog_fail to SchedulerParameters")
        if program := config.get("HealthCheckProgram"):
            yield _note("HealthCheckProgram", f"while {program} has the node drained, it gets no new replica")
        if config.get("JobRequeue") in ("0", "no", "No"):
            yield _note("JobRequeue", "with JobRequeue=0, requeue_after ends only jobs that were given --requeue")

    def _privilege(self) -> SiteNote:
        user, scontrol = procs.user_name(os.geteuid()), self._client.path("scontrol")
        try:
            if not self._client.is_administrator:
                subprocess.run(["sudo", "-n", scontrol, "--version"], capture_output=True, check=True)
        except (OSError, subprocess.CalledProcessError):
            return _unprivileged(self._client)
        return _note("sudo", f"{user} can drain and resume the node in Slurm {self._version}")


def _unprivileged(client: Client) -> SiteNote:
    rule = f"{procs.user_name(os.geteuid())} ALL=(root) NOPASSWD: {client.path('scontrol')}"
    return _note("sudo", NEEDS_PRIVILEGE, f"put `{rule}` in /etc/sudoers.d/llmgw", refuses=True)


def examine(interest: SlurmInterest) -> list[SiteNote]:
    if not (name := interest.get("name")):
        return []
    client = Client(interest.get("bin"))
    try:
        node = client.node(name)
        notes = list(Site(client, node, managed=interest["managed"]).everything(lends_gpus=bool(interest.get("gpus"))))
    except Refusal as refusal:
        if refusal.kind is ErrorKind.DENIED:
            return [_unprivileged(client)]
        fix = f"make `scontrol show node {name}` work there, or set slurm.bin or slurm.names"
        return [_note("scontrol", str(refusal), fix, refuses=True)]
    try:
        if interest.get("gpus"):
            gres.uuids_by_index(node, gres.config_folder(client.config), nvml.DRIVER.read().gpus)
    except Refusal as refusal:
        notes.append(_note("gres.conf", refusal.cause, refusal.fix, refuses=True))
    return notes
