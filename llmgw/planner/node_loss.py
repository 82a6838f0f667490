"""Which models the loss of each single node would take down for good."""

from collections import Counter, defaultdict

from llmgw.model.desired import Desired
from llmgw.model.snapshot import Snapshot
from llmgw.planner.builder import PlanBuilder
from llmgw.planner.fleet_state import read_fleet
from llmgw.planner.rollout.scheduler import Scheduler
from llmgw.planner.state.hosts import Host
from llmgw.planner.state.replicas import Replica


def models_lost(desired: Desired, snapshot: Snapshot) -> dict[str, list[str]]:
    """By node. Each loss is tried on the same capacity and undone, since a whole plan for each would take minutes."""
    fleet = read_fleet(desired, snapshot)
    builder = PlanBuilder(fleet.capacity.gpus, fleet.replicas, snapshot.launches)
    scheduler = Scheduler(fleet.replicas.replica_sets, snapshot.taken_at, fleet.capacity, builder)
    for allocation in fleet.trainers.values():  # jobs would be preempted
        fleet.capacity.unbook(allocation)
    replicas: dict[Host, list[Replica]] = defaultdict(list)
    for replica in scheduler.running.values():
        for host in replica.hosts:
            replicas[host].append(replica)
    running = Counter(allocation.owner for allocation in scheduler.running)
    lost = {}
    for host in fleet.capacity.hosts:
        gone = _gone_for_good(scheduler, host, replicas[host]) if host in replicas else {}
        if models := sorted(model for model, number in gone.items() if number >= running[model]):
            lost[host.name] = models
    return lost


def _gone_for_good(scheduler: Scheduler, host: Host, lost: list[Replica]) -> dict[str, int]:
    """By model, how many replicas fewer run once those of the lost host are placed again."""
    capacity, mark = scheduler.capacity, scheduler.capacity.mark()
    kept_before = {replica_set: replica_set.kept for replica_set in map(scheduler.replica_set_of, lost)}
    for replica_set in kept_before:
        replica_set.kept = [replica for replica in replica_set.kept if replica not in lost]
    with capacity.without(host):
        for replica in lost:
            capacity.unbook(replica.allocation)
            del scheduler.running[replica.allocation]
        requests = [scheduler.request(scheduler.replica_set_of(replica), "") for replica in lost]
        layout = scheduler.pack(requests, scheduler.successor)
        capacity.undo(mark)
    scheduler.running.update((replica.allocation, replica) for replica in lost)
    for replica_set, kept in kept_before.items():
        replica_set.kept = kept
    gone = Counter(replica.allocation.owner for replica in (*lost, *layout.preempted))
    gone.subtract(request.model.name for request in layout.placed)
    return gone
