"""The first stage of a plan: it joins the config and the snapshot, and writes no step."""

from collections.abc import Mapping
from typing import NamedTuple

from llmgw.model.desired import Desired
from llmgw.model.slurm import Slurm
from llmgw.model.snapshot import Snapshot
from llmgw.planner.jobs.adapters import adapter_sets
from llmgw.planner.jobs.runs import RunState, TrainerAllocations, run_states, trainer_allocations
from llmgw.planner.lending.lend_state import NO_CHANGE, Lending, PoolChange, read_lending
from llmgw.planner.state.capacity import Capacity
from llmgw.planner.state.classification import Classification, classify
from llmgw.planner.state.hosts import read_hosts


class FleetState(NamedTuple):
    capacity: Capacity  # with everything that runs booked on it
    replicas: Classification
    runs: Mapping[str, RunState]
    trainers: TrainerAllocations
    lending: Lending


def read_fleet(desired: Desired, snapshot: Snapshot, pool_change: PoolChange = NO_CHANGE) -> FleetState:
    hosts = read_hosts(desired.nodes, desired.models, snapshot, desired.policy.lost_after, desired.jobs)
    # This closes the hosts and GPUs that are Slurm's, which classification and the capacity's index depend on.
    lending = read_lending(desired.slurm or Slurm(), desired.models, hosts, snapshot, pool_change)
    runs = run_states(desired.jobs, snapshot)
    trainers = trainer_allocations(runs.values(), hosts)
    adapters = adapter_sets(desired.models, runs, snapshot.cluster_state.served)
    replicas = classify(desired.model_named, desired.policy, adapters, hosts, snapshot.cluster_state, snapshot.taken_at)
    return FleetState(Capacity(hosts, [*trainers.values(), *replicas.allocations]), replicas, runs, trainers, lending)
