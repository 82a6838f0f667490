"""The one function that decides."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from llmgw.agent.rules import OWN_REASON
from llmgw.model.desired import Desired, NodeState
from llmgw.model.plan import Cancel, Collect, Conclude, Lend, Plan, Promote, SlurmConfigure, Start, Step, Why
from llmgw.model.slurm import Slurm, SlurmOutlook
from llmgw.model.snapshot import Snapshot
from llmgw.model.words import some
from llmgw.planner.draft import Draft
from llmgw.planner.models import plan_models
from llmgw.planner.nodes import plan_drains, report_nodes
from llmgw.planner.slurm.demand import reconsider
from llmgw.planner.slurm.lending import AS_IT_IS, Demand
from llmgw.planner.slurm.setup import SlurmSetup
from llmgw.planner.training.following import follow_runs, load_adapters
from llmgw.planner.training.starting import Starter


def plan(desired: Desired, snapshot: Snapshot) -> Plan:
    """The steps from what is to what the config asks. "Now" is when the snapshot was taken."""
    draft = _draft(desired, snapshot, AS_IT_IS)
    if draft.lending.slurm.pool:
        draft = reconsider(draft, snapshot, partial(_draft, desired, snapshot))
    if draft.unplaced and draft.runs.claims:
        draft = _make_way(draft, snapshot)
    load_adapters(draft)
    Starter(draft, snapshot).plan()
    follow_runs(draft, snapshot)
    draft.lending.lend(draft.script)
    setup = SlurmSetup(draft)
    setup.plan()
    report_nodes(draft, snapshot)
    script = draft.script
    return Plan(
        commit=desired.sha,
        steps=tuple(script.steps),
        waiting=tuple(sorted(script.waiting, key=lambda wait: (wait.kind, wait.name, wait.code))),
        warnings=tuple(dict.fromkeys([*desired.warnings, *script.warnings])),
        forget=tuple(sorted([*draft.census.forget, *draft.runs.needless()])),
        slurm=SlurmOutlook(draft.lending.loans(), setup.containers),
    )


def _draft(desired: Desired, snapshot: Snapshot, demand: Demand, evict: Mapping[str, str] | None = None) -> Draft:
    draft = Draft(desired, snapshot, demand, evict or {})
    draft.lending.reclaim(draft.script)
    draft.runs.end(draft.script)
    plan_models(draft)
    plan_drains(draft)
    return draft


def _make_way(draft: Draft, snapshot: Snapshot) -> Draft:
    """Models come first: a job goes back to the queue if a replica that fits nowhere else would get its card."""
    cards = {
        case.id: {(node.name, index) for node, trainer in case.own if trainer.live for index in trainer.gpus}
        for case in draft.runs.cases.values()
    }
    reason = f"{some(sorted({want.model.name for want in draft.unplaced}))} needs its card"
    if not (everyone := {run: reason for run, own in cards.items() if own}):
        return draft
    trial = _draft(draft.desired, snapshot, draft.demand, everyone)
    if len(trial.unplaced) >= len(draft.unplaced):
        return draft
    stops = {step.id for step in trial.script.steps if isinstance(step, Cancel)}
    starts = (step for step in trial.script.steps if isinstance(step, Start) and not stops.isdisjoint(step.after))
    taken = {(step.node, index) for step in starts for index in step.gpus}
    needed = {run: reason for run in everyone if cards[run] & taken}
    fewer = trial if needed == everyone else _draft(draft.desired, snapshot, draft.demand, needed)
    return fewer if len(fewer.unplaced) < len(draft.unplaced) else trial


def plan_destroy(desired: Desired, snapshot: Snapshot) -> Plan:
    """The steps to a fleet on which nothing of llmgw's runs. A site's own Slurm gets its nodes back."""
    nodes = tuple(replace(node, state=NodeState.READY) for node in desired.nodes)
    managed, reason = not desired.slurm or desired.slurm.managed, "destroy was asked for"
    bare = replace(desired, nodes=nodes, models=(), jobs=(), commit=None, slurm=Slurm(managed))
    theirs = {seen.name: seen for seen in snapshot.nodes if seen.slurm and not (managed and seen.slurm.setup)}
    unheard = tuple(replace(seen, slurm=None) if seen.name in theirs else seen for seen in snapshot.nodes)
    empty = plan(bare, replace(snapshot, nodes=unheard, record=replace(snapshot.record, drains={}, pause=None)))
    steps: list[Step] = [
        step if isinstance(step, Conclude | Collect) else replace(step, reason=reason) for step in empty.steps
    ]
    for name, seen in sorted(theirs.items()):
        assert seen.slurm
        marked = seen.slurm.drained or seen.slurm.reserved_from or (seen.slurm.reason or "").startswith(OWN_REASON)
        if seen.reachable and marked:
            after = tuple(step.id for step in empty.steps if step.node == name)
            steps.append(Lend(id=len(steps) + 1, node=name, after=after, reason=reason, forget=True))
    return replace(empty, steps=tuple(steps))


def plan_drain(name: str, desired: Desired, snapshot: Snapshot) -> Plan:
    """Of the whole plan, only what empties this node. Its steps keep their ids."""
    whole = plan(desired, snapshot)
    models = {replica.model for replica in snapshot.node_named[name].replicas if replica.live}
    waiting = (
        w for w in whole.waiting if (w.kind, w.name) == ("node", name) or (w.name in models and w.code is Why.STARTING)
    )
    return replace(
        whole,
        steps=whole.needed_for(
            lambda step: step.node == name and not isinstance(step, SlurmConfigure | Collect | Promote)
        ),
        waiting=tuple(waiting),
    )
