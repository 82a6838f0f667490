"""Gives queued jobs the room that the models have left, in the order of their names."""

from collections.abc import Container, Iterable, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

from llmgw.model.plan import Wait, Why
from llmgw.model.snapshot import Snapshot
from llmgw.model.steps.jobs import Train
from llmgw.model.training import Job, JobState, trainer_id
from llmgw.planner.builder import Ids, PlanBuilder
from llmgw.planner.jobs.runs import EndedRuns, RunState, job_allocation
from llmgw.planner.placement.explain import Explainer
from llmgw.planner.placement.feasibility import Nearness, Requirements, feasible_kinds, job_requirements, judge
from llmgw.planner.state.capacity import Capacity, room_on
from llmgw.planner.state.hosts import Allocation, Closed, CpuRank, Host, Spot, by_size


class _HostRank(NamedTuple):
    """The lowest is tried first."""

    must_download: bool  # the job's last turn was elsewhere
    cpu_rank: CpuRank | None  # only for a job on the CPU, which avoids nodes with GPUs
    order: int


def start_runs(
    jobs: Iterable[Job],
    runs: Mapping[str, RunState],
    ended: EndedRuns,
    snapshot: Snapshot,
    capacity: Capacity,
    builder: PlanBuilder,
) -> None:
    for job in jobs:
        run = runs[job.run]
        if job.suspend and not run.status.state.ended:
            reason = "it is suspended; it goes on from its checkpoint when that is taken out"
            builder.waiting.append(Wait("job", job.name, Why.SUSPENDED, reason))
        elif run.entry.state is JobState.QUEUED and run.id not in ended.concluded:
            found = _last_turn(job, run, capacity.host_named, snapshot.taken_at) or _place(job, run, capacity)
            if isinstance(found, Wait):
                builder.waiting.append(found)
            elif snapshot.cluster_state.partial:
                reason = "no node that stores the cluster state answers, so it may have run already"
                builder.waiting.append(Wait("job", job.name, Why.UNREACHABLE, reason))
            else:
                capacity.book(found)
                _train(job, run, found, ended.cancels, snapshot.artifacts, builder)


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


def _place(job: Job, run: RunState, capacity: Capacity) -> Allocation | Wait:
    """Rank 0 is placed first: it may be pinned to a node, and the initializers run beside it."""
    hosts = sorted(
        capacity.hosts,
        key=lambda host: _HostRank(
            host.name not in run.entry.nodes, None if job.gpu_count else host.cpu_rank, host.order
        ),
    )
    first_rank, other_ranks = job_requirements(job, 0), job_requirements(job, 1)
    candidates = [capacity.host_named[job.node]] if job.node else hosts
    spots = _spots(first_rank, candidates, 1)
    if not spots:
        return _no_room(job, first_rank, candidates, 1)
    spots += _spots(other_ranks, [host for host in hosts if host is not spots[0][0]], job.num_nodes - 1)
    if len(spots) < job.num_nodes:
        return _no_room(job, other_ranks, hosts, job.num_nodes - len(spots))
    return job_allocation(job.name, job.share_mib, tuple(spots))


def _spots(requirements: Requirements, hosts: Iterable[Host], most: int) -> list[Spot]:
    return list(islice(filter(None, (_spot(requirements, host) for host in hosts)), most))


def _spot(requirements: Requirements, host: Host) -> Spot | None:
    """On the host's smallest GPUs that have room."""
    if judge(requirements, host).nearness is not Nearness.FEASIBLE:
        return None
    if not requirements.need:
        return host, ()
    for kind in sorted(feasible_kinds(requirements, host.by_kind), key=by_size):
        if gpus := room_on(host, kind, requirements.width, requirements.limit_mib):
            return host, gpus
    return None


def _no_room(job: Job, requirements: Requirements, hosts: Sequence[Host], missing: int) -> Wait:
    """The code says whether the job would fit once other jobs have ended, or unreachable nodes are back."""
    if sum(_fits_after_its_job(requirements, host) for host in hosts) >= missing:
        code = Why.NODE_BUSY
    elif sum(host.closed is Closed.UNREACHABLE for host in hosts) >= missing:
        code = Why.UNREACHABLE
    else:
        code = Why.NO_FIT
    return Wait("job", job.name, code, Explainer(hosts).why(requirements, job.node))


def _fits_after_its_job(requirements: Requirements, host: Host) -> bool:
    """It counts the GPUs that are large enough, whatever their kind."""
    if host.closed or not host.job or judge(requirements, host).nearness < Nearness.TOO_FEW_GPUS:
        return False
    large_enough = sum(gpu.usable and gpu.usable_mib >= (requirements.limit_mib or 1) for gpu in host.gpus.values())
    return large_enough >= requirements.width


def _train(
    job: Job,
    run: RunState,
    allocation: Allocation,
    cancels: Mapping[Host, Ids],
    artifacts: Container[str],
    builder: PlanBuilder,
) -> None:
    entry = run.entry
    after = (*builder.take_room(allocation), *(step for host, _ in allocation.spots for step in cancels.get(host, ())))
    checkpoints = (f"{run.id}.checkpoint{turn}" for turn in range(entry.turn, 0, -1))
    checkpoint = next((name for name in checkpoints if name in artifacts), None)
    reason = "resumes from its checkpoint" if checkpoint else "it is queued" if entry.at else "it has not run yet"
    for rank, (host, gpus) in enumerate(allocation.spots):
        host.job = job.name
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
