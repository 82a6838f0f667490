"""One attempt at placing a set of requests: what it has booked, and which replicas it preempts."""

from collections.abc import Container, Mapping

from llmgw.planner.placement.requests import Placement, PlacementRequest
from llmgw.planner.placement.search import Search
from llmgw.planner.state.hosts import Allocation, Host
from llmgw.planner.state.replicas import Replica, ReplicaSet


class Layout:
    def __init__(
        self, search: Search, settled: Mapping[ReplicaSet, list[Allocation]], running: Container[Allocation]
    ) -> None:
        """`settled` has the allocations that each model keeps whatever this attempt does.

        `running` has those of the replicas that no step stops so far.
        """
        self.search, self.capacity = search, search.capacity
        self.placed: dict[PlacementRequest, Placement] = {}
        self.unplaced: list[PlacementRequest] = []
        self.preempted: dict[Replica, PlacementRequest] = {}  # each with the request that takes its place
        self.pinned: set[PlacementRequest] = set()  # these have preempted a replica, and so cannot be moved
        self._settled, self._running = settled, running
        self._siblings: dict[ReplicaSet, dict[Host, int]] = {}

    def siblings(self, replica_set: ReplicaSet) -> dict[Host, int]:
        """How many of the model's replicas each host has."""
        counts = self._siblings.get(replica_set)
        if counts is None:
            counts = self._siblings[replica_set] = {}
            for allocation in self._settled.get(replica_set, ()):
                for host, _ in allocation.spots:
                    counts[host] = counts.get(host, 0) + 1
        return counts

    def barred(self, request: PlacementRequest) -> frozenset[Host]:
        """With `spread`, the hosts that have a replica of the model, other than the one that the request replaces."""
        if not request.model.spread:
            return frozenset()
        replica_set = request.replica_set
        old = (each for each in replica_set.old if each is not request.replaces and each.allocation in self._running)
        taken = (host for host, number in self.siblings(replica_set).items() if number)
        return frozenset(
            [*taken, *(host for replica in old if replica not in self.preempted for host in replica.hosts)]
        )

    def find(self, request: PlacementRequest) -> Placement | None:
        return self.search.find(request, self.siblings(request.replica_set), self.barred(request))

    def place(self, request: PlacementRequest) -> bool:
        found = self.find(request)
        if found:
            self.add(found)
        return found is not None

    def add(self, placement: Placement) -> None:
        self.capacity.book(placement)
        self._record(placement, True)

    def remove(self, placement: Placement) -> None:
        self.capacity.unbook(placement)
        self._record(placement, False)

    def undo(self, mark: int) -> None:
        for allocation, booked in reversed(self.capacity.undo(mark)):
            if isinstance(allocation, Placement):
                self._record(allocation, not booked)

    def begin_again(self) -> None:
        """Forgets what was placed and preempted. It stays booked, and still counts among the siblings."""
        self.placed.clear()
        self.preempted.clear()
        self.pinned.clear()

    def movable(self, placement: Placement) -> bool:
        return self.placed.get(placement.request) is placement and placement.request not in self.pinned

    def _record(self, placement: Placement, booked: bool) -> None:
        siblings = self.siblings(placement.request.replica_set)
        for host, _ in placement.spots:
            siblings[host] = siblings.get(host, 0) + (1 if booked else -1)
        if booked:
            self.placed[placement.request] = placement
        else:
            del self.placed[placement.request]
