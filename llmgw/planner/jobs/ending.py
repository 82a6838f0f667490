"""Ends the runs and turns that are over or must be, and stops their trainers. It comes before the models' steps."""

from collections.abc import Container, Iterator, Mapping
from dataclasses import replace

from llmgw.model.plan import Forget
from llmgw.model.snapshot import SeenNode
from llmgw.model.steps.jobs import Cancel, Conclude
from llmgw.model.text import some
from llmgw.model.training import JobState, Stage
from llmgw.planner.builder import Ids, PlanBuilder
from llmgw.planner.jobs.checkpoints import latest_checkpoint, outdated
from llmgw.planner.jobs.runs import EndedRuns, Placed, RunState, Status, TrainerAllocations
from llmgw.planner.state.capacity import Capacity
from llmgw.planner.state.hosts import Host


def end_runs(
    runs: Mapping[str, RunState],
    trainers: TrainerAllocations,
    job_names: Container[str],
    preempted: Mapping[str, str],
    now: float,
    capacity: Capacity,
    builder: PlanBuilder,
) -> EndedRuns:
    """`preempted` has the runs that give their GPUs to a model, with the reason. Sets each host's `jobs`."""
    ended = EndedRuns({}, {}, dict(trainers))
    for run in runs.values():
        status = _next_status(run, capacity.host_named, job_names, preempted.get(run.id), now)
        after: Ids = ()
        if status:
            ended.concluded[run.id] = _conclude(run, status, now, builder)
            after = (ended.concluded[run.id],)
        for node, trainer in run.strays + (run.current if status or not run.active else []):
            if node.reachable and (allocation := ended.still_training.pop((node.name, trainer.id), None)):
                reason = status.message if status else _why_cancel(run)
                [(host, gpus)] = allocation.spots
                step = _cancel(run, (node, trainer), reason, after, builder)
                builder.frees(step, host, gpus)
                ended.cancels[host] = (*ended.cancels.get(host, ()), step)
                capacity.unbook(allocation)
        for node, trainer in run.current + run.strays:
            if (node.name, trainer.id) in ended.still_training:
                capacity.host_named[node.name].jobs[run.id] = trainer.job, run.needs(trainer.rank)
    return ended


def _next_status(
    run: RunState, host_named: Mapping[str, Host], job_names: Container[str], preempted: str | None, now: float
) -> Status | None:
    """The state that the run's entry should take now. None: it stays as it is."""
    entry, status = run.entry, run.status
    if status.state.ended and not entry.state.ended:
        return Status(status.state, status.message or "it has finished")
    if not run.active:
        return None
    finished = {node.name for node, trainer in run.trainers if trainer.state is Stage.DONE}
    for name in entry.nodes:
        host = host_named.get(name)
        if not host:
            return _lost(run, f"{name} has left cluster.yaml")
        if host.lost_at is not None and host.lost_at <= now and name not in finished:
            return _lost(run, f"{name} is lost: {host.seen.error or 'it does not answer'}")
    if not run.job:
        why = "its job was changed" if entry.job in job_names else "its job is no longer in the config"
        return Status(JobState.CANCELLED, why)
    if interruption := run.interruption:
        return _lost(run, interruption)
    if (deadline := forming_ends(run)) and now >= deadline:
        doing = some([trainer.role for _, trainer in run.current if trainer.live and trainer.role != "trainer"])
        why = f"the gang did not form within {run.job.gang_timeout:g}s (gang.timeout)"
        return Status(JobState.FAILED, why + (f"; it was waiting for its initializers: {doing}" if doing else ""))
    hosts = [host_named[name] for name in entry.nodes]
    present = {node.name for node, trainer in run.trainers if trainer.state not in (Stage.STOPPING, Stage.STOPPED)}
    gpus = {(node.name, index) for node, trainer in run.current if trainer.live for index in trainer.gpus}
    reasons = [
        "it is suspended" if run.job.suspend else None,
        *(host.why_leave(gpu for index, gpu in host.gpus.items() if (host.name, index) in gpus) for host in hosts),
        preempted,
        *(
            f"its start on {host.name} was cut off"
            for host in hosts
            if host.seen.reachable and host.name not in present
        ),
    ]
    return next((Status(JobState.QUEUED, reason) for reason in reasons if reason), None)


def _lost(run: RunState, why: str) -> Status:
    return Status(JobState.QUEUED, why, interrupted=True) if run.resumes else Status(JobState.FAILED, why)


def forming_ends(run: RunState) -> float | None:
    """A gang's time runs from when its last member has installed what it needs, which may take long the first time."""
    job, stages = run.job, [trainer.state for _, trainer in run.trainers]
    if not (job and job.gang_timeout) or stages != [Stage.WAITING] * len(run.entry.nodes):
        return None
    scripts = {role for role, initializer in job.initializers.items() if initializer.command}
    if any(trainer.role in scripts and trainer.state is Stage.STARTING for _, trainer in run.current):
        return None
    return max(trainer.since or 0 for _, trainer in run.current) + job.gang_timeout


def _conclude(run: RunState, status: Status, now: float, builder: PlanBuilder) -> int:
    entry, job = run.entry, run.job
    outcome = replace(entry, state=status.state, at=now, message=status.message, progress=run.progress)
    if job and entry.base is None:
        outcome = replace(outcome, model=job.model, base=job.base, rank=job.lora.rank if job.lora else None)
    if status.state is JobState.QUEUED:
        began = [trainer.since for _, trainer in run.trainers if trainer.state is Stage.RUNNING and trainer.since]
        trained_for = entry.trained_for + max(now - min(began, default=now), 0)
        interruptions = entry.interruptions + status.interrupted
        outcome = replace(outcome, turn=entry.turn + 1, trained_for=round(trained_for), interruptions=interruptions)
    node = entry.nodes[0] if entry.nodes else run.holders[0].name
    return builder.add(Conclude, node=node, reason=status.message, job=entry.job, run=run.id, outcome=outcome)


def _why_cancel(run: RunState) -> str:
    """For a trainer of a run whose entry stays as it is."""
    if run.active:
        return "it is left from an earlier start of the job"
    return run.entry.message or f"the job is {run.entry.state}"


def _cancel(run: RunState, placed: Placed, reason: str, after: Ids, builder: PlanBuilder) -> int:
    node, trainer = placed
    may_resume = run.job is not None and not run.status.state.ended
    return builder.add(
        Cancel,
        after,
        node=node.name,
        reason=reason,
        job=trainer.job,
        trainer=trainer.id,
        gpus=trainer.gpus,
        checkpoint=may_resume and trainer.role == "trainer",
    )


def spent_records(runs: Mapping[str, RunState], nodes: tuple[SeenNode, ...]) -> Iterator[Forget]:
    """A job keeps the logs of its latest turn for as long as the config has it. Results stay for good."""
    for run in runs.values():
        yield from outdated(run)
        ended = run.entry.state.ended
        for node, trainer in (run.strays if run.active or ended else []) + ([] if run.job else run.current):
            if node.reachable and not trainer.live and (run.job or ended):
                yield Forget(node.name, trainer.id)
    for node in nodes:
        for artifact in node.artifacts:
            owner = runs.get(artifact.rpartition(".")[0])
            is_spent = owner and owner.entry.state.ended and artifact != _kept_for_a_retry(owner)
            if node.reachable and is_spent and artifact not in runs:
                yield Forget(node.name, artifact)


def _kept_for_a_retry(run: RunState) -> str | None:
    """Only a job that can be resumed keeps one, since any other checkpoint may be a part of what went wrong."""
    is_resumable = run.job and (run.job.timeout or run.resumes) and run.entry.state is JobState.FAILED
    return latest_checkpoint(run) if is_resumable else None
