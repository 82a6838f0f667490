"""What the cluster state and the nodes together say of each run."""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from llmgw.model.snapshot import SeenNode, Snapshot
from llmgw.model.training import Job, JobState, Progress, Resources, Run, SeenTrainer, Stage, checkpoint_order
from llmgw.planner.builder import Ids
from llmgw.planner.state.hosts import Allocation, Host, Spot
from llmgw.planner.state.priority import normal

Placed = tuple[SeenNode, SeenTrainer]
TrainerAllocations = dict[tuple[str, str], Allocation]  # by node and trainer's id
MOST_INTERRUPTIONS = 10  # after so many, a job that fails on every node is not started again


class EndedRuns(NamedTuple):
    concluded: dict[str, int]  # by run, the step that writes its new state
    cancels: dict[Host, Ids]  # the steps that stop trainers there
    still_training: TrainerAllocations


class Status(NamedTuple):
    state: JobState
    message: str = ""
    interrupted: bool = False  # by a node's failure


@dataclass(eq=False)
class RunState:
    id: str
    entry: Run
    job: Job | None = None  # None: the config does not ask for this run
    current: list[Placed] = field(default_factory=list)  # the trainers and initializers of its entry's turn and nodes
    strays: list[Placed] = field(default_factory=list)  # all others, which say nothing about its state
    holders: list[SeenNode] = field(default_factory=list)  # of its artifact
    checkpoints: dict[str, list[SeenNode]] = field(default_factory=dict)  # with the nodes that have each
    cut_off: str | None = None  # a node of its turn that is unreachable

    @property
    def resumes(self) -> bool:
        """Whether it goes back to the queue if a node fails: it writes checkpoints as it trains."""
        job = self.job
        writes = job and (
            job.checkpoint_steps
            or job.checkpoint_seconds
            or any("-" in name.rpartition(".")[2] for name in self.checkpoints)
        )
        return bool(writes) and self.entry.interruptions < MOST_INTERRUPTIONS

    @property
    def interruption(self) -> str | None:
        """Why its trainers have failed, if that is a node's fault and it resumes. The other ranks then fail too."""
        failed = [(node, trainer) for node, trainer in self.current if trainer.state is Stage.FAILED]
        if not (failed and self.active and self.resumes):
            return None
        causes = (f"on {node.name}: {trainer.message}" for node, trainer in failed if trainer.by_node)
        return next(causes, self.cut_off and f"{self.cut_off} does not answer")

    def needs(self, rank: int) -> Resources:
        return self.job.needs(rank) if self.job else Resources()

    @property
    def active(self) -> bool:
        return self.entry.state in (JobState.STARTING, JobState.RUNNING)

    @property
    def trainers(self) -> list[Placed]:
        return sorted((pair for pair in self.current if pair[1].role == "trainer"), key=lambda pair: pair[1].rank)

    @property
    def progress(self) -> Progress | None:
        reported = next((trainer.training for _, trainer in self.trainers if not trainer.rank), None)
        return reported if reported and not self.entry.state.ended else self.entry.progress

    @property
    def status(self) -> Status:
        """The run's state as its nodes report it. Its entry in the cluster state may lag behind."""
        entry, stages = self.entry, [trainer.state for _, trainer in self.trainers]
        if self.holders and entry.at is None and not (self.current or self.strays):
            return Status(JobState.DONE)
        if not self.active:
            return Status(entry.state, entry.message)
        if why := self.interruption:
            return Status(JobState.RUNNING, why)
        if failed := [pair for pair in self.current if pair[1].state is Stage.FAILED]:
            node, trainer = min(failed, key=lambda pair: pair[1].since or 0)
            who = "" if trainer.role == "trainer" else f"the {trainer.role} initializer "
            return Status(JobState.FAILED, f"{who}on {node.name}: {trainer.message}")
        if stages == [Stage.DONE] * len(entry.nodes):
            return Status(JobState.DONE)
        starting = (pair for pair in self.current if pair[1].state is Stage.STARTING)
        doing = (f"{trainer.message or 'starting'} on {node.name}" for node, trainer in starting)
        running = Stage.RUNNING in stages or Stage.DONE in stages
        return Status(JobState.RUNNING) if running else Status(JobState.STARTING, next(doing, ""))

    @property
    def passes_gate(self) -> bool:
        """Whether its held-out loss lets it be served. Without a gate, it does."""
        loss = self.progress.held_out_loss if self.progress else None
        limit = self.job.max_loss if self.job else None
        return limit is None or (isinstance(loss, int | float) and loss <= limit)


def run_states(jobs: Iterable[Job], snapshot: Snapshot) -> dict[str, RunState]:
    """By run. A run that the cluster state has lost is known by its trainers or its artifact."""
    found = {id: RunState(id, entry) for id, entry in snapshot.cluster_state.runs.items()}
    placed: dict[str, list[Placed]] = defaultdict(list)
    for node in snapshot.nodes:
        for trainer in node.trainers:
            placed[trainer.run].append((node, trainer))
    for id, pairs in placed.items():
        node, latest = max(pairs, key=lambda pair: (pair[1].attempt, pair[1].turn))
        entry = Run(latest.job, JobState.STARTING, latest.attempt, latest.turn, nodes=latest.nodes or (node.name,))
        run = found.setdefault(id, RunState(id, entry))
        if (latest.attempt, latest.turn) > (run.entry.attempt, run.entry.turn) and not run.entry.state.ended:
            run.entry = entry
        run.entry = _with_present_names(run.entry, pairs, snapshot.node_named)
        for node, trainer in pairs:
            current = trainer.turn == run.entry.turn and run.entry.nodes[trainer.rank :][:1] == (node.name,)
            (run.current if current else run.strays).append((node, trainer))
    for job in [job.as_run(_run_of(job, found, snapshot)) for job in jobs]:
        found.setdefault(job.run, RunState(job.run, Run(job.name))).job = job
    for node in snapshot.nodes:
        for artifact in node.artifacts:
            if artifact in found:
                found[artifact].holders.append(node)
            elif (owner := found.get(artifact.rpartition(".")[0])) and checkpoint_order(artifact):
                owner.checkpoints.setdefault(artifact, []).append(node)
    for run in (run for run in found.values() if run.active):
        nodes = filter(None, map(snapshot.node_named.get, run.entry.nodes))
        run.cut_off = next((node.name for node in nodes if not node.reachable), None)
    return dict(sorted(found.items()))


def _with_present_names(entry: Run, placed: Iterable[Placed], known: Container[str]) -> Run:
    """A node that has left the cluster was only renamed if another reports the trainer that was started on it."""
    if all(name in known for name in entry.nodes):
        return entry
    own = {each.rank: node.name for node, each in placed if (each.turn, each.nodes) == (entry.turn, entry.nodes)}
    nodes = (name if name in known else own.get(rank, name) for rank, name in enumerate(entry.nodes))
    return replace(entry, nodes=tuple(nodes))


def _run_of(job: Job, found: Mapping[str, RunState], snapshot: Snapshot) -> str:
    """A run that the first release made stands for the job, until that is edited or run again."""

    def exists(id: str) -> bool:
        return id in found or any(id in node.artifacts for node in snapshot.nodes)

    first = job.first_reading
    if not first or exists(job.run) or not exists(first.run):
        return job.run
    return first.run if snapshot.cluster_state.readings.get(first.run, job.run) == job.run else job.run


def run_named(runs: Mapping[str, RunState], name: str) -> RunState | None:
    """By the name of its job, or by its id."""
    return next((run for run in runs.values() if run.job and run.job.name == name), runs.get(name))


def job_allocation(job: str, limit_mib: int | None, spots: tuple[Spot, ...]) -> Allocation:
    """Its priority is never compared: `preempt_runs` decides whether a job gives up its GPUs."""
    return Allocation(f"the job {job}", normal(0), limit_mib, spots)


def trainer_allocations(runs: Iterable[RunState], hosts: Iterable[Host]) -> TrainerAllocations:
    host_named = {host.name: host for host in hosts}
    found = {}
    for run in runs:
        for node, trainer in run.current + run.strays:
            if trainer.live and (host := host_named.get(node.name)):
                gpus = tuple(host.gpus[index] for index in trainer.gpus if index in host.gpus)
                found[node.name, trainer.id] = job_allocation(trainer.job, trainer.share_mib, ((host, gpus),))
    return found
