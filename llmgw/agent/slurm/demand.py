"""Slurm's queue, and which nodes of the pool its pending jobs could run on."""

from __future__ import annotations

import re
from collections.abc import Mapping

from llmgw.agent.slurm import fields, jobs
from llmgw.agent.slurm.client import Client
from llmgw.agent.slurm.fields import Fields
from llmgw.protocol.slurm import QueueView, SlurmNodeState

_STARVED = re.compile(r"Resources|ReqNodeNotAvail|NodeDown|Nodes.required.for.job.are")
_COLUMNS = {
    "JobId": "JobID",
    "JobState": "State",
    "Reason": "Reason",
    "Partition": "Partition",
    "NumNodes": "NumNodes",
    "ReqNodeList": "ReqNodes",
    "Reservation": "Reservation",
    "Features": "Feature",
    "MinCPUsNode": "MinCpus",
    "MinMemoryNode": "MinMemory",
    "TresPerNode": "tres-per-node",
    "TresPerJob": "tres-per-job",
    "TresPerTask": "tres-per-task",
}


def read_queue(client: Client, pool: Mapping[str, int | None], *, with_busy: bool) -> QueueView:
    """`pool` has the number of GPUs that each node would lend, or None for the whole node."""
    queued = _queued(client)
    starved = [job for job in queued if job.get("JobState") == "PENDING" and _STARVED.match(job.get("Reason", ""))]
    nodes = client.nodes() if (queued and with_busy) or (starved and pool) else {}
    widths, wanted = [], set()
    fitting: dict[object, set[str]] = {}  # thousands of jobs may ask for the same
    for job in starved:
        if (asks := tuple(job.get(key) for key in ("ExcNodeList", *list(_COLUMNS)[3:]))) not in fitting:
            fitting[asks] = {name for name in pool if name in nodes and can_run(job, nodes[name], pool[name], client)}
        if fitting[asks]:
            widths.append(_width(job))
            wanted |= fitting[asks]
    busy = [name for name, node in nodes.items() if with_busy and SlurmNodeState(node.get("State"), None, 0).busy]
    return {
        "jobs": len(queued),
        "starved": len(widths),
        "widest": max(widths, default=0),
        "busy": sorted(busy),
        "wanted": sorted(wanted),
    }


def _queued(client: Client) -> list[Fields]:
    if client.is_blind:
        shown = map(jobs.job_fields, fields.records(client.show("job"), "JobId"))
        return [job for job in shown if job.get("JobState") not in jobs.OFF_NODES - {"PENDING"}]
    listed = client.squeue(columns=_COLUMNS)
    if not any(_STARVED.match(job.get("Reason", "")) for job in listed):
        return listed
    # Only squeue's other kind of format has the nodes that a job excludes.
    lines = client.ask("squeue", "--all", "--noheader", "--states", "PENDING", "--format", "%A %x").splitlines()
    excluded = dict(line.partition(" ")[::2] for line in lines)
    return [{**job, "ExcNodeList": excluded.get(job["JobId"], "").strip()} for job in listed]


def _width(job: Fields) -> int:
    return max(_number(job, "NumNodes"), 1)


def _number(record: Fields, key: str) -> int:
    """Of a range such as `2-4`, the least."""
    found = re.match(r"\d+", record.get(key, ""))
    return int(found[0]) if found else 0


def can_run(job: Fields, node: Fields, lent_gpus: int | None, client: Client) -> bool:
    """Whether the job could use the node, or the GPUs of it that would be lent."""
    name, required = node["NodeName"], fields.hosts(job.get("ReqNodeList", ""))
    shared = set(fields.words(job.get("Partition", ""))).intersection(fields.words(node.get("Partitions", "")))
    gpus = fields.gpu_counts(node.get("Gres", ""))
    total = sum(number for _, number in gpus)
    share = min(lent_gpus / total, 1) if lent_gpus and total else 1
    return (
        any(client.partitions.get(partition, {}).get("State") in ("UP", "DRAIN") for partition in shared)
        and (name in required or len(required) < _width(job))
        and name not in fields.hosts(job.get("ExcNodeList", ""))
        and (not job.get("Reservation") or name in _reserved(client, job["Reservation"]))
        and has_features(job.get("Features", ""), fields.words(node.get("AvailableFeatures", "")))
        and _number(job, "MinCPUsNode") <= _number(node, "CPUTot") * share
        and fields.mib(job.get("MinMemoryNode", "")) <= _number(node, "RealMemory") * share
        and all(
            needed <= min(sum(number for has, number in gpus if kind in ("", has)), lent_gpus or total)
            for kind, needed in _gpus_for_a_node(job)
        )
    )


def _reserved(client: Client, names: str) -> set[str]:
    shown = map(fields.fields, fields.records(client.reservations, "ReservationName"))
    own = (each.get("Nodes", "") for each in shown if each["ReservationName"] in fields.words(names))
    return {name for nodes in own for name in fields.hosts(nodes)}


def _gpus_for_a_node(job: Fields) -> list[tuple[str, int]]:
    """`--gpus` is for the whole job, which Slurm may spread over more nodes than it says now."""
    in_all = fields.gpu_counts(job.get("TresPerJob", ""))
    each = fields.gpu_counts(job.get("TresPerNode", "")) + fields.gpu_counts(job.get("TresPerTask", ""))
    return each + [(kind, 1) for kind, _ in in_all]


def has_features(constraint: str, features: list[str]) -> bool:
    """For `&`, `|` and parentheses, from left to right. With brackets or counts, any feature that is named will do."""
    if re.search(r"[\[*]", constraint):
        return any(name in features for name in re.findall(r"[^][&|,()*]+", constraint))
    outer, holds, joins = [], True, "&"
    for token in re.findall(r"[&|,()]|[^&|,()]+", constraint):
        if token in "&|,":
            joins = token
        elif token == "(":
            outer.append((holds, joins))
            holds, joins = True, "&"
        else:
            operand = holds if token == ")" else token in features
            if token == ")" and outer:
                holds, joins = outer.pop()
            holds = (holds or operand) if joins == "|" else (holds and operand)
    return holds
