"""A plan in the making: the board, the census and the steps so far, kept in agreement."""

from collections import defaultdict
from collections.abc import Mapping

from llmgw.model.desired import Desired
from llmgw.model.snapshot import Snapshot
from llmgw.planner.board import Board, Claim, Host
from llmgw.planner.census import Census, Herd, Unit
from llmgw.planner.layout import Layout
from llmgw.planner.ondemand import IDLE
from llmgw.planner.options import Options
from llmgw.planner.packing import Packer
from llmgw.planner.script import Ids, Script
from llmgw.planner.search import Placement, Search, Want
from llmgw.planner.slurm.lending import Demand, Lending
from llmgw.planner.training.adapters import servings
from llmgw.planner.training.ending import Runs


class Draft:
    def __init__(self, desired: Desired, snapshot: Snapshot, demand: Demand, evict: Mapping[str, str]) -> None:
        board = Board(desired, snapshot)
        self.desired, self.board, self.now = desired, board, snapshot.taken_at
        self.lending = Lending(desired, snapshot, board, demand)
        self.demand = demand
        self.runs = Runs(desired, snapshot, board, evict)
        self.census = Census(desired, snapshot, board, servings(desired, snapshot, self.runs.cases))
        board.index()
        self.options = Options(board)
        self.script = Script(board, self.census)
        self.herds = {herd.name: herd for herd in self.census.herds}
        # What each model keeps, by which its next replica knows the nodes to stay off.
        self.settled: dict[Herd, list[Claim]] = defaultdict(list)
        self.residents: dict[Claim, Unit] = {}  # running, and stopped by no step so far
        self.unplaced: list[Want] = []
        # Replaced by a rollout, but still booked: a start in their room would hang on another model's success.
        self.retired: list[Unit] = []
        self.evicted: set[Host] = set()  # where a replica is stopped with nowhere to go
        self.tries: dict[Herd, int] = defaultdict(int)
        for herd in self.census.herds:
            self.settled[herd] = [unit.claim for unit in herd.kept + herd.silent]
            self.residents.update((unit.claim, unit) for unit in herd.kept + herd.old)

    def layout(self) -> Layout:
        return Layout(Search(self.board, self.options), self.settled)

    def may_try(self, herd: Herd) -> bool:
        """Nothing starts in a backoff. A parked model, or a version that has not come up, tries one at a time."""
        failures = herd.failures
        if self.now < failures.not_before:
            return False
        wary = failures.parked or (failures.halts_rollout and bool(herd.old))
        return not (wary and (self.tries[herd] or any(not unit.ready for unit in herd.kept)))

    def want(self, herd: Herd, reason: str, replaces: Unit | None = None) -> Want:
        assert herd.model
        return Want(herd, herd.model, self.options.of(herd.model), reason, replaces)

    def start(self, placement: Placement, after: Ids = ()) -> Ids:
        self.settled[placement.want.herd].append(placement)
        return self.script.start(placement, after)

    def stop(
        self, unit: Unit, reason: str, after: Ids = (), room_for: Placement | None = None, standby: bool = False
    ) -> Ids:
        """The caller unbooks it, when it is safe for later steps to count on the room."""
        herd = self.herds[unit.claim.model]
        if self.residents.pop(unit.claim, None) and unit.claim in self.settled[herd]:
            self.settled[herd].remove(unit.claim)
        return self.script.stop(unit, reason, after, room_for, standby)

    def release(self, units: list[Unit]) -> bool:
        """Lets later steps count on the room of these stopped replicas, and says whether there were any."""
        any_ = bool(units)
        while units:
            self.board.unbook(units.pop().claim)
        return any_

    def stranded(self, herd: Herd) -> dict[Host, list[Unit]]:
        """Its replicas that must leave their nodes, and that no step moves."""
        found: dict[Host, list[Unit]] = defaultdict(list)
        for unit in herd.unreplaced:
            for host in unit.hosts:
                if host.leaving and unit.claim in self.residents:
                    found[host].append(unit)
        return found

    def serving(self, herd: Herd) -> list[Unit]:
        """Its ready replicas that no step stops so far."""
        return [unit for unit in herd.kept + herd.old if unit.ready and unit.claim in self.residents]

    def fill(self, wants: list[Want], down_to: float) -> None:
        """Places the wants and writes their steps. What is left, or displaced below `down_to`, joins `unplaced`."""

        if wants:
            self.release(self.retired)

        def successor(victim: Unit, _: Want) -> Want | None:
            return self.successor(victim) if victim.claim.priority >= down_to else None

        layout = Packer(self.board, self.options, self.settled, self.residents).pack(wants, successor)
        self.unplaced += [want for want in layout.unplaced if not want.held]
        self.write(layout)
        self.unplaced += filter(
            None, (self.successor(unit) for unit in layout.displaced if unit.claim.priority < down_to)
        )

    def successor(self, victim: Unit) -> Want | None:
        herd = self.herds[victim.claim.model]
        needed = (victim not in herd.old or victim in herd.unreplaced) and victim.claim.priority > IDLE / 2
        return (
            self.want(herd, f"replaces {victim.id}, which is displaced", victim)
            if needed and self.may_try(herd)
            else None
        )

    def write(self, layout: Layout, after: Ids = ()) -> Ids:
        """A displaced replica waits for its replacement, unless that itself waits for a displacement.

        So every step waits only for steps written before it, and no two can wait for each other.
        """
        contested = {slot for unit in layout.displaced for slot in unit.claim.slots}
        placements = [placement for want, placement in layout.placed.items() if not want.held]
        placements.sort(key=lambda placement: (-placement.priority, placement.model, placement.spots[0][0].order))
        late = [placement for placement in placements if contested and not contested.isdisjoint(placement.slots)]
        started = {p.want: self.start(p, after) for p in placements if not contested or contested.isdisjoint(p.slots)}
        replacements = {want.replaces: steps for want, steps in started.items()}
        for unit, want in layout.displaced.items():
            herd = self.herds[unit.claim.model]
            assert herd.model
            gives_way = unit.claim.priority != herd.model.priority
            why = f"priority {want.model.priority} over {herd.model.priority}"
            if gives_way:
                why = "it is idle" if unit.claim.priority < IDLE / 2 else "it has had its turn"
            reason = f"displaced by {want.model.name} ({why})"
            coming = [
                other for other in herd.starting if other.claim in self.residents and other not in layout.displaced
            ]
            first = self.script.await_(coming) if unit in herd.old and unit not in herd.unreplaced else ()
            self.stop(unit, reason, after + first + replacements.get(unit, ()), room_for=layout.placed[want])
            if (
                unit.ready
                and not (first or gives_way or self.serving(herd))
                and not self.script.starts[unit.claim.model]
            ):
                self.script.warnings.append(
                    f"{unit.claim.model} will be down: {want.model.name} takes its last replica's place"
                )
        started |= {placement.want: self.start(placement, after) for placement in late}
        for want, steps in started.items():
            if want.replaces and want.replaces.leaving and want.replaces.claim in self.residents:
                self.stop(want.replaces, "once its replacement is ready", steps)
        return tuple(step for steps in started.values() for step in steps)
