"""What becomes of a run once it has started: its gang forms, its artifact is kept, and its adapter is served."""

from llmgw.engines import ENGINES
from llmgw.model.plan import Wait, Why
from llmgw.model.snapshot import Snapshot
from llmgw.model.steps.jobs import Collect, Initialize, Promote, Release
from llmgw.model.steps.replicas import Load
from llmgw.model.text import clock
from llmgw.model.training import Job, JobState, Stage, trainer_id
from llmgw.planner.jobs.adapters import Serving, served_run
from llmgw.planner.jobs.runs import RunState, passes
from llmgw.planner.state.plan_state import PlanState

COPIES = 2


def follow_runs(plan_state: PlanState, snapshot: Snapshot) -> None:
    for run in plan_state.runs.runs.values():
        state, message = run.standing
        if run.id in plan_state.runs.concluded and not state.ended:
            continue
        if state is JobState.DONE:
            _keep(plan_state, snapshot, run)
        if not (job := run.job):
            continue
        if state is JobState.DONE and job.serve and not passes(run):
            loss = run.progress and run.progress.held_out_loss
            found = f"its held-out loss is {loss:.3f}" if loss is not None else "it reported no held-out loss"
            _wait(plan_state, job, Why.GATED, f"it is not served: {found}, and gate.max_loss is {job.max_loss:g}")
        elif state in (JobState.FAILED, JobState.CANCELLED):
            _wait(plan_state, job, Why(state), f"{message}; `llmgw train retry {job.name}` runs it again")
        elif run.active and not state.ended:
            _form(plan_state, snapshot, run, job)
        served = job.serve and served_run(job, plan_state.runs.runs, snapshot)
        if served and snapshot.cluster_state.served.get(job.name) != served.id:
            reason = f"it answers as {job.model}:{job.name}"
            node = served.entry.nodes[0] if served.entry.nodes else plan_state.capacity.hosts[0].name
            plan_state.builder.add(Promote, node=node, reason=reason, job=job.name, run=served.id)
        if served and not any(node.reachable for node in served.holders):
            plan_state.builder.warnings.append(
                f"no reachable node has the adapter {job.name}, so new replicas go without it"
            )


def _form(plan_state: PlanState, snapshot: Snapshot, run: RunState, job: Job) -> None:
    entry, builder = run.entry, plan_state.builder
    hosts = [plan_state.capacity.host_named[name] for name in entry.nodes]
    if unreachable := next((host for host in hosts if host.lost_at is not None), None):
        assert unreachable.lost_at is not None
        reason = f"{unreachable.name} does not answer; the job fails at {clock(unreachable.lost_at)}"
        return _wait(
            plan_state,
            job,
            Why.UNREACHABLE,
            reason,
            unreachable.lost_at if unreachable.lost_at > plan_state.now else None,
        )
    stages = [trainer.state for _, trainer in run.trainers]
    if not job.forms or not {Stage.STARTING, Stage.WAITING}.intersection(stages):
        progress = run.progress
        at = f"step {progress.step} of {progress.steps}" if progress and progress.steps else run.standing[0]
        at += f", loss {progress.loss:.3f}" if progress and progress.loss is not None else ""
        return _wait(plan_state, job, Why.TRAINING, run.standing[1] or f"{at}, on {', '.join(entry.nodes[:4])}")
    started = {trainer.role for _, trainer in run.own}
    unfetched = [kind for kind in job.initializers if f"{run.id}.{kind}" not in snapshot.artifacts]
    own = {"job": job.name, "run": run.id, "node": entry.nodes[0]}
    for kind in unfetched:
        if kind not in started:
            id, reason = trainer_id(run.id, entry.turn, kind), f"fetches the job's {kind}"
            builder.add(Initialize, reason=reason, trainer=id, role=kind, **own)
    if unfetched or Stage.STARTING in stages:
        return _wait(plan_state, job, Why.FORMING, run.standing[1] or "its initializers run")
    builder.add(Release, reason="every member is ready", trainer=trainer_id(run.id, entry.turn), **own)
    return None


def _keep(plan_state: PlanState, snapshot: Snapshot, run: RunState) -> None:
    """A holder that is silent still counts, until it is lost."""
    hosts, now = plan_state.capacity.host_named, plan_state.now
    holders = [hosts[node.name] for node in run.holders if node.name in hosts]
    kept = [host for host in holders if host.lost_at is None or host.lost_at > now]
    source = next((host for host in kept if host.seen.reachable), None)
    others = (
        [host for host in plan_state.capacity.hosts if host.seen.reachable and host not in holders]
        if len(kept) < COPIES
        else []
    )
    if source and (others or run.id not in snapshot.cluster_state.collected):
        target = min(others, key=lambda host: (len(host.seen.artifacts), host.order), default=source)
        reason = "keeps what it made " + (f"on {target.name} too, and " if others else "") + "in the state directory"
        after = [plan_state.runs.concluded[run.id]] if run.id in plan_state.runs.concluded else []
        plan_state.builder.add(Collect, after, node=target.name, reason=reason, job=run.entry.job, run=run.id)


def load_adapters(plan_state: PlanState) -> None:
    """Into replicas that take them as they run. The others are rolled."""
    for replica_set in plan_state.classifier.replica_sets:
        serving = replica_set.serving or Serving()
        for replica in (
            replica_set.kept
            if replica_set.serving or any(replica.first.adapters for replica in replica_set.kept)
            else ()
        ):
            assert replica.profile
            if not (
                replica.ready and replica.allocation in plan_state.running and ENGINES[replica.profile.engine].hot_loads
            ):
                continue
            wanted, refused = serving.wanted_on(replica.first), replica.first.refused
            again = refused.at + plan_state.desired.policy.max_backoff if refused else 0
            if refused and plan_state.now < again and refused.digest in (adapter.id for adapter in wanted.values()):
                plan_state.builder.waiting.append(
                    Wait("model", replica_set.name, Why.BACKOFF, f"{replica.id}: {refused.message}", again)
                )
            elif serving.differs(replica.first):
                reason = f"it is to serve {', '.join(sorted(wanted))}" if wanted else "it is to serve no adapter"
                own = {"model": replica_set.name, "replica": replica.id, "adapters": wanted, "reason": reason}
                others = [  # one that has found the rank too high has done its part; the first finds that next
                    plan_state.builder.add(Load, node=host.name, **own)
                    for host, part in replica.parts[1:]
                    if serving.differs(part) and not serving.needs_restart(replica.profile.engine, part)
                ]
                plan_state.builder.add(Load, others, node=replica.hosts[0].name, **own)


def _wait(plan_state: PlanState, job: Job, code: Why, reason: str, until: float | None = None) -> None:
    plan_state.builder.waiting.append(Wait("job", job.name, code, reason, until))
