"""The Slurm parts of requests and reports, and how the planner and the agent both read a node's state in Slurm."""

import re
from collections.abc import Mapping, Sequence
from typing import Optional, TypedDict

from llmgw.protocol.check import NotRequired

OWN_REASON = "llmgw:"
DRAIN_REASON = f"{OWN_REASON} serving models"
NOT_RESPONDING = "Not responding"
# The reasons that Slurm itself sets for an unreachable node. Any other was set by a person, or names a fault.
_UNREACHABLE_REASONS = (NOT_RESPONDING, "Node unexpectedly rebooted")
_REBOOT_REASONS = ("reboot issued", "reboot complete")


def release(version: str) -> tuple[int, ...]:
    """The year and month that name a release of Slurm."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


class SlurmNodeState:
    """What a node's state, reason and number of jobs in Slurm mean for llmgw.

    A node is `sharing` while it may have placeholder jobs. They show in its state, and are not among its `jobs`.
    """

    def __init__(self, state: Optional[str], reason: Optional[str], jobs: Optional[int], sharing: bool = False) -> None:
        flags = set(re.findall("[A-Z_]+|[#~]", (state or "").upper()))
        first, *later = (reason or "").split(" : ")  # from 23.02 on, Slurm adds its reasons to one that is there
        is_plain = all(each.startswith(_UNREACHABLE_REASONS + _REBOOT_REASONS) for each in later)
        drained, allocated = flags & {"DRAIN", "DRAINED", "DRAINING", "FAIL"}, flags & {"ALLOCATED", "MIXED"}
        self.sharing, self.down = sharing, "DOWN" in flags
        self.busy = bool(jobs or "COMPLETING" in flags or (allocated and not sharing))
        self.powering_up = bool(allocated and flags & {"POWERING_UP", "POWERED_DOWN", "#", "~"})
        # Just after slurmctld starts, every node is UNKNOWN, whatever runs on it.
        answered = jobs is not None and "UNKNOWN" not in flags
        self.known = (answered or (self.busy and not sharing)) and not self.powering_up
        closed = bool(drained or self.down)
        self.ours = closed and first.startswith(OWN_REASON) and is_plain  # llmgw drained it
        self.absent = self.down and not drained and first.startswith(_UNREACHABLE_REASONS) and is_plain
        self.theirs = closed and not (self.ours or self.absent)  # drained by a person, or down for a fault
        # A node that is only unreachable (`absent`) may come back by itself, so it counts as taking jobs.
        self.takes_jobs = bool(state) and not (self.ours or self.theirs)
        self.free = self.known and not self.busy and not self.takes_jobs
        self.usable = self.free and not self.theirs  # whoever else drained it may lift that at any time

    @classmethod
    def of(cls, report: "SlurmReport") -> "SlurmNodeState":
        return cls(report.get("state"), report.get("reason"), report.get("jobs"), bool(report.get("sharing")))


class SlurmInterest(TypedDict, total=False):
    """What a node's agent is to look at in Slurm. It is empty for a node that the config keeps out of Slurm."""

    name: Optional[str]  # the node's name in Slurm
    managed: bool
    bin: Optional[str]  # the folder with Slurm's commands
    gpus: bool  # whether the config ever lends only some of the node's GPUs
    # For a node that watches the queue: the GPUs that each node of the pool would lend, or None for the whole node.
    pool: Mapping[str, Optional[int]]


class HoldRequest(TypedDict):
    gpus: Sequence[str]  # the UUIDs that llmgw is to hold
    args: Sequence[str]  # for sbatch
    reserve_from: Optional[float]
    digest: str  # of the settings that a failure may be due to


class SiteNote(TypedDict):
    """Something about one of Slurm's settings."""

    setting: str
    message: str
    fix: Optional[str]  # None: all is well
    refuses: bool  # llmgw cannot do what the config asks
    quiet: NotRequired[bool]  # it may be harmless, so only `doctor` tells it


class Release(TypedDict):
    version: str
    url: str
    sha256: Sequence[str]


ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}  # that enroot is built for, each with Debian's name for it


def enroot_urls(url: str, version: str, arch: str, *, rpm: bool) -> list[str]:
    """enroot+caps lets users other than root import images."""
    ending = f"-{version}-1.el8.{arch}.rpm" if rpm else f"_{version}-1_{ARCHITECTURES.get(arch, arch)}.deb"
    return [f"{url}/v{version}/{name}{ending}" for name in ("enroot", "enroot+caps")]


def pyxis_url(url: str, version: str) -> str:
    return f"{url}/v{version}.tar.gz"


class ContainerTools(TypedDict):
    enroot: Release
    pyxis: Release
    nvidia_repository: str


class SlurmSetupRequest(TypedDict):
    """Everything that one machine needs for its role in a Slurm that llmgw manages."""

    cluster: str
    name: str
    digest: str
    controller: bool
    slurmd: bool
    conf_server: Optional[str]
    head: Optional[str]  # the node that runs slurmctld
    files: Mapping[str, str]  # the texts of slurm.conf and the files beside it
    key: Optional[str]  # the munge key in hex; None: keep the machine's key, or generate one
    abandon: bool  # go ahead even though jobs in the queue will be lost
    containers: Optional[ContainerTools]
    shared_path: Optional[str]
    has_gpus: bool
    env: Mapping[str, str]
    secrets: Mapping[str, str]


class SetupView(TypedDict):
    """`model.slurm.Setup` explains the fields."""

    digest: Optional[str]
    controller: Optional[bool]
    slurmd: Optional[bool]
    head: Optional[str]
    plugstack: Optional[bool]
    key: Optional[str]
    listed: Sequence[str]
    at: Optional[float]


class QueueView(TypedDict):
    """`model.slurm.Queue` explains the fields."""

    jobs: int
    starved: int
    widest: int
    busy: Sequence[str]
    wanted: Sequence[str]


class GpusView(TypedDict):
    """`model.slurm.SlurmGpus` explains the fields."""

    known: Sequence[str]
    held: Sequence[str]
    taken: Sequence[str]
    pending: int
    why_pending: str
    untidy: bool
    refusal: Optional[str]


class FailedAttempt(TypedDict):
    """A setup of Slurm that failed, or the holding of GPUs in it, or the loading of an adapter."""

    digest: str
    at: float
    message: str


class SlurmMarks(TypedDict, total=False):
    """What llmgw has done to the node in Slurm. The node stores this."""

    drained: Optional[bool]
    offered_at: Optional[float]
    reclaimed_at: Optional[float]
    requeued_at: Optional[float]
    reserved_from: Optional[float]  # by the controller's clock
    fenced: Optional[bool]
    sharing: Optional[bool]
    acquiring_at: Optional[float]
    short_since: Optional[float]
    preempted: Optional[Sequence[str]]  # the GPUs in use that had no placeholder job once Slurm had preempted one
    hold_failed: Optional[FailedAttempt]


class SlurmReport(SlurmMarks, total=False):
    """`SeenSlurm` explains the fields."""

    state: Optional[str]
    reason: Optional[str]
    jobs: Optional[int]
    jobs_end: Optional[float]
    error: Optional[str]
    hostname: str
    hardware: Optional[str]
    containers: Optional[str]
    setup: SetupView
    version: Optional[str]
    warnings: Sequence[str]
    gpus: GpusView
    queue: QueueView
    queue_error: str
    doing: str  # what a setup that is under way is doing
    failed: FailedAttempt
