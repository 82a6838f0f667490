"""The planner's entry point, and the order of its stages.

The stages for jobs and for Slurm are imported only for a fleet that has those, which saves a tenth of the start-up.
"""

from functools import partial

from llmgw.model.desired import Desired
from llmgw.model.plan import Forget, Plan
from llmgw.model.slurm import SlurmOutlook
from llmgw.model.snapshot import Snapshot
from llmgw.planner.node_reports import report_nodes
from llmgw.planner.plan_state import PlanState, plan_serving
from llmgw.planner.pool_demand import adjust_pool, queue_warnings
from llmgw.planner.rollout.adapters import load_adapters
from llmgw.planner.sleeping import try_sleeping
from llmgw.planner.start_warnings import untried_warnings


def plan(desired: Desired, snapshot: Snapshot) -> Plan:
    """The steps from what the snapshot shows to what the config asks. "Now" is when the snapshot was taken."""
    replan = partial(plan_serving, desired, snapshot)
    plan_state = replan()
    if desired.slurm and desired.slurm.pool:
        plan_state = adjust_pool(plan_state, snapshot.nodes, replan)
    if plan_state.ended.still_training:
        from llmgw.planner.job_preemption import preempt_for_jobs, preempt_runs

        replan = partial(replan, plan_state.pool_change)
        plan_state = preempt_for_jobs(preempt_runs(plan_state, replan) if plan_state.unplaced else plan_state, replan)
    fleet, builder, max_backoff = plan_state.fleet, plan_state.builder, desired.policy.max_backoff
    load_adapters(fleet.replicas.replica_sets, max_backoff, snapshot.taken_at, builder)
    spent = _plan_jobs(plan_state, snapshot) if fleet.runs else []
    has_slurm = desired.slurm or any(seen.slurm for seen in snapshot.nodes)
    slurm = SlurmOutlook()
    if has_slurm:
        slurm = _plan_slurm(plan_state, desired.name, desired.shared_path, bool(desired.images), max_backoff)
    unwakeable = try_sleeping(fleet.replicas.replica_sets, fleet.capacity, builder)
    builder.warnings += untried_warnings(fleet.replicas.replica_sets)
    report_nodes(desired.name, fleet.capacity.host_named, snapshot, builder)
    return Plan(
        commit=desired.sha,
        steps=tuple(builder.steps),
        waiting=tuple(sorted(builder.waiting, key=lambda wait: (wait.kind, wait.name, wait.code))),
        warnings=tuple(dict.fromkeys([*desired.warnings, *builder.warnings])),
        unwakeable=unwakeable,
        forget=tuple(sorted([*fleet.replicas.forget, *spent])),
        slurm=slurm,
    )


def _plan_jobs(plan_state: PlanState, snapshot: Snapshot) -> list[Forget]:
    """Returns the records that the runs no longer need."""
    from llmgw.planner.jobs.ending import spent_records
    from llmgw.planner.jobs.following import follow_runs
    from llmgw.planner.jobs.starting import start_runs

    runs, capacity, builder = plan_state.fleet.runs, plan_state.fleet.capacity, plan_state.builder
    start_runs(runs, plan_state.ended, snapshot, capacity, builder)
    follow_runs(runs, plan_state.ended.concluded, capacity.host_named, snapshot, builder)
    return list(spent_records(runs, snapshot.nodes))


def _plan_slurm(
    plan_state: PlanState, cluster: str, shared_path: str | None, has_images: bool, max_backoff: float
) -> SlurmOutlook:
    from llmgw.planner.lending.handover import lend_nodes
    from llmgw.planner.lending.holds import hold_gpus
    from llmgw.planner.lending.slurm_setup import containers_state, set_up_slurm

    lending, host_named, builder = plan_state.fleet.lending, plan_state.fleet.capacity.host_named, plan_state.builder
    loans = lend_nodes(lending, plan_state.reclaimed, builder)
    set_up_slurm(lending.slurm, cluster, shared_path, has_images, max_backoff, host_named, lending.now, builder)
    hold_gpus(lending, builder)
    builder.warnings += queue_warnings(lending.slurm, host_named)
    return SlurmOutlook(loans, containers_state(lending.slurm, host_named))
