"""What becomes of a run once it has started: its gang forms, its artifact is copied, and its adapter is served."""

from collections.abc import Container, Mapping

from llmgw.model.plan import Wait, Why
from llmgw.model.snapshot import Snapshot
from llmgw.model.steps.jobs import Collect, Initialize, Promote, Release
from llmgw.model.text import clock
from llmgw.model.training import Job, JobState, Stage, trainer_id
from llmgw.planner.builder import PlanBuilder
from llmgw.planner.jobs.adapters import served_run
from llmgw.planner.jobs.checkpoints import replicate
from llmgw.planner.jobs.ending import forming_ends
from llmgw.planner.jobs.runs import RunState
from llmgw.planner.state.hosts import Host

COPIES = 2  # how many nodes keep a run's artifact


def follow_runs(
    runs: Mapping[str, RunState],
    concluded: Mapping[str, int],
    host_named: Mapping[str, Host],
    snapshot: Snapshot,
    builder: PlanBuilder,
) -> None:
    """`concluded` has, by run, the step of this plan that writes its new state."""
    last_served = snapshot.cluster_state.served
    for run in runs.values():
        state, message, _ = run.status
        if run.id in concluded and not state.ended:
            continue
        if state is JobState.DONE:
            _collect(run, concluded.get(run.id), host_named, snapshot, builder)
        if not (job := run.job):
            continue
        if job.is_first_reading and job.first_reading:
            builder.warnings.append(
                f"the job {job.name} keeps the run that an earlier release made, which read "
                f"{job.first_reading.difference} differently; an edit, or `llmgw train retry {job.name}` once it has "
                "ended, trains on what the data means"
            )
        if state is JobState.DONE and job.serve and not run.passes_gate:
            builder.waiting.append(_gated(run, job))
        elif state in (JobState.FAILED, JobState.CANCELLED):
            reason = f"{message}; `llmgw train retry {job.name}` runs it again"
            builder.waiting.append(Wait("job", job.name, Why(state), reason))
        elif run.active and not state.ended:
            hosts = [host_named[name] for name in run.entry.nodes]
            wait = _unreachable(run, hosts, snapshot.taken_at) or _form(run, job, snapshot.artifacts, builder)
            builder.waiting += [wait] if wait else []
            replicate(run, host_named, builder)
        if job.serve and (served := served_run(job, runs, last_served)):
            if last_served.get(job.name) != served.id:
                node = served.entry.nodes[0] if served.entry.nodes else next(iter(host_named))
                reason = f"it answers as {job.model}:{job.name}"
                builder.add(Promote, node=node, reason=reason, job=job.name, run=served.id)
            if not any(node.reachable for node in served.holders):
                builder.warnings.append(f"no reachable node has the adapter {job.name}, so new replicas go without it")


def _gated(run: RunState, job: Job) -> Wait:
    loss = run.progress.held_out_loss if run.progress else None
    found = f"its held-out loss is {loss:.3f}" if loss is not None else "it reported no held-out loss"
    return Wait("job", job.name, Why.GATED, f"it is not served: {found}, and gate.max_loss is {job.max_loss:g}")


def _unreachable(run: RunState, hosts: list[Host], now: float) -> Wait | None:
    then = "goes back to the queue" if run.resumes else "fails"
    for host in hosts:
        if host.lost_at is not None:
            reason = f"{host.name} does not answer; the job {then} at {clock(host.lost_at)}"
            return Wait("job", run.entry.job, Why.UNREACHABLE, reason, host.lost_at if host.lost_at > now else None)
    return None


def _form(run: RunState, job: Job, artifacts: Container[str], builder: PlanBuilder) -> Wait | None:
    """Runs the job's initializers, and releases its trainers once all are ready. Returns what the job waits for."""
    entry, message = run.entry, run.status.message
    stages = {trainer.state for _, trainer in run.trainers}
    if not job.is_gang or stages.isdisjoint({Stage.STARTING, Stage.WAITING}):
        return Wait("job", job.name, Why.TRAINING, message or f"{_progress(run)}, on {', '.join(entry.nodes[:4])}")
    started = {trainer.role for _, trainer in run.current}
    unfetched = [role for role in job.initializers if f"{run.id}.{role}" not in artifacts]
    fields = {"job": job.name, "run": run.id, "node": entry.nodes[0]}
    for role in unfetched:
        if role not in started:
            id, reason = trainer_id(run.id, entry.turn, role), f"fetches the job's {role}"
            builder.add(Initialize, reason=reason, trainer=id, role=role, **fields)
    if unfetched or Stage.STARTING in stages:
        return Wait("job", job.name, Why.FORMING, message or "its initializers run", forming_ends(run))
    builder.add(Release, reason="every member is ready", trainer=trainer_id(run.id, entry.turn), **fields)
    return None


def _progress(run: RunState) -> str:
    progress = run.progress
    at = f"step {progress.step} of {progress.steps}" if progress and progress.steps else run.status.state
    return at + (f", loss {progress.loss:.3f}" if progress and progress.loss is not None else "")


def _collect(
    run: RunState, concluded: int | None, host_named: Mapping[str, Host], snapshot: Snapshot, builder: PlanBuilder
) -> None:
    """Copies the artifact to another node and to the state directory. An unreachable copy counts until it is lost."""
    holders = [host_named[node.name] for node in run.holders if node.name in host_named]
    copies = [host for host in holders if host.lost_at is None or host.lost_at > snapshot.taken_at]
    source = next((host for host in copies if host.seen.reachable), None)
    others = []
    if len(copies) < COPIES:
        others = [host for host in host_named.values() if host.seen.reachable and host not in holders]
    if source and (others or run.id not in snapshot.cluster_state.collected):
        target = min(others, key=lambda host: len(host.seen.artifacts), default=source)
        reason = "keeps what it made " + (f"on {target.name} too, and " if others else "") + "in the state directory"
        after = (concluded,) if concluded else ()
        builder.add(Collect, after, node=target.name, reason=reason, job=run.entry.job, run=run.id)
