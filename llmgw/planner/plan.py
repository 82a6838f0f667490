"""The one function that decides."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from llmgw.model.desired import Desired, NodeState
from llmgw.model.plan import Plan, Why
from llmgw.model.slurm import Slurm, SlurmOutlook
from llmgw.model.snapshot import Snapshot
from llmgw.model.steps.base import Step
from llmgw.model.steps.jobs import Cancel, Collect, Conclude, Promote
from llmgw.model.steps.replicas import Start
from llmgw.model.steps.slurm import Lend, SlurmConfigure
from llmgw.model.text import some
from llmgw.planner.jobs.following import follow_runs, load_adapters
from llmgw.planner.jobs.starting import Starter
from llmgw.planner.lending.demand import reconsider
from llmgw.planner.lending.lend_state import AS_IT_IS, Demand
from llmgw.planner.lending.slurm_setup import SlurmSetup
from llmgw.planner.nodes import plan_drains, report_nodes
from llmgw.planner.rollout.reconcile import plan_models
from llmgw.planner.state.plan_state import PlanState
from llmgw.protocol.slurm import OWN_REASON


def plan(desired: Desired, snapshot: Snapshot) -> Plan:
    """The steps from what is to what the config asks. "Now" is when the snapshot was taken."""
    plan_state = _plan_state(desired, snapshot, AS_IT_IS)
    if plan_state.lending.slurm.pool:
        plan_state = reconsider(plan_state, snapshot, partial(_plan_state, desired, snapshot))
    if plan_state.unplaced and plan_state.runs.allocations:
        plan_state = _make_way(plan_state, snapshot)
    load_adapters(plan_state)
    Starter(plan_state, snapshot).plan()
    follow_runs(plan_state, snapshot)
    plan_state.lending.lend(plan_state.builder)
    setup = SlurmSetup(plan_state)
    setup.plan()
    report_nodes(plan_state, snapshot)
    builder = plan_state.builder
    return Plan(
        commit=desired.sha,
        steps=tuple(builder.steps),
        waiting=tuple(sorted(builder.waiting, key=lambda wait: (wait.kind, wait.name, wait.code))),
        warnings=tuple(dict.fromkeys([*desired.warnings, *builder.warnings])),
        forget=tuple(sorted([*plan_state.classifier.forget, *plan_state.runs.needless()])),
        slurm=SlurmOutlook(plan_state.lending.loans(), setup.containers),
    )


def _plan_state(
    desired: Desired, snapshot: Snapshot, demand: Demand, evict: Mapping[str, str] | None = None
) -> PlanState:
    plan_state = PlanState(desired, snapshot, demand, evict or {})
    plan_state.lending.reclaim(plan_state.builder)
    plan_state.runs.end(plan_state.builder)
    plan_models(plan_state)
    plan_drains(plan_state)
    return plan_state


def _make_way(plan_state: PlanState, snapshot: Snapshot) -> PlanState:
    """Models come first: a job goes back to the queue if a replica that fits nowhere else would get its GPU."""
    gpus = {
        run.id: {(node.name, index) for node, trainer in run.own if trainer.live for index in trainer.gpus}
        for run in plan_state.runs.runs.values()
    }
    reason = f"{some(sorted({request.model.name for request in plan_state.unplaced}))} needs its GPU"
    if not (everyone := {run_id: reason for run_id, own in gpus.items() if own}):
        return plan_state
    trial = _plan_state(plan_state.desired, snapshot, plan_state.demand, everyone)
    if len(trial.unplaced) >= len(plan_state.unplaced):
        return plan_state
    stops = {step.id for step in trial.builder.steps if isinstance(step, Cancel)}
    starts = (step for step in trial.builder.steps if isinstance(step, Start) and not stops.isdisjoint(step.after))
    taken = {(step.node, index) for step in starts for index in step.gpus}
    needed = {run_id: reason for run_id in everyone if gpus[run_id] & taken}
    fewer = trial if needed == everyone else _plan_state(plan_state.desired, snapshot, plan_state.demand, needed)
    return fewer if len(fewer.unplaced) < len(plan_state.unplaced) else trial


def plan_destroy(desired: Desired, snapshot: Snapshot) -> Plan:
    """The steps to a fleet on which nothing of llmgw's runs. A site's own Slurm gets its nodes back."""
    nodes = tuple(replace(node, state=NodeState.READY) for node in desired.nodes)
    managed, reason = not desired.slurm or desired.slurm.managed, "destroy was asked for"
    bare = replace(desired, nodes=nodes, models=(), jobs=(), commit=None, slurm=Slurm(managed))
    theirs = {seen.name: seen for seen in snapshot.nodes if seen.slurm and not (managed and seen.slurm.setup)}
    unheard = tuple(replace(seen, slurm=None) if seen.name in theirs else seen for seen in snapshot.nodes)
    empty = plan(
        bare, replace(snapshot, nodes=unheard, cluster_state=replace(snapshot.cluster_state, drains={}, pause=None))
    )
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
