"""The first half of a plan: the stages up to the models' steps.

Whether to lend a node by demand, or to preempt a job for a model, is decided by making this half with the change and
comparing the results.
"""

from collections.abc import Mapping
from typing import NamedTuple

from llmgw.model.desired import Desired
from llmgw.model.snapshot import Snapshot
from llmgw.model.text import some
from llmgw.planner.builder import PlanBuilder
from llmgw.planner.drains import plan_drains
from llmgw.planner.fleet_state import FleetState, read_fleet
from llmgw.planner.jobs.runs import EndedRuns
from llmgw.planner.lending.lend_state import NO_CHANGE, PoolChange
from llmgw.planner.placement.requests import PlacementRequest
from llmgw.planner.rollout.reconcile import plan_models
from llmgw.planner.state.hosts import Host


class PlanState(NamedTuple):
    pool_change: PoolChange  # the change to Slurm's pool that this plan assumes
    preempted_runs: Mapping[str, str]
    fleet: FleetState
    builder: PlanBuilder
    reclaimed: set[Host]
    ended: EndedRuns
    unplaced: list[PlacementRequest]
    stranded: set[Host]

    @property
    def unplaced_models(self) -> str:
        return some(sorted({request.model.name for request in self.unplaced}))


def plan_serving(
    desired: Desired,
    snapshot: Snapshot,
    pool_change: PoolChange = NO_CHANGE,
    preempted_runs: Mapping[str, str] | None = None,
) -> PlanState:
    """`preempted_runs` has the runs that are to give their place to a model or another job, each with the reason."""
    now, policy = snapshot.taken_at, desired.policy
    fleet = read_fleet(desired, snapshot, pool_change)
    capacity, replica_sets = fleet.capacity, fleet.replicas.replica_sets
    builder = PlanBuilder(capacity.gpus, fleet.replicas, snapshot.launches)
    reclaimed: set[Host] = set()
    ended = EndedRuns({}, {}, {})
    if fleet.lending.nodes:
        from llmgw.planner.lending.handover import reclaim_nodes

        reclaimed = reclaim_nodes(fleet.lending, builder)
    if fleet.runs:
        from llmgw.planner.jobs.ending import end_runs

        ended = end_runs(fleet.runs, fleet.trainers, desired.job_named, preempted_runs or {}, now, capacity, builder)
    unplaced = plan_models(replica_sets, policy.max_rollouts, now, capacity, builder)
    stranded = plan_drains(capacity.hosts, replica_sets, policy.drain_grace, now, builder)
    return PlanState(pool_change, preempted_runs or {}, fleet, builder, reclaimed, ended, unplaced, stranded)
