"""What there is to see of training jobs, as plain data."""

from typing import Any

from llmgw.model.desired import Desired
from llmgw.model.plan import Plan
from llmgw.model.snapshot import Snapshot, State
from llmgw.model.training import JobState, Progress
from llmgw.model.words import iso
from llmgw.planner.training.runs import Case, cases


def current(desired: Desired, snapshot: Snapshot) -> list[Case]:
    return [case for case in cases(desired, snapshot).values() if case.job] if desired.jobs else []


def job_data(case: Case, snapshot: Snapshot, plan: Plan) -> dict[str, Any]:
    entry, (state, message) = case.entry, case.standing
    if state is JobState.QUEUED and case.job:
        waits = (wait.reason for wait in plan.waiting if (wait.kind, wait.name) == ("job", entry.job))
        message = next(waits, "the loop or the next apply starts it")
    ready = (replica for node in snapshot.nodes for replica in node.replicas if replica.state is State.READY)
    progress = case.progress or Progress()
    return {
        "name": entry.job,
        "run": case.id,
        "current": case.job is not None,
        "state": state,
        "message": message,
        "attempt": entry.attempt,
        "since": entry.at and iso(entry.at),
        "nodes": list(entry.nodes),
        "model": entry.model or (case.job and case.job.model),
        "commit": entry.commit,
        **{key: getattr(progress, key) for key in ("step", "steps", "loss", "held_out_loss", "peak_mib", "curve")},
        "kept_on": [node.name for node in case.holders],
        "served": any(case.id in replica.adapters.values() for replica in ready),
    }
