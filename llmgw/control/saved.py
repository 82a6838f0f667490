"""A plan saved for review, with what it was made from, so that it is carried out as it is or not at all."""

import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from llmgw.config.jsonfile import read_json
from llmgw.control.fleet.state import ReplicatedState
from llmgw.control.steps import kind_of
from llmgw.model.codec import decode, encode
from llmgw.model.desired import Desired
from llmgw.model.digest import config_digests, digest
from llmgw.model.errors import LlmgwError
from llmgw.model.plan import Plan
from llmgw.model.slurm import SeenSlurm
from llmgw.model.snapshot import SeenNode, Snapshot
from llmgw.model.steps.jobs import Train
from llmgw.model.steps.replicas import Start
from llmgw.model.text import clock
from llmgw.model.training import JobState
from llmgw.source.origin import Origin

OTHERS_VRAM_SLACK_MIB = 256  # the VRAM used by other processes, such as a desktop, fluctuates


@dataclass(frozen=True)
class SavedPlan:
    id: str
    plan: Plan
    origin: Origin
    config: Mapping[str, str]
    nodes: tuple[SeenNode, ...]  # the nodes that the plan concerns, as they were when it was made
    gateway: str | None = None  # the digest of its settings, which earlier releases did not save


def to_json(plan: Plan, origin: Origin, desired: Desired, snapshot: Snapshot) -> dict[str, Any]:
    """The plan as `--json` has it, with one more key."""
    source = origin.shown if not Path(origin.source).is_dir() else str(Path(origin.source).resolve())
    made_from = {
        "id": uuid.uuid4().hex,
        "origin": encode(replace(origin, source=source, signers=None)),
        "config": config_digests(desired),
        "gateway": _gateway_digest(desired),
        "nodes": [encode(node) for node in _concerned(plan, snapshot)],
    }
    return {**encode(plan), "made_from": made_from}


def read(path: Path) -> SavedPlan:
    _, data = read_json(path, "plan")
    try:
        made_from = data["made_from"]
        steps = tuple(decode(kind_of(step["action"]), step) for step in data["steps"])
        plan = replace(decode(Plan, {**data, "steps": None}), steps=steps)
        nodes = tuple(decode(SeenNode, node) for node in made_from["nodes"])
        if [step.id for step in steps] != list(range(1, len(steps) + 1)) or any(
            not 0 < id < s.id for s in steps for id in s.after
        ):
            raise ValueError
        origin, config = decode(Origin, made_from["origin"]), dict(made_from["config"])
        return SavedPlan(made_from["id"], plan, origin, config, nodes, made_from.get("gateway"))
    except (KeyError, TypeError, ValueError, AttributeError):
        raise LlmgwError(f"{path} is not a plan as `llmgw plan --out` of this release saves it") from None


def refuse_if_stale(saved: SavedPlan, desired: Desired, snapshot: Snapshot, cluster_state: ReplicatedState) -> None:
    changes = [f"it was applied at {clock(used)}"] if (used := cluster_state.get(f"plan/{saved.id}")) else []
    config = config_digests(desired)
    for key in sorted(config.keys() | saved.config.keys()):
        if config.get(key) != saved.config.get(key):
            changes.append(
                f"{key} {'was added' if key not in saved.config else 'changed' if key in config else 'was removed'}"
            )
    if saved.gateway not in (None, _gateway_digest(desired)):
        changes.append("the gateway's settings or API keys changed")
    for step in saved.plan.steps:
        run = snapshot.cluster_state.runs.get(step.run) if isinstance(step, Train) and not step.rank else None
        if run and isinstance(step, Train) and (run.state, run.turn) != (JobState.QUEUED, step.turn):
            changes.append(f"the job {step.job} is {run.state}")
    then = {node.name: node for node in saved.nodes}
    for name in sorted(then.keys() | {node.name for node in _concerned(saved.plan, snapshot)}):
        now = snapshot.node_named.get(name) or SeenNode(name, reachable=False)
        changes += [f"on {name}, {change}" for change in _differences(then.get(name), now, saved.plan)]
    if changes:
        raise LlmgwError(
            "\n  ".join(["the plan is stale, and nothing was changed; plan again. Since it was made:", *changes[:20]])
        )


def _gateway_digest(desired: Desired) -> str:
    """The paths of the files for TLS differ between checkouts."""
    return digest(replace(desired.gateway, tls=None))


def _concerned(plan: Plan, snapshot: Snapshot) -> list[SeenNode]:
    """The nodes that a step touches, and those with a replica of a model that a step is about."""
    names, models = {step.node for step in plan.steps}, {getattr(step, "model", None) for step in plan.steps}
    return [node for node in snapshot.nodes if node.name in names or any(r.model in models for r in node.replicas)]


def _differences(then: SeenNode | None, now: SeenNode, plan: Plan) -> Iterator[str]:
    if not then:
        yield "a replica of a model in the plan has appeared"
        return
    if then.reachable != now.reachable:
        yield f"the agent has become {'reachable' if now.reachable else 'unreachable'}"
        return
    before, after = (
        {r.id: str(r.state) for r in node.replicas} | {t.id: str(t.state) for t in node.trainers}
        for node in (then, now)
    )
    for id in sorted(before.keys() | after.keys()):
        if before.get(id) != after.get(id):
            yield f"{id} was {before.get(id, 'absent')} and is {after.get(id, 'gone')}"
    if then.draining_since != now.draining_since and not (then.draining_since and now.draining_since):
        yield "a drain has begun or ended"
    had, has = (node.slurm or SeenSlurm() for node in (then, now))
    if then.slurm and (had.state, had.reason, had.setup and had.setup.digest) != (
        has.state,
        has.reason,
        has.setup and has.setup.digest,
    ):
        yield f"its state, reason or setup in Slurm has changed, and it is {has.state or 'without slurmd'}"
    elif had.gpus and had.gpus.held != (has.gpus and has.gpus.held):
        yield "llmgw holds other GPUs in Slurm"
    gpus = {gpu.index: gpu for gpu in now.gpus}
    wanted = {index for step in plan.steps if isinstance(step, Start) and step.node == now.name for index in step.gpus}
    for gpu in (gpu for gpu in then.gpus if gpu.index in wanted):
        present = gpus.get(gpu.index)
        if not present or present.error or (present.uuid, present.memory_mib) != (gpu.uuid, gpu.memory_mib):
            yield f"GPU {gpu.index} is gone, faulty or replaced"
        elif present.foreign_mib > gpu.foreign_mib + OTHERS_VRAM_SLACK_MIB:
            yield f"other processes use {present.foreign_mib} MiB of GPU {gpu.index}, and used {gpu.foreign_mib}"
