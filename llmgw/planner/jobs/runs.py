"""What the record and the nodes together say of each run."""

from collections import defaultdict
from dataclasses import dataclass, field

from llmgw.model.desired import Desired
from llmgw.model.snapshot import SeenNode, Snapshot
from llmgw.model.training import Job, JobState, Progress, Run, SeenTrainer, Stage

Placed = tuple[SeenNode, SeenTrainer]


@dataclass(eq=False)
class RunState:
    id: str
    entry: Run
    job: Job | None = None  # None: the config does not ask for this run
    own: list[Placed] = field(default_factory=list)  # those that speak for it, initializers too
    strays: list[Placed] = field(default_factory=list)
    holders: list[SeenNode] = field(default_factory=list)  # of its artifact

    @property
    def active(self) -> bool:
        return self.entry.state in (JobState.STARTING, JobState.RUNNING)

    @property
    def trainers(self) -> list[Placed]:
        return sorted((pair for pair in self.own if pair[1].role == "trainer"), key=lambda pair: pair[1].rank)

    @property
    def progress(self) -> Progress | None:
        heard = next((trainer.training for _, trainer in self.trainers if not trainer.rank), None)
        return heard if heard and not self.entry.state.ended else self.entry.progress

    @property
    def standing(self) -> tuple[JobState, str]:
        """By what its nodes say, which its entry may not have yet."""
        entry, stages = self.entry, [trainer.state for _, trainer in self.trainers]
        if self.holders and entry.at is None and not (self.own or self.strays):
            return JobState.DONE, ""
        if not self.active:
            return entry.state, entry.message
        if failed := [pair for pair in self.own if pair[1].state is Stage.FAILED]:
            node, trainer = min(failed, key=lambda pair: pair[1].since or 0)
            who = "" if trainer.role == "trainer" else f"the {trainer.role} initializer "
            return JobState.FAILED, f"{who}on {node.name}: {trainer.message}"
        if stages == [Stage.DONE] * len(entry.nodes):
            return JobState.DONE, ""
        doing = (f"{trainer.message} on {node.name}" for node, trainer in self.own if trainer.state is Stage.STARTING)
        running = Stage.RUNNING in stages or Stage.DONE in stages
        return (JobState.RUNNING, "") if running else (JobState.STARTING, next(doing, ""))


def run_states(desired: Desired, snapshot: Snapshot) -> dict[str, RunState]:
    """By run. Where the record has lost one, its trainers and its artifact stand in."""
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
        for node, trainer in pairs:
            own = trainer.turn == run.entry.turn and run.entry.nodes[trainer.rank :][:1] == (node.name,)
            (run.own if own else run.strays).append((node, trainer))
    for job in desired.jobs:
        found.setdefault(job.run, RunState(job.run, Run(job.name))).job = job
    for node in snapshot.nodes:
        for item in node.artifacts:
            if item in found:
                found[item].holders.append(node)
    return dict(sorted(found.items()))


def passes(run: RunState) -> bool:
    """Whether its gate, if it has one, lets it be served."""
    loss = run.progress and run.progress.held_out_loss
    limit = run.job.max_loss if run.job else None
    return limit is None or (isinstance(loss, int | float) and loss <= limit)
