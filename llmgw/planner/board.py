"""The fleet's cards and who has them, indexed so that finding room never scans the fleet."""

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from llmgw.agent.rules import WHOLE_CARD_FOREIGN_MIB
from llmgw.model.cards import card_class, gib
from llmgw.model.desired import Desired, Node, NodeState
from llmgw.model.snapshot import Card, SeenNode, Snapshot
from llmgw.planner.drivers import Drivers, Unfit

Key = TypeVar("Key", tuple[int, int], tuple[float, bool, int])


@dataclass(eq=False, slots=True)
class Host:
    order: int
    node: Node
    seen: SeenNode
    labels: tuple[tuple[str, str], ...]  # those that some selector asks about
    lost_at: float | None  # None: it is reachable
    state: NodeState  # by the config or by an operator's request
    undecided: bool = False  # it cannot be told whether its replicas must move off
    closed: str | None = None  # why nothing new lands here
    leaving: str | None = None  # why its replicas must move off
    slots: dict[int, "Slot"] = field(default_factory=dict)
    by_kind: dict["Kind", list["Slot"]] = field(default_factory=dict)  # less the cards that cannot be used
    cpu_claims: int = 0

    @property
    def name(self) -> str:
        return self.node.name

    @property
    def cpu_rank(self) -> tuple[float, bool, int]:
        """The least loaded first, and of those, nodes whose CPUs feed no cards."""
        return self.cpu_claims / max(self.seen.cpus, 1), bool(self.slots), self.order


@dataclass(eq=False, slots=True)
class Slot:
    order: int
    host: Host
    card: Card
    kind: "Kind"
    usable: bool
    capacity: int  # less what is foreign and reserved
    free: int
    claims: list["Claim"] = field(default_factory=list)

    @property
    def clean(self) -> bool:
        """Whether it would count as whole with nothing booked on it."""
        return self.card.foreign_mib <= WHOLE_CARD_FOREIGN_MIB and self.capacity > 0

    @property
    def whole(self) -> bool:
        return not self.claims and self.card.foreign_mib <= WHOLE_CARD_FOREIGN_MIB and self.capacity > 0

    def fits(self, share: int | None) -> bool:
        return self.free >= share if share else self.whole

    def cost(self, share: int | None) -> int:
        return share or max(self.capacity, 1)


@dataclass(eq=False, slots=True)
class Kind:
    klass: str
    capability: str | None
    labels: tuple[tuple[str, str], ...]
    unfit: Unfit
    memory_gib: int
    hosts: list[Host] = field(default_factory=list)  # the open ones, as is all below
    cards: int = 0
    widest: int = 0
    largest: int = 0
    wholes: list[tuple[int, int]] = field(default_factory=list)  # sorted (whole cards, host's order)
    partials: list[tuple[int, int]] = field(default_factory=list)  # sorted (free MiB, slot's order), of the others
    whole_count: dict[int, int] = field(default_factory=dict)  # by host's order

    @property
    def humility(self) -> tuple[int, float, str, tuple[tuple[str, str], ...]]:
        return self.memory_gib, float(self.capability or 0), self.klass, self.labels


Spot = tuple[Host, tuple[Slot, ...]]  # one node's part of a replica; no slots on the CPU


@dataclass(eq=False, slots=True)
class Claim:
    model: str
    priority: float  # the model's, unless it is on demand and gives way
    share: int | None
    spots: tuple[Spot, ...]

    @property
    def slots(self) -> list[Slot]:
        return [slot for _, slots in self.spots for slot in slots]


class Board:
    """Booking and unbooking are journalled, so that any attempt can be taken back."""

    def __init__(self, desired: Desired, snapshot: Snapshot) -> None:
        self.hosts: list[Host] = []
        self.slots: list[Slot] = []
        self.cpu_queues: dict[tuple[tuple[str, str], ...], list[tuple[float, bool, int]]] = {}  # sorted, by labels
        self.journal: list[tuple[Claim, bool]] = []
        self._kinds: dict[object, Kind] = {}
        self._indexed = False
        drivers = Drivers(desired)
        asked = sorted({key for model in desired.models for key in model.node_selector})
        for node in desired.nodes:
            seen = snapshot.node_named.get(node.name) or SeenNode(node.name, reachable=False)
            silent_since = seen.silent_since or seen.last_seen or snapshot.taken_at
            labels = tuple((key, node.labels[key]) for key in asked if key in node.labels)
            state = NodeState.DRAINED if node.name in snapshot.record.drains else node.state
            host = Host(len(self.hosts), node, seen, labels, None, state)
            if not seen.reachable:
                host.lost_at, host.closed = silent_since + desired.policy.lost_after, "unreachable"
            elif state is not NodeState.READY:
                host.closed = state.value
            if state is NodeState.DRAINED:
                host.leaving = f"{node.name} is drained"
            self.hosts.append(host)
            for card in sorted(seen.gpus, key=lambda card: card.index):
                self._add_card(host, card, drivers.unfit(node, seen, card))
        self.host_named: Mapping[str, Host] = {host.name: host for host in self.hosts}
        self.kinds = sorted(self._kinds.values(), key=lambda kind: kind.humility)

    def _add_card(self, host: Host, card: Card, unfit: Unfit) -> None:
        key = card_class(card.name, card.memory_mib), card.compute_capability, host.labels, unfit
        kind = self._kinds.get(key) or self._kinds.setdefault(key, Kind(*key, gib(card.memory_mib)))
        usable = not card.error and not (host.node.excluded and host.node.excludes(card.index, card.uuid))
        capacity = card.memory_mib - card.foreign_mib - host.node.reserve_mib
        slot = host.slots[card.index] = Slot(len(self.slots), host, card, kind, usable, capacity, capacity)
        self.slots.append(slot)
        if usable:
            host.by_kind.setdefault(kind, []).append(slot)

    def index(self) -> None:
        """Called once, when every host's `closed` is final and what runs already is booked."""
        for host in self.hosts:
            if host.closed:
                continue
            self.cpu_queues.setdefault(host.labels, []).append(host.cpu_rank)
            for kind, slots in host.by_kind.items():
                kind.hosts.append(host)
                kind.cards += len(slots)
                kind.widest = max(kind.widest, len(slots))
                kind.largest = max(kind.largest, *(slot.capacity for slot in slots))
                partials = [slot for slot in slots if not slot.whole]
                kind.partials += [(slot.free, slot.order) for slot in partials]
                kind.whole_count[host.order] = len(slots) - len(partials)
                kind.wholes.append((len(slots) - len(partials), host.order))
        for queue in self.cpu_queues.values():
            queue.sort()
        for kind in self.kinds:
            kind.wholes.sort()
            kind.partials.sort()
        self._indexed = True
        self.journal.clear()

    @contextmanager
    def lacking(self, host: Host) -> Iterator[None]:
        """Closes a host for a trial, which must leave it booked as it found it."""
        entries: list[tuple[list[Any], Any]] = [] if host.closed else [(self.cpu_queues[host.labels], host.cpu_rank)]
        for kind, slots in host.by_kind.items() if entries else ():
            entries.append((kind.wholes, (kind.whole_count[host.order], host.order)))
            entries += [(kind.partials, (slot.free, slot.order)) for slot in slots if not slot.whole]
        kinds, closed, host.closed = list(host.by_kind) if entries else [], host.closed, "lost"
        for ordered, key in entries:
            del ordered[bisect_left(ordered, key)]
        for kind in kinds:
            kind.hosts.remove(host)
        yield
        host.closed = closed
        for ordered, key in entries:
            insort(ordered, key)
        for kind in kinds:
            insort(kind.hosts, host, key=lambda other: other.order)

    def book(self, claim: Claim) -> None:
        self.journal.append((claim, True))
        self._change(claim, True)

    def unbook(self, claim: Claim) -> None:
        self.journal.append((claim, False))
        self._change(claim, False)

    def mark(self) -> int:
        return len(self.journal)

    def undo(self, mark: int) -> list[tuple[Claim, bool]]:
        """Goes back to the mark, and returns what `redo` needs to come forward again."""
        undone = self.journal[mark:]
        del self.journal[mark:]
        for claim, booked in reversed(undone):
            self._change(claim, not booked)
        return undone

    def redo(self, changes: Iterable[tuple[Claim, bool]]) -> None:
        for claim, booked in changes:
            (self.book if booked else self.unbook)(claim)

    def _change(self, claim: Claim, booked: bool) -> None:
        for host, slots in claim.spots:
            indexed = self._indexed and not host.closed
            if not slots:
                before = host.cpu_rank
                host.cpu_claims += 1 if booked else -1
                if indexed:
                    _move(self.cpu_queues[host.labels], before, host.cpu_rank)
            for slot in slots:
                was_whole, was_free = slot.whole, slot.free
                if booked:
                    slot.claims.append(claim)
                    slot.free -= slot.cost(claim.share)
                else:
                    slot.claims.remove(claim)
                    slot.free += slot.cost(claim.share)
                if indexed and slot.usable:
                    _reindex(slot, was_whole, was_free)

    def candidates(self, kind: Kind, width: int, share: int | None) -> Iterator[Spot]:
        """Where one node's part fits, the tightest fit first. A host may come more than once."""
        if share:
            partials = kind.partials
            for at in range(bisect_left(partials, (share, -1)), len(partials)):
                slot = self.slots[partials[at][1]]
                if slots := (slot,) if width == 1 else room_on(slot.host, kind, width, share):
                    yield slot.host, slots
        wholes = kind.wholes
        for at in range(bisect_left(wholes, (width, -1)), len(wholes)) if not share or share <= kind.largest else ():
            host = self.hosts[wholes[at][1]]
            if slots := room_on(host, kind, width, share):
                yield host, slots


def room_on(
    host: Host, kind: Kind, width: int, share: int | None, without: frozenset[Slot] = frozenset()
) -> tuple[Slot, ...]:
    """The host's cards that fit most tightly, or none if it has too few."""
    slots = [slot for slot in host.by_kind.get(kind, ()) if slot.fits(share) and slot not in without]
    if len(slots) < width:
        return ()
    if share and len(slots) > width:
        slots = sorted(sorted(slots, key=lambda slot: (slot.whole, slot.free))[:width], key=lambda slot: slot.order)
    return tuple(slots[:width])


def _reindex(slot: Slot, was_whole: bool, was_free: int) -> None:
    kind, host, whole = slot.kind, slot.host.order, slot.whole
    if not was_whole:
        del kind.partials[bisect_left(kind.partials, (was_free, slot.order))]
    if not whole:
        insort(kind.partials, (slot.free, slot.order))
    if whole != was_whole:
        before = kind.whole_count[host]
        kind.whole_count[host] += 1 if whole else -1
        _move(kind.wholes, (before, host), (kind.whole_count[host], host))


def _move(ordered: list[Key], old: Key, new: Key) -> None:
    del ordered[bisect_left(ordered, old)]
    insort(ordered, new)
