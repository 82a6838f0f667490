"""The verbs of `llmgw train` that ask the fleet."""

import sys
import time
from argparse import Namespace
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from llmgw.agent.shelf import Shelf, checksum
from llmgw.cli import live, logs, options
from llmgw.cli.operator import Console
from llmgw.cli.render.jobs import job_lines, job_row
from llmgw.cli.render.output import Line, as_json, columns, note, show
from llmgw.control import transfer
from llmgw.control.apply import Apply, require_a_node
from llmgw.control.fleet import Fleet
from llmgw.control.lease import Held, holder_of, whoami
from llmgw.control.observe import Observer
from llmgw.model.desired import Desired
from llmgw.model.errors import LlmgwError
from llmgw.model.plan import Cancel, Plan
from llmgw.model.snapshot import Snapshot
from llmgw.model.training import JobState, Run
from llmgw.model.words import count, no_job
from llmgw.planner.plan import plan as make_plan
from llmgw.planner.training.runs import Case, cases
from llmgw.store.paths import artifacts
from llmgw.web.jobs import job_data


def run(args: Namespace) -> None:
    desired = options.read_config_anyhow(args)
    job, store = desired.job_named.get(args.job), artifacts(desired.name)
    if args.verb == "download" and (id := job.run if job else args.job) in store.items():
        return _save(store, id, args)
    with live.connected(desired) as fleet:
        require_a_node(fleet)
        observer = Observer(fleet)
        snapshot = observer.snapshot()
        known = cases(desired, snapshot)
        if args.verb == "list":
            plan = make_plan(desired, snapshot)
            jobs = [job_data(case, snapshot, plan) for case in known.values() if case.job or case.active or args.all]
            lines = columns([job_row(job) for job in jobs], indent="") or [
                ["There is no job; they are read from training/."]
            ]
            return _report(args, {"jobs": jobs}, lines)
        case = known.get(job.run if job else args.job)
        if not case:
            raise LlmgwError(no_job(args.job, [*desired.job_named, *known]))
        if args.verb == "show":
            data = job_data(case, snapshot, make_plan(desired, snapshot))
            return _report(args, data, job_lines(case, data))
        if args.verb == "logs":
            return _logs(observer, case, args)
        if args.verb == "download":
            _fetch(fleet, case, store)
            return _save(store, case.id, args)
        said = (_cancel if args.verb == "cancel" else _retry)(observer, case)
        return _report(args, {"run": case.id, "message": said}, [[said]])


def _report(args: Namespace, data: dict[str, object], lines: list[Line]) -> None:
    if args.json:
        sys.stdout.write(as_json({"format": 1, **data}))
    else:
        show(lines)


def _logs(observer: Observer, case: Case, args: Namespace) -> None:
    fleet = observer.fleet
    if args.follow and case.job and not case.own and not case.entry.state.ended:
        note(f"Waiting for {args.job} to start")
        while len(case.trainers) < max(len(case.entry.nodes), 1) and not case.entry.state.ended:
            time.sleep(1)
            fleet.refresh()
            case = cases(fleet.desired, observer.snapshot(leave_sightings=False))[case.id]
    sources = [(fleet.members[node.name], trainer.id) for node, trainer in case.own or case.strays if node.reachable]
    if not sources:
        raise LlmgwError(f"no reachable node has a log of {args.job}, which is {case.standing[0]}")
    logs.print_logs(sources, args)


def _cancel(observer: Observer, case: Case) -> str:
    """Whoever holds the fleet stops its trainers. With nobody there, this does, and nothing else."""
    state, fleet = case.standing[0], observer.fleet
    outcome = replace(case.entry, state=JobState.CANCELLED, at=time.time(), progress=case.progress)
    if state.ended or not observer.record.note_run(
        case.id, replace(outcome, message=f"it was cancelled by {whoami()}")
    ):
        raise LlmgwError(f"{case.entry.job} has ended already" + (f": it is {state}" if state.ended else ""))

    def planner(desired: Desired, snapshot: Snapshot) -> Plan:
        steps = make_plan(desired, snapshot).steps
        return Plan(steps=tuple(s for s in steps if isinstance(s, Cancel) and s.trainer.startswith(f"{case.id}.")))

    if case.active and not holder_of(fleet):
        with suppress(Held):
            Apply(
                fleet.desired, Console(fleet.desired, ask=False, as_json=True), "train cancel", planner, whole=False
            ).run()
    return f"{case.entry.job} is cancelled."


def _retry(observer: Observer, case: Case) -> str:
    entry, state = case.entry, case.standing[0]
    if state not in (JobState.FAILED, JobState.CANCELLED) or not case.job:
        why = f"is {state}" if case.job else "is not in the config as it was then"
        raise LlmgwError(f"only a failed or cancelled job can be run again, and {entry.job} {why}")
    observer.record.note_run(case.id, Run(entry.job, attempt=entry.attempt + 1, turn=entry.turn + 1, at=time.time()))
    return f"{entry.job} is queued again. The loop or the next apply starts it."


def _fetch(fleet: Fleet, case: Case, store: Shelf) -> None:
    if case.standing[0] is not JobState.DONE:
        raise LlmgwError(
            f"{case.entry.job} is {case.standing[0]}, and has nothing to download; see `llmgw train list --all`"
        )
    sources = [transfer.OnNode(fleet.members[node.name]) for node in case.holders if node.reachable]
    for _ in transfer.fetch(case.id, sources, transfer.Here(store), lambda *_: None):
        fleet.changed.wait(0.25)
        fleet.changed.clear()


def _save(store: Shelf, id: str, args: Namespace) -> None:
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
                    if checksum(piece := store.piece(id, name, number)) != digest:
                        store.drop(id)
                        raise LlmgwError(f"the store's copy of {name} was damaged; empty {folder} and download again")
                    saved.write(piece)
    except OSError as error:
        raise LlmgwError(f"{error.filename or folder}: {error.strerror}") from None
    _report(
        args,
        {"run": id, "files": [str(folder / name) for name in manifest]},
        [[f"Saved {count(len(manifest), 'file')} of {id} in {folder}."]],
    )
