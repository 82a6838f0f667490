"""What was observed of the fleet. It holds no secret, and every optional field has a harmless default."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from types import MappingProxyType

from llmgw.model.changes import Settings
from llmgw.model.codec import Time, always, stored_as
from llmgw.model.desired import Node
from llmgw.model.gateway import Demand
from llmgw.model.images import is_file
from llmgw.model.slurm import Attempt, SeenSlurm
from llmgw.model.training import Run, SeenTrainer
from llmgw.protocol.containers import APPTAINER, RUNTIMES

SNAPSHOT_FORMAT = 1
SETTINGS_FORMAT = 1


@dataclass(frozen=True, slots=True)
class SeenGpu:
    index: int
    uuid: str = always("")
    name: str = always("")
    memory_mib: int = always(0)
    foreign_mib: int = always(0)  # VRAM used by other processes
    compute_capability: str | None = always(None)
    foreign_processes: tuple[str, ...] = ()
    error: str | None = None  # why nothing may be placed on it
    minor: int | None = None  # of its device file; absent: its index


class State(StrEnum):
    STARTING = "starting"
    READY = "ready"
    DRAINING = "draining"
    FAILED = "failed"
    STOPPED = "stopped"  # only under a node's `standby`


class Cause(StrEnum):
    """Whose fault a failure was."""

    ENGINE = "engine"
    DOWNLOAD = "download"
    NODE = "node"


@dataclass(frozen=True, slots=True)
class Baseline:
    """What the old version of a model has served, and so a new version must."""

    served: bool = False  # a small request of some kind
    kind: str | None = None  # only if the weights are the same, like `sensible`
    sensible: bool = False
    adapters: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class SeenReplica:
    """A replica, or one node's part of a replica that spans several."""

    id: str
    model: str
    profile: str = always("")
    gpus: tuple[int, ...] = always(())
    pid: int | None = always(None)
    state: State = always(State.READY)
    since: Time | None = always(None)
    message: str = always("")
    digest: str | None = None  # absent: it is taken to be up to date
    definition: str | None = None
    # The VRAM limit. Absent: whole GPUs, or the profile's limit if there is no digest either.
    share_mib: int | None = None
    rank: int = 0
    parts: int = 1
    port: int | None = None
    started_at: Time | None = None
    ready_at: Time | None = None
    cause: Cause = Cause.ENGINE
    attempt: int | None = None  # 1 + the failures in a row before it started
    crashes: int = 0  # how many of those were the engine's
    replaces: str | None = None
    restored: bool = False
    adapters: Mapping[str, str] = field(default_factory=dict)  # the id of each, by its name
    lora_rank: int = 0  # the largest adapter that it can load as it runs
    ranks: Mapping[str, int] = field(default_factory=dict)  # the LoRA rank of each adapter that it has inspected, by id
    refused: Attempt | None = None
    gated: bool = False  # its downloads are done, and it waits for the signal to start together with its other parts
    orphan: bool = False  # it has processes, and its records on the node are lost. It may have been a trainer
    generation: int = 0  # of the latest `llmgw restart` that it was started after
    version: str | None = None  # the same for all replicas of one rollout. Only a model with a soak has it
    soak: float = 0  # for so long after it became ready, its failure halts the rollout
    baseline: Baseline | None = None  # until it is ready, what it is held to. After a failure, so is the next attempt
    kind: str | None = None  # of the small request that it served before it became ready
    sensible: bool = False  # it also answered llmgw's question
    warning: str = ""  # why it served no small request

    @property
    def live(self) -> bool:
        """Whether it holds its GPUs."""
        return self.state not in (State.FAILED, State.STOPPED)


@dataclass(frozen=True, slots=True)
class SeenNode:
    name: str
    reachable: bool = always(True)
    last_seen: Time | None = always(None)
    cpus: int = always(0)
    memory_mib: int = always(0)
    gpus: tuple[SeenGpu, ...] = always(())
    replicas: tuple[SeenReplica, ...] = always(())
    standby: tuple[SeenReplica, ...] = ()  # stopped to make room for a new version, and ready to be brought back
    weights: tuple[str, ...] = ()  # the sources that it has downloaded
    pinned_weights: tuple[str, ...] = ()  # those that name no commit, as a lock file would pin them
    arch: str | None = None
    cuda: str | None = None  # the newest CUDA that its driver runs
    driver_error: str | None = None
    container_runtimes: tuple[str, ...] | None = None  # those that its user can use, best first. Absent: not known
    strays: tuple[str, ...] = ()  # users under whom this cluster also runs on the machine, with an unknown node name
    damaged: tuple[str, ...] = ()  # what is wrong with records of the node
    draining_since: Time | None = None
    silent_since: Time | None = None  # when a controller first found it unreachable; absent: `last_seen`
    error: str | None = None  # why it is unreachable
    address: str | None = None  # its host as ssh resolves it, where that is another name
    slurm: SeenSlurm | None = None
    trainers: tuple[SeenTrainer, ...] = ()
    artifacts: tuple[str, ...] = stored_as("shelf", ())  # jobs' results, checkpoints and inputs

    @property
    def occupants(self) -> int:
        return sum(replica.live for replica in self.replicas) + sum(trainer.live for trainer in self.trainers)

    def uuids_of(self, indexes: Collection[int]) -> tuple[str, ...]:
        return tuple(gpu.uuid for gpu in self.gpus if gpu.index in indexes)

    def runtime_for(self, node: Node, image: str) -> str | None:
        """The container runtime that would run the image here, if there is one."""
        present = RUNTIMES if self.container_runtimes is None else self.container_runtimes
        able = (name for name in present if name == APPTAINER or not is_file(image))
        return next((name for name in able if node.container_runtime in (None, name)), None)

    def address_of(self, node: Node) -> str:
        """How other nodes reach it."""
        return node.address or self.address or ("127.0.0.1" if node.local else node.host)


@dataclass(frozen=True)
class Request:
    """Something that an operator asked for."""

    at: Time
    by: str = ""
    reason: str = ""


@dataclass(frozen=True)
class Restart:
    """An operator's request to replace those of a model's replicas that have a lower generation."""

    generation: int
    by: str = ""


@dataclass(frozen=True)
class Revision:
    """A config that was a controller's target revision."""

    revision: str
    at: Time
    by: str = ""
    subject: str = ""


@dataclass(frozen=True)
class RecordedSettings:
    """The settings of a target revision, for a later plan to say what has changed. model/settings.py makes them."""

    revision: str
    format: int = always(SETTINGS_FORMAT)
    subjects: Mapping[str, Settings] = field(default_factory=dict)


@dataclass(frozen=True)
class Fetched:
    """The newest revision that the controller has fetched, and any reason why it is not the target revision."""

    revision: str | None = None
    error: str | None = None  # of the latest fetch
    rejected: str | None = None
    awaiting_approval: str | None = stored_as("held", None)
    blocked: str | None = stored_as("standstill", None)


@dataclass(frozen=True)
class ClusterState:
    """The state that outlives any one node. Its entries about nodes show as the unreachable nodes' last seen state."""

    fetched: Fetched | None = None
    attempted: Revision | None = None
    applied: Revision | None = None
    pause: Request | None = None
    retries: Mapping[str, Request] = field(default_factory=dict)  # by model
    restarts: Mapping[str, Restart] = field(default_factory=dict)  # by model
    drains: Mapping[str, Request] = field(default_factory=dict)  # by node
    approved: Mapping[str, Request] = field(default_factory=dict)  # by revision
    runs: Mapping[str, Run] = field(default_factory=dict)
    served: Mapping[str, str] = field(default_factory=dict)  # by job, the run whose adapter was last served
    readings: Mapping[str, str] = field(default_factory=dict)  # by the run of a first reading, the run it stands for
    collected: tuple[str, ...] = ()  # the runs whose artifact a controller has copied to its state directory
    demand: Mapping[str, tuple[Demand, ...]] = field(default_factory=dict)  # by model, one from each gateway
    failing: Mapping[str, str] = field(default_factory=dict)  # by `ID/PID`, how a replica fails every request
    silent: Mapping[str, str] = field(default_factory=dict)  # likewise, for one that hangs or is busy for very long
    settings: RecordedSettings | None = None
    partial: bool = False  # none of the nodes that store the cluster state answered


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    format: int = always(SNAPSHOT_FORMAT)
    cluster: str | None = None
    taken_at: Time
    nodes: tuple[SeenNode, ...] = always(())
    cluster_state: ClusterState = field(default_factory=ClusterState, metadata={"key": "record"})
    launches: Mapping[str, Settings] = field(default_factory=dict)  # what each replica's digest covers, if recorded

    @cached_property
    def node_named(self) -> Mapping[str, SeenNode]:
        return {node.name: node for node in self.nodes}

    @cached_property
    def artifacts(self) -> frozenset[str]:
        """The artifacts that some reachable node has."""
        return frozenset(item for node in self.nodes if node.reachable for item in node.artifacts)


def ready_counts(snapshot: Snapshot, aliased: Mapping[str, str] = MappingProxyType({})) -> Counter[str]:
    """By model, the replicas whose every part is ready on a reachable node."""
    parts = Counter(
        (aliased.get(replica.model, replica.model), replica.id, replica.parts)
        for node in snapshot.nodes
        for replica in node.replicas
        if node.reachable and replica.state is State.READY
    )
    return Counter(model for (model, _, needed), found in parts.items() if found >= needed)
