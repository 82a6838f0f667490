"""The working state of `plan_models`. It keeps the bookings, the running replicas and the steps in agreement."""

from collections import Counter
from collections.abc import Sequence

from llmgw.planner.builder import Ids, PlanBuilder
from llmgw.planner.placement.evictions import Evictions
from llmgw.planner.placement.layout import Layout
from llmgw.planner.placement.options import Options
from llmgw.planner.placement.packing import Packer, Successor
from llmgw.planner.placement.preemption import Preempter
from llmgw.planner.placement.requests import Placement, PlacementRequest
from llmgw.planner.placement.search import Search
from llmgw.planner.state.capacity import Capacity
from llmgw.planner.state.hosts import Allocation, Host
from llmgw.planner.state.priority import Priority
from llmgw.planner.state.replicas import Replica, ReplicaSet


class Scheduler:
    def __init__(
        self, replica_sets: Sequence[ReplicaSet], now: float, capacity: Capacity, builder: PlanBuilder
    ) -> None:
        self.now, self.capacity, self.builder, self.options = now, capacity, builder, Options(capacity)
        self.running: dict[Allocation, Replica] = {}  # those that no step stops so far
        self.unplaced: list[PlacementRequest] = []
        # Replaced by a rollout, but still booked: a start in their room would depend on another model's success.
        self.retired: list[Replica] = []
        self.tries: Counter[ReplicaSet] = Counter()  # how many starts this plan has tried
        self._replica_sets = {replica_set.name: replica_set for replica_set in replica_sets}
        self._settled: dict[ReplicaSet, list[Allocation]] = {}  # what each model keeps; its next replica keeps away
        for replica_set in replica_sets:
            self._settled[replica_set] = [replica.allocation for replica in replica_set.kept + replica_set.unreachable]
            for replica in replica_set.kept + replica_set.old:
                self.running[replica.allocation] = replica

    def replica_set_of(self, replica: Replica) -> ReplicaSet:
        return self._replica_sets[replica.allocation.owner]

    def runs(self, replica: Replica) -> bool:
        return replica.allocation in self.running

    def serving(self, replica_set: ReplicaSet) -> list[Replica]:
        """The model's ready replicas that no step stops so far."""
        return [replica for replica in replica_set.kept + replica_set.old if replica.ready and self.runs(replica)]

    def may_try(self, replica_set: ReplicaSet) -> bool:
        """Nothing starts in a backoff. A parked model, or a version that has not come up, tries one at a time."""
        failures = replica_set.failures
        if self.now < failures.not_before or replica_set.halted:
            return False
        if failures.parked or (failures.halts_rollout and replica_set.old):
            return not self.tries[replica_set] and all(replica.ready for replica in replica_set.kept)
        return True

    def soaks(self, replica_set: ReplicaSet) -> bool:
        """Whether the model has the replica whose soak its rollout waits for, or this plan starts that replica."""
        soaking = any(map(self.runs, replica_set.soaking)) or self.builder.starts.get(replica_set.name)
        return bool(replica_set.soak and soaking)

    def request(self, replica_set: ReplicaSet, reason: str, replaces: Replica | None = None) -> PlacementRequest:
        assert replica_set.model
        return PlacementRequest(replica_set, replica_set.model, self.options.of(replica_set.model), reason, replaces)

    def successor(self, victim: Replica) -> PlacementRequest | None:
        """The request that replaces a preempted replica, unless it is idle or has a replacement already."""
        replica_set = self.replica_set_of(victim)
        if (
            victim.allocation.priority.active
            and not _has_replacement(replica_set, victim)
            and self.may_try(replica_set)
        ):
            return self.request(replica_set, f"replaces {victim.id}, which is preempted", victim)
        return None

    def new_layout(self) -> Layout:
        return Layout(Search(self.capacity, self.options), self._settled, self.running)

    def preempt_for(self, layout: Layout, request: PlacementRequest) -> list[Replica]:
        """Books one request in the room of replicas of lower priority, and returns those. It writes no step."""
        return Preempter(layout, Evictions(self.capacity, self.running)).make_room(request)

    def pack(self, requests: Sequence[PlacementRequest], successor: Successor) -> Layout:
        """Books the requests, and writes no step."""
        return Packer(self.capacity, self.options, self._settled, self.running).pack(requests, successor)

    def start(self, placement: Placement, after: Ids = ()) -> Ids:
        self._settled[placement.request.replica_set].append(placement)
        return self.builder.start(placement, after)

    def restore(self, replica: Replica, reason: str) -> None:
        self.capacity.book(replica.allocation)
        self._settled[self.replica_set_of(replica)].append(replica.allocation)
        self.builder.restore(replica, reason)

    def barred(self, replica_set: ReplicaSet) -> frozenset[Host]:
        """The hosts that `spread` keeps a further replica of the model from."""
        return self.new_layout().barred(self.request(replica_set, ""))

    def stop(
        self, replica: Replica, reason: str, after: Ids = (), room_for: Placement | None = None, standby: bool = False
    ) -> Ids:
        """The caller unbooks the replica once it is safe for later steps to count on its room."""
        settled = self._settled[self.replica_set_of(replica)]
        if self.running.pop(replica.allocation, None) and replica.allocation in settled:
            settled.remove(replica.allocation)
        return self.builder.stop(replica, reason, after, room_for, standby)

    def release(self, replicas: list[Replica]) -> bool:
        """Unbooks these stopped replicas, empties the list, and says whether there were any."""
        any_released = bool(replicas)
        while replicas:
            self.capacity.unbook(replicas.pop().allocation)
        return any_released

    def schedule(self, requests: list[PlacementRequest], down_to: Priority) -> None:
        """Places the requests and writes their steps.

        What finds no room joins `unplaced`. So does the replacement of a preempted replica whose priority is below
        `down_to`: its turn comes later.
        """
        if not requests:
            return
        self.release(self.retired)
        layout = self.pack(requests, lambda victim: self.successor(victim) if _ranks(victim, down_to) else None)
        self.unplaced += [request for request in layout.unplaced if not request.reserve_only]
        self.write(layout)
        self.unplaced += filter(None, (self.successor(each) for each in layout.preempted if not _ranks(each, down_to)))

    def write(self, layout: Layout, after: Ids = ()) -> Ids:
        """Writes the layout's steps, and returns its starts.

        A preempted replica waits for its replacement, unless that replacement itself waits for a preemption. So every
        step waits only for steps written before it, and no two steps can wait for each other.
        """
        contested = {gpu for replica in layout.preempted for gpu in replica.allocation.gpus}
        placements = [placement for request, placement in layout.placed.items() if not request.reserve_only]
        placements.sort(key=lambda placement: (-placement.priority.level, placement.owner, placement.spots[0][0].order))
        late = {each: None for each in placements if not contested.isdisjoint(each.gpus)} if contested else {}
        started = {each.request: self.start(each, after) for each in placements if each not in late}
        replacements = {request.replaces: steps for request, steps in started.items() if request.replaces}
        for victim, request in layout.preempted.items():
            self._preempt(layout, victim, request, after + replacements.get(victim, ()))
        started |= {placement.request: self.start(placement, after) for placement in late}
        for request, steps in started.items():
            if request.replaces and request.replaces.leaving and self.runs(request.replaces):
                self.stop(request.replaces, "once its replacement is ready", steps)
        return tuple([step for steps in started.values() for step in steps])

    def _preempt(self, layout: Layout, victim: Replica, request: PlacementRequest, after: Ids) -> None:
        replica_set, priority = self.replica_set_of(victim), victim.allocation.priority
        awaits: Ids = ()
        if _has_replacement(replica_set, victim):
            coming = (other for other in replica_set.starting if self.runs(other) and other not in layout.preempted)
            awaits = self.builder.await_ready(coming)
        if not priority.active:
            why = "it is idle"
        elif not priority.holds_turn:
            why = "it has had its turn"
        else:
            why = f"priority {request.model.priority} over {priority.level}"
        self.stop(victim, f"preempted by {request.model.name} ({why})", after + awaits, layout.placed[request])
        goes_on = awaits or self.serving(replica_set) or self.builder.starts[replica_set.name]
        if victim.ready and priority.active and priority.holds_turn and not goes_on:
            warning = f"{replica_set.name} will be down: {request.model.name} takes its last replica's place"
            self.builder.warnings.append(warning)


def _ranks(replica: Replica, at_least: Priority) -> bool:
    return replica.allocation.priority >= at_least


def _has_replacement(replica_set: ReplicaSet, replica: Replica) -> bool:
    return replica in replica_set.old and replica not in replica_set.unreplaced
