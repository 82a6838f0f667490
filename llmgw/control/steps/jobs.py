"""What each step about a job does."""

from collections.abc import Mapping
from dataclasses import replace

from llmgw.control import job_launch as launches
from llmgw.control import transfer
from llmgw.control.launch import secrets_of
from llmgw.control.secrets import reveal_all
from llmgw.control.steps.context import StepContext, Waiting, handles
from llmgw.model.errors import LlmgwError
from llmgw.model.steps.jobs import (
    Cancel,
    Collect,
    Conclude,
    Initialize,
    JobStep,
    Promote,
    Release,
    Replicate,
    Train,
    started,
)
from llmgw.model.training import JobState, Run
from llmgw.planner.jobs.runs import run_states
from llmgw.protocol.agent import Agent
from llmgw.protocol.launch import Head, JobLaunch
from llmgw.store.paths import artifacts


@handles(Initialize)
def initialize(context: StepContext, step: Initialize) -> Waiting:
    entry = context.snapshot.cluster_state.runs.get(step.run) or Run(step.job)
    yield from _launch(context, step.node, launches.initializer(context.desired, context.snapshot, step, entry))


@handles(Conclude)
def conclude(context: StepContext, step: Conclude) -> None:
    context.cluster_state.note_run(step.run, step.outcome)


@handles(Promote)
def promote(context: StepContext, step: Promote) -> None:
    context.cluster_state.put_lasting(f"served/{step.job}", step.run)


@handles(Train)
def train(context: StepContext, first: Train) -> Waiting:
    parts = [part for part in context.steps if isinstance(part, Train)]
    desired, cluster_state = context.desired, context.cluster_state
    job = desired.job_named[first.job].as_run(first.run)
    for part in parts:
        yield from _bring_files(context, part, job.run, job.files)
        if part.checkpoint:
            yield from context.deliver(part, part.checkpoint, part.node)
    last = context.snapshot.cluster_state.runs.get(job.run) or Run(job.name)
    before = replace(last, attempt=first.attempt, turn=first.turn, progress=None)
    entry = started(job, before, parts, desired.sha, context.snapshot.taken_at)
    cluster_state.read()
    if not cluster_state.note_run(job.run, entry):
        raise context.moved("it was cancelled or started by somebody else")
    head: Head = {}
    try:
        for part in parts:
            launch = launches.trainer(desired, context.snapshot, part, entry, head)
            yield from _launch(context, part.node, launch)
            if not head and (view := context.sessions[part.node].trainer(part.trainer)):
                head = {**view["ports"], "address": launch["address"]}
    except LlmgwError as error:
        # Raising the turn makes the parts that did start outdated, so the next plan stops them.
        cluster_state.note_run(
            job.run, replace(entry, state=JobState.QUEUED, turn=entry.turn + 1, message=str(error)[:500])
        )
        raise


def _bring_files(context: StepContext, step: JobStep, run: str, files: Mapping[str, bytes]) -> Waiting:
    if files:
        yield from context.deliver(step, f"{run}.files", step.node, transfer.InMemory(files))


def _launch(context: StepContext, node: str, launch: JobLaunch) -> Waiting:
    secrets = reveal_all(secrets_of(launch), context.desired.root)
    yield from context.change(node, Agent.start_job, launch=launch, secrets=secrets)


@handles(Release)
def release(context: StepContext, step: Release) -> Waiting:
    desired = context.desired
    nodes = run_states(desired.jobs, context.snapshot)[step.run].entry.nodes
    shared = launches.shared_artifacts(desired)
    for item in (f"{step.run}.{kind}" for kind in desired.job_named[step.job].initializers):
        for node in nodes:
            if not (shared and (yield from context.sessions[node].ask(Agent.artifact_link, item=item, shared=shared))):
                yield from context.deliver(step, item, node)
    for node in nodes:
        yield from context.change(node, Agent.release, id=step.trainer)


@handles(Cancel)
def cancel(context: StepContext, step: Cancel) -> Waiting:
    grace = context.desired.policy.checkpoint_grace if step.checkpoint else 0
    session = context.sessions[step.node]
    yield from context.change(step.node, Agent.stop, id=step.trainer, grace=grace, standby=True)
    context.committed = True
    while session.require_link() and (view := session.trainer(step.trainer)) and view["state"] == "draining":
        context.plan_context.progress(step, view["message"] or "stopping", None)
        yield


@handles(Replicate)
def replicate(context: StepContext, step: Replicate) -> Waiting:
    if not context.holders(step.checkpoint):
        raise context.moved("the checkpoint is gone")
    yield from context.deliver(step, step.checkpoint, step.node)


@handles(Collect)
def collect(context: StepContext, step: Collect) -> Waiting:
    """Copies to a second node first. The copy in the state directory is only a convenience, and may be lost."""
    yield from context.deliver(step, step.run, step.node)
    store = transfer.Local(artifacts(context.desired.name))
    yield from transfer.fetch(step.run, context.holders(step.run), store, context.meter(step, step.run))
    context.cluster_state.put_lasting(f"collected/{step.run}", True)
