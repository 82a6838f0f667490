"""Training jobs, as text and as JSON."""

from typing import Any

from llmgw.cli.render.output import Line, Span, columns
from llmgw.model.codec import encode
from llmgw.model.desired import Desired
from llmgw.model.plan import Plan
from llmgw.model.snapshot import Snapshot
from llmgw.model.text import clock, short, some
from llmgw.model.training import MASTER_PORT, Initializer, Job, JobState, Resources
from llmgw.planner.jobs.runs import RunState
from llmgw.web.jobs import current, job_data

_STYLES = {JobState.DONE: "green", JobState.FAILED: "red", JobState.RUNNING: "cyan"}
_WIDTH, _HEIGHT = 60, 10


def job_row(job: dict[str, Any]) -> list[Span]:
    figures = [f"step {job['step']} of {job['steps']}"] * bool(job["steps"])
    figures += [f"loss {job['loss']:.3f}"] if job["loss"] is not None else []
    message = f"served as {job['model']}:{job['name']}" if job["served"] else job["message"]
    name: Span = (job["name"], "bold") if job["current"] else (job["run"], "dim")
    return [name, (job["state"], _STYLES.get(job["state"], "yellow")), some(job["nodes"]), ", ".join(figures), message]


def job_rows(desired: Desired, snapshot: Snapshot, plan: Plan) -> list[list[Span]]:
    return [job_row(job_data(run, snapshot, plan)) for run in current(desired, snapshot)]


def job_lines(run: RunState, job: dict[str, Any]) -> list[Line]:
    facts = {
        "run": run.id + (f", attempt {job['attempt']}" if job["attempt"] > 1 else ""),
        "since": run.entry.at and clock(run.entry.at),
        "commit": job["commit"] and short(job["commit"]),
        "base": run.entry.base,
        "data": job["examples"]
        and f"{job['examples']} examples, {job['tokens']} tokens, {job['trained_tokens']} with loss",
        "held-out loss": job["held_out_loss"] is not None and f"{job['held_out_loss']:.3f}",
        "peak memory": job["peak_mib"] and f"{job['peak_mib']} MiB",
        "kept on": some(job["kept_on"]),
    }
    rows: list[list[Span]] = [[name, str(value)] for name, value in facts.items() if value]
    return [*columns([job_row(job)], indent=""), *columns(rows), *_curve(job["curve"])]


def _curve(points: tuple[tuple[float, ...], ...]) -> list[Line]:
    if len(points) < 2:
        return []
    first, last = points[0][0], points[-1][0]
    low, high = min(loss for _, loss in points), max(loss for _, loss in points)
    grid = [[" "] * _WIDTH for _ in range(_HEIGHT)]
    for step, loss in points:
        row = round((high - loss) / (high - low or 1) * (_HEIGHT - 1))
        grid[row][round((step - first) / (last - first or 1) * (_WIDTH - 1))] = "*"
    labels = [f"{high:.3f}", *[""] * (_HEIGHT - 2), f"{low:.3f}"]
    lines: list[Line] = [[f"{label:>9} |", ("".join(row), "cyan")] for label, row in zip(labels, grid, strict=True)]
    return [
        [],
        *lines,
        [f"{'loss':>9} +{'-' * _WIDTH}"],
        [f"{'':>11}{f'step {first:g}':<{_WIDTH // 2}}{last:>{_WIDTH // 2}g}"],
    ]


def resolved(job: Job) -> dict[str, Any]:
    """The job with its runtime merged in. A secret is shown as its source, never as its value."""
    placed = {"PET_NODE_RANK": "<rank>", "PET_MASTER_ADDR": "<address of rank 0>", "PET_MASTER_PORT": str(MASTER_PORT)}
    plain = ("name", "run", "runtime", "suspend", "serve", "model", "base", "data_digest", "node", "num_nodes")
    return {
        "format": 1,
        **{key: getattr(job, key) for key in (*plain, "command", "args", "packages", "labels", "annotations")},
        "gpu_memory_mib": job.share_mib,
        "lora": job.lora and vars(job.lora),
        **{
            key: getattr(job, key)
            for key in ("image", "requirements", "node_selector", "priority", "timeout", "datasets")
        },
        **encode(job.reading),
        "gpu": job.need and encode(job.need),
        "estimate": job.estimate and job.estimate[1],
        "files": sorted(job.files),
        "resources": encode(job.resources),
        "env": {**_env(job), **job.torch_env, **(placed if job.torch else {})},
        "initializers": {kind: _initializer(initializer) for kind, initializer in job.initializers.items()},
        "gang": None if job.gang_timeout is None else _gang(job, job.gang_timeout),
    }


def _env(owner: Job | Initializer) -> dict[str, Any]:
    return {name: value if isinstance(value, str) else encode(value) for name, value in owner.env.items()}


def _initializer(initializer: Initializer) -> dict[str, Any]:
    env = _env(initializer) | ({"STORAGE_URI": initializer.storage_uri} if initializer.storage_uri else {})
    secret = initializer.secret and encode(initializer.secret)
    return {"command": initializer.command, "env": env, "secret": secret, "resources": encode(initializer.resources)}


def _gang(job: Job, timeout: float) -> dict[str, Any]:
    first, other = vars(job.needs(0)), vars(job.needs(1))
    total = Resources(**{key: first[key] + other[key] * (job.num_nodes - 1) for key in first})
    seconds = int(timeout) if timeout.is_integer() else timeout
    return {
        "min_members": job.num_nodes + bool(job.initializers),
        "min_resources": encode(total),
        "timeout_seconds": seconds,
    }
