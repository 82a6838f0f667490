"""Steps of training jobs. In a prediction every gang forms, and no training ends by itself."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

from llmgw.model.codec import always
from llmgw.model.steps.base import Prediction, Step, predicts
from llmgw.model.text import gpu_list
from llmgw.model.training import Job, JobState, Run, SeenTrainer, Stage


@dataclass(frozen=True, kw_only=True, slots=True)
class JobStep(Step):
    job: str

    @property
    def subject(self) -> str:
        return self.job

    def owner(self, aliased: Mapping[str, str]) -> Hashable:
        return "job", self.job


@dataclass(frozen=True, kw_only=True, slots=True)
class TrainerStep(JobStep):
    """About one trainer or initializer."""

    trainer: str

    @property
    def key(self) -> Hashable:
        return self.action, self.node, self.trainer


@dataclass(frozen=True, kw_only=True, slots=True)
class RunStep(JobStep):
    """About a run as a whole."""

    run: str

    @property
    def key(self) -> Hashable:
        return self.action, self.node, self.run


@dataclass(frozen=True, kw_only=True, slots=True)
class Train(TrainerStep):
    """Starts one node's trainer, and succeeds once the node has accepted the launch."""

    past = "sent to train"
    sign = "+"

    action: str = always("train")
    run: str
    rank: int
    gpus: tuple[int, ...]
    share_mib: int | None = None
    attempt: int = 1
    turn: int = 1
    checkpoint: str | None = None

    @property
    def place(self) -> str:
        return f"{self.node} {gpu_list(self.gpus)}"

    @property
    def detail(self) -> str:
        return f"rank {self.rank}" + (f", {self.share_mib} MiB" if self.share_mib else "")

    @property
    def group(self) -> Hashable:
        return self.action, self.run


def started(job: Job, before: Run | None, parts: Sequence[Train], commit: str | None, now: float) -> Run:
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


@predicts(Train)
def _train(prediction: Prediction, step: Train) -> None:
    parts = [part for part in prediction.steps if isinstance(part, Train) and part.run == step.run]
    if not step.rank:
        before = prediction.cluster_state.runs.get(step.run)
        _set_run(
            prediction,
            step.run,
            started(prediction.desired.job_named[step.job], before, parts, prediction.commit, prediction.now),
        )
    own = {key: getattr(step, key) for key in ("job", "run", "attempt", "turn", "rank", "gpus", "share_mib")}
    trainers = {trainer.id: trainer for trainer in prediction.nodes[step.node].trainers}
    trainers[step.trainer] = SeenTrainer(step.trainer, nodes=tuple(p.node for p in parts), since=prediction.now, **own)
    prediction.change(step.node, trainers=tuple(trainers.values()))


def _set_run(prediction: Prediction, id: str, run: Run) -> None:
    prediction.cluster_state = replace(prediction.cluster_state, runs={**prediction.cluster_state.runs, id: run})


@dataclass(frozen=True, kw_only=True, slots=True)
class Initialize(TrainerStep):
    """Starts a process that fetches the job's model or dataset."""

    past = "initialized"

    action: str = always("initialize")
    run: str
    role: str


@dataclass(frozen=True, kw_only=True, slots=True)
class Release(TrainerStep):
    """Brings what the initializers fetched to every trainer, and lets them all begin."""

    past = "released"

    action: str = always("release")
    run: str


def _begin_training(prediction: Prediction, step: Initialize | Release) -> None:
    def waits(trainer: SeenTrainer) -> bool:
        return trainer.run == step.run and trainer.state in (Stage.STARTING, Stage.WAITING)

    for seen in [seen for seen in prediction.nodes.values() if any(map(waits, seen.trainers))]:
        trainers = (replace(trainer, state=Stage.RUNNING) if waits(trainer) else trainer for trainer in seen.trainers)
        prediction.change(seen.name, trainers=tuple(trainers))


predicts(Initialize)(_begin_training)
predicts(Release)(_begin_training)


@dataclass(frozen=True, kw_only=True, slots=True)
class Cancel(TrainerStep):
    """Stops a trainer or an initializer."""

    past = "cancelled"
    sign = "-"

    action: str = always("cancel")
    gpus: tuple[int, ...]
    checkpoint: bool = False  # the trainer gets time to write a checkpoint

    @property
    def place(self) -> str:
        return f"{self.node} {gpu_list(self.gpus)}"


@predicts(Cancel)
def _cancel(prediction: Prediction, step: Cancel) -> None:
    trainers = (
        replace(trainer, state=Stage.STOPPED, since=prediction.now) if trainer.id == step.trainer else trainer
        for trainer in prediction.nodes[step.node].trainers
    )
    prediction.change(step.node, trainers=tuple(trainers))


@dataclass(frozen=True, kw_only=True, slots=True)
class Conclude(RunStep):
    """Records in the cluster state that a run, or its current turn, has ended. It does not contact the node."""

    past = "concluded"

    action: str = always("conclude")
    outcome: Run

    @property
    def detail(self) -> str:
        return self.outcome.state


@predicts(Conclude)
def _conclude(prediction: Prediction, step: Conclude) -> None:
    _set_run(prediction, step.run, step.outcome)


@dataclass(frozen=True, kw_only=True, slots=True)
class Collect(RunStep):
    """Copies a run's artifact to the state directory, and to this node."""

    past = "collected"

    action: str = always("collect")


@predicts(Collect)
def _collect(prediction: Prediction, step: Collect) -> None:
    state = prediction.cluster_state
    prediction.cluster_state = replace(state, collected=tuple(sorted({*state.collected, step.run})))
    prediction.change(step.node, artifacts=tuple(sorted({*prediction.nodes[step.node].artifacts, step.run})))


@dataclass(frozen=True, kw_only=True, slots=True)
class Replicate(RunStep):
    """Copies a checkpoint of a run that is training to this node."""

    past = "replicated"

    action: str = always("replicate")
    checkpoint: str


@predicts(Replicate)
def _replicate(prediction: Prediction, step: Replicate) -> None:
    prediction.change(step.node, artifacts=tuple(sorted({*prediction.nodes[step.node].artifacts, step.checkpoint})))


@dataclass(frozen=True, kw_only=True, slots=True)
class Promote(RunStep):
    """Records in the cluster state that this run's adapter is the one to serve for the job."""

    past = "promoted"

    action: str = always("promote")


@predicts(Promote)
def _promote(prediction: Prediction, step: Promote) -> None:
    prediction.cluster_state = replace(
        prediction.cluster_state, served={**prediction.cluster_state.served, step.job: step.run}
    )
