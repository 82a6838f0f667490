"""Replaces a model's old replicas: new before old where there is room, else one at a time."""

from dataclasses import replace
from functools import cached_property

from llmgw.model.plan import Wait, Why
from llmgw.model.snapshot import State
from llmgw.model.text import count
from llmgw.planner.builder import Ids
from llmgw.planner.placement.layout import Layout
from llmgw.planner.placement.preemption import Preempter
from llmgw.planner.placement.search import PlacementRequest
from llmgw.planner.state.classification import Replica, ReplicaSet, meets
from llmgw.planner.state.plan_state import PlanState


class Rollouts:
    """Models roll in `max_rollouts` lanes: the first steps of each wait for the last of the one before it."""

    def __init__(self, plan_state: PlanState) -> None:
        self._plan_state = plan_state
        self._queues: list[Ids] = []

    @cached_property
    def _under_way(self) -> set[ReplicaSet]:
        """Worked out at the first roll, when it is known which replacements this plan starts. They take their lanes."""
        plan_state = self._plan_state
        replica_sets = {
            replica_set
            for replica_set in plan_state.classifier.replica_sets
            if _under_way(replica_set, bool(plan_state.builder.starts.get(replica_set.name)))
        }
        self._queues = [()] * max(0, plan_state.desired.policy.max_rollouts - len(replica_sets))
        return replica_sets

    def roll(self, replica_set: ReplicaSet) -> None:
        plan_state = self._plan_state
        # One that has failed lately takes no lane, or those behind it would hang on a step that is likely to fail.
        queued = replica_set not in self._under_way and not replica_set.failures.unproven
        if queued and not self._queues:
            reason = f"{count(len(self._under_way), 'model')} are rolling already (policy.max_rollouts)"
            plan_state.builder.waiting.append(Wait("model", replica_set.name, Why.ROLLOUT, reason))
            return
        first = len(plan_state.builder.steps) + 1
        _Rollout(plan_state, replica_set, self._queues[0] if queued else ()).run()
        written = plan_state.builder.steps[first - 1 :]
        if queued and written:
            awaited = {id for step in written for id in step.after}
            self._queues = [*self._queues[1:], tuple(step.id for step in written if step.id not in awaited)]


def to_roll(plan_state: PlanState, replica_set: ReplicaSet) -> list[Replica]:
    return [
        replica
        for replica in replica_set.unreplaced
        if not replica.leaving and replica.allocation in plan_state.running
    ]


def _under_way(replica_set: ReplicaSet, starts: bool) -> bool:
    stopping = any(replica.first.state is State.DRAINING and not replica.profile for replica in replica_set.to_stop)
    starting = any(not replica.ready for replica in replica_set.kept) and bool(replica_set.old or replica_set.standby)
    return (
        bool(replica_set.model)
        and (stopping or starting or (starts and bool(replica_set.standby)))
        and not replica_set.failures.unproven
    )


class _Rollout:
    def __init__(self, plan_state: PlanState, replica_set: ReplicaSet, after: Ids) -> None:
        self._plan_state, self._replica_set, self._after = plan_state, replica_set, after
        self._left = to_roll(plan_state, replica_set)
        self._retired: list[Replica] = []
        self._layout = plan_state.layout()
        self._last_stop: Ids = ()
        self._awaited = 0  # how many of the model's starts the last stop waits for, directly or not

    def run(self) -> None:
        plan_state, replica_set = self._plan_state, self._replica_set
        while self._left and plan_state.may_try(replica_set):
            # A lower profile that happens to be free is no reason to leave a better one for good.
            if self._beside(True) or plan_state.release(self._retired) or plan_state.release(plan_state.retired):
                continue
            if not (self._in_place(True) or self._beside(False) or self._in_place(False) or self._preempting()):
                self._explain()
                break
        plan_state.retired += self._retired

    def _next_layout(self) -> Layout:
        """The same one, emptied: it has counted the model's replicas on each node."""
        for part in self._layout.placed, self._layout.preempted, self._layout.pinned:
            part.clear()
        return self._layout

    def _request(self, replica: Replica, keep_rank: bool) -> PlacementRequest:
        request = self._plan_state.request(self._replica_set, f"replaces {replica.id}: {replica.why}", replica)
        rank = next((profile.priority for profile, _ in request.options if meets(profile, replica.parts)), None)
        if keep_rank and rank is not None:
            return replace(request, options=tuple(option for option in request.options if option[0].priority >= rank))
        return request

    def _beside(self, keep_rank: bool) -> bool:
        """Starts all that fit at once."""
        plan_state, layout = self._plan_state, self._next_layout()
        for replica in self._left:
            if not plan_state.may_try(self._replica_set) or not layout.place(self._request(replica, keep_rank)):
                break
            plan_state.tries[self._replica_set] += 1
        for request, placement in layout.placed.items():
            assert request.replaces
            self._retire(request.replaces, plan_state.start(placement, self._after))
        return bool(layout.placed)

    def _retire(self, replica: Replica, replacement: Ids) -> None:
        self._plan_state.stop(replica, "once its replacement is ready", replacement)
        self._retired.append(replica)
        self._left.remove(replica)

    def _in_place(self, keep_rank: bool, preempting: bool = False) -> bool:
        plan_state, replica_set = self._plan_state, self._replica_set
        if self._blocker:
            return False
        for replica in self._left:
            layout, mark, request = self._next_layout(), plan_state.capacity.mark(), self._request(replica, keep_rank)
            plan_state.capacity.unbook(replica.allocation)
            placed = layout.place(request) or (preempting and Preempter(layout, plan_state.running).make_room(request))
            if placed and not set(replica.allocation.gpus).isdisjoint(layout.placed[request].gpus):
                starts = plan_state.builder.starts[replica_set.name]
                after, self._awaited = (*self._after, *self._last_stop, *starts[self._awaited :]), len(starts)
                if not starts and plan_state.serving(replica_set) == [replica]:
                    plan_state.builder.warnings.append(
                        f"{replica_set.name} will be down while it restarts: there is no room for a second replica"
                    )
                self._last_stop = plan_state.stop(
                    replica, "to make room for its replacement", after, layout.placed[request], standby=True
                )
                self._left.remove(replica)
                self._write(layout)
                return True
            layout.undo(mark)
        return False

    def _preempting(self) -> bool:
        """A lower model gives way only to a version that fits in no other way."""
        plan_state, replica = self._plan_state, self._left[0]
        if self._replica_set.failures.halts_rollout or self._blocker:
            return False
        if self._in_place(keep_rank=False, preempting=True):
            return True
        layout = self._next_layout()
        if not Preempter(layout, plan_state.running).make_room(self._request(replica, keep_rank=False)):
            return False
        self._retire(replica, self._write(layout))
        return True

    def _write(self, layout: Layout) -> Ids:
        plan_state = self._plan_state
        plan_state.tries[self._replica_set] += 1
        plan_state.unplaced += filter(None, map(plan_state.successor, layout.preempted))
        return plan_state.write(layout, self._after)

    @cached_property
    def _blocker(self) -> Wait | None:
        """Why no replica may be stopped ahead of its replacement."""
        replica_set = self._replica_set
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

    def _explain(self) -> None:
        blocker = self._blocker
        if blocker:
            self._plan_state.builder.waiting.append(blocker)
        else:
            self._plan_state.unplaced += [self._request(replica, keep_rank=False) for replica in self._left]
