"""The planner's entry points, and the order of its stages."""

from dataclasses import replace
from functools import partial

from llmgw.model.desired import Desired, NodeState
from llmgw.model.plan import Plan, Why
from llmgw.model.slurm import Slurm, SlurmOutlook
from llmgw.model.snapshot import Snapshot
from llmgw.model.steps.base import Step
from llmgw.model.steps.jobs import Collect, Conclude, Promote
from llmgw.model.steps.slurm import Lend, SlurmConfigure
from llmgw.planner.job_preemption import preempt_runs
from llmgw.planner.jobs.ending import spent_records
from llmgw.planner.jobs.following import follow_runs
from llmgw.planner.jobs.starting import start_runs
from llmgw.planner.lending.handover import lend_nodes
from llmgw.planner.lending.slurm_setup import containers_state, set_up_slurm
from llmgw.planner.node_reports import report_nodes
from llmgw.planner.plan_state import plan_serving
from llmgw.planner.pool_demand import adjust_pool
from llmgw.planner.rollout.adapters import load_adapters
from llmgw.protocol.slurm import OWN_REASON


def plan(desired: Desired, snapshot: Snapshot) -> Plan:
    """The steps from what the snapshot shows to what the config asks. "Now" is when the snapshot was taken."""
    replan = partial(plan_serving, desired, snapshot)
    plan_state = replan()
    if desired.slurm and desired.slurm.pool:
        plan_state = adjust_pool(plan_state, snapshot.nodes, replan)
    plan_state = preempt_runs(plan_state, partial(replan, plan_state.pool_change))
    fleet, builder, policy, now = plan_state.fleet, plan_state.builder, desired.policy, snapshot.taken_at
    slurm, host_named = fleet.lending.slurm, fleet.capacity.host_named
    load_adapters(fleet.replicas.replica_sets, policy.max_backoff, now, builder)
    start_runs(desired.jobs, fleet.runs, plan_state.ended, snapshot, fleet.capacity, builder)
    follow_runs(fleet.runs, plan_state.ended.concluded, host_named, snapshot, builder)
    loans = lend_nodes(fleet.lending, plan_state.reclaimed, builder)
    set_up_slurm(slurm, desired.name, desired.shared_path, policy.max_backoff, host_named, now, builder)
    report_nodes(desired.name, host_named, snapshot, builder)
    return Plan(
        commit=desired.sha,
        steps=tuple(builder.steps),
        waiting=tuple(sorted(builder.waiting, key=lambda wait: (wait.kind, wait.name, wait.code))),
        warnings=tuple(dict.fromkeys([*desired.warnings, *builder.warnings])),
        forget=tuple(sorted([*fleet.replicas.forget, *spent_records(fleet.runs, snapshot.nodes)])),
        slurm=SlurmOutlook(loans, containers_state(slurm, host_named)),
    )


def plan_destroy(desired: Desired, snapshot: Snapshot) -> Plan:
    """The steps to a fleet on which nothing of llmgw's runs. A site's own Slurm gets its nodes back."""
    nodes = tuple(replace(node, state=NodeState.READY) for node in desired.nodes)
    managed, reason = not desired.slurm or desired.slurm.managed, "destroy was asked for"
    bare = replace(desired, nodes=nodes, models=(), jobs=(), commit=None, slurm=Slurm(managed))
    in_site_slurm = {seen.name: seen for seen in snapshot.nodes if seen.slurm and not (managed and seen.slurm.setup)}
    without_slurm = tuple(replace(seen, slurm=None) if seen.name in in_site_slurm else seen for seen in snapshot.nodes)
    empty = plan(
        bare,
        replace(snapshot, nodes=without_slurm, cluster_state=replace(snapshot.cluster_state, drains={}, pause=None)),
    )
    steps: list[Step] = [
        step if isinstance(step, Conclude | Collect) else replace(step, reason=reason) for step in empty.steps
    ]
    for name, seen in sorted(in_site_slurm.items()):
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
        wait
        for wait in whole.waiting
        if (wait.kind, wait.name) == ("node", name) or (wait.name in models and wait.code is Why.STARTING)
    )
    return replace(
        whole,
        steps=whole.needed_for(
            lambda step: step.node == name and not isinstance(step, SlurmConfigure | Collect | Promote)
        ),
        waiting=tuple(waiting),
    )
