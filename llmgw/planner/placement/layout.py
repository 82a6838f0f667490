"""One attempt at placing a set of wants: what it has put on the board, and taken off."""

from collections import Counter
from collections.abc import Mapping

from llmgw.planner.placement.search import Placement, PlacementRequest, Search, occupied
from llmgw.planner.state.capacity import Allocation, Capacity, Host
from llmgw.planner.state.classification import Replica, ReplicaSet


class Layout:
    def __init__(self, search: Search, settled: Mapping[ReplicaSet, list[Allocation]]) -> None:
        """`settled` has the claims that each model keeps whatever this attempt does."""
        self.search = search
        self.capacity: Capacity = search.capacity
        self.placed: dict[PlacementRequest, Placement] = {}
        self.unplaced: list[PlacementRequest] = []
        self.preempted: dict[Replica, PlacementRequest] = {}  # by whom
        self.pinned: set[PlacementRequest] = set()  # those that preempted something, and so must stay where they did
        self._settled = settled
        self._siblings: dict[ReplicaSet, Counter[Host]] = {}

    def siblings(self, replica_set: ReplicaSet) -> Counter[Host]:
        if replica_set not in self._siblings:
            self._siblings[replica_set] = occupied(self._settled.get(replica_set, ()))
        return self._siblings[replica_set]

    def place(self, request: PlacementRequest) -> bool:
        found = self.search.find(request, self.siblings(request.replica_set))
        if found:
            self.put(found)
        return found is not None

    def put(self, placement: Placement) -> None:
        self.capacity.book(placement)
        self._note(placement, True)

    def lift(self, placement: Placement) -> None:
        self.capacity.unbook(placement)
        self._note(placement, False)

    def undo(self, mark: int) -> None:
        for allocation, booked in reversed(self.capacity.undo(mark)):
            if isinstance(allocation, Placement):
                self._note(allocation, not booked)

    def movable(self, allocation: Allocation) -> bool:
        return (
            isinstance(allocation, Placement)
            and self.placed.get(allocation.request) is allocation
            and allocation.request not in self.pinned
        )

    def _note(self, placement: Placement, booked: bool) -> None:
        siblings = self.siblings(placement.request.replica_set)
        for host, _ in placement.spots:
            siblings[host] += 1 if booked else -1
        if booked:
            self.placed[placement.request] = placement
        else:
            del self.placed[placement.request]
