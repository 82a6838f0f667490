"""Replaces a model's old replicas: new before old where there is room, else one at a time."""

from dataclasses import replace
from functools import cached_property

from llmgw.model.plan import Wait, Why
from llmgw.model.snapshot import State
from llmgw.model.words import count
from llmgw.planner.census import Herd, Unit, meets
from llmgw.planner.displace import Displacer
from llmgw.planner.draft import Draft
from llmgw.planner.layout import Layout
from llmgw.planner.script import Ids
from llmgw.planner.search import Want


class Rollouts:
    """Models roll in `max_rollouts` lanes: the first steps of each wait for the last of the one before it."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._lanes: list[Ids] = []

    @cached_property
    def _under_way(self) -> set[Herd]:
        """Worked out at the first roll, when it is known which replacements this plan starts. They take their lanes."""
        draft = self._draft
        herds = {herd for herd in draft.census.herds if _under_way(herd, bool(draft.script.starts.get(herd.name)))}
        self._lanes = [()] * max(0, draft.desired.policy.max_rollouts - len(herds))
        return herds

    def roll(self, herd: Herd) -> None:
        draft = self._draft
        # One that has failed lately takes no lane, or those behind it would hang on a step that is likely to fail.
        in_lane = herd not in self._under_way and not herd.failures.unproven
        if in_lane and not self._lanes:
            reason = f"{count(len(self._under_way), 'model')} are rolling already (policy.max_rollouts)"
            draft.script.waiting.append(Wait("model", herd.name, Why.ROLLOUT, reason))
            return
        first = len(draft.script.steps) + 1
        _Rollout(draft, herd, self._lanes[0] if in_lane else ()).run()
        written = draft.script.steps[first - 1 :]
        if in_lane and written:
            awaited = {id for step in written for id in step.after}
            self._lanes = [*self._lanes[1:], tuple(step.id for step in written if step.id not in awaited)]


def to_roll(draft: Draft, herd: Herd) -> list[Unit]:
    return [unit for unit in herd.unreplaced if not unit.leaving and unit.claim in draft.residents]


def _under_way(herd: Herd, starts: bool) -> bool:
    stopping = any(unit.first.state is State.DRAINING and not unit.profile for unit in herd.doomed)
    starting = any(not unit.ready for unit in herd.kept) and bool(herd.old or herd.standby)
    return bool(herd.model) and (stopping or starting or (starts and bool(herd.standby))) and not herd.failures.unproven


class _Rollout:
    def __init__(self, draft: Draft, herd: Herd, after: Ids) -> None:
        self._draft, self._herd, self._after = draft, herd, after
        self._left = to_roll(draft, herd)
        self._retired: list[Unit] = []
        self._layout = draft.layout()
        self._last_stop: Ids = ()
        self._awaited = 0  # how many of the model's starts the last stop waits for, directly or not

    def run(self) -> None:
        draft, herd = self._draft, self._herd
        while self._left and draft.may_try(herd):
            # A lower profile that happens to be free is no reason to leave a better one for good.
            if self._beside(True) or draft.release(self._retired) or draft.release(draft.retired):
                continue
            if not (self._in_place(True) or self._beside(False) or self._in_place(False) or self._displacing()):
                self._explain()
                break
        draft.retired += self._retired

    def _next_layout(self) -> Layout:
        """The same one, emptied: it has counted the model's replicas on each node."""
        for part in self._layout.placed, self._layout.displaced, self._layout.pinned:
            part.clear()
        return self._layout

    def _want(self, unit: Unit, keep_rank: bool) -> Want:
        want = self._draft.want(self._herd, f"replaces {unit.id}: {unit.why}", unit)
        rank = next((profile.priority for profile, _ in want.options if meets(profile, unit.parts)), None)
        if keep_rank and rank is not None:
            return replace(want, options=tuple(option for option in want.options if option[0].priority >= rank))
        return want

    def _beside(self, keep_rank: bool) -> bool:
        """Starts all that fit at once."""
        draft, layout = self._draft, self._next_layout()
        for unit in self._left:
            if not draft.may_try(self._herd) or not layout.place(self._want(unit, keep_rank)):
                break
            draft.tries[self._herd] += 1
        for want, placement in layout.placed.items():
            assert want.replaces
            self._retire(want.replaces, draft.start(placement, self._after))
        return bool(layout.placed)

    def _retire(self, unit: Unit, replacement: Ids) -> None:
        self._draft.stop(unit, "once its replacement is ready", replacement)
        self._retired.append(unit)
        self._left.remove(unit)

    def _in_place(self, keep_rank: bool, displacing: bool = False) -> bool:
        draft, herd = self._draft, self._herd
        if self._hindrance:
            return False
        for unit in self._left:
            layout, mark, want = self._next_layout(), draft.board.mark(), self._want(unit, keep_rank)
            draft.board.unbook(unit.claim)
            placed = layout.place(want) or (displacing and Displacer(layout, draft.residents).make_room(want))
            if placed and not set(unit.claim.slots).isdisjoint(layout.placed[want].slots):
                starts = draft.script.starts[herd.name]
                after, self._awaited = (*self._after, *self._last_stop, *starts[self._awaited :]), len(starts)
                if not starts and draft.serving(herd) == [unit]:
                    draft.script.warnings.append(
                        f"{herd.name} will be down while it restarts: there is no room for a second replica"
                    )
                self._last_stop = draft.stop(
                    unit, "to make room for its replacement", after, layout.placed[want], standby=True
                )
                self._left.remove(unit)
                self._write(layout)
                return True
            layout.undo(mark)
        return False

    def _displacing(self) -> bool:
        """A lower model gives way only to a version that fits in no other way."""
        draft, unit = self._draft, self._left[0]
        if self._herd.failures.halts_rollout or self._hindrance:
            return False
        if self._in_place(keep_rank=False, displacing=True):
            return True
        layout = self._next_layout()
        if not Displacer(layout, draft.residents).make_room(self._want(unit, keep_rank=False)):
            return False
        self._retire(unit, self._write(layout))
        return True

    def _write(self, layout: Layout) -> Ids:
        draft = self._draft
        draft.tries[self._herd] += 1
        draft.unplaced += filter(None, map(draft.successor, layout.displaced))
        return draft.write(layout, self._after)

    @cached_property
    def _hindrance(self) -> Wait | None:
        """Why no replica may be stopped ahead of its replacement."""
        herd = self._herd
        if herd.failures.halts_rollout and herd.failures.last:
            host, replica = herd.failures.last
            reason = (
                f"the new version failed on {host.name} ({replica.message or 'no message'}), and trying again means "
                f"stopping a replica that serves; mend the config, or run `llmgw retry {herd.name}`"
            )
            return Wait("model", herd.name, Why.HALTED, reason)
        if herd.starting or herd.silent:
            reason = "the next replica is replaced once the others are all ready and reachable"
            return Wait("model", herd.name, Why.ROLLOUT, reason)
        return None

    def _explain(self) -> None:
        hindrance = self._hindrance
        if hindrance:
            self._draft.script.waiting.append(hindrance)
        else:
            self._draft.unplaced += [self._want(unit, keep_rank=False) for unit in self._left]
