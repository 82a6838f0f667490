"""Slurm: what the config asks, what a node reports, and where a plan finds each node."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property

from llmgw.model.codec import Time, always
from llmgw.protocol.slurm import SlurmNodeState


@dataclass(frozen=True)
class Window:
    """Times are minutes after midnight on the wall clock, and Monday is day 0."""

    nodes: tuple[str, ...]
    days: tuple[int, ...]  # on which it opens
    opens: int
    closes: int
    timezone: str
    closing_day: int | None = None
    reserve: bool = False
    gpus: Mapping[str, int] = field(default_factory=dict)  # how many, for each node that is not lent whole


@dataclass(frozen=True)
class Release:
    version: str
    url: str  # the folder or address that the files are under
    sha256: tuple[str, ...] = ()  # a download must have one of these


@dataclass(frozen=True)
class Containers:
    enroot: Release = Release("4.2.1", "https://github.com/NVIDIA/enroot/releases/download")
    pyxis: Release = Release("0.24.0", "https://github.com/NVIDIA/pyxis/archive/refs/tags")
    nvidia_repository: str = "https://nvidia.github.io/libnvidia-container"


@dataclass(frozen=True)
class Slurm:
    """While Slurm is not enabled, `controller` is None and `nodes` is empty."""

    managed: bool = True
    controller: str | None = None
    nodes: Mapping[str, str] = field(default_factory=dict)  # each node's name in Slurm, by its name in llmgw
    lent: tuple[str, ...] = ()
    windows: tuple[Window, ...] = ()
    pool: tuple[str, ...] = ()
    min_stay: float = 1800
    requeue_after: float | None = None
    containers: Containers | None = None
    settings: Mapping[str, str] = field(default_factory=dict)
    cgroup: Mapping[str, str] = field(default_factory=dict)
    partition: Mapping[str, str] = field(default_factory=dict)
    bin: str | None = None
    abandon_queue_of: str | None = None
    # How many GPUs, for each node of `lent` and of `pool` that is not lent whole.
    lent_gpus: Mapping[str, int] = field(default_factory=dict)
    pool_gpus: Mapping[str, int] = field(default_factory=dict)
    placeholder_args: tuple[str, ...] = ()

    @cached_property
    def lends_gpus(self) -> frozenset[str]:
        """The nodes that at some time lend only some of their GPUs."""
        return frozenset({*self.lent_gpus, *self.pool_gpus, *(name for each in self.windows for name in each.gpus)})


@dataclass(frozen=True, slots=True)
class Setup:
    """The role and configuration that a machine was last given in the Slurm that llmgw manages."""

    digest: str | None = None  # None: some of it is lost, or was never finished
    controller: bool = False
    slurmd: bool = False
    head: str | None = None  # the node that this machine uses as Slurm's controller
    plugstack: bool = False
    key: str | None = None  # a fingerprint of the munge key, which reveals nothing of the key
    listed: tuple[str, ...] = ()  # a controller's NodeName lines, of slurm.conf and gres.conf
    at: Time | None = None


@dataclass(frozen=True, slots=True)
class Queue:
    jobs: int = always(0)  # pending and running
    starved: int = 0  # pending for lack of nodes, and able to run on a node of the pool
    widest: int = 0  # the most nodes that one of those asks for
    busy: tuple[str, ...] = ()  # nodes with jobs
    wanted: tuple[str, ...] | None = None  # by their names in Slurm, the nodes that those could run on. Absent: any


@dataclass(frozen=True, slots=True)
class SlurmGpus:
    """Who has each of a node's GPUs, by Slurm's own word. GPUs are named by UUID."""

    known: tuple[str, ...] = ()  # those that Slurm can allocate, in its order
    held: tuple[str, ...] = ()  # by llmgw's placeholder jobs
    taken: tuple[str, ...] = ()  # by other jobs
    pending: int = 0  # placeholder jobs that wait
    why_pending: str = ""
    untidy: bool = False  # a placeholder job has a time limit, is suspended, or was never let start
    refusal: str | None = None  # why the node cannot lend single GPUs


@dataclass(frozen=True, slots=True)
class Attempt:
    """A failed attempt to configure Slurm, to hold GPUs in it, or to load an adapter."""

    digest: str
    at: Time
    message: str = ""


@dataclass(frozen=True, slots=True)
class SeenSlurm:
    hardware: str | None = None
    hostname: str | None = None
    state: str | None = None
    reason: str | None = None
    jobs: int | None = None  # None: it is unknown whether any run, or can start
    jobs_end: Time | None = None  # when the last of them reaches its time limit
    containers: str | None = None
    error: str | None = None
    setup: Setup | None = None
    failed: Attempt | None = None
    queue: Queue | None = None
    drained: bool = False  # llmgw has drained the node in Slurm, and has not lifted that drain
    offered_at: Time | None = None
    reclaimed_at: Time | None = None
    requeued_at: Time | None = None
    reserved_from: Time | None = None
    fenced: bool = False  # llmgw's reservation keeps jobs off, since the drain is somebody else's to lift
    version: str | None = None  # in a Slurm that llmgw manages
    warnings: tuple[str, ...] = ()  # of Slurm's settings
    queue_error: str | None = None
    sharing: bool = False  # it may have placeholder jobs, and Slurm's jobs beside llmgw's work
    gpus: SlurmGpus | None = None
    acquiring_at: Time | None = None  # when placeholder jobs were submitted that have yet to be sorted out
    short_since: Time | None = None  # since when placeholder jobs have been waiting for other jobs to end
    preempted: tuple[str, ...] = ()  # the UUIDs of GPUs in use whose placeholder job Slurm has preempted
    hold_failed: Attempt | None = None

    @property
    def node_state(self) -> SlurmNodeState:
        return SlurmNodeState(self.state, self.reason, self.jobs, self.sharing)


class Phase(StrEnum):
    LLMGW = "llmgw"
    LENDING = "lending"
    LENT = "lent"
    RECLAIMING = "reclaiming"
    UNKNOWN = "unknown"


@dataclass(frozen=True, slots=True)
class Loan:
    phase: Phase
    reason: str = ""
    back_at: Time | None = None  # when the node is expected to serve models again
    changes_at: Time | None = None  # when the node's wanted phase may change through time alone
    # Only while the node is split between both sides: the indexes of the GPUs that each has, or is to have.
    lent_gpus: tuple[int, ...] = ()
    kept_gpus: tuple[int, ...] = ()


@dataclass(frozen=True)
class SlurmOutlook:
    nodes: Mapping[str, Loan] = field(default_factory=dict, metadata={"always": True})
    containers: str = always("off")
