"""Which runs and turns have ended or must, and the stopping of their trainers. It comes before the models' steps."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from llmgw.model.desired import Desired
from llmgw.model.plan import Forget
from llmgw.model.snapshot import Snapshot
from llmgw.model.steps.jobs import Cancel, Conclude
from llmgw.model.training import JobState, Stage
from llmgw.planner.builder import Ids, PlanBuilder
from llmgw.planner.jobs.runs import Placed, RunState, run_states
from llmgw.planner.state.capacity import Allocation, Capacity


class Runs:
    """Made before the board is indexed, since it books the trainers."""

    def __init__(self, desired: Desired, snapshot: Snapshot, capacity: Capacity, evict: Mapping[str, str]) -> None:
        """`evict` has the runs that give way to a model, with the reason."""
        self.runs = run_states(desired, snapshot)
        self.concluded: dict[str, int] = {}
        self.stops: dict[str, Ids] = {}  # by node, the steps after which nothing trains there
        self.busy: dict[str, str] = {}  # by node, the job that goes on training there
        self.allocations: dict[tuple[str, str], Allocation] = {}  # by node and id, of those that no step stops
        self._desired, self._snapshot, self._capacity, self._evict = desired, snapshot, capacity, evict
        for run in self.runs.values():
            for node, trainer in run.own + run.strays:
                if trainer.live and (host := capacity.host_named.get(node.name)):
                    gpus = tuple(host.gpus[index] for index in trainer.gpus if index in host.gpus)
                    allocation = Allocation(f"the job {trainer.job}", 0, trainer.share_mib, ((host, gpus),))
                    capacity.book(self.allocations.setdefault((node.name, trainer.id), allocation))

    def end(self, builder: PlanBuilder) -> None:
        for run in self.runs.values():
            state, reason = self._fate(run)
            if state:
                self._conclude(builder, run, state, reason)
            after = (self.concluded[run.id],) if state else ()
            for pair in run.strays + (run.own if state or not run.active else []):
                self._stop(builder, run, pair, reason or self._why_stray(run, pair), after)
            for node, trainer in run.own + run.strays:
                if (node.name, trainer.id) in self.allocations:
                    self.busy[node.name] = trainer.job

    def _fate(self, run: RunState) -> tuple[JobState | None, str]:
        """The state that its entry should take now, if another."""
        entry, (state, message) = run.entry, run.standing
        if state.ended and not entry.state.ended:
            return state, message or "it has finished"
        if not run.active:
            return None, ""
        hosts = [self._capacity.host_named.get(name) for name in entry.nodes]
        finished = {node.name for node, trainer in run.trainers if trainer.state is Stage.DONE}
        for name, host in zip(entry.nodes, hosts, strict=True):
            if not host:
                return JobState.FAILED, f"{name} has left cluster.yaml"
            if host.lost_at is not None and host.lost_at <= self._snapshot.taken_at and name not in finished:
                return JobState.FAILED, f"{name} is lost: {host.seen.error or 'it does not answer'}"
        if not run.job:
            known = any(job.name == entry.job for job in self._desired.jobs)
            return JobState.CANCELLED, "its job was changed" if known else "its job is no longer in the config"
        present = {node.name for node, trainer in run.trainers if trainer.state not in (Stage.STOPPING, Stage.STOPPED)}
        reasons = [
            "it is suspended" if run.job.suspend else None,
            *(host.leaving for host in hosts if host),
            self._evict.get(run.id),
            *(f"its start on {h.name} was cut off" for h in hosts if h and h.seen.reachable and h.name not in present),
        ]
        reason = next(filter(None, reasons), None)
        return (JobState.QUEUED, reason) if reason else (None, "")

    def _conclude(self, builder: PlanBuilder, run: RunState, state: JobState, reason: str) -> None:
        entry, job = run.entry, run.job
        outcome = replace(entry, state=state, at=self._snapshot.taken_at, message=reason, progress=run.progress)
        if job and entry.base is None:
            outcome = replace(outcome, model=job.model, base=job.base, rank=job.lora.rank if job.lora else None)
        if state is JobState.QUEUED:
            outcome = replace(outcome, turn=entry.turn + 1)
        node = entry.nodes[0] if entry.nodes else run.holders[0].name
        self.concluded[run.id] = builder.add(
            Conclude, node=node, reason=reason, job=entry.job, run=run.id, outcome=outcome
        )

    def _why_stray(self, run: RunState, pair: Placed) -> str:
        if pair in run.strays and run.active:
            return "it is left from an earlier start of the job"
        return run.entry.message or f"the job is {run.entry.state}"

    def _stop(self, builder: PlanBuilder, run: RunState, pair: Placed, reason: str, after: Ids) -> None:
        node, trainer = pair
        if not node.reachable or (node.name, trainer.id) not in self.allocations:
            return
        allocation = self.allocations.pop((node.name, trainer.id))
        checkpoint = trainer.role == "trainer" and not (run.entry.state.ended or run.standing[0].ended or not run.job)
        own = {"job": trainer.job, "trainer": trainer.id, "gpus": trainer.gpus, "checkpoint": checkpoint}
        step = builder.add(Cancel, after, node=node.name, reason=reason, **own)
        builder.frees(step, *allocation.spots[0])
        self.stops[node.name] = (*self.stops.get(node.name, ()), step)
        self._capacity.unbook(allocation)

    def needless(self) -> Iterator[Forget]:
        """A job keeps the logs of its latest turn for as long as the config has it. Artifacts stay for good."""
        for run in self.runs.values():
            resumed = run.active or run.entry.state.ended
            for node, trainer in (run.strays if resumed else []) + (run.own if not run.job else []):
                if node.reachable and not trainer.live and (run.job or run.entry.state.ended):
                    yield Forget(node.name, trainer.id)
        for node in self._snapshot.nodes:
            for item in node.artifacts if node.reachable else ():
                owner = self.runs.get(item.rpartition(".")[0])
                if owner and item not in self.runs and owner.entry.state.ended:
                    yield Forget(node.name, item)
