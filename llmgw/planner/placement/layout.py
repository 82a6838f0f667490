"""One attempt at placing a set of requests: what it has booked, and which replicas it preempts."""

from collections.abc import Mapping

from llmgw.planner.placement.requests import Placement, PlacementRequest
from llmgw.planner.placement.search import Search
from llmgw.planner.state.hosts import Allocation, Host
from llmgw.planner.state.replicas import Replica, ReplicaSet


class Layout:
    def __init__(self, search: Search, settled: Mapping[ReplicaSet, list[Allocation]]) -> None:
        """`settled` has the allocations that each model keeps whatever this attempt does."""
        self.search, self.capacity = search, search.capacity
        self.placed: dict[PlacementRequest, Placement] = {}
        self.unplaced: list[PlacementRequest] = []
        self.preempted: dict[Replica, PlacementRequest] = {}  # each with the request that takes its place
        self.pinned: set[PlacementRequest] = set()  # these have preempted a replica, and so cannot be moved
        self._settled = settled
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

    def place(self, request: PlacementRequest) -> bool:
        found = self.search.find(request, self.siblings(request.replica_set))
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
