"""Which adapters each model's replicas should have."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from llmgw.engines import ENGINES
from llmgw.model.desired import Desired
from llmgw.model.snapshot import SeenReplica, Snapshot
from llmgw.model.training import Adapter, Job, JobState
from llmgw.planner.jobs.runs import RunState, passes


@dataclass
class Serving:
    adapters: dict[str, Adapter] = field(default_factory=dict)  # those that a replica can be given now
    # On no reachable node. A replica that has one keeps it, and a new one goes without.
    unavailable: dict[str, Adapter] = field(default_factory=dict)
    rank: int = 0  # the highest that is known, of adapters still in training too

    def wanted_on(self, replica: SeenReplica) -> dict[str, Adapter]:
        kept = {name: one for name, one in self.unavailable.items() if replica.adapters.get(name) == one.id}
        return self.adapters | kept

    def differs(self, replica: SeenReplica) -> bool:
        return replica.adapters != {name: adapter.id for name, adapter in self.wanted_on(replica).items()}

    def needs_restart(self, engine: str, replica: SeenReplica) -> bool:
        if not ENGINES[engine].serves_adapters or not self.differs(replica):
            return False
        if not ENGINES[engine].hot_loads:
            return True
        ranks = (adapter.rank or replica.ranks.get(adapter.id, 1) for adapter in self.adapters.values())
        return max(ranks, default=0) > replica.lora_rank


def served_run(job: Job, runs: Mapping[str, RunState], snapshot: Snapshot) -> RunState | None:
    """The job's own run once that is done and good. Until then the one served before, if it is for the same base."""
    own, before = runs[job.run], runs.get(snapshot.cluster_state.served.get(job.name, ""))
    if own.entry.state is JobState.DONE and passes(own):
        return own
    if before and before is not own and before.entry.model == job.model:
        bases = ((base or "").partition("@")[0] for base in (before.entry.base, job.base))
        return before if len(set(bases)) == 1 else None
    return None


def servings(desired: Desired, snapshot: Snapshot, runs: Mapping[str, RunState]) -> dict[str, Serving]:
    found = {model.name: Serving(dict(model.adapters), rank=1) for model in desired.models if model.adapters}
    for job in desired.jobs:
        if job.serve and job.model:
            serving = found.setdefault(job.model, Serving())
            serving.rank = max(serving.rank, job.lora.rank if job.lora else 1)
            if run := served_run(job, runs, snapshot):
                at_hand = any(node.reachable for node in run.holders)
                (serving.adapters if at_hand else serving.unavailable)[job.name] = Adapter(run.id, rank=run.entry.rank)
                serving.rank = max(serving.rank, run.entry.rank or 1)
    return found
