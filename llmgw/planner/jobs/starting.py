"""Gives waiting jobs the room that the models have left, in the order of their names."""

from collections import Counter

from llmgw.model.plan import Wait, Why
from llmgw.model.snapshot import Snapshot
from llmgw.model.steps.jobs import Train
from llmgw.model.text import count
from llmgw.model.training import Job, JobState, trainer_id
from llmgw.planner.jobs.runs import RunState
from llmgw.planner.placement.explain import blocked, tally
from llmgw.planner.state.capacity import Allocation, Host, Spot, room_on
from llmgw.planner.state.plan_state import PlanState

_BUSY, _UNREACHABLE = "are training", "are unreachable"


class Starter:
    def __init__(self, plan_state: PlanState, snapshot: Snapshot) -> None:
        self._plan_state, self._runs, self._snapshot = plan_state, plan_state.runs, snapshot

    def plan(self) -> None:
        for job in self._plan_state.desired.jobs:
            run = self._runs.runs[job.run]
            concluded = self._runs.concluded.get(run.id)
            if job.suspend and not run.standing[0].ended:
                self._wait(job, Why.SUSPENDED, "it is suspended; it goes on from its checkpoint when that is taken out")
            elif run.entry.state is JobState.QUEUED and not concluded:
                self._consider(job, run)

    def _consider(self, job: Job, run: RunState) -> None:
        hosts, now = self._plan_state.capacity.host_named, self._plan_state.now
        # Its last turn may still be writing a checkpoint, or may have one that cannot be fetched.
        for node, trainer in run.strays:
            host = hosts.get(node.name)
            if host and host.lost_at is not None and host.lost_at > now:
                return self._wait(
                    job, Why.UNREACHABLE, f"it last ran on {node.name}, which is unreachable", host.lost_at
                )
            if node.reachable and trainer.live:
                return self._wait(job, Why.NODE_BUSY, f"it is still stopping on {node.name}")
        spots = self._place(job, run)
        if spots and self._snapshot.cluster_state.partial:
            self._wait(
                job, Why.UNREACHABLE, "no node that stores the cluster state answers, so it may have run already"
            )
        elif spots:
            self._write(job, run, spots)
        return None

    def _place(self, job: Job, run: RunState) -> list[Spot]:
        """The node of its last turn comes first, since that has its downloads. A job on the CPU avoids GPUs."""
        capacity, causes = self._plan_state.capacity, Counter[str]()
        spots: list[Spot] = []
        hosts = sorted(
            capacity.hosts, key=lambda h: (h.name not in run.entry.nodes, not job.gpu_count and h.cpu_rank, h.order)
        )
        leaders = [capacity.host_named[job.node]] if job.node else hosts
        leader = next((spot for host in leaders if not isinstance(spot := self._spot(job, host, 0), str)), None)
        for host in hosts if leader else leaders:
            if len(spots) + 1 == job.num_nodes and leader:
                break
            if not leader or host is not leader[0]:
                found = self._spot(job, host, 1 if leader else 0)
                causes.update([found]) if isinstance(found, str) else spots.append(found)
        if leader and len(spots) + 1 == job.num_nodes:
            return [leader, *spots]
        missing = job.num_nodes - len(spots) - 1 if leader else 1
        code = (
            Why.NODE_BUSY
            if causes[_BUSY] >= missing
            else Why.UNREACHABLE
            if causes[_UNREACHABLE] >= missing
            else Why.NO_FIT
        )
        self._wait(job, code, self._explain(job, causes, len(spots) + 1 if leader else 0))
        return []

    def _spot(self, job: Job, host: Host, rank: int) -> Spot | str:
        """Or why there is none, in the plural."""
        needs, seen = job.needs(rank), host.seen
        if host.closed:
            return f"are {host.closed}"
        if needs.cpu > seen.cpus or needs.memory_mib > seen.memory_mib:
            return "have too few CPUs" if needs.cpu > seen.cpus else "have too little memory"
        rooms = (
            room_on(host, kind, job.gpu_count, job.share_mib)
            for kind in sorted(host.by_kind, key=lambda k: k.size_rank)
        )
        gpus = next(filter(None, rooms), ()) if job.gpu_count else ()
        large = (
            sum(gpu.usable and gpu.usable_mib >= (job.share_mib or 1) for gpu in host.gpus.values()) >= job.gpu_count
        )
        if not large:
            return "have too few such GPUs" if host.gpus else "have no GPU"
        if host.name in self._runs.busy:
            return _BUSY
        return (host, gpus) if gpus or not job.gpu_count else "are full"

    def _explain(self, job: Job, causes: Counter[str], found: int) -> str:
        needs = job.needs(0)
        gpus = (
            f"{job.share_mib} MiB on {count(job.gpu_count, 'GPU')}"
            if job.share_mib
            else count(job.gpu_count, "whole GPU")
        )
        parts = [gpus] * bool(job.gpu_count) + [f"{needs.cpu:g} CPUs"] * bool(needs.cpu)
        parts += [f"{needs.memory_mib} MiB of memory"] * bool(needs.memory_mib)
        need = f"needs {' and '.join(parts) or 'a CPU'}"
        need += f" on each of {job.num_nodes} nodes" if job.num_nodes > 1 else f" on {job.node}" if job.node else ""
        causes["have room"] += found
        said = ", ".join(tally(number, cause) for cause, number in causes.most_common() if number)
        host = self._plan_state.capacity.host_named.get(job.node or "")
        if host and host.name in self._runs.busy:
            said += f" {self._runs.busy[host.name]}" * said.endswith("training")
        elif host and causes["are full"] and not found:
            said += f"; its {blocked(max(host.gpus.values(), key=lambda gpu: gpu.free))}"
        return f"{need}: {said}"

    def _write(self, job: Job, run: RunState, spots: list[Spot]) -> None:
        builder, entry = self._plan_state.builder, run.entry
        allocation = Allocation(f"the job {job.name}", 0, job.share_mib, tuple(spots))
        self._plan_state.capacity.book(allocation)
        names = tuple(host.name for host, _ in spots)
        after = (*builder.room_for(allocation), *(step for name in names for step in self._runs.stops.get(name, ())))
        checkpoints = (f"{run.id}.checkpoint{turn}" for turn in range(entry.turn, 0, -1))
        checkpoint = next((item for item in checkpoints if item in self._snapshot.artifacts), None)
        reason = "resumes from its checkpoint" if checkpoint else "it is queued" if entry.at else "it has not run yet"
        own = {"job": job.name, "run": run.id, "attempt": entry.attempt, "turn": entry.turn, "reason": reason}
        for rank, (host, gpus) in enumerate(spots):
            indexes = tuple(gpu.seen.index for gpu in gpus)
            where = {"node": host.name, "rank": rank, "gpus": indexes, "share_mib": job.share_mib}
            builder.add(Train, after, trainer=trainer_id(run.id, entry.turn), checkpoint=checkpoint, **where, **own)
            self._runs.busy[host.name] = job.name

    def _wait(self, job: Job, code: Why, reason: str, until: float | None = None) -> None:
        self._plan_state.builder.waiting.append(Wait("job", job.name, code, reason, until))
