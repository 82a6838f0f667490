"""Which models the loss of each single node would take down for good."""

from collections import Counter, defaultdict

from llmgw.model.desired import Desired
from llmgw.model.snapshot import Snapshot
from llmgw.planner.lending.lend_state import AS_IT_IS
from llmgw.planner.placement.packing import Packer
from llmgw.planner.state.capacity import Host
from llmgw.planner.state.classification import Replica
from llmgw.planner.state.plan_state import PlanState


def models_lost(desired: Desired, snapshot: Snapshot) -> dict[str, list[str]]:
    """By node. Each loss is tried on one board and taken back, since a plan for each would take minutes."""
    plan_state = PlanState(desired, snapshot, AS_IT_IS, {})
    for allocation in plan_state.runs.allocations.values():  # jobs would give way
        plan_state.capacity.unbook(allocation)
    replicas: dict[Host, list[Replica]] = defaultdict(list)
    for replica in plan_state.running.values():
        for host in replica.hosts:
            replicas[host].append(replica)
    running = Counter(replica.allocation.model for replica in plan_state.running.values())
    found = {
        host.name: _down(plan_state, host, replicas[host], running)
        for host in plan_state.capacity.hosts
        if host in replicas
    }
    return {name: models for name, models in found.items() if models}


def _down(plan_state: PlanState, host: Host, lost: list[Replica], running: Counter[str]) -> list[str]:
    capacity, mark = plan_state.capacity, plan_state.capacity.mark()
    allocations = {replica.allocation for replica in lost}
    kept = {
        replica_set: replica_set.kept
        for replica_set in (plan_state.replica_sets[replica.allocation.model] for replica in lost)
    }
    for replica_set in kept:
        replica_set.kept = [replica for replica in replica_set.kept if replica.allocation not in allocations]
    with capacity.lacking(host):
        for replica in lost:
            capacity.unbook(replica.allocation)
            del plan_state.running[replica.allocation]
        requests = [plan_state.request(plan_state.replica_sets[replica.allocation.model], "") for replica in lost]
        layout = Packer(capacity, plan_state.options, plan_state.settled, plan_state.running).pack(
            requests, lambda replica, _: plan_state.successor(replica)
        )
        capacity.undo(mark)
    plan_state.running.update((replica.allocation, replica) for replica in lost)
    for replica_set, replicas in kept.items():
        replica_set.kept = replicas
    gone = Counter(
        allocation.model for allocation in (*allocations, *(replica.allocation for replica in layout.preempted))
    )
    gone.subtract(request.model.name for request in layout.placed)
    return sorted(model for model, number in gone.items() if number >= running[model])
