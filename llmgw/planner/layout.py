"""One attempt at placing a set of wants: what it has put on the board, and taken off."""

from collections import Counter
from collections.abc import Mapping

from llmgw.planner.board import Board, Claim, Host
from llmgw.planner.census import Herd, Unit
from llmgw.planner.search import Placement, Search, Want, occupied


class Layout:
    def __init__(self, search: Search, settled: Mapping[Herd, list[Claim]]) -> None:
        """`settled` has the claims that each model keeps whatever this attempt does."""
        self.search = search
        self.board: Board = search.board
        self.placed: dict[Want, Placement] = {}
        self.unplaced: list[Want] = []
        self.displaced: dict[Unit, Want] = {}  # by whom
        self.pinned: set[Want] = set()  # those that displaced something, and so must stay where they did
        self._settled = settled
        self._siblings: dict[Herd, Counter[Host]] = {}

    def siblings(self, herd: Herd) -> Counter[Host]:
        if herd not in self._siblings:
            self._siblings[herd] = occupied(self._settled.get(herd, ()))
        return self._siblings[herd]

    def place(self, want: Want) -> bool:
        found = self.search.find(want, self.siblings(want.herd))
        if found:
            self.put(found)
        return found is not None

    def put(self, placement: Placement) -> None:
        self.board.book(placement)
        self._note(placement, True)

    def lift(self, placement: Placement) -> None:
        self.board.unbook(placement)
        self._note(placement, False)

    def undo(self, mark: int) -> None:
        for claim, booked in reversed(self.board.undo(mark)):
            if isinstance(claim, Placement):
                self._note(claim, not booked)

    def movable(self, claim: Claim) -> bool:
        return isinstance(claim, Placement) and self.placed.get(claim.want) is claim and claim.want not in self.pinned

    def _note(self, placement: Placement, booked: bool) -> None:
        siblings = self.siblings(placement.want.herd)
        for host, _ in placement.spots:
            siblings[host] += 1 if booked else -1
        if booked:
            self.placed[placement.want] = placement
        else:
            del self.placed[placement.want]
