"""Training jobs as JSON data, for the page and the command line."""

from typing import Any

from llmgw.model.desired import Desired
from llmgw.model.plan import Plan
from llmgw.model.snapshot import Snapshot, State
from llmgw.model.text import iso
from llmgw.model.training import JobState, Progress
from llmgw.planner.jobs.runs import RunState, run_states


def current(desired: Desired, snapshot: Snapshot) -> list[RunState]:
    return [run for run in run_states(desired.jobs, snapshot).values() if run.job] if desired.jobs else []


def job_data(run: RunState, snapshot: Snapshot, plan: Plan) -> dict[str, Any]:
    entry, (state, message, _) = run.entry, run.status
    if state is JobState.QUEUED and run.job:
        waits = (wait.reason for wait in plan.waiting if (wait.kind, wait.name) == ("job", entry.job))
        message = next(waits, "the controller or the next apply starts it")
    ready = (replica for node in snapshot.nodes for replica in node.replicas if replica.state is State.READY)
    progress = run.progress or Progress()
    return {
        "name": entry.job,
        "run": run.id,
        "current": run.job is not None,
        "state": state,
        "message": message,
        "attempt": entry.attempt,
        "since": entry.at and iso(entry.at),
        "nodes": list(entry.nodes),
        "model": entry.model or (run.job and run.job.model),
        "commit": entry.commit,
        **{key: getattr(progress, key) for key in ("step", "steps", "loss", "held_out_loss", "peak_mib", "curve")},
        **{key: getattr(progress, key) for key in ("examples", "tokens", "trained_tokens")},
        "kept_on": [node.name for node in run.holders],
        "served": any(run.id in replica.adapters.values() for replica in ready),
    }
