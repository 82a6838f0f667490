"""Replaces a model's old replicas: new before old where there is room, else one at a time.

A version that must soak gets one replica, and a later plan has the rest. Room that was booked for steps so far ahead
would be kept from other models for the whole soak.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from llmgw.model.plan import Wait, Why
from llmgw.model.snapshot import State
from llmgw.model.text import count
from llmgw.planner.builder import Ids
from llmgw.planner.placement.requests import PlacementRequest
from llmgw.planner.rollout.scheduler import Scheduler
from llmgw.planner.state.replicas import Replica, ReplicaSet, meets


class Rollouts:
    """Models roll in `max_rollouts` queues. A model's first steps wait for the last steps of the model before it."""

    def __init__(self, scheduler: Scheduler, replica_sets: Sequence[ReplicaSet], max_rollouts: int) -> None:
        self._scheduler, self._replica_sets, self._max_rollouts = scheduler, replica_sets, max_rollouts

    @cached_property
    def _under_way(self) -> set[ReplicaSet]:
        """Worked out at the first roll, when it is known which replacements this plan starts."""
        starts = self._scheduler.builder.starts
        return {each for each in self._replica_sets if _is_under_way(each, bool(starts.get(each.name)))}

    @cached_property
    def _queues(self) -> list[Ids]:
        """The last steps of each queue that no rollout under way takes up. The next model joins the first."""
        return [()] * (self._max_rollouts - len(self._under_way))

    def roll(self, replica_set: ReplicaSet) -> None:
        builder = self._scheduler.builder
        # A model that has failed lately joins no queue. Those behind it would depend on a step that is likely to fail.
        if replica_set in self._under_way or replica_set.failures.unproven:
            _Rollout(self._scheduler, replica_set, ()).run()
        elif not self._queues:
            reason = f"{count(len(self._under_way), 'model')} are rolling already (policy.max_rollouts)"
            builder.waiting.append(Wait("model", replica_set.name, Why.ROLLOUT, reason))
        else:
            before = len(builder.steps)
            _Rollout(self._scheduler, replica_set, self._queues[0]).run()
            if self._scheduler.soaks(replica_set):
                del self._queues[0]
                self._under_way.add(replica_set)
            elif written := builder.steps[before:]:
                awaited = {id for step in written for id in step.after}
                del self._queues[0]
                self._queues.append(tuple(step.id for step in written if step.id not in awaited))


def to_roll(scheduler: Scheduler, replica_set: ReplicaSet) -> list[Replica]:
    """The old replicas that a rollout replaces. Those that must leave their nodes are replaced like missing ones."""
    if scheduler.soaks(replica_set):
        return []
    return [replica for replica in replica_set.unreplaced if not replica.leaving and scheduler.runs(replica)]


def _is_under_way(replica_set: ReplicaSet, plan_starts_one: bool) -> bool:
    stopping = any(replica.first.state is State.DRAINING and bool(replica.outdated) for replica in replica_set.to_stop)
    starting = any(not replica.ready for replica in replica_set.kept) and bool(replica_set.old or replica_set.standby)
    resuming = plan_starts_one and bool(replica_set.standby or replica_set.soak)
    return (stopping or starting or resuming or bool(replica_set.soaking)) and not replica_set.failures.unproven


class _Rollout:
    """One model's rollout. With `no_downgrade`, a replacement gets no lower profile than the old replica could have."""

    def __init__(self, scheduler: Scheduler, replica_set: ReplicaSet, after: Ids) -> None:
        self._scheduler, self._replica_set, self._after = scheduler, replica_set, after
        self._left = to_roll(scheduler, replica_set)
        self._retired: list[Replica] = []
        self._layout = scheduler.new_layout()
        self._blocker = _blocker(replica_set)
        self._last_stop: Ids = ()
        self._awaited = 0  # how many of the model's starts the last stop waits for, directly or not

    def run(self) -> None:
        scheduler = self._scheduler
        while self._left and scheduler.may_try(self._replica_set) and not scheduler.soaks(self._replica_set):
            # A lower profile that happens to have room is no reason to leave a better profile for good.
            progress = (
                self._surge(no_downgrade=True)
                or scheduler.release(self._retired)
                or scheduler.release(scheduler.retired)
                or self._in_place(no_downgrade=True)
                or self._surge(no_downgrade=False)
                or self._in_place(no_downgrade=False)
                or self._by_preemption()
            )
            if not progress:
                self._give_up()
                break
        scheduler.retired += self._retired

    def _request(self, replica: Replica, no_downgrade: bool) -> PlacementRequest:
        request = self._scheduler.request(self._replica_set, f"replaces {replica.id}: {replica.why}", replica)
        # Missing replicas are placed before rollouts, so the model that gave way would take the room back for ever.
        request.takes_turn = False
        best = next((profile for profile, _ in request.options if meets(profile, replica.parts)), None)
        if no_downgrade and best:
            as_good = tuple(option for option in request.options if option.profile.priority >= best.priority)
            return replace(request, options=as_good)
        return request

    def _surge(self, no_downgrade: bool) -> bool:
        """Starts at once all the replacements that fit beside the old replicas."""
        scheduler, layout, model = self._scheduler, self._layout, self._replica_set.model
        assert model
        layout.begin_again()
        for replica in self._left:
            if not scheduler.may_try(self._replica_set) or (self._replica_set.soak and layout.placed):
                break
            if layout.place(self._request(replica, no_downgrade)):
                scheduler.tries[self._replica_set] += 1
            elif not model.spread:  # else another replica's own node may have room
                break
        for request, placement in layout.placed.items():
            assert request.replaces
            self._retire(request.replaces, scheduler.start(placement, self._after))
        return bool(layout.placed)

    def _retire(self, replica: Replica, replacement: Ids) -> None:
        if not self._replica_set.soak:
            self._scheduler.stop(replica, "once its replacement is ready", replacement)
            self._retired.append(replica)
        self._left.remove(replica)

    def _in_place(self, no_downgrade: bool, preempting: bool = False) -> bool:
        """Stops one old replica whose room its replacement needs, and then starts that replacement."""
        scheduler, layout = self._scheduler, self._layout
        if self._blocker:
            return False
        for replica in self._left:
            layout.begin_again()
            mark, request = scheduler.capacity.mark(), self._request(replica, no_downgrade)
            scheduler.capacity.unbook(replica.allocation)
            placed = layout.place(request) or (preempting and scheduler.preempt_for(layout, request))
            if placed and not set(replica.allocation.gpus).isdisjoint(layout.placed[request].gpus):
                self._stop_first(replica, request)
                self._write()
                return True
            layout.undo(mark)
        return False

    def _stop_first(self, replica: Replica, request: PlacementRequest) -> None:
        """The stop waits for the model's earlier starts, so that only one replica is down at a time."""
        scheduler, name = self._scheduler, self._replica_set.name
        starts = scheduler.builder.starts[name]
        after = (*self._after, *self._last_stop, *starts[self._awaited :])
        self._awaited = len(starts)
        if not starts and scheduler.serving(self._replica_set) == [replica]:
            warning = f"{name} will be down while it restarts: there is no room for a second replica"
            scheduler.builder.warnings.append(warning)
        placement = self._layout.placed[request]
        self._last_stop = scheduler.stop(replica, "to make room for its replacement", after, placement, standby=True)
        self._left.remove(replica)

    def _by_preemption(self) -> bool:
        """A lower model is preempted only for a version that fits in no other way."""
        if self._blocker:
            return False
        if self._in_place(no_downgrade=False, preempting=True):
            return True
        replica = self._left[0]
        self._layout.begin_again()
        if not self._scheduler.preempt_for(self._layout, self._request(replica, no_downgrade=False)):
            return False
        self._retire(replica, self._write())
        return True

    def _write(self) -> Ids:
        scheduler = self._scheduler
        scheduler.tries[self._replica_set] += 1
        scheduler.unplaced += filter(None, map(scheduler.successor, self._layout.preempted))
        return scheduler.write(self._layout, self._after)

    def _give_up(self) -> None:
        if self._blocker:
            self._scheduler.builder.waiting.append(self._blocker)
        else:
            self._scheduler.unplaced += [self._request(replica, no_downgrade=False) for replica in self._left]


def _blocker(replica_set: ReplicaSet) -> Wait | None:
    """Why no replica may be stopped ahead of its replacement."""
    if replica_set.failures.halts_rollout and replica_set.failures.last:
        host, replica = replica_set.failures.last
        reason = (
            f"the new version failed on {host.name} ({replica.message or 'no message'}), and trying again means "
            f"stopping a replica that serves; fix the config, or run `llmgw retry {replica_set.name}`"
        )
        return Wait("model", replica_set.name, Why.HALTED, reason)
    if replica_set.starting or replica_set.unreachable:
        reason = "the next replica is replaced once the others are all ready and reachable"
        return Wait("model", replica_set.name, Why.ROLLOUT, reason)
    return None
