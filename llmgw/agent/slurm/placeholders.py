"""Placeholder jobs, by which llmgw holds GPUs in Slurm. Each holds one GPU, with a GPU's share of CPUs and memory."""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence
from typing import NamedTuple

from llmgw.agent.slurm import fields, jobs
from llmgw.agent.slurm.client import Client
from llmgw.protocol.errors import Refusal

_COLUMNS = {"JobId": "JobID", "JobState": "State", "TimeLimit": "TimeLimit", "Reason": "Reason"}
_FIRST_LIMIT = 10  # minutes, which fit any partition and before a reservation. It is lifted once the job runs
_PRIORITY = 2**32 - 1000  # above any that Slurm works out


class Placeholder(NamedTuple):
    id: str
    state: str
    reason: str
    limited: bool  # in time
    gpus: tuple[int, ...]  # by Slurm's index, while it runs

    @property
    def is_live(self) -> bool:
        return self.state == "PENDING" or self.state not in jobs.OFF_NODES

    @property
    def is_preempted(self) -> bool:
        return self.state in ("PREEMPTED", "SUSPENDED")


class Placeholders:
    def __init__(self, client: Client, name: str) -> None:
        self._client, self._node, self._job_name = client, name, f"llmgw-{name}"
        self._gpus: dict[str, tuple[int, ...]] = {}  # by job, which keeps its GPUs for as long as it runs

    def read(self) -> list[Placeholder]:
        """With those that have just ended. A user sees their own jobs under any PrivateData."""
        own = "--user", str(os.geteuid()), "--name", self._job_name, "--states", "all"
        found = []
        for job in self._client.squeue(*own, columns=_COLUMNS):
            id, state = job["JobId"], job["JobState"]
            if state == "RUNNING" and not self._gpus.get(id):
                allocation = jobs.allocation(self._client, id, self._node)
                self._gpus[id] = tuple(allocation.gpus) if allocation else ()
            gpus = self._gpus[id] if state == "RUNNING" else ()
            found.append(Placeholder(id, state, job["Reason"], job["TimeLimit"] != "UNLIMITED", gpus))
        return found

    def submit(self, args: Sequence[str]) -> str:
        """It waits until `begin` is called. `args` are the user's, and override llmgw's."""
        node = self._client.node(self._node)
        gpus, threads = sum(number for _, number in fields.gpu_counts(node["Gres"])), int(node["ThreadsPerCore"])
        cpus = int(node.get("CPUEfctv") or node["CPUTot"])
        if not (cores := cpus // threads // gpus):
            raise Refusal(f"Slurm has fewer cores than GPUs on {self._node}, and each placeholder job needs a core")
        memory = (int(node["RealMemory"]) - int(node.get("MemSpecLimit", 0))) // gpus
        usual = [f"--cpus-per-task={cores * threads}", f"--mem={max(memory, 1)}M", f"--time={_FIRST_LIMIT}"]
        usual += [f"--partition={node.get('Partitions', '')}", "--comment=holds a GPU for llmgw's models"]
        fixed = [f"--job-name={self._job_name}", f"--nodelist={self._node}", "--nodes=1", "--ntasks=1", "--gres=gpu:1"]
        fixed += [
            "--hold",
            "--no-requeue",
            "--parsable",
            "--chdir=/",
            "--output=/dev/null",
            "--wrap=exec sleep infinity",
        ]
        return self._client.ask("sbatch", *usual, *args, *fixed).split()[-1].partition(";")[0]

    def begin(self, ids: Collection[str]) -> None:
        """Lets them start, before any other job."""
        if ids:
            self._client.control("release", ",".join(ids))
        self._update(ids, f"Priority={_PRIORITY}")

    def lift_limits(self, ids: Collection[str]) -> None:
        self._update(ids, "TimeLimit=UNLIMITED")

    def _update(self, ids: Collection[str], setting: str) -> None:
        for id in ids:
            self._client.control("update", f"JobId={id}", setting)

    def cancel(self, ids: Collection[str]) -> None:
        if ids:
            self._client.ask("scancel", "--quiet", *ids)
