"""Which GPUs llmgw keeps of a node that lends only some. No plan stores the choice, so it must follow the work."""

from collections import Counter
from collections.abc import Iterator, Mapping
from math import inf
from typing import NamedTuple

from llmgw.model.slurm import SeenSlurm, SlurmGpus
from llmgw.model.snapshot import State
from llmgw.planner.state.hosts import Host

Indexes = frozenset[int]


class GpuSplit(NamedTuple):
    """A node's GPUs, by index."""

    known: Indexes  # to Slurm
    held: Indexes  # by placeholder jobs
    taken: Indexes  # by other jobs
    in_use: Indexes  # by llmgw's work
    keep: Indexes  # those that llmgw should hold
    preempted: Indexes = frozenset()  # Slurm has preempted their placeholder jobs. They take no work until held again

    @property
    def exposed(self) -> Indexes:
        """Only a drain or the Prolog keeps jobs off the work on these."""
        return self.in_use - self.held

    @property
    def missing(self) -> Indexes:
        return self.keep - self.held


class _Work(NamedTuple):
    rank: float  # the highest has the best claim to stay
    gpus: Indexes


def split_gpus(host: Host, seen: SeenSlurm, lent: int, priorities: Mapping[str, int]) -> GpuSplit:
    """llmgw keeps the GPUs of as much work as can stay, and then those that it can have soonest."""
    gpus = seen.gpus or SlurmGpus()
    known, held, taken, preempted = (
        frozenset(index for index, gpu in host.gpus.items() if gpu.seen.uuid in uuids)
        for uuids in (gpus.known, gpus.held, gpus.taken, seen.preempted)
    )
    work = list(_work(host, priorities))
    load = Counter(index for each in work for index in each.gpus)
    in_use, room = known.intersection(load), len(known) - lent
    if not lent:
        return GpuSplit(known, held, taken, in_use, known)
    # To take a GPU again for which Slurm has preempted a placeholder job would only have the next one preempted.
    lost = in_use & (taken | preempted) - held

    def claim(each: _Work) -> tuple[float, float, bool, int]:
        """By priority, and then the most replicas for each GPU."""
        density = min(load[index] for index in each.gpus) / len(each.gpus)
        return -each.rank, -density, not each.gpus <= held, min(each.gpus)

    keep: Indexes = frozenset()
    for each in sorted((each for each in work if each.gpus <= known - lost), key=claim):
        if len(keep | each.gpus) <= room:
            keep |= each.gpus
    later = taken | preempted
    others = sorted(known - keep - lost, key=lambda at: (at in later, not host.gpus[at].usable, at not in held, at))
    return GpuSplit(known, held, taken, in_use, keep.union(others[: room - len(keep)]), preempted - held)


def _work(host: Host, priorities: Mapping[str, int]) -> Iterator[_Work]:
    """A training job can resume from a checkpoint, so it gives way to any model."""
    for replica in host.seen.replicas:
        if replica.live and replica.gpus:
            ending = replica.state is State.DRAINING
            yield _Work(-inf if ending else priorities.get(replica.model, -inf), frozenset(replica.gpus))
    for trainer in host.seen.trainers:
        if trainer.live and trainer.gpus:
            yield _Work(-inf, frozenset(trainer.gpus))


def mark_gpus(host: Host, split: GpuSplit, available: Indexes | None) -> None:
    """Keeps new work off the GPUs that are not `available`, and moves work off those that Slurm has or is to have."""
    for index, gpu in host.gpus.items():
        if available is not None and index not in available:
            host.withhold(gpu)
        if index in split.in_use & split.taken:
            gpu.leaving = f"Slurm runs a job on GPU {index} of {host.name}"
        elif index in split.in_use - split.keep:
            gpu.leaving = f"GPU {index} of {host.name} is being lent to Slurm"
