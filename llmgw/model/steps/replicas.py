"""Steps that start, stop and change replicas."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from llmgw.model.changes import Change
from llmgw.model.codec import always
from llmgw.model.settings import launch_settings
from llmgw.model.snapshot import Baseline, SeenReplica, State
from llmgw.model.source import hub_source
from llmgw.model.steps.base import Prediction, Step, predicts
from llmgw.model.text import gpu_list, size
from llmgw.model.training import Adapter


@dataclass(frozen=True, kw_only=True, slots=True)
class ReplicaStep(Step):
    model: str
    replica: str

    @property
    def subject(self) -> str:
        return self.replica

    def owner(self, aliased: Mapping[str, str]) -> Hashable:
        return "model", aliased.get(self.model, self.model)


@dataclass(frozen=True, kw_only=True, slots=True)
class Start(ReplicaStep):
    """Starts one node's part of a replica, and succeeds when it is ready."""

    past = "started"
    sign = "+"

    action: str = always("start")
    profile: str
    gpus: tuple[int, ...]
    source: str | None
    workflow: str | None = None
    checkpoint: str | None = None
    share_mib: int | None = None
    rank: int = 0
    parts: int = 1
    digest: str | None = None
    definition: str | None = None
    replaces: str | None = None
    attempt: int = 1
    crashes: int = 0
    restored: bool = False  # started as the node last ran it, whatever the config says now
    adapters: Mapping[str, Adapter] = field(default_factory=dict)
    lora_rank: int = 0  # the largest adapter rank that the replica must be able to load later
    generation: int = 0  # `SeenReplica` explains these three
    version: str | None = None
    soak: float = 0
    baseline: Baseline | None = None
    changes: tuple[Change, ...] = ()  # against the replica that it replaces
    fetches: tuple[str, ...] = ()  # the sources that the node lacks. Only a plan for review has these two
    fetch_bytes: int | None = None  # None: the lock file does not tell

    @property
    def place(self) -> str:
        return f"{self.node} {gpu_list(self.gpus)}"

    @property
    def detail(self) -> str:
        part = f", part {self.rank + 1} of {self.parts}" if self.parts > 1 else ""
        fetch = f", fetches {size(self.fetch_bytes) if self.fetch_bytes else 'weights'}" if self.fetches else ""
        return self.profile + (f", {self.share_mib} MiB" if self.share_mib else "") + part + fetch

    @property
    def changed(self) -> Sequence[Change]:
        return self.changes

    @property
    def group(self) -> Hashable:
        return self.action, self.replica


@predicts(Start)
def _start(prediction: Prediction, step: Start) -> None:
    seen = prediction.nodes[step.node]
    replicas = {replica.id: replica for replica in seen.replicas} | {step.replica: _started(step, prediction.now)}
    downloaded = {step.source} if step.source and hub_source(step.source) else set()
    if step.digest and not step.restored and step.digest not in prediction.launches:
        profile = prediction.desired.model_named[step.model].profile(step.profile)
        assert profile
        prediction.launches[step.digest] = launch_settings(profile, prediction.desired.node_named[step.node])
    prediction.change(
        step.node,
        replicas=tuple(replicas.values()),
        standby=tuple(replica for replica in seen.standby if replica.id != step.replica),
        weights=tuple(sorted({*seen.weights, *downloaded})),
    )


@dataclass(frozen=True, kw_only=True, slots=True)
class Stop(ReplicaStep):
    """Lets open requests end, then ends one node's part of a replica."""

    past = "stopped"
    sign = "-"

    action: str = always("stop")
    gpus: tuple[int, ...]
    room_for: str | None = None  # a replica whose downloads must succeed before this one is stopped
    standby: bool = False  # keep its launch, so that it can be brought back

    @property
    def place(self) -> str:
        return f"{self.node} {gpu_list(self.gpus)}"

    @property
    def purpose(self) -> Hashable:
        return self.room_for


@predicts(Stop)
def _stop(prediction: Prediction, step: Stop) -> None:
    seen = prediction.nodes[step.node]
    standby = {replica.id: replica for replica in seen.standby}
    for replica in seen.replicas:
        if replica.id == step.replica and step.standby:
            standby[replica.id] = replace(replica, state=State.STOPPED, since=prediction.now, pid=None, port=None)
    left = tuple(replica for replica in seen.replicas if replica.id != step.replica)
    prediction.change(step.node, replicas=left, standby=tuple(standby.values()))


@dataclass(frozen=True, kw_only=True, slots=True)
class Await(ReplicaStep):
    """Waits until a replica that is already starting is ready. Lets its parts begin once all have downloaded."""

    past = "came up"

    action: str = always("await")


@predicts(Await)
def _await(prediction: Prediction, step: Await) -> None:
    """No effect: a prediction assumes that every starting replica becomes ready, awaited or not."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Load(ReplicaStep):
    """Makes a running replica serve exactly these adapters."""

    past = "loaded"

    action: str = always("load")
    adapters: Mapping[str, Adapter]


@predicts(Load)
def _load(prediction: Prediction, step: Load) -> None:
    replicas = (
        replace(replica, adapters=_ids(step), refused=None) if replica.id == step.replica else replica
        for replica in prediction.nodes[step.node].replicas
    )
    prediction.change(step.node, replicas=tuple(replicas))


def _started(step: Start, now: float) -> SeenReplica:
    return SeenReplica(
        id=step.replica,
        model=step.model,
        profile=step.profile,
        gpus=step.gpus,
        since=now,
        digest=step.digest,
        definition=step.definition,
        share_mib=step.share_mib,
        rank=step.rank,
        parts=step.parts,
        started_at=now,
        ready_at=now,
        replaces=step.replaces,
        attempt=step.attempt,
        crashes=step.crashes,
        restored=step.restored,
        adapters=_ids(step),
        lora_rank=step.lora_rank,
        generation=step.generation,
        version=step.version,
        soak=step.soak,
    )


def _ids(step: Start | Load) -> dict[str, str]:
    return {name: adapter.id for name, adapter in step.adapters.items()}
