"""A plan in the making: the board, the census and the steps so far, kept in agreement."""

from collections import defaultdict
from collections.abc import Mapping

from llmgw.model.desired import Desired
from llmgw.model.snapshot import Snapshot
from llmgw.planner.builder import Ids, PlanBuilder
from llmgw.planner.jobs.adapters import servings
from llmgw.planner.jobs.ending import Runs
from llmgw.planner.lending.lend_state import Demand, Lending
from llmgw.planner.placement.layout import Layout
from llmgw.planner.placement.options import Options
from llmgw.planner.placement.packing import Packer
from llmgw.planner.placement.search import Placement, PlacementRequest, Search
from llmgw.planner.state.autoscaling import IDLE
from llmgw.planner.state.capacity import Allocation, Capacity, Host
from llmgw.planner.state.classification import Classifier, Replica, ReplicaSet


class PlanState:
    def __init__(self, desired: Desired, snapshot: Snapshot, demand: Demand, evict: Mapping[str, str]) -> None:
        capacity = Capacity(desired, snapshot)
        self.desired, self.capacity, self.now = desired, capacity, snapshot.taken_at
        self.lending = Lending(desired, snapshot, capacity, demand)
        self.demand = demand
        self.runs = Runs(desired, snapshot, capacity, evict)
        self.classifier = Classifier(desired, snapshot, capacity, servings(desired, snapshot, self.runs.runs))
        capacity.index()
        self.options = Options(capacity)
        self.builder = PlanBuilder(capacity, self.classifier)
        self.replica_sets = {replica_set.name: replica_set for replica_set in self.classifier.replica_sets}
        # What each model keeps, by which its next replica knows the nodes to stay off.
        self.settled: dict[ReplicaSet, list[Allocation]] = defaultdict(list)
        self.running: dict[Allocation, Replica] = {}  # running, and stopped by no step so far
        self.unplaced: list[PlacementRequest] = []
        # Replaced by a rollout, but still booked: a start in their room would hang on another model's success.
        self.retired: list[Replica] = []
        self.evicted: set[Host] = set()  # where a replica is stopped with nowhere to go
        self.tries: dict[ReplicaSet, int] = defaultdict(int)
        for replica_set in self.classifier.replica_sets:
            self.settled[replica_set] = [replica.allocation for replica in replica_set.kept + replica_set.unreachable]
            self.running.update((replica.allocation, replica) for replica in replica_set.kept + replica_set.old)

    def layout(self) -> Layout:
        return Layout(Search(self.capacity, self.options), self.settled)

    def may_try(self, replica_set: ReplicaSet) -> bool:
        """Nothing starts in a backoff. A parked model, or a version that has not come up, tries one at a time."""
        failures = replica_set.failures
        if self.now < failures.not_before:
            return False
        one_at_a_time = failures.parked or (failures.halts_rollout and bool(replica_set.old))
        return not (
            one_at_a_time and (self.tries[replica_set] or any(not replica.ready for replica in replica_set.kept))
        )

    def request(self, replica_set: ReplicaSet, reason: str, replaces: Replica | None = None) -> PlacementRequest:
        assert replica_set.model
        return PlacementRequest(replica_set, replica_set.model, self.options.of(replica_set.model), reason, replaces)

    def start(self, placement: Placement, after: Ids = ()) -> Ids:
        self.settled[placement.request.replica_set].append(placement)
        return self.builder.start(placement, after)

    def stop(
        self, replica: Replica, reason: str, after: Ids = (), room_for: Placement | None = None, standby: bool = False
    ) -> Ids:
        """The caller unbooks it, when it is safe for later steps to count on the room."""
        replica_set = self.replica_sets[replica.allocation.model]
        if self.running.pop(replica.allocation, None) and replica.allocation in self.settled[replica_set]:
            self.settled[replica_set].remove(replica.allocation)
        return self.builder.stop(replica, reason, after, room_for, standby)

    def release(self, replicas: list[Replica]) -> bool:
        """Lets later steps count on the room of these stopped replicas, and says whether there were any."""
        any_ = bool(replicas)
        while replicas:
            self.capacity.unbook(replicas.pop().allocation)
        return any_

    def stranded(self, replica_set: ReplicaSet) -> dict[Host, list[Replica]]:
        """Its replicas that must leave their nodes, and that no step moves."""
        found: dict[Host, list[Replica]] = defaultdict(list)
        for replica in replica_set.unreplaced:
            for host in replica.hosts:
                if host.leaving and replica.allocation in self.running:
                    found[host].append(replica)
        return found

    def serving(self, replica_set: ReplicaSet) -> list[Replica]:
        """Its ready replicas that no step stops so far."""
        return [
            replica
            for replica in replica_set.kept + replica_set.old
            if replica.ready and replica.allocation in self.running
        ]

    def fill(self, requests: list[PlacementRequest], down_to: float) -> None:
        """Places the wants and writes their steps. What is left, or preempted below `down_to`, joins `unplaced`."""

        if requests:
            self.release(self.retired)

        def successor(victim: Replica, _: PlacementRequest) -> PlacementRequest | None:
            return self.successor(victim) if victim.allocation.priority >= down_to else None

        layout = Packer(self.capacity, self.options, self.settled, self.running).pack(requests, successor)
        self.unplaced += [request for request in layout.unplaced if not request.held]
        self.write(layout)
        self.unplaced += filter(
            None, (self.successor(replica) for replica in layout.preempted if replica.allocation.priority < down_to)
        )

    def successor(self, victim: Replica) -> PlacementRequest | None:
        replica_set = self.replica_sets[victim.allocation.model]
        needed = (
            victim not in replica_set.old or victim in replica_set.unreplaced
        ) and victim.allocation.priority > IDLE / 2
        return (
            self.request(replica_set, f"replaces {victim.id}, which is preempted", victim)
            if needed and self.may_try(replica_set)
            else None
        )

    def write(self, layout: Layout, after: Ids = ()) -> Ids:
        """A preempted replica waits for its replacement, unless that itself waits for a preemption.

        So every step waits only for steps written before it, and no two can wait for each other.
        """
        contested = {gpu for replica in layout.preempted for gpu in replica.allocation.gpus}
        placements = [placement for request, placement in layout.placed.items() if not request.held]
        placements.sort(key=lambda placement: (-placement.priority, placement.model, placement.spots[0][0].order))
        late = [placement for placement in placements if contested and not contested.isdisjoint(placement.gpus)]
        started = {p.request: self.start(p, after) for p in placements if not contested or contested.isdisjoint(p.gpus)}
        replacements = {request.replaces: steps for request, steps in started.items()}
        for replica, request in layout.preempted.items():
            replica_set = self.replica_sets[replica.allocation.model]
            assert replica_set.model
            gives_way = replica.allocation.priority != replica_set.model.priority
            why = f"priority {request.model.priority} over {replica_set.model.priority}"
            if gives_way:
                why = "it is idle" if replica.allocation.priority < IDLE / 2 else "it has had its turn"
            reason = f"preempted by {request.model.name} ({why})"
            coming = [
                other
                for other in replica_set.starting
                if other.allocation in self.running and other not in layout.preempted
            ]
            first = (
                self.builder.await_(coming)
                if replica in replica_set.old and replica not in replica_set.unreplaced
                else ()
            )
            self.stop(replica, reason, after + first + replacements.get(replica, ()), room_for=layout.placed[request])
            if (
                replica.ready
                and not (first or gives_way or self.serving(replica_set))
                and not self.builder.starts[replica.allocation.model]
            ):
                self.builder.warnings.append(
                    f"{replica.allocation.model} will be down: {request.model.name} takes its last replica's place"
                )
        started |= {placement.request: self.start(placement, after) for placement in late}
        for request, steps in started.items():
            if request.replaces and request.replaces.leaving and request.replaces.allocation in self.running:
                self.stop(request.replaces, "once its replacement is ready", steps)
        return tuple(step for steps in started.values() for step in steps)
