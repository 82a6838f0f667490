"""The output of `llmgw status`, as text and as JSON."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from llmgw.cli.render.gpumap import LEVEL_STYLES
from llmgw.cli.render.jobs import job_rows
from llmgw.cli.render.output import Line, Span, columns
from llmgw.cli.render.plan import owners, summary, title, waiting_lines
from llmgw.model.codec import encode
from llmgw.model.desired import Desired, Model, Node, NodeState
from llmgw.model.gpu_owners import is_slurms
from llmgw.model.gpus import gpu_class_of
from llmgw.model.plan import Plan, Why
from llmgw.model.slurm import Loan, Phase, SeenSlurm
from llmgw.model.snapshot import SeenGpu, SeenNode, SeenReplica, Snapshot, State, ready_counts
from llmgw.model.text import clock, count, gpu_list, iso, short, some, span
from llmgw.planner.health import Health
from llmgw.web.jobs import current, job_data

_STYLES = {State.READY: "green", State.STARTING: "yellow", State.DRAINING: "yellow", State.FAILED: "red"}
Placed = list[tuple[SeenNode, SeenReplica]]


def _by_model(desired: Desired, snapshot: Snapshot) -> dict[str, Placed]:
    found: dict[str, Placed] = defaultdict(list, {model.name: [] for model in desired.models})
    for node in snapshot.nodes:
        for replica in node.replicas:
            found[desired.aliased.get(replica.model, replica.model)].append((node, replica))
    return dict(sorted(found.items()))


def status_data(desired: Desired, snapshot: Snapshot, plan: Plan, health: Health, holder: str | None) -> dict[str, Any]:
    models, ready, cluster_state = [], ready_counts(snapshot, desired.aliased), encode(snapshot.cluster_state)
    for name, placed in _by_model(desired, snapshot).items():
        model = desired.model_named.get(name)
        replicas = [{"node": node.name, **encode(replica)} for node, replica in placed]
        models.append(
            {"name": name, "wanted": model.min_replicas if model else 0, "ready": ready[name], "replicas": replicas}
        )
    return {
        "format": 1,
        "cluster": desired.name,
        "taken_at": iso(snapshot.taken_at),
        "commit": plan.commit,
        **{key: cluster_state.get(key) for key in ("fetched", "attempted", "applied", "pause")},
        "drains": cluster_state.get("drains", {}),
        "held_by": holder,
        "in_sync": health.in_sync,
        "health": encode(health),
        "models": models,
        "upstreams": [{"name": each.name, "url": each.url, "model": each.model} for each in desired.upstreams],
        "fallbacks": desired.fallbacks,
        "nodes": [_node_data(node, plan.slurm.nodes.get(node.name)) for node in snapshot.nodes],
        "waiting": [encode(wait) for wait in plan.waiting],
        "warnings": list(plan.warnings),
        "jobs": [job_data(run, snapshot, plan) for run in current(desired, snapshot)],
        "slurm": encode(plan.slurm),
    }


def _node_data(seen: SeenNode, loan: Loan | None) -> dict[str, Any]:
    gpus = [{**encode(gpu), "owner": "slurm" if is_slurms(seen, gpu, loan) else "llmgw"} for gpu in seen.gpus]
    return {**encode(seen), "gpus": gpus}


def status_lines(desired: Desired, snapshot: Snapshot, plan: Plan, health: Health, holder: str | None) -> list[Line]:
    lines: list[Line] = [[(f"Cluster {desired.name}", "bold"), f", config {title(desired)}" if desired.commit else ""]]
    lines.append(
        ["Health: ", (health.level, LEVEL_STYLES[health.level]), f" ({health.summary}), as of {clock(health.as_of)}"]
    )
    lines += _revisions(snapshot)
    if holder:
        lines.append([f"The lease is with {holder}"])
    ready = ready_counts(snapshot, desired.aliased)
    nodes = [
        row
        for node in snapshot.nodes
        for row in _node_rows(
            desired.node_named, node, node.name in snapshot.cluster_state.drains, plan.slurm.nodes.get(node.name)
        )
    ]
    models = [
        row
        for name, placed in _by_model(desired, snapshot).items()
        for row in _model_rows(name, desired.model_named.get(name), placed, ready[name], snapshot.taken_at)
    ]
    others = tuple(wait for wait in plan.waiting if wait.kind != "job" or wait.code is Why.GATED)  # jobs have rows
    for part in (
        columns(nodes),
        columns(models),
        columns([[(each.name, "bold"), "upstream", f"{each.model} at {each.url}"] for each in desired.upstreams]),
        [[f"{name} falls back to {', '.join(others)}"] for name, others in desired.fallbacks.items()],
        columns(job_rows(desired, snapshot, plan)),
        columns(_slurm_rows(snapshot, plan)),
        waiting_lines(replace(plan, waiting=others)),
    ):
        lines += [[], *part] if part else []
    return [*lines, [], [(_sync_state(snapshot, plan, health), "bold")]]


def _sync_state(snapshot: Snapshot, plan: Plan, health: Health) -> str:
    fetched = snapshot.cluster_state.fetched
    if plan.steps:
        return f"Out of sync: {summary(plan)} See `llmgw plan`."
    if not health.in_sync:
        return f"Out of sync, with no step to take now; {len(plan.waiting)} waiting."
    return (
        "In sync, but not with the controller's newest commit."
        if fetched and (fetched.rejected or fetched.awaiting_approval)
        else "In sync."
    )


def _revisions(snapshot: Snapshot) -> list[Line]:
    cluster_state, rows, problems = snapshot.cluster_state, [], []
    if fetched := cluster_state.fetched:
        rows.append(["fetched", short(fetched.revision or "nothing")])
        approval = fetched.awaiting_approval and f"{fetched.awaiting_approval}; `llmgw approve` lets it through"
        problems = [
            ("fetch failed", fetched.error),
            ("rejected", fetched.rejected),
            ("awaiting approval", approval),
            ("blocked", fetched.blocked),
        ]
    for label, known in ("attempted", cluster_state.attempted), ("applied", cluster_state.applied):
        if known:
            subject = f'"{known.subject[:72]}", ' if known.subject else ""
            rows.append(
                [label, short(known.revision), f"{subject}{span(snapshot.taken_at - known.at)} ago, by {known.by}"]
            )
    problem_lines: list[Line] = [
        ["  ", (f"{label}: ", "bold red"), text.replace("\n", "\n    ")] for label, text in problems if text
    ]
    return [*columns(rows), *problem_lines]


def _node_rows(declared: Mapping[str, Node], seen: SeenNode, drained: bool, loan: Loan | None) -> list[list[Span]]:
    node = declared.get(seen.name)
    node = replace(node, state=NodeState.DRAINED) if node and drained else node
    state: Span = (
        ("removed", "red") if not node else (node.state.value, "green" if node.state is NodeState.READY else "yellow")
    )
    if node and not seen.reachable:
        return [[(seen.name, "bold"), ("unreachable", "red")]]
    rows: list[list[Span]] = [
        [(seen.name, "bold"), state, f"{count(seen.cpus, 'CPU')}, {seen.memory_mib / 1024:.0f} GiB"]
    ]
    for gpu in seen.gpus:
        use = "excluded" if node and node.excludes(gpu.index, gpu.uuid) else _use(seen, gpu, loan)
        rows.append(["", f"GPU {gpu.index}", gpu_class_of(gpu.name, gpu.memory_mib) if gpu.name else "", use])
    return rows


def _slurm_rows(snapshot: Snapshot, plan: Plan) -> list[list[Span]]:
    rows: list[list[Span]] = []
    for name, loan in plan.slurm.nodes.items():
        slurm = (seen.slurm if (seen := snapshot.node_named.get(name)) else None) or SeenSlurm()
        jobs = count(slurm.jobs, "job") if slurm.jobs else ""
        why = loan.reason + (f"; expected back at {clock(loan.back_at)}" if loan.back_at else "")
        phase = loan.phase.value, "green" if loan.phase in (Phase.LLMGW, Phase.LENT) else "yellow"
        rows.append([f"  {name}", phase, slurm.state or "", jobs, "; ".join(filter(None, (owners(loan), why)))])
    title: list[Span] = [(f"Slurm, containers {plan.slurm.containers}", "bold")]
    return rows and [title, *rows]


def _use(seen: SeenNode, gpu: SeenGpu, loan: Loan | None) -> str:
    replicas = [replica for replica in seen.replicas if replica.live and gpu.index in replica.gpus]
    parts = [replica.model + (f" ({replica.share_mib} MiB)" if replica.share_mib else "") for replica in replicas]
    jobs = [trainer for trainer in seen.trainers if trainer.live and gpu.index in trainer.gpus]
    parts += [f"job {trainer.job}" + (f" ({trainer.share_mib} MiB)" if trainer.share_mib else "") for trainer in jobs]
    if is_slurms(seen, gpu, loan):
        parts.append("lent to Slurm")
    if gpu.foreign_mib:
        parts.append(f"{gpu.foreign_mib} MiB used by {some(gpu.foreign_processes) or 'other processes'}")
    return gpu.error or ", ".join(parts) or "free"


def _model_rows(name: str, model: Model | None, placed: Placed, ready: int, now: float) -> list[list[Span]]:
    wanted = model.min_replicas if model else 0
    health = f"{ready} of {max(wanted, min(ready, model.max_replicas))} ready" if model else "not in the catalog"
    rows: list[list[Span]] = [[(name, "bold"), (health, "green" if model and ready >= wanted else "red")]]
    for node, replica in placed:
        state = (f"{replica.state} for {span(now - (replica.since or now))}", _STYLES.get(replica.state, ""))
        port = f"127.0.0.1:{replica.port}" if replica.state is State.READY and replica.port else ""
        where = f"{node.name} {gpu_list(replica.gpus)}"
        rows.append(
            [
                f"  {replica.id}",
                state if node.reachable else ("unknown", "red"),
                where,
                replica.profile,
                replica.message or " ".join([port, *(f":{name}" for name in replica.adapters)]),
            ]
        )
    return rows
