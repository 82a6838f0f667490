"""Slurm: what the config asks, what a node reports, and where a plan finds each node."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from llmgw.model.codec import Time, always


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
    starved: int = 0  # pending for lack of nodes
    widest: int = 0  # the most nodes that one of those asks for
    busy: tuple[str, ...] = ()  # nodes with jobs


@dataclass(frozen=True, slots=True)
class Attempt:
    """A failed attempt to configure Slurm, or to load an adapter."""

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


@dataclass(frozen=True)
class SlurmOutlook:
    nodes: Mapping[str, Loan] = field(default_factory=dict, metadata={"always": True})
    containers: str = always("off")
