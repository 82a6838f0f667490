"""The records that a node stores, apart from launches. Each is checked against its type when it is read.

These are released formats: a key that an earlier release did not write must be optional.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Optional, TypedDict

from llmgw.agent.procs import Process
from llmgw.protocol.agent import Manifest
from llmgw.protocol.check import NotRequired
from llmgw.protocol.launch import AdapterCalls
from llmgw.protocol.readiness import EngineCheck, Proof
from llmgw.protocol.report import Cause, Holder, ProcessState, TrainingProgress
from llmgw.protocol.slurm import FailedAttempt, SlurmMarks


class LoadedAdapter(TypedDict):
    id: str
    unload: Sequence[Any]


class _Stage(TypedDict):
    state: ProcessState
    since: float


class StatusChanges(TypedDict, total=False):
    """`ProcessView` and `ReplicaView` explain the fields."""

    message: str
    progress: Optional[Sequence[int]]
    supervisor: Optional[Process]
    engine: Process  # the engine's first process, or the trainer's
    client: Optional[Process]  # the container runtime's command that passes on the engine's output
    gated: bool
    # After a failure:
    kind: Any  # an ErrorKind, of the release that wrote it
    cause: Cause
    tail: Sequence[str]
    # Of a replica:
    ready_at: float
    proof: Proof
    adapters: Mapping[str, str]
    loaded: Mapping[str, LoadedAdapter]
    lora_rank: int
    ranks: Mapping[str, int]
    refused: Optional[FailedAttempt]
    followed: int  # the number of the last load.json that was carried out
    # Of a trainer:
    facts: Mapping[str, str]
    training: TrainingProgress
    # Of a trial:
    stage: str
    stages: Mapping[str, Any]  # each a StageFailed or a StagePassed


class Status(_Stage, StatusChanges):
    pass


class StopRequest(TypedDict):
    at: float
    grace: float
    standby: bool


class LoadRequest(TypedDict):
    adapters: Optional[Mapping[str, AdapterCalls]]
    checks: NotRequired[Sequence[EngineCheck]]  # absent: those of the launch
    number: int  # rises with each request


class Fault(TypedDict):
    message: str
    # Only for a replica that is withdrawn, which its supervisor ends:
    since: NotRequired[float]
    grace: NotRequired[float]  # for its open requests


class GoRequest(TypedDict):
    pass


class LeaseRecord(TypedDict):
    epoch: int
    holder: Holder
    ttl: float
    expires: float  # by the boot clock
    agent: Optional[Process]  # the process through which it is held; None once it was released


class StoredState(TypedDict):
    """A copy of the cluster state. Its entries are checked one by one, so that a damaged entry costs only itself."""

    entries: Mapping[str, Any]
    written: NotRequired[Mapping[str, float]]  # by key, on the node's clock
    checksums: NotRequired[Mapping[str, int]]  # by key. An entry with a changed letter might else outrank all others


class Since(TypedDict):
    """When the node began to drain, or a replica became an orphan."""

    since: float


class ClockRecord(TypedDict):
    boot: str
    booted_at: float  # the node's clock at that boot
    ahead: float  # of the wall clock, when that was last looked at


class SlurmRecord(SlurmMarks, total=False):
    name: str
    bin: Optional[str]
    placeholders: Optional[Sequence[str]]  # the placeholder jobs that were submitted


class SetupRun(TypedDict):
    """The latest run of the program that sets up Slurm."""

    digest: str
    process: NotRequired[Optional[Process]]
    at: NotRequired[float]


class SetupRecord(TypedDict):
    """The keys that everything else relies on, of what that program has done to the machine."""

    cluster: str
    daemons: Mapping[str, Mapping[str, Any]]
    files: NotRequired[Mapping[str, Optional[str]]]
    at: NotRequired[float]


class WeightsManifest(TypedDict):
    sources: Sequence[str]
    commit: str
    path: str
    parts: NotRequired[Sequence[str]]  # which parts of the repo are complete. Absent: files were chosen by name alone
    files: NotRequired[Sequence[str]]  # of those parts
    sizes: NotRequired[Mapping[str, int]]  # of those files, in bytes


class ConversionManifest(TypedDict):
    bytes: int


class DownloadJournal(TypedDict):
    prefix: int


class CacheUser(TypedDict):
    machine: str
    replica: str  # its folder


class ArtifactManifest(TypedDict):
    files: Manifest
