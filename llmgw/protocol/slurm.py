"""The Slurm parts of requests and reports, and how the planner and the agent both read a node's state in Slurm."""

import re
from collections.abc import Mapping, Sequence
from typing import Optional, TypedDict

OWN_REASON = "llmgw:"
DRAIN_REASON = f"{OWN_REASON} serving models"
# The reasons that Slurm itself sets for an unreachable node. Any other was set by a person, or names a fault.
_UNREACHABLE_REASONS = ("Not responding", "Node unexpectedly rebooted")


class SlurmNodeState:
    """What a node's state, reason and number of jobs in Slurm mean for llmgw."""

    def __init__(self, state: Optional[str], reason: Optional[str], jobs: Optional[int]) -> None:
        flags, reason = set(re.findall("[A-Z_]+", (state or "").upper())), reason or ""
        drained, down = bool(flags & {"DRAIN", "DRAINED", "DRAINING", "FAIL"}), "DOWN" in flags
        self.busy = bool(jobs or flags & {"ALLOCATED", "MIXED", "COMPLETING"})
        # Just after slurmctld starts, every node is UNKNOWN, whatever runs on it.
        self.known = self.busy or (jobs is not None and "UNKNOWN" not in flags)
        self.ours = (drained or down) and reason.startswith(OWN_REASON)  # llmgw drained it
        self.absent = down and not drained and reason.startswith(_UNREACHABLE_REASONS)
        self.theirs = (drained or down) and not (self.ours or self.absent)  # drained by a person, or down for a fault
        # A node that is only unreachable (`absent`) may come back by itself, so it counts as taking jobs.
        self.takes_jobs = bool(state) and not (self.ours or self.theirs)
        self.free = self.known and not self.busy and not self.takes_jobs


class SlurmInterest(TypedDict, total=False):
    """What a node's agent is to look at in Slurm. It is empty for a node that the config keeps out of Slurm."""

    name: Optional[str]  # the node's name in Slurm
    managed: bool
    bin: Optional[str]  # the folder with Slurm's commands
    queue: bool  # whether to report the queue


class Release(TypedDict):
    version: str
    url: str
    sha256: Sequence[str]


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


class FailedAttempt(TypedDict):
    """A setup of Slurm that failed, or the loading of an adapter."""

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
    queue: QueueView
    doing: str  # what a setup that is under way is doing
    failed: FailedAttempt
