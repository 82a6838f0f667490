"""The fleet as JSON data, for the page and the terminal. Pure, so that a dry run can draw the predicted fleet."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from llmgw.model.changes import Change, grouped
from llmgw.model.codec import decode, encode
from llmgw.model.desired import Desired, Node
from llmgw.model.gpu_owners import is_slurms
from llmgw.model.gpus import gpu_class_of
from llmgw.model.plan import Plan, Wait
from llmgw.model.slurm import Loan
from llmgw.model.snapshot import SeenGpu, SeenNode, SeenReplica, Snapshot, ready_counts
from llmgw.model.text import gpu_list, iso, some
from llmgw.planner.health import health
from llmgw.web.jobs import current, job_data

MAX_STEPS = 500
Data = dict[str, Any]
Tails = Mapping[str, Sequence[str]]  # the last log lines of each failed replica


def fleet_view(
    desired: Desired,
    snapshot: Snapshot,
    plan: Plan,
    tails: Tails | None = None,
    *,
    unattended: bool = False,
    most_steps: int | None = MAX_STEPS,
) -> Data:
    waits: dict[tuple[str, str], list[Wait]] = defaultdict(list)
    for wait in plan.waiting:
        waits[wait.kind, wait.name].append(wait)
    cluster_state, verdict = encode(snapshot.cluster_state), health(desired, snapshot, plan, unattended=unattended)
    absent = [SeenNode(node.name, reachable=False) for node in desired.nodes if node.name not in snapshot.node_named]
    return {
        "format": 1,
        "cluster": desired.name,
        "taken_at": iso(snapshot.taken_at),
        "commit": desired.commit and encode(desired.commit),
        **{key: cluster_state.get(key) for key in ("fetched", "attempted", "applied", "pause")},
        "in_sync": verdict.in_sync,
        "health": encode(verdict),
        "steps": [step_data(encode(step)) for step in plan.steps[:most_steps]],
        "step_count": len(plan.steps),
        "changes": [{"subject": subject, "text": text} for subject, text in grouped(plan.changes)],
        "warnings": list(plan.warnings),
        "models": _models(desired, snapshot, waits, tails or {}),
        "nodes": [
            _node(
                seen,
                desired.node_named.get(seen.name),
                snapshot,
                plan.slurm.nodes.get(seen.name),
                waits["node", seen.name],
            )
            for seen in sorted([*snapshot.nodes, *absent], key=lambda seen: seen.name)
        ],
        "jobs": [job_data(run, snapshot, plan) for run in current(desired, snapshot)],
    }


def step_data(step: Data) -> Data:
    """Takes a step from a plan or from the history."""
    where = f"{step['node']} {gpu_list(step['gpus'])}" if "gpus" in step else step["node"]
    own: Data = {key: step[key] for key in ("action", "reason", "result", "message") if key in step}
    if "changes" in step:
        own["changes"] = [decode(Change, change).text for change in step["changes"]]
    return {**own, "subject": step.get("replica") or step.get("job", ""), "where": where}


def _models(
    desired: Desired, snapshot: Snapshot, waits: Mapping[tuple[str, str], list[Wait]], tails: Tails
) -> list[Data]:
    catalog, aliased = desired.model_named, desired.aliased
    replicas: dict[str, list[Data]] = defaultdict(list)
    for node in snapshot.nodes:
        for replica in node.replicas:
            replicas[aliased.get(replica.model, replica.model)].append(_replica(node, replica, tails))
    ready, models = ready_counts(snapshot, aliased), []
    for name in sorted({*catalog, *replicas}):
        model, own = catalog.get(name), waits.get(("model", name), [])
        minimum, maximum = (model.min_replicas, model.max_replicas) if model else (0, 0)
        if not model:
            word = "removed"
        elif ready[name]:
            word = "short" if ready[name] < minimum else "healthy"
        elif transient := {"starting", "unknown"}.intersection(replica["state"] for replica in replicas[name]):
            word = min(transient)
        else:
            word = "down" if minimum or own else "asleep" if maximum else "off"
        sizes = {"ready": ready[name], "min": minimum, "max": maximum}
        models.append(
            {
                "name": name,
                "aliases": model.aliases if model else (),
                "health": word,
                **sizes,
                "waits": list(map(encode, own)),
                "replicas": replicas[name],
            }
        )
    return models


def _replica(node: SeenNode, replica: SeenReplica, tails: Tails) -> Data:
    return {
        "id": replica.id,
        "where": f"{node.name} {gpu_list(replica.gpus)}",
        "profile": replica.profile,
        "state": replica.state if node.reachable else "unknown",
        "message": replica.message,
        "adapters": sorted(replica.adapters),
        "last_lines": list(tails.get(replica.id, ())),
    }


def _node(seen: SeenNode, node: Node | None, snapshot: Snapshot, loan: Loan | None, waits: list[Wait]) -> Data:
    workloads = [_workload("model", r.model, r.state, r.gpus, r.share_mib) for r in seen.replicas if r.live]
    workloads += [
        _workload("job", t.job, t.state, t.gpus, t.share_mib) for t in seen.trainers if t.live and t.role == "trainer"
    ]
    state = "drained" if seen.name in snapshot.cluster_state.drains else node.state if node else "removed"
    return {
        "name": seen.name,
        "state": state if seen.reachable or not node else "unreachable",
        "labels": dict(node.labels) if node else {},
        "cpus": seen.cpus,
        "memory_mib": seen.memory_mib,
        "cards": [_gpu(gpu, node, workloads, is_slurms(seen, gpu, loan)) for gpu in seen.gpus],
        "on_cpu": [workload for workload in workloads if not workload["gpus"]],
        "slurm": loan and {**encode(loan), "jobs": seen.slurm and seen.slurm.jobs},
        "waits": list(map(encode, waits)),
    }


def _workload(kind: str, name: str, state: str, gpus: tuple[int, ...], vram_limit: int | None) -> Data:
    return {"kind": kind, "name": name, "state": state, "gpus": gpus, "mib": vram_limit}


def _gpu(gpu: SeenGpu, node: Node | None, workloads: list[Data], used_by_slurm: bool) -> Data:
    """The agent counts Slurm jobs' VRAM as used by other processes. Here it is shown as Slurm's."""
    excluded = bool(node and node.excludes(gpu.index, gpu.uuid))
    if used_by_slurm and not excluded:
        parts = [{"kind": "slurm", "name": "Slurm", "mib": gpu.memory_mib}]
    else:
        reserved = node.reserve_mib if node else 0
        whole = max(gpu.memory_mib - gpu.foreign_mib - reserved, 0)
        parts = [{**t, "mib": t["mib"] or whole} for t in workloads if gpu.index in t["gpus"]]
        others = {
            "kind": "foreign",
            "name": some(gpu.foreign_processes, 2) or "other processes",
            "mib": gpu.foreign_mib,
        }
        parts += [part for part in (others, {"kind": "reserved", "name": "reserved", "mib": reserved}) if part["mib"]]
    return {
        "index": gpu.index,
        "class": gpu_class_of(gpu.name, gpu.memory_mib) if gpu.name else "",
        "memory_mib": gpu.memory_mib,
        "unusable": gpu.error or ("excluded" if excluded else None),
        "owner": "slurm" if used_by_slurm and not excluded else "llmgw",
        "parts": parts,
    }
