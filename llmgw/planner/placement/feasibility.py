"""The one filter for replicas and jobs: whether a node could run a workload at all, and if not, why not."""

from collections.abc import Iterable
from enum import Enum, IntEnum, auto
from typing import NamedTuple

from llmgw.model.desired import Profile
from llmgw.model.gpus import GpuRequirement, shortfall
from llmgw.model.training import Job
from llmgw.planner.state.drivers import Build, build, job_build
from llmgw.planner.state.hosts import GpuKind, Host, Labels, SizeRank


class Requirements(NamedTuple):
    """What a replica or a job asks of each of its nodes."""

    need: GpuRequirement | None  # None: it runs on the CPU
    width: int  # GPUs on each node
    nodes: int
    limit_mib: int | None  # None: it takes its GPUs whole
    selector: Labels = ()
    build: Build | None = None  # the engine that the node must be able to run
    cpus: float = 0
    memory_mib: int = 0
    is_job: bool = False  # a node trains at most `max_jobs` at a time


def profile_requirements(profile: Profile, selector: Labels) -> Requirements:
    width = profile.gpus_per_node if profile.need else 0
    return Requirements(profile.need, width, profile.nodes, profile.share_mib, selector, build(profile))


def job_requirements(job: Job, rank: int) -> Requirements:
    resources = job.needs(rank)
    return Requirements(
        (job.need or GpuRequirement()) if job.gpu_count else None,
        job.gpu_count,
        job.num_nodes,
        job.share_mib,
        tuple(sorted(job.node_selector.items())),
        job_build(job),
        cpus=resources.cpu,
        memory_mib=resources.memory_mib,
        is_job=True,
    )


class Nearness(IntEnum):
    """How near a node comes to running a workload. The first tiers are about what it is, the last about its use."""

    OTHER_LABELS = auto()
    NO_GPU = auto()
    TOO_SMALL = auto()  # in CPUs or memory
    WRONG_GPUS = auto()
    TOO_FEW_GPUS = auto()
    NO_SOFTWARE = auto()
    OLD_DRIVER = auto()
    CLOSED = auto()
    TRAINING = auto()
    FEASIBLE = auto()  # it can run the workload if its GPUs have room


class Verb(Enum):
    """In the singular and the plural."""

    BE = "is", "are"
    HAVE = "has", "have"
    DO = "does", "do"


class Cause(NamedTuple):
    """What is said of the nodes that do not run a workload, as in "3 nodes have smaller GPUs"."""

    verb: Verb
    text: str


class Verdict(NamedTuple):
    nearness: Nearness
    cause: Cause  # of a feasible node, what is said if it has no room
    kind: GpuKind | None = None  # the GPUs that it is about

    @property
    def size_rank(self) -> SizeRank:
        return self.kind.size_rank if self.kind else SizeRank(0, 0)


_FULL = Cause(Verb.BE, "full")
_TRAINING = Cause(Verb.BE, "training")


def feasible_kinds(requirements: Requirements, kinds: Iterable[GpuKind]) -> tuple[GpuKind, ...]:
    """The kinds of GPU on which some open node could run the workload, were it empty."""
    return tuple(
        kind
        for kind in kinds
        if matches(requirements, kind.labels)
        and not _refuse_gpus(requirements, kind, kind.most_per_host, kind.largest_mib)
    )


def matches(requirements: Requirements, labels: Labels) -> bool:
    return set(requirements.selector) <= set(labels)


def judge(requirements: Requirements, host: Host) -> Verdict:
    """Of a host with several kinds of GPU, the verdict on the kind that comes nearest."""
    if not matches(requirements, host.labels):
        return Verdict(Nearness.OTHER_LABELS, Cause(Verb.DO, "not match the node_selector"))
    lacking = next((obstacle for build, obstacle in host.lacking if build == requirements.build), None)
    if lacking and (host.gpus or not requirements.need):
        return Verdict(Nearness.NO_SOFTWARE, Cause(Verb.HAVE, lacking.cause))
    if host.closed and not requirements.need:
        return Verdict(Nearness.CLOSED, Cause(Verb.BE, host.closed))
    if host.closed and not (host.gpus or host.seen.reachable):  # its GPUs may never have been seen
        return Verdict(Nearness.NO_GPU, Cause(Verb.BE, host.closed))
    if requirements.cpus > host.seen.cpus:
        return Verdict(Nearness.TOO_SMALL, Cause(Verb.HAVE, "too few CPUs"))
    if requirements.memory_mib > host.seen.memory_mib:
        return Verdict(Nearness.TOO_SMALL, Cause(Verb.HAVE, "too little memory"))
    if not requirements.need:
        return (
            Verdict(Nearness.TRAINING, _TRAINING) if _trains(requirements, host) else Verdict(Nearness.FEASIBLE, _FULL)
        )
    kinds = dict.fromkeys(gpu.kind for gpu in host.gpus.values())
    return max(
        (_judge_gpus(requirements, host, kind) for kind in kinds),
        key=lambda verdict: (verdict.nearness, verdict.size_rank),
        default=Verdict(Nearness.NO_GPU, Cause(Verb.HAVE, "no GPU")),
    )


def _judge_gpus(requirements: Requirements, host: Host, kind: GpuKind) -> Verdict:
    usable = host.by_kind.get(kind, [])
    gpus = usable + [gpu for gpu in host.gpus.values() if gpu.withheld and gpu.kind is kind]
    if not gpus:
        return Verdict(Nearness.WRONG_GPUS, Cause(Verb.HAVE, "GPUs that are excluded or faulty"), kind)
    # Other processes may end, so the VRAM that they use does not count against the node.
    largest_mib = max(gpu.usable_mib + gpu.seen.foreign_mib for gpu in gpus)
    if refusal := _refuse_gpus(requirements, kind, len(gpus), largest_mib):
        return refusal
    if host.closed or len(usable) < requirements.width:
        return Verdict(Nearness.CLOSED, Cause(Verb.BE, host.closed or "partly lent to Slurm"), kind)
    if _trains(requirements, host):
        return Verdict(Nearness.TRAINING, _TRAINING, kind)
    return Verdict(Nearness.FEASIBLE, _FULL, kind)


def _trains(requirements: Requirements, host: Host) -> bool:
    """Whether other jobs leave no place for it, or too few CPUs or too little memory."""
    if not (requirements.is_job and host.jobs):
        return False
    taken = [resources for _, resources in host.jobs.values()]
    return (
        len(taken) >= host.node.max_jobs
        or requirements.cpus + sum(each.cpu for each in taken) > host.seen.cpus
        or requirements.memory_mib + sum(each.memory_mib for each in taken) > host.seen.memory_mib
    )


def _refuse_gpus(requirements: Requirements, kind: GpuKind, number: int, largest_mib: int) -> Verdict | None:
    assert requirements.need
    if short := shortfall(requirements.need, kind.gpu_class, kind.capability):
        return Verdict(Nearness.WRONG_GPUS, Cause(Verb.HAVE, short), kind)
    if largest_mib < (requirements.limit_mib or 1):
        return Verdict(Nearness.WRONG_GPUS, Cause(Verb.HAVE, "smaller GPUs"), kind)
    if requirements.build in kind.unfit:
        what = "its torch" if requirements.is_job else "the engine"
        return Verdict(Nearness.OLD_DRIVER, Cause(Verb.HAVE, f"a driver or GPUs too old for {what}"), kind)
    if number < requirements.width:
        return Verdict(Nearness.TOO_FEW_GPUS, Cause(Verb.HAVE, "too few such GPUs"), kind)
    return None
