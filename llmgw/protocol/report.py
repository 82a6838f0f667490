"""What a node reports about itself. Times are by the node's own clock, which never jumps (agent/clock.py)."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Optional, TypedDict

from llmgw.protocol.check import NotRequired
from llmgw.protocol.launch import EngineApi
from llmgw.protocol.readiness import Proof
from llmgw.protocol.slurm import FailedAttempt, SlurmReport

ProcessState = Literal["starting", "ready", "waiting", "running", "draining", "done", "failed", "stopped"]
Cause = Literal["engine", "download", "node"]  # whose fault a failure is
ENDED = ("failed", "stopped", "done")


class GpuView(TypedDict):
    index: int
    uuid: str
    name: str
    compute_capability: Optional[str]
    minor: Optional[int]  # of its device file, if that is not its index
    memory_mib: int
    foreign_mib: int  # VRAM that is used by anything but this cluster's replicas and jobs
    foreign_processes: Sequence[str]
    error: Optional[str]


class GpuSurvey(TypedDict):
    gpus: Sequence[GpuView]
    cuda: Optional[str]  # the newest CUDA that the driver runs
    driver_error: Optional[str]
    driver_seconds: Optional[float]  # how long the driver took to start, if that was long


class Machine(TypedDict):
    cpus: int
    memory_mib: int
    arch: str


class ProcessView(TypedDict):
    """What is reported of replicas and of trainers alike."""

    id: str
    state: ProcessState
    since: float
    started_at: float
    message: str
    progress: Optional[Sequence[int]]  # of a download: bytes done, and total bytes
    cause: Optional[Cause]
    tail: Sequence[str]  # the end of its log, once it has failed
    pid: Optional[int]
    ports: Mapping[str, int]
    gpus: Sequence[int]
    share_mib: Optional[int]
    rank: int
    attempt: int


class ReplicaView(ProcessView):
    """`SeenReplica` explains the fields that have no comment here."""

    model: str
    profile: str
    parts: int
    digest: Optional[str]
    definition: Optional[str]
    replaces: Optional[str]
    crashes: int
    restored: bool
    ready_at: Optional[float]
    gated: bool
    prepare_only: bool
    engine: Optional[str]
    api: Optional[EngineApi]  # None: it was launched by a release that did not state this
    port: Optional[int]
    key: Optional[str]  # the engine's API key
    adapters: Mapping[str, str]
    lora_rank: int
    ranks: Mapping[str, int]
    refused: Optional[FailedAttempt]
    generation: int
    version: Optional[str]
    soak: float
    baseline: Optional[Mapping[str, Any]]
    settings: Optional[Mapping[str, Any]]  # None: it was launched by a release that did not record them
    proof: Optional[Proof]
    orphan: bool
    loading: bool  # it has not finished the latest `load`


class TrainingProgress(TypedDict, total=False):
    step: int
    steps: int
    loss: float
    held_out_loss: float
    peak_mib: int
    examples: int
    tokens: int
    trained_tokens: int
    curve: Sequence[Sequence[float]]


class TrainerView(ProcessView):
    """`SeenTrainer` explains the fields."""

    job: str
    run: str
    turn: int
    role: str
    nodes: Sequence[str]
    training: Optional[TrainingProgress]


class Holder(TypedDict):
    """The controller or command that holds a lease."""

    id: str
    name: str  # for messages
    command: NotRequired[str]  # such as "run" or "apply"
    reach: NotRequired[Optional[int]]  # how many nodes a controller reaches. A standby that reaches more takes over


class LeaseView(TypedDict):
    epoch: int
    holder: Optional[Holder]  # None: nobody holds it now


class Survey(Machine, GpuSurvey):
    """The part of a report that is costly to gather, and so may be some seconds old."""

    weights: Mapping[str, str]  # the sources that are in its cache, each with its commit
    container_runtimes: Sequence[str]
    neighbours: Mapping[str, str]  # by node key, the users who run this cluster here from another workdir


class Report(Survey):
    sequence: int  # rises with each report on one connection
    now: float
    clock_ahead: float  # of the node's wall clock
    damaged: Sequence[str]  # what is wrong with records that belong to no replica
    replicas: Sequence[ReplicaView]
    trainers: Sequence[TrainerView]
    artifacts: Sequence[str]
    relays_wanted: Sequence[str]  # the owners of the relays that its downloads need now
    draining_since: Optional[float]
    slurm: Optional[SlurmReport]
    lease: LeaseView
    state_stamp: Optional[str]  # changes with its copy of the cluster state; None: it has no copy


NO_REPORT: Report = {  # stands for a node that has never answered
    "cpus": 0,
    "memory_mib": 0,
    "arch": "",
    "gpus": (),
    "cuda": None,
    "driver_error": None,
    "driver_seconds": None,
    "weights": {},
    "container_runtimes": (),
    "neighbours": {},
    "sequence": 0,
    "now": 0,
    "clock_ahead": 0,
    "damaged": (),
    "replicas": (),
    "trainers": (),
    "artifacts": (),
    "relays_wanted": (),
    "draining_since": None,
    "slurm": None,
    "lease": {"epoch": 0, "holder": None},
    "state_stamp": None,
}
