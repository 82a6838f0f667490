"""The one function that decides."""

from dataclasses import replace
from functools import partial

from llmgw.agent.rules import OWN_REASON
from llmgw.model.desired import Desired, NodeState
from llmgw.model.plan import Lend, Plan, SlurmConfigure, Step, Why
from llmgw.model.slurm import Slurm, SlurmOutlook
from llmgw.model.snapshot import FleetRecord, Snapshot
from llmgw.planner.draft import Draft
from llmgw.planner.models import plan_models
from llmgw.planner.nodes import plan_drains, report_nodes
from llmgw.planner.slurm.demand import reconsider
from llmgw.planner.slurm.lending import AS_IT_IS, Demand
from llmgw.planner.slurm.setup import SlurmSetup


def plan(desired: Desired, snapshot: Snapshot) -> Plan:
    """The steps from what is to what the config asks. "Now" is when the snapshot was taken."""
    draft = _draft(desired, snapshot, AS_IT_IS)
    if draft.lending.slurm.pool:
        draft = reconsider(draft, snapshot, partial(_draft, desired, snapshot))
    draft.lending.lend(draft.script)
    setup = SlurmSetup(draft)
    setup.plan()
    report_nodes(draft, snapshot)
    script, commit = draft.script, desired.commit
    return Plan(
        commit=commit.sha if commit and not commit.dirty else None,
        steps=tuple(script.steps),
        waiting=tuple(sorted(script.waiting, key=lambda wait: (wait.kind, wait.name, wait.code))),
        warnings=tuple(dict.fromkeys([*desired.warnings, *script.warnings])),
        forget=tuple(sorted(draft.census.forget)),
        slurm=SlurmOutlook(draft.lending.loans(), setup.containers),
    )


def _draft(desired: Desired, snapshot: Snapshot, demand: Demand) -> Draft:
    draft = Draft(desired, snapshot, demand)
    draft.lending.reclaim(draft.script)
    plan_models(draft)
    plan_drains(draft)
    return draft


def plan_destroy(desired: Desired, snapshot: Snapshot) -> Plan:
    """The steps to a fleet on which nothing of llmgw's runs. A site's own Slurm gets its nodes back."""
    nodes = tuple(replace(node, state=NodeState.READY) for node in desired.nodes)
    managed, reason = not desired.slurm or desired.slurm.managed, "destroy was asked for"
    bare = replace(desired, nodes=nodes, models=(), commit=None, slurm=Slurm(managed))
    theirs = {seen.name: seen for seen in snapshot.nodes if seen.slurm and not (managed and seen.slurm.setup)}
    unheard = tuple(replace(seen, slurm=None) if seen.name in theirs else seen for seen in snapshot.nodes)
    empty = plan(bare, replace(snapshot, nodes=unheard, record=FleetRecord()))
    steps: list[Step] = [replace(step, reason=reason) for step in empty.steps]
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
        steps=whole.needed_for(lambda step: step.node == name and not isinstance(step, SlurmConfigure)),
        waiting=tuple(waiting),
    )
