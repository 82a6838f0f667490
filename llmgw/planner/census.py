"""Sorts the replicas that exist by what should become of them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from math import inf

from llmgw.model.cards import shortfall
from llmgw.model.desired import Desired, Model, Node, Profile
from llmgw.model.digest import definition_digest, digest, launch_digest
from llmgw.model.plan import Forget
from llmgw.model.snapshot import Replica, Snapshot, State
from llmgw.model.words import span
from llmgw.planner.board import Board, Claim, Host
from llmgw.planner.failures import NO_FAILURES, Failed, Failures, judge, was_steady
from llmgw.planner.ondemand import IDLE, TURN, Wish, wish
from llmgw.planner.training.adapters import Serving

Parts = list[tuple[Host, Replica]]
BEING_REPLACED = "another was started to take its place"


@dataclass(eq=False, slots=True)
class Unit:
    id: str
    parts: Parts  # those that hold cards
    claim: Claim
    ready: bool
    profile: Profile | None = None  # None: the config no longer asks for what it runs
    why: str = ""  # why it must go

    @property
    def first(self) -> Replica:
        return self.parts[0][1]

    @property
    def hosts(self) -> list[Host]:
        return [host for host, _ in self.parts]

    @property
    def leaving(self) -> bool:
        return any(host.leaving for host, _ in self.parts)


@dataclass(eq=False)
class Herd:
    """One model's replicas."""

    name: str
    model: Model | None  # None: it is not in the catalog
    wanted: int = 0
    kept: list[Unit] = field(default_factory=list)  # up to date and well placed
    old: list[Unit] = field(default_factory=list)  # serving until they are replaced, the first to go first
    silent: list[Unit] = field(default_factory=list)  # on a node that is unreachable but not yet lost
    lost: list[Unit] = field(default_factory=list)
    doomed: list[Unit] = field(default_factory=list)  # to be stopped, whatever else happens
    standby: list[Unit] = field(default_factory=list)
    failures: Failures = NO_FAILURES
    serving: Serving | None = None
    wish: Wish | None = None

    @property
    def missing(self) -> int:
        return max(0, self.wanted - len(self.kept) - len(self.silent) - len(self.old))

    @property
    def starting(self) -> list[Unit]:
        return [unit for unit in self.kept + self.old if not unit.ready]

    @property
    def unreplaced(self) -> list[Unit]:
        """The old replicas that no starting or silent one is about to stand in for."""
        return self.old[max(0, len(self.kept) + len(self.silent) + len(self.old) - self.wanted) :]

    @property
    def spare(self) -> list[Unit]:
        """Those that only demand asks for."""
        return self.kept[self.model.min_replicas :] if self.model and self.wish else []

    @cached_property
    def definition(self) -> str:
        assert self.model
        own, adapters = definition_digest(self.model), self.serving and self.serving.adapters
        return digest([own, adapters]) if adapters else own


class Digests:
    """Most nodes have the same settings, so a profile has few digests however large the fleet."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        alike: dict[object, int] = {}
        self._group = {
            node.name: alike.setdefault(repr((node.env, node.engines, node.run_as, node.direct)), len(alike))
            for node in nodes
        }
        self._known: dict[tuple[int, int], str] = {}

    def of(self, profile: Profile, node: Node) -> str:
        key = id(profile), self._group[node.name]
        return self._known.get(key) or self._known.setdefault(key, launch_digest(profile, node))


class Census:
    """Books every replica that holds cards on the board."""

    def __init__(self, desired: Desired, snapshot: Snapshot, board: Board, servings: Mapping[str, Serving]) -> None:
        self._servings = servings
        self.digests = Digests(desired.nodes)
        self.forget: list[Forget] = []
        self.ids: set[str] = set()
        self._desired, self._snapshot, self._board, self._now = desired, snapshot, board, snapshot.taken_at
        found: dict[str, dict[str, Parts]] = defaultdict(lambda: defaultdict(list))
        standby: dict[str, dict[str, Parts]] = defaultdict(lambda: defaultdict(list))
        for host in board.hosts:
            for replicas, by_model in (host.seen.replicas, found), (host.seen.standby, standby):
                for replica in replicas:
                    by_model[replica.model][replica.id].append((host, replica))
                    self.ids.add(replica.id)
        names = sorted({*desired.model_named, *found, *standby})
        self.herds = [self._herd(name, found.get(name, {}), standby.get(name, {})) for name in names]
        self._give_way([herd for herd in self.herds if herd.wish])

    def _give_way(self, herds: list[Herd]) -> None:
        """Lowers the priority of replicas above their model's `min`, so that they can be displaced."""
        due = (
            herd.model.priority
            for herd in herds
            if herd.model and herd.wish and herd.missing == herd.wanted and herd.wish.starved_since + TURN <= self._now
        )
        awaited = max(due, default=-inf)
        for herd in herds:
            assert herd.model and herd.wish
            for unit in herd.spare:
                if not herd.wish.busy:
                    unit.claim.priority = IDLE + herd.wish.used_at
                elif awaited >= herd.model.priority and unit.ready and (unit.first.ready_at or 0) + TURN <= self._now:
                    unit.claim.priority -= 0.5

    def _herd(self, name: str, found: dict[str, Parts], standby: dict[str, Parts]) -> Herd:
        herd = Herd(name, self._desired.model_named.get(name), serving=self._servings.get(name))
        failed: list[Failed] = []
        for id in sorted(found):
            live = [part for part in found[id] if part[1].live]
            if len(live) < len(found[id]):
                failed += [part for part in found[id] if part[1].state is State.FAILED]
            if live:
                unit = self._unit(herd, id, live)
                self._board.book(unit.claim)
                self._sort(herd, unit, whole=len(live) == len(found[id]) >= unit.first.parts)
        if herd.model:
            present = max(len(herd.kept) + len(herd.silent), len(herd.old))
            herd.wanted = min(max(present, herd.model.min_replicas), herd.model.max_replicas)
            if demands := self._snapshot.record.demand.get(name):
                herd.wish = wish(herd.model, demands, self._now)
                herd.wanted = herd.wish.wanted(herd.model, present) if herd.wish else herd.wanted
        if failed:
            self._recall(herd, failed)
        self._trim(herd)
        if standby:
            self._sort_standby(herd, standby, failed)
        return herd

    def _unit(self, herd: Herd, id: str, parts: Parts) -> Unit:
        if len(parts) > 1:
            parts.sort(key=lambda part: part[1].rank)
        first = parts[0][1]
        profile = self._profile(herd.model, parts) if herd.model else None
        named = herd.model.profile(first.profile) if herd.model and first.digest is None else None
        share = first.share_mib or (named.share_mib if named else None)
        spots = tuple((host, tuple([host.slots[i] for i in part.gpus if i in host.slots])) for host, part in parts)
        claim = Claim(herd.name, herd.model.priority if herd.model else 0, share, spots)
        return Unit(id, parts, claim, all(part.state is State.READY for _, part in parts), profile)

    def _profile(self, model: Model, parts: Parts) -> Profile | None:
        """The profile that would start it just as it runs, on the cards that it has, whatever it is called by now."""
        return next(
            (profile for profile in model.profiles if self._runs(model, profile, parts) and meets(profile, parts)), None
        )

    def _runs(self, model: Model, profile: Profile, parts: Parts) -> bool:
        for host, part in parts:
            if part.digest is None:
                if profile is not (model.profile(part.profile) if part.profile else model.profiles[0]):
                    return False
            elif part.digest != self.digests.of(profile, host.node):
                return False
        return True

    def _sort(self, herd: Herd, unit: Unit, whole: bool) -> None:
        lost_at = [host.lost_at for host, _ in unit.parts if host.lost_at is not None]
        unit.why = _doom(herd, unit, whole)
        if lost_at and not unit.why:
            (herd.silent if min(lost_at) > self._now else herd.lost).append(unit)
            if min(lost_at) > self._now:
                return
            unit.why = "another of its nodes is lost"
        if not unit.why:
            assert herd.model
            unit.why = _staleness(herd.model, unit) or _lacks_adapters(herd, unit)
            if not unit.why or unit.ready or unit.first.restored:
                (herd.old if unit.why else herd.kept).append(unit)
                return
            unit.why += ", and it was not ready yet"
        herd.doomed.append(unit)

    def _trim(self, herd: Herd) -> None:
        """Decides which copies stay when there are too many: the same ones, whoever asks and whenever."""
        if len(herd.kept) > herd.wanted:
            # An id comes back once its replica is gone, so only an older replica can be the one that is meant.
            began = {unit.id: unit.first.started_at or 0 for unit in herd.kept}
            named = ((unit.first.replaces or "", began[unit.id]) for unit in herd.kept)
            replaced = {id for id, successor_began in named if began.get(id, 0) <= successor_began}
            for unit in [unit for unit in herd.kept if unit.ready and unit.id in replaced][
                : len(herd.kept) - herd.wanted
            ]:
                unit.why = BEING_REPLACED
                herd.kept.remove(unit)
                herd.old.append(unit)
        if len(herd.kept) > herd.wanted:
            assert herd.model
            profiles = herd.model.profiles
            herd.kept.sort(key=lambda unit: (unit.first.started_at or unit.first.since or 0, unit.id))
            on_host: dict[Host, int] = defaultdict(int)
            ranks = {}
            for unit in herd.kept:
                ranks[unit] = not unit.ready, profiles.index(unit.profile), on_host[unit.hosts[0]]
                on_host[unit.hosts[0]] += unit.ready
            herd.kept.sort(key=ranks.__getitem__)
            for unit in herd.kept[herd.wanted :]:
                unit.why = f"{len(herd.kept)} run, and {herd.wanted} {'is' if herd.wanted == 1 else 'are'} wanted"
                if herd.wish and herd.wanted < herd.model.max_replicas:
                    unit.why += f" by the requests of the last {span(herd.model.idle_after)}"
            herd.doomed += herd.kept[herd.wanted :]
            del herd.kept[herd.wanted :]
        if herd.old:
            herd.old.sort(key=lambda unit: (unit.ready, not unit.leaving, unit.id))
            spare = max(0, len(herd.old) + sum(unit.ready for unit in herd.kept) - herd.wanted)
            for unit in herd.old[:spare]:
                unit.why += ", and enough others are ready"
            herd.doomed += herd.old[:spare]
            del herd.old[:spare]

    def _recall(self, herd: Herd, failed: list[Failed]) -> None:
        model = herd.model
        failed.sort(key=lambda part: (part[1].since or 0, part[1].id, part[0].order))
        ours = [part for part in failed if model and any(self._runs(model, p, [part]) for p in model.profiles)]
        came_up = [unit.first for unit in herd.kept if unit.ready] + [r for _, r in ours if r.ready_at is not None]
        latest = max((r.started_at or r.ready_at or r.since or 0 for r in came_up), default=None)
        open_ = [
            part for part in ours if model and model.max_replicas and (latest is None or latest <= (part[1].since or 0))
        ]
        if open_:
            retry = self._snapshot.record.retries.get(herd.name)
            herd.failures = judge(open_, herd.definition, retry.at if retry else None, self._desired.policy, self._now)
        # A later failure in the same place carries the count on, so that a parked model's records do not pile up.
        needed = {(host, r.gpus, r.attempt is None and r.id): r for host, r in open_}
        keep = {(host, replica.id) for (host, _, _), replica in needed.items()}
        self._drop(part for part in failed if (part[0], part[1].id) not in keep)

    def _sort_standby(self, herd: Herd, standby: dict[str, Parts], failed: list[Failed]) -> None:
        """It is kept until the version that took its place has served for a minute."""
        steady = sum(unit.ready and was_steady(unit.first, self._now) for unit in herd.kept)
        steady += len({r.id for _, r in failed if was_steady(r, r.since or self._now)})
        for id, parts in sorted(standby.items()):
            if steady + len(herd.old) >= herd.wanted or len(parts) < parts[0][1].parts:
                self._drop(parts)
            else:
                herd.standby.append(self._unit(herd, id, parts))

    def _drop(self, parts: Iterable[Failed]) -> None:
        self.forget += [Forget(host.name, replica.id) for host, replica in parts if host.seen.reachable]


def meets(profile: Profile, parts: Parts) -> bool:
    """Whether the cards meet the profile's need. One that errs or is gone is given the benefit of the doubt."""
    for host, part in parts:
        if bool(part.gpus) != bool(profile.need):
            return False
        for index in part.gpus:
            slot = host.slots.get(index)
            if (
                profile.need
                and slot
                and not slot.card.error
                and shortfall(profile.need, slot.kind.klass, slot.kind.capability)
            ):
                return False
    return True


def _doom(herd: Herd, unit: Unit, whole: bool) -> str:
    if any(part.state is State.DRAINING for _, part in unit.parts):
        return "its stop has begun"
    if not herd.model:
        return f"{herd.name} is no longer in the catalog"
    return "" if whole else "another of its parts has failed or is gone"


def _lacks_adapters(herd: Herd, unit: Unit) -> str:
    assert unit.profile
    concerned = herd.serving or unit.first.adapters
    stale = concerned and (herd.serving or Serving()).needs_restart(unit.profile.engine, unit.first)
    return "its adapters changed" if stale else ""


def _staleness(model: Model, unit: Unit) -> str:
    for host, slots in unit.claim.spots:
        if host.leaving:
            return host.leaving
        if model.node_selector and not host.node.matches(model.node_selector):
            return f"{host.name} no longer matches its node_selector"
        for slot in slots:
            if not slot.usable and not slot.card.error:
                return f"card {slot.card.index} of {host.name} is excluded"
    return "" if unit.profile else "its launch settings or pins changed"
