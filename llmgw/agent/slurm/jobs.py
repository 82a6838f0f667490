"""Other people's Slurm jobs: which of them hold a node, and how to requeue exactly those."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import NamedTuple

from llmgw.agent.slurm import fields
from llmgw.agent.slurm.client import Client
from llmgw.agent.slurm.fields import Fields

# A job in any other state holds its nodes, so that a state of a later release is not overlooked.
OFF_NODES = frozenset(
    {"PENDING", "COMPLETED", "CANCELLED", "FAILED", "TIMEOUT", "NODE_FAIL", "PREEMPTED", "BOOT_FAIL", "DEADLINE"}
    | {"OUT_OF_MEMORY", "REVOKED", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "SPECIAL_EXIT", "RESV_DEL_HOLD"}
)
_COLUMNS = {"JobId": "JobID", "JobState": "State", "TimeLimit": "TimeLimit", "EndTime": "EndTime"}


class Allocation(NamedTuple):
    """What a job has on one node."""

    requeue_as: str
    gpus: dict[int, str]  # Slurm's index of each, with its type


def job_fields(record: str) -> Fields:
    """A job's name is its owner's text, and stands before most fields."""
    return fields.fields(re.sub(r" JobName=.*", "", record, count=1))


def on_nodes(client: Client, names: Collection[str]) -> dict[str, float | None]:
    """Each job that holds one of the nodes, with the end of its time limit if it has one."""
    if client.is_blind:
        found = [job_fields(record) for record in fields.records(client.show("job"), "JobId") if _holds(record, names)]
    else:
        listed = client.squeue("--nodelist", ",".join(names), "--states", "all", columns=_COLUMNS)
        found = [job for job in listed if job.get("JobState") not in OFF_NODES]
    return {
        job["JobId"]: None if job.get("TimeLimit") == "UNLIMITED" else fields.moment(job.get("EndTime", ""))
        for job in found
    }


def _holds(record: str, names: Collection[str]) -> bool:
    """It looks at every line that could be the field, since a job's name or comment may imitate one."""
    states, lists = (re.findall(rf"^ +{key}=(\S*)", record, re.MULTILINE) for key in ("JobState", "NodeList"))
    return not OFF_NODES.issuperset(states) and any(name in fields.hosts(each) for each in lists for name in names)


def allocation(client: Client, id: str, name: str) -> Allocation | None:
    """None if the job does not hold the node.

    The last task of an array has the array's own number, which to `scontrol requeue` means every task. A part of a
    heterogeneous job can be requeued only with the whole.
    """
    for record in fields.records(client.show("job", id), "JobId"):
        job = job_fields(record)
        if job["JobId"] == id and _holds(record, [name]):
            task = job.get("ArrayTaskId") and f"{job['ArrayJobId']}_{job['ArrayTaskId']}"
            shares = re.findall(r"^ +Nodes=(\S+) CPU_IDs=.* GRES=(\S*)", record, re.MULTILINE)
            gres = next((gres for nodes, gres in shares if name in fields.hosts(nodes)), "")
            return Allocation(task or job.get("HetJobId") or id, fields.gpu_indexes(gres))
    return None


def requeue(client: Client, allocations: Collection[Allocation]) -> None:
    """Without `Incomplete`, a job that has ended meanwhile would run again."""
    if allocations:
        client.control("requeue", "Incomplete", *sorted({each.requeue_as for each in allocations}))
