"""What each step about a job does."""

from collections.abc import Mapping
from dataclasses import replace

from llmgw.agent.wire import Json
from llmgw.control import transfer
from llmgw.control.errand import Errand, Waiting
from llmgw.control.launch import secrets_of
from llmgw.control.secrets import reveal_all
from llmgw.control.training import launch as launches
from llmgw.model.errors import LlmgwError
from llmgw.model.plan import Cancel, Collect, Conclude, Initialize, JobStep, Promote, Release, Train
from llmgw.model.training import JobState, Run
from llmgw.planner.training.predict import started
from llmgw.store.paths import artifacts


def carry_out(errand: Errand, step: JobStep) -> Waiting:
    record = errand.setting.observer.record
    if isinstance(step, Train):
        yield from _train(errand, [part for part in errand.steps if isinstance(part, Train)])
    elif isinstance(step, Initialize):
        entry = errand.setting.snapshot.record.runs.get(step.run) or Run(step.job)
        launch = launches.initializer(errand.setting.desired, errand.setting.snapshot, step, entry)
        yield from _launch(errand, step.node, launch)
    elif isinstance(step, Release):
        yield from _release(errand, step)
    elif isinstance(step, Cancel):
        yield from _cancel(errand, step)
    elif isinstance(step, Conclude):
        record.note_run(step.run, step.outcome)
    elif isinstance(step, Collect):
        yield from collect(errand, step)
    else:
        assert isinstance(step, Promote)
        record.note_for_good(f"served/{step.job}", step.run)


def _train(errand: Errand, parts: list[Train]) -> Waiting:
    setting, first = errand.setting, parts[0]
    desired, record, job = setting.desired, setting.observer.record, setting.desired.job_named[first.job]
    for part in parts:
        yield from _bring_files(errand, part, job.run, job.files)
        if part.checkpoint:
            yield from errand.deliver(part, part.checkpoint, part.node)
    before = Run(job.name, attempt=first.attempt, turn=first.turn)
    entry = started(job, before, parts, desired.sha, setting.snapshot.taken_at)
    record.read()
    if not record.note_run(job.run, entry):
        raise errand.moved("it was cancelled or started by somebody else")
    head: Json = {}
    try:
        for part in parts:
            launch = launches.trainer(desired, setting.snapshot, part, entry.nodes, head)
            yield from _launch(errand, part.node, launch)
            head = head or {
                **(errand.members[part.node].trainer(part.trainer) or {})["ports"],
                "address": launch["address"],
            }
    except LlmgwError as error:
        # The parts that did start are of an earlier turn from here on, and the next plan stops them.
        record.note_run(job.run, replace(entry, state=JobState.QUEUED, turn=entry.turn + 1, message=str(error)[:500]))
        raise


def _bring_files(errand: Errand, step: JobStep, run: str, files: Mapping[str, bytes]) -> Waiting:
    if files:
        yield from errand.deliver(step, f"{run}.files", step.node, transfer.InMemory(files))


def _launch(errand: Errand, node: str, launch: Json) -> Waiting:
    secrets = reveal_all(secrets_of(launch), errand.setting.desired.root)
    yield from errand.order(node, "start", launch=launch | {"weights": errand.members[node].weights}, secrets=secrets)


def _release(errand: Errand, step: Release) -> Waiting:
    desired = errand.setting.desired
    trainers = (
        trainer for trainer in errand.setting.snapshot.node_named[step.node].trainers if trainer.id == step.trainer
    )
    nodes, shared = next(trainers).nodes, launches.shared_shelf(desired)
    for item in (f"{step.run}.{kind}" for kind in desired.job_named[step.job].initializers):
        for node in nodes:
            if not (shared and (yield from errand.members[node].ask("shelf_link", item=item, shared=shared))):
                yield from errand.deliver(step, item, node)
    for node in nodes:
        yield from errand.order(node, "release", id=step.trainer)


def _cancel(errand: Errand, step: Cancel) -> Waiting:
    grace, member = errand.setting.desired.policy.checkpoint_grace if step.checkpoint else 0, errand.members[step.node]
    yield from errand.order(step.node, "stop", id=step.trainer, grace=grace, standby=True)
    errand.committed = True
    while member.require_link() and (view := member.trainer(step.trainer)) and view["state"] == "draining":
        errand.setting.tell(step, view["message"] or "stopping", None)
        yield


def collect(errand: Errand, step: Collect) -> Waiting:
    """The second node comes first: the store is a convenience, and may be on a disk that is gone tomorrow."""
    yield from errand.deliver(step, step.run, step.node)
    store = transfer.Here(artifacts(errand.setting.desired.name))
    yield from transfer.fetch(step.run, errand.holders(step.run), store, errand.meter(step, step.run))
    errand.setting.observer.record.note_for_good(f"collected/{step.run}", True)
