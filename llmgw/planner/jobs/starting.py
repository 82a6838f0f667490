"""Gives queued jobs the room that the models have left, in the order of their priorities and then of their names."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

from llmgw.model.plan import Wait, Why
from llmgw.model.snapshot import Snapshot
from llmgw.model.steps.jobs import Train
from llmgw.model.training import Job, JobState, trainer_id
from llmgw.planner.builder import Ids, PlanBuilder
from llmgw.planner.jobs.checkpoints import latest_checkpoint
from llmgw.planner.jobs.runs import EndedRuns, RunState, job_allocation
from llmgw.planner.placement.explain import Explainer
from llmgw.planner.placement.feasibility import Nearness, Requirements, feasible_kinds, job_requirements, judge
from llmgw.planner.state.capacity import Capacity, room_on
from llmgw.planner.state.hosts import Allocation, Closed, CpuRank, GpuKind, Host, Spot, by_size

Suits = Callable[[GpuKind], bool]


class _HostRank(NamedTuple):
    """The lowest is tried first."""

    must_download: bool  # the job's last turn was elsewhere
    cpu_rank: CpuRank | None  # only for a job on the CPU, which avoids nodes with GPUs
    order: int


def in_order(runs: Mapping[str, RunState]) -> list[tuple[Job, RunState]]:
    jobs = [(run.job, run) for run in runs.values() if run.job]
    return sorted(jobs, key=lambda pair: (-pair[0].priority, pair[0].name))


def wants_room(job: Job, run: RunState, ended: EndedRuns) -> bool:
    return run.entry.state is JobState.QUEUED and run.id not in ended.concluded and not (job.suspend or job.refusal)


def start_runs(
    runs: Mapping[str, RunState], ended: EndedRuns, snapshot: Snapshot, capacity: Capacity, builder: PlanBuilder
) -> None:
    for job, run in in_order(runs):
        if job.suspend and not run.status.state.ended:
            reason = "it is suspended; it goes on from its checkpoint when that is taken out"
            builder.waiting.append(Wait("job", job.name, Why.SUSPENDED, reason))
        elif job.refusal and not run.status.state.ended:
            builder.waiting.append(Wait("job", job.name, Why.FAILED, f"it is not started: {job.refusal}"))
        elif wants_room(job, run, ended):
            found = _last_turn(job, run, capacity.host_named, snapshot.taken_at) or place(job, run, capacity)
            if not found:
                builder.waiting.append(_no_room(job, capacity))
            elif isinstance(found, Wait):
                builder.waiting.append(found)
            elif snapshot.cluster_state.partial:
                reason = "no node that stores the cluster state answers, so it may have run already"
                builder.waiting.append(Wait("job", job.name, Why.UNREACHABLE, reason))
            else:
                book(job, found, capacity)
                _train(job, run, found, ended.cancels, builder)


def book(job: Job, allocation: Allocation, capacity: Capacity) -> None:
    capacity.book(allocation)
    for rank, (host, _) in enumerate(allocation.spots):
        host.jobs[job.run] = job.name, job.needs(rank)


def _last_turn(job: Job, run: RunState, host_named: Mapping[str, Host], now: float) -> Wait | None:
    """The run's last turn may still be writing a checkpoint, or may have one that cannot be fetched."""
    for node, trainer in run.strays:
        host = host_named.get(node.name)
        if host and host.lost_at is not None and host.lost_at > now:
            reason = f"it last ran on {node.name}, which is unreachable"
            return Wait("job", job.name, Why.UNREACHABLE, reason, host.lost_at)
        if node.reachable and trainer.live:
            return Wait("job", job.name, Why.NODE_BUSY, f"it is still stopping on {node.name}")
    return None


def place(job: Job, run: RunState, capacity: Capacity) -> Allocation | None:
    """Rank 0 is placed first: it may be pinned to a node, and the initializers run beside it."""
    hosts = sorted(
        capacity.hosts,
        key=lambda host: _HostRank(
            host.name not in run.entry.nodes, None if job.gpu_count else host.cpu_rank, host.order
        ),
    )
    first_rank, other_ranks = job_requirements(job, 0), job_requirements(job, 1)
    for suits in _preferences(job, capacity.kinds):
        if spots := _spots(first_rank, suits, [capacity.host_named[job.node]] if job.node else hosts, 1):
            spots += _spots(other_ranks, suits, [host for host in hosts if host is not spots[0][0]], job.num_nodes - 1)
        if len(spots) == job.num_nodes:
            return job_allocation(job.name, job.share_mib, tuple(spots))
    return None


def _preferences(job: Job, kinds: Sequence[GpuKind]) -> Iterator[Suits]:
    """GPUs that the estimate fits come first. A gang goes at its slowest member's pace, so it tries for one class."""
    needed_mib = job.estimate[0] if job.estimate and job.gpu_count and not job.share_mib else 0
    for least in dict.fromkeys((needed_mib, 0)):
        fitting = [kind for kind in kinds if kind.largest_mib >= least]
        if job.num_nodes > 1 and job.gpu_count:
            for name in dict.fromkeys(kind.gpu_class for kind in fitting):
                yield {kind for kind in fitting if kind.gpu_class == name}.__contains__
        yield set(fitting).__contains__


def _spots(requirements: Requirements, suits: Suits, hosts: Iterable[Host], most: int) -> list[Spot]:
    return list(islice(filter(None, (_spot(requirements, suits, host) for host in hosts)), most))


def _spot(requirements: Requirements, suits: Suits, host: Host) -> Spot | None:
    """On the host's smallest GPUs that have room."""
    kinds = list(filter(suits, host.by_kind))
    if (requirements.need and not kinds) or judge(requirements, host).nearness is not Nearness.FEASIBLE:
        return None
    if not requirements.need:
        return host, ()
    for kind in sorted(feasible_kinds(requirements, kinds), key=by_size):
        if gpus := room_on(host, kind, requirements.width, requirements.limit_mib):
            return host, gpus
    return None


def _no_room(job: Job, capacity: Capacity) -> Wait:
    """The code says whether the job would fit once other jobs have ended, or unreachable nodes are back."""
    hosts, requirements, lead = capacity.hosts, job_requirements(job, 1), ""
    missing = job.num_nodes - len(_spots(requirements, lambda _: True, hosts, job.num_nodes))
    if not missing or job.num_nodes == 1:  # then rank 0 lacks a node
        requirements, missing = job_requirements(job, 0)._replace(nodes=1), 1
        hosts = [capacity.host_named[job.node]] if job.node else hosts
        lead = "its rank 0 " if job.num_nodes > 1 else ""
    if sum(_fits_after_its_job(requirements, host) for host in hosts) >= missing:
        code = Why.NODE_BUSY
    elif sum(host.closed is Closed.UNREACHABLE for host in hosts) >= missing:
        code = Why.UNREACHABLE
    else:
        code = Why.NO_FIT
    return Wait("job", job.name, code, lead + Explainer(hosts).why(requirements, job.node))


def _fits_after_its_job(requirements: Requirements, host: Host) -> bool:
    """It counts the GPUs that are large enough, whatever their kind."""
    if host.closed or not host.jobs or judge(requirements, host).nearness < Nearness.TOO_FEW_GPUS:
        return False
    large_enough = sum(gpu.usable and gpu.usable_mib >= (requirements.limit_mib or 1) for gpu in host.gpus.values())
    return large_enough >= requirements.width


def _train(job: Job, run: RunState, allocation: Allocation, cancels: Mapping[Host, Ids], builder: PlanBuilder) -> None:
    entry, checkpoint = run.entry, latest_checkpoint(run)
    after = (*builder.take_room(allocation), *(step for host, _ in allocation.spots for step in cancels.get(host, ())))
    room = job.share_mib or min((gpu.usable_mib for gpu in allocation.gpus), default=0)
    if job.estimate and 0 < room < job.estimate[0]:
        fix = "give it more, lower batch_size and raise gradient_accumulation, or set quantize: 4bit"
        builder.warnings.append(f"the job {job.name} may need {job.estimate[1]}, and gets {room} MiB; {fix}")
    reason = "resumes from its checkpoint" if checkpoint else "it is queued" if entry.at else "it has not run yet"
    for rank, (host, gpus) in enumerate(allocation.spots):
        builder.add(
            Train,
            after,
            node=host.name,
            reason=reason,
            job=job.name,
            run=run.id,
            trainer=trainer_id(run.id, entry.turn),
            attempt=entry.attempt,
            turn=entry.turn,
            checkpoint=checkpoint,
            rank=rank,
            gpus=tuple(gpu.seen.index for gpu in gpus),
            share_mib=job.share_mib,
        )
