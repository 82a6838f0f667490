"""Which adapters each model should serve: those in the catalog, and those that jobs have made."""

from collections.abc import Iterable, Mapping

from llmgw.model.desired import Model
from llmgw.model.training import Adapter, Job, JobState
from llmgw.planner.jobs.runs import RunState
from llmgw.planner.state.adapters import AdapterSet


def served_run(job: Job, runs: Mapping[str, RunState], last_served: Mapping[str, str]) -> RunState | None:
    """The job's own run once it has passed its gate. Until then, the run last served, if it has the same base."""
    own, before = runs[job.run], runs.get(last_served.get(job.name, ""))
    if own.entry.state is JobState.DONE and own.passes_gate:
        return own
    if before and before is not own and before.entry.model == job.model:
        return before if _without_revision(before.entry.base) == _without_revision(job.base) else None
    return None


def _without_revision(source: str | None) -> str:
    return (source or "").partition("@")[0]


def adapter_sets(
    models: Iterable[Model], runs: Mapping[str, RunState], last_served: Mapping[str, str]
) -> dict[str, AdapterSet]:
    """By model, for the models that have adapters or will have."""
    found = {model.name: AdapterSet(dict(model.adapters), rank=1) for model in models if model.adapters}
    for job in [run.job for run in runs.values() if run.job]:
        if job.serve and job.model:
            adapters = found.setdefault(job.model, AdapterSet())
            adapters.rank = max(adapters.rank, job.lora.rank if job.lora else 1)
            if run := served_run(job, runs, last_served):
                reachable = any(node.reachable for node in run.holders)
                group = adapters.available if reachable else adapters.unavailable
                group[job.name] = Adapter(run.id, rank=run.entry.rank)
                adapters.rank = max(adapters.rank, run.entry.rank or 1)
    return found
