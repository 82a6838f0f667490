"""What a step about a job changes, in the record and on a node. No training ends by itself in a prediction."""

from dataclasses import replace

from llmgw.model.desired import Desired
from llmgw.model.plan import Cancel, Collect, Conclude, Initialize, Plan, Promote, Release, Train
from llmgw.model.snapshot import ClusterState, SeenNode
from llmgw.model.training import Job, JobState, Run, SeenTrainer, Stage


def started(job: Job, before: Run | None, parts: list[Train], commit: str | None, now: float) -> Run:
    return replace(
        before or Run(job.name),
        state=JobState.STARTING,
        at=now,
        nodes=tuple(part.node for part in parts),
        message="",
        model=job.model,
        base=job.base,
        rank=job.lora.rank if job.lora else None,
        commit=commit,
    )


def record_after(desired: Desired, record: ClusterState, plan: Plan, now: float) -> ClusterState:
    runs, served, collected = dict(record.runs), dict(record.served), set(record.collected)
    for step in plan.steps:
        if isinstance(step, Conclude):
            runs[step.run] = step.outcome
        elif isinstance(step, Train) and not step.rank:
            parts = [part for part in plan.steps if isinstance(part, Train) and part.run == step.run]
            runs[step.run] = started(desired.job_named[step.job], runs.get(step.run), parts, plan.commit, now)
        elif isinstance(step, Promote):
            served[step.job] = step.run
        elif isinstance(step, Collect):
            collected.add(step.run)
    return replace(record, runs=runs, served=served, collected=tuple(sorted(collected)))


def node_after(seen: SeenNode, plan: Plan, record: ClusterState, now: float) -> SeenNode:
    """Gangs are taken to have formed."""
    trainers, artifacts = {trainer.id: trainer for trainer in seen.trainers}, set(seen.artifacts)
    for step in plan.steps:
        if isinstance(step, Release | Initialize):
            for id, trainer in trainers.items():
                if trainer.run == step.run and trainer.state in (Stage.STARTING, Stage.WAITING):
                    trainers[id] = replace(trainer, state=Stage.RUNNING)
        if step.node != seen.name:
            continue
        if isinstance(step, Train):
            own = {key: getattr(step, key) for key in ("job", "run", "attempt", "turn", "rank", "gpus", "share_mib")}
            trainers[step.trainer] = SeenTrainer(step.trainer, nodes=record.runs[step.run].nodes, since=now, **own)
        elif isinstance(step, Cancel):
            trainers[step.trainer] = replace(trainers[step.trainer], state=Stage.STOPPED, since=now)
        elif isinstance(step, Collect):
            artifacts.add(step.run)
    gone = {record.replica for record in plan.forget if record.node == seen.name}
    kept = tuple(trainer for trainer in trainers.values() if trainer.id not in gone)
    return replace(seen, trainers=kept, artifacts=tuple(sorted(artifacts - gone)))
