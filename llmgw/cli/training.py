"""The verbs of `llmgw train` that contact the nodes."""

import sys
import time
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from llmgw.agent.artifacts import ArtifactStore
from llmgw.cli import live, logs, options
from llmgw.cli.console import Console
from llmgw.cli.render.jobs import job_lines, job_row
from llmgw.cli.render.output import Line, as_json, columns, note, show
from llmgw.control import transfer
from llmgw.control.apply import Apply, require_a_node
from llmgw.control.fleet.connections import Fleet
from llmgw.control.fleet.lease import Held, holder_of, whoami
from llmgw.control.fleet.observe import Observer
from llmgw.model.desired import Desired
from llmgw.model.errors import LlmgwError
from llmgw.model.plan import Plan
from llmgw.model.snapshot import Snapshot
from llmgw.model.steps.jobs import Cancel
from llmgw.model.text import count, no_job
from llmgw.model.training import Job, JobState, Run
from llmgw.planner.jobs.runs import RunState, run_named, run_states
from llmgw.planner.plan import plan as make_plan
from llmgw.protocol.errors import Refusal
from llmgw.store.paths import artifacts
from llmgw.web.jobs import job_data


def run(args: Namespace) -> None:
    desired = options.read_config_or_cached(args)
    job, store = desired.job_named.get(args.job), artifacts(desired.name)
    if args.verb == "download" and _has_sound_copy(store, id := job.run if job else args.job):
        return _save(store, id, args)
    with live.connected(desired) as fleet:
        require_a_node(fleet)
        observer = Observer(fleet)
        snapshot = observer.snapshot()
        known = run_states(desired.jobs, snapshot)
        if args.verb == "list":
            plan = make_plan(desired, snapshot)
            jobs = [
                job_data(run_state, snapshot, plan)
                for run_state in known.values()
                if run_state.job or run_state.active or args.all
            ]
            lines = columns([job_row(job) for job in jobs], indent="") or [
                ["There is no job; they are read from training/."]
            ]
            return _report(args, {"jobs": jobs}, lines)
        run_state = run_named(known, args.job)
        if not run_state:
            raise LlmgwError(no_job(args.job, [*desired.job_named, *known]))
        if args.verb == "show":
            data = job_data(run_state, snapshot, make_plan(desired, snapshot))
            return _report(args, data, job_lines(run_state, data))
        if args.verb == "logs":
            return _logs(desired.jobs, observer, run_state, args)
        if args.verb == "download":
            _fetch(fleet, run_state, store)
            return _save(store, run_state.id, args)
        message = _cancel(desired, observer, run_state) if args.verb == "cancel" else _retry(job, observer, run_state)
        return _report(args, {"run": run_state.id, "message": message}, [[message]])


def _report(args: Namespace, data: dict[str, object], lines: list[Line]) -> None:
    if args.json:
        sys.stdout.write(as_json({"format": 1, **data}))
    else:
        show(lines)


def _logs(jobs: Sequence[Job], observer: Observer, run_state: RunState, args: Namespace) -> None:
    fleet = observer.fleet
    if args.follow and run_state.job and not run_state.current and not run_state.entry.state.ended:
        note(f"Waiting for {args.job} to start")
        while len(run_state.trainers) < max(len(run_state.entry.nodes), 1) and not run_state.entry.state.ended:
            time.sleep(1)
            fleet.refresh()
            run_state = run_states(jobs, observer.snapshot(store_last_seen=False))[run_state.id]
    sources = [
        (fleet.sessions[node.name], trainer.id)
        for node, trainer in run_state.current or run_state.strays
        if node.reachable
    ]
    if not sources:
        raise LlmgwError(f"no reachable node has a log of {args.job}, which is {run_state.status.state}")
    logs.print_logs(sources, args)


def _cancel(desired: Desired, observer: Observer, run_state: RunState) -> str:
    """The lease's holder stops the job's trainers. If there is none, this stops them, and takes no other step."""
    state, fleet = run_state.status.state, observer.fleet
    outcome = replace(run_state.entry, state=JobState.CANCELLED, at=time.time(), progress=run_state.progress)
    if state.ended or not observer.cluster_state.note_run(
        run_state.id, replace(outcome, message=f"it was cancelled by {whoami()}")
    ):
        raise LlmgwError(f"{run_state.entry.job} has ended already" + (f": it is {state}" if state.ended else ""))

    def planner(desired: Desired, snapshot: Snapshot) -> Plan:
        steps = make_plan(desired, snapshot).steps
        return Plan(steps=tuple(s for s in steps if isinstance(s, Cancel) and s.trainer.startswith(f"{run_state.id}.")))

    if run_state.active and not holder_of(fleet):
        with suppress(Held):
            Apply(desired, Console(desired, ask=False, as_json=True), "train cancel", planner, whole=False).run()
    return f"{run_state.entry.job} is cancelled."


def _retry(job: Job | None, observer: Observer, run_state: RunState) -> str:
    entry, state = run_state.entry, run_state.status.state
    if job and job.refusal:
        raise LlmgwError(f"{job.name} cannot be run again: {job.refusal}")
    if job and job.run != run_state.id and state.ended:
        observer.cluster_state.note_run(job.run, Run(job.name, at=time.time()))
        return f"{job.name} is queued as a new run, on its data as it is read now."
    if state not in (JobState.FAILED, JobState.CANCELLED) or not run_state.job:
        why = f"is {state}" if run_state.job else "is not in the config as it was then"
        raise LlmgwError(f"only a failed or cancelled job can be run again, and {entry.job} {why}")
    observer.cluster_state.note_run(
        run_state.id, Run(entry.job, attempt=entry.attempt + 1, turn=entry.turn + 1, at=time.time())
    )
    return f"{entry.job} is queued again. The controller or the next apply starts it."


def _has_sound_copy(store: ArtifactStore, id: str) -> bool:
    """A damaged copy is set aside, so that one from a node can take its place."""
    with suppress(Refusal, OSError):
        store.verify(id)
        return True
    return False


def _fetch(fleet: Fleet, run_state: RunState, store: ArtifactStore) -> None:
    if run_state.status.state is not JobState.DONE:
        raise LlmgwError(
            f"{run_state.entry.job} is {run_state.status.state}, and has nothing to download; "
            "see `llmgw train list --all`"
        )
    if _has_sound_copy(store, run_state.id):
        return
    sources = [transfer.OnNode(fleet.sessions[node.name]) for node in run_state.holders if node.reachable]
    for _ in transfer.fetch(run_state.id, sources, transfer.Local(store), lambda *_: None):
        fleet.changed.wait(0.25)
        fleet.changed.clear()


def _save(store: ArtifactStore, id: str, args: Namespace) -> None:
    folder: Path = args.out or Path(args.job)
    manifest = store.manifest(id)
    if taken := next((folder / name for name in manifest if (folder / name).exists()), None):
        raise LlmgwError(f"{taken} exists already, and download overwrites nothing")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, file in manifest.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with (folder / name).open("xb") as saved:
                for number, digest in enumerate(file["pieces"]):
                    saved.write(store.piece(id, name, number, digest))
    except OSError as error:
        raise LlmgwError(f"{error.filename or folder}: {error.strerror}") from None
    except Refusal as refusal:
        raise LlmgwError(f"{refusal}; empty {folder} and download again") from None
    _report(
        args,
        {"run": id, "files": [str(folder / name) for name in manifest]},
        [[f"Saved {count(len(manifest), 'file')} of {id} in {folder}."]],
    )
