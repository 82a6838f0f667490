"""What `llmgw doctor` asks a node to find out, and what the node answers."""

from collections.abc import Mapping, Sequence
from typing import Optional, TypedDict, Union, final

from llmgw.protocol.errors import ErrorKind, Failure
from llmgw.protocol.launch import WeightsSettings
from llmgw.protocol.slurm import SiteNote, SlurmInterest


class HubRepo(TypedDict):
    repo: str
    revision: Optional[str]


class Examination(TypedDict):
    env: Mapping[str, str]
    secrets: Mapping[str, str]
    weights: WeightsSettings
    sources: Mapping[str, Optional[HubRepo]]  # weights to test access to; None for a path on the node
    programs: Sequence[str]  # commands that must exist
    runtimes: Mapping[str, Sequence[str]]  # the container runtimes to test, each with the UUIDs of the GPUs it needs
    shared_path: Optional[str]
    run_as: Optional[str]
    slurm: bool  # whether llmgw is to set up Slurm here
    cgroups: bool  # whether that Slurm needs cgroups
    site: SlurmInterest  # for a node of a Slurm whose settings are to be read


class RuntimeFindings(TypedDict):
    version: str
    rootless: bool
    problems: Mapping[str, str]  # each with its fix


class Findings(TypedDict):
    user: str
    python: str
    free_bytes: Mapping[str, int]  # by folder
    kills_at_logout: bool
    root: bool  # whether the user is root or has sudo; only looked at if Slurm is to be set up
    cgroups: bool
    slurm_version: Optional[str]
    site: Sequence[SiteNote]
    missing: Sequence[str]  # the programs that were not found
    runtimes: Mapping[str, RuntimeFindings]
    shared: bool  # whether the shared path can be written
    run_as: Optional[Failure]
    unreached: Mapping[str, Failure]  # by source


@final
class StagePassed(TypedDict):
    held: Mapping[str, int]  # the engine's VRAM in MiB, by the UUID of the GPU


@final
class StageFailed(TypedDict):
    error: str
    kind: ErrorKind
    lines: Sequence[str]  # what was logged in this stage


class TrialUpdate(TypedDict, total=False):
    """Every update but the last has `doing` and `progress`. The last has `stages` and `log`."""

    doing: str
    progress: Optional[Sequence[int]]  # of a download: bytes done, and total bytes
    stages: Mapping[str, Union[StageFailed, StagePassed]]
    log: str
