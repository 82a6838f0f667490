"""Makes room for a want by stopping replicas of lower models."""

from collections import defaultdict, deque
from collections.abc import Mapping
from math import inf

from llmgw.planner.board import Claim, Host, Kind, Slot, Spot
from llmgw.planner.census import BEING_REPLACED, Unit
from llmgw.planner.layout import Layout
from llmgw.planner.options import Shape
from llmgw.planner.search import Want, placement

Cost = tuple[float, int, int]  # the highest priority among the victims, their number, and their MiB
Orders = dict[tuple[Shape, int], list[tuple[Host, Kind]]]


class Displacer:
    def __init__(self, layout: Layout, residents: Mapping[Claim, Unit], orders: Orders | None = None) -> None:
        """`residents` are the running replicas that no step stops yet. Attempts at one packing share `orders`."""
        self._orders = {} if orders is None else orders
        self._layout, self._residents = layout, residents
        self._lowest = min((claim.priority for claim in residents), default=None)
        self._queues: dict[tuple[Shape, int], deque[tuple[Host, Kind]]] = {}

    def make_room(self, want: Want) -> list[Unit]:
        """Places the want and returns the victims, or returns none and changes nothing."""
        if self._lowest is None or self._lowest >= want.model.priority or want.held:
            return []
        for option in want.options:
            spots, victims = self._choose(option[1], want)
            if spots:
                for victim in victims:
                    self._layout.board.unbook(victim)
                    self._layout.displaced[self._residents[victim]] = want
                self._layout.put(placement(want, option, spots))
                self._layout.pinned.add(want)
                return [self._residents[victim] for victim in victims]
        return []

    def _choose(self, shape: Shape, want: Want) -> tuple[tuple[Spot, ...], list[Claim]]:
        priority = want.model.priority
        queue = self._queue(shape, priority)
        while queue and not self._clear_host(*queue[0], shape, priority):
            queue.popleft()
        shunned = want.herd.failures.hosts
        by_class: dict[str, dict[Host, tuple[tuple[Slot, ...], list[Claim]]]] = defaultdict(dict)
        for host, kind in sorted(queue, key=lambda item: item[0] in shunned) if shunned else queue:
            if cleared := self._clear_host(host, kind, shape, priority):
                parts = by_class[kind.klass]
                parts.setdefault(host, cleared[1:])
                if len(parts) == shape.nodes:
                    victims = list(dict.fromkeys(victim for _, victims in parts.values() for victim in victims))
                    return tuple((host, slots) for host, (slots, _) in parts.items()) if victims else (), victims
        return (), []

    def _queue(self, shape: Shape, priority: int) -> deque[tuple[Host, Kind]]:
        """The hosts where it could be done, the cheapest first. Each is looked at again when its turn comes."""
        key = shape, priority
        if key not in self._orders:
            places = [(host, kind) for kind in self._layout.search.kinds(shape) for host in kind.hosts]
            costs = {place: cleared[0] for place in places if (cleared := self._clear_host(*place, shape, priority))}
            self._orders[key] = [
                *sorted(costs, key=costs.__getitem__),
                *(place for place in places if place not in costs),
            ]
        if key not in self._queues:
            self._queues[key] = deque(self._orders[key])
        return self._queues[key]

    def _clear_host(
        self, host: Host, kind: Kind, shape: Shape, priority: int
    ) -> tuple[Cost, tuple[Slot, ...], list[Claim]] | None:
        cleared = {
            slot: victims for slot in host.by_kind[kind] if (victims := self._clear(slot, shape, priority)) is not None
        }
        if len(cleared) < shape.width:
            return None
        chosen: list[Slot] = []
        doomed: dict[Claim, None] = {}
        for _ in range(shape.width):  # a victim on several cards frees the others at no further cost
            slot = min(cleared, key=lambda slot: self._cost([claim for claim in cleared[slot] if claim not in doomed]))
            doomed.update(dict.fromkeys(cleared.pop(slot)))
            chosen.append(slot)
        return self._cost(list(doomed)), tuple(sorted(chosen, key=lambda slot: slot.order)), list(doomed)

    def _clear(self, slot: Slot, shape: Shape, priority: int) -> list[Claim] | None:
        if not shape.share and not slot.clean:
            return None
        lower = [claim for claim in slot.claims if claim.priority < priority and claim in self._residents]
        lower.sort(key=lambda claim: (-claim.priority, slot.cost(claim.share)))
        spare = slot.free + sum(slot.cost(claim.share) for claim in lower) - slot.cost(shape.share)
        if spare < 0:
            return None
        victims = []
        for claim in lower:  # the highest, and then the smallest, are spared while there is room for them
            if slot.cost(claim.share) <= spare:
                spare -= slot.cost(claim.share)
            else:
                victims.append(claim)
        return victims

    def _cost(self, victims: list[Claim]) -> Cost:
        """One that is on its way out anyway costs nothing."""
        victims = [victim for victim in victims if self._residents[victim].why != BEING_REPLACED]
        if not victims:
            return -inf, 0, 0
        mib = sum(slot.cost(victim.share) for victim in victims for slot in victim.slots)
        return max(victim.priority for victim in victims), len(victims), mib
