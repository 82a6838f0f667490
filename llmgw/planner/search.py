"""Finds room for one replica among what is free."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from heapq import merge
from itertools import chain, islice

from llmgw.model.desired import Model, Profile
from llmgw.planner.board import Board, Claim, Host, Kind, Slot, Spot, room_on
from llmgw.planner.census import Herd, Unit
from llmgw.planner.options import Option, Options, Shape

_LOOKS = 24  # how far a preference is searched for, so that a model with a replica on every node stays cheap
NOBODY: frozenset[Host] = frozenset()
NO_SLOTS: frozenset[Slot] = frozenset()


@dataclass(eq=False, slots=True)
class Want:
    herd: Herd
    model: Model
    options: tuple[Option, ...]
    reason: str
    replaces: Unit | None = None
    held: bool = False  # it only keeps the room from lower models, while its own backs off


@dataclass(eq=False, slots=True)
class Placement(Claim):
    want: Want
    profile: Profile
    shape: Shape


def placement(want: Want, option: Option, spots: tuple[Spot, ...]) -> Placement:
    return Placement(want.model.name, want.model.priority, option[1].share, spots, want, *option)


@dataclass(frozen=True)
class Taste:
    """Which preferences a search indulges. Staying away from earlier failures is no matter of taste."""

    spread: bool = True  # distinct nodes for one model's replicas, and nodes that hold the weights
    thrifty: bool = False  # the profile that takes the least, before the preferred one
    # A replica that takes whole cards wastes what it does not need of them, and a share wastes nothing. These two
    # leave the small cards to the former.
    shares_on_large: bool = False
    wholes_first: bool = False
    fair: bool = False  # every model's first replica before any model's second


@dataclass
class Search:
    board: Board
    options: Options
    taste: Taste = Taste()
    pressure: dict[Kind, float] = field(default_factory=dict)
    _ordered: dict[Shape, list[Kind]] = field(default_factory=dict)

    def find(self, want: Want, siblings: Counter[Host]) -> Placement | None:
        """Another node than where it failed, else another card, else anywhere; within each, the best profile."""
        failures = want.herd.failures
        shunned = [(failures.hosts, NO_SLOTS), (NOBODY, failures.slots)] if failures.hosts else []
        options = sorted(want.options, key=_bulk) if self.taste.thrifty else want.options
        for hosts, slots in (*shunned, (NOBODY, NO_SLOTS)):
            for option in options:
                if spots := self._best(want, option, siblings, hosts, slots):
                    return placement(want, option, spots)
        return None

    def kinds(self, shape: Shape) -> list[Kind]:
        """The humblest first, so that a card which few can do without is left to them."""
        if shape not in self._ordered:
            kinds = sorted(shape.kinds, key=lambda kind: self.pressure.get(kind, 0))
            if self.taste.shares_on_large:
                kinds.sort(key=lambda kind: -kind.memory_gib if shape.share else kind.memory_gib)
            self._ordered[shape] = kinds
        return self._ordered[shape]

    def _best(
        self, want: Want, option: Option, siblings: Counter[Host], hosts: frozenset[Host], slots: frozenset[Slot]
    ) -> tuple[Spot, ...]:
        profile, shape = option
        anywhere = _gather(shape, self._fits(shape, slots), hosts)
        if not anywhere or not self.taste.spread:
            return anywhere
        holders = self.options.holders(profile.source)
        rank = {}
        for spot in chain(
            anywhere, self._on_holders(shape, holders, len(siblings), slots), self._fits(shape, slots, _LOOKS)
        ):
            host = spot[0]
            if host not in hosts and spot not in rank:
                rank[spot] = siblings.get(host, 0), bool(holders) and profile.source not in host.seen.weights
                if shape.nodes == 1 and rank[spot] == (0, False):
                    return (spot,)
        found = _gather(shape, sorted(rank, key=rank.__getitem__), hosts)
        return tuple(_apart(spot, shape, want.model.name, slots) for spot in found)

    def _fits(self, shape: Shape, shunned: frozenset[Slot], looks: int | None = None) -> Iterator[Spot]:
        """With `looks`, only so many of each kind's tightest fits, and as many of its emptiest nodes."""
        if not shape.width:
            queues = (self.board.cpu_queues[labels] for labels in shape.cpu_groups)
            yield from ((self.board.hosts[order], ()) for _, _, order in islice(merge(*queues), looks))
        for kind in self.kinds(shape):
            for host, slots in islice(self.board.candidates(kind, shape.width, shape.share), looks):
                if not shunned or shunned.isdisjoint(slots):
                    yield host, slots
                elif others := room_on(host, kind, shape.width, shape.share, shunned):
                    yield host, others
            emptiest = (
                (self.board.hosts[order] for wholes, order in kind.wholes[: -looks - 1 : -1] if wholes) if looks else ()
            )
            yield from _on(emptiest, kind, shape, shunned)

    def _on_holders(self, shape: Shape, holders: list[Host], turn: int, shunned: frozenset[Slot]) -> Iterator[Spot]:
        """Of many holders, each of a model's replicas looks at a different few."""
        if len(holders) > _LOOKS:
            holders = [holders[(turn + at) % len(holders)] for at in range(_LOOKS)]
        if not shape.width:
            fitting = (host for host in holders if host.labels in shape.cpu_groups and not host.closed)
            yield from ((host, ()) for host in sorted(fitting, key=lambda host: host.cpu_rank))
        for kind in self.kinds(shape) if holders else ():
            yield from _on(holders, kind, shape, shunned)


def _on(hosts: Iterable[Host], kind: Kind, shape: Shape, shunned: frozenset[Slot]) -> Iterator[Spot]:
    for host in hosts:
        if (
            kind in host.by_kind
            and not host.closed
            and (slots := room_on(host, kind, shape.width, shape.share, shunned))
        ):
            yield host, slots


def _gather(shape: Shape, spots: Iterable[Spot], shunned: Container[Host]) -> tuple[Spot, ...]:
    """The first spots that make a whole replica: on distinct nodes, and with cards of one class."""
    if shape.nodes == 1:
        for spot in spots:
            if spot[0] not in shunned:
                return (spot,)
        return ()
    by_class: dict[str, dict[Host, Spot]] = defaultdict(dict)
    for host, slots in spots:
        if host not in shunned:
            gathered = by_class[slots[0].kind.klass if slots else ""]
            gathered.setdefault(host, (host, slots))
            if len(gathered) == shape.nodes:
                return tuple(gathered.values())
    return ()


def _apart(spot: Spot, shape: Shape, model: str, shunned: frozenset[Slot]) -> Spot:
    """On the same node, cards that have no replica of the model yet, if it has such."""
    host, slots = spot
    taken = shunned.union(slot for slot in host.slots.values() if any(claim.model == model for claim in slot.claims))
    if taken.isdisjoint(slots):
        return spot
    return host, room_on(host, slots[0].kind, shape.width, shape.share, taken) or slots


def _bulk(option: Option) -> float:
    """The CPU comes last even here: it is never short, so it would take every model that can run there."""
    shape = option[1]
    return min((shape.footprint(kind) * kind.memory_gib for kind in shape.kinds), default=float("inf"))


def pressure(wants: Iterable[Want]) -> dict[Kind, float]:
    """How full each kind would be if every want spread itself evenly over the cards that it can use."""
    total: dict[Kind, float] = defaultdict(float)
    for shape, number in Counter(want.options[0][1] for want in wants if want.options).items():
        places = sum(kind.cards / shape.footprint(kind) for kind in shape.kinds)
        for kind in shape.kinds:
            total[kind] += number / places
    return total


def occupied(claims: Iterable[Claim]) -> Counter[Host]:
    return Counter(host for claim in claims for host, _ in claim.spots)
