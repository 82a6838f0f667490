"""The order in which a plan deals with models."""

from collections import Counter
from dataclasses import replace
from itertools import groupby
from math import inf

from llmgw.model.plan import Wait, Why
from llmgw.model.text import clock, count, some
from llmgw.planner.placement.explain import Explainer
from llmgw.planner.placement.search import PlacementRequest
from llmgw.planner.rollout.rolling import Rollouts, to_roll
from llmgw.planner.state.autoscaling import TURN
from llmgw.planner.state.classification import ReplicaSet
from llmgw.planner.state.plan_state import PlanState


def plan_models(plan_state: PlanState) -> None:
    """Each stage counts only on room that earlier stages free, so their steps cannot wait for each other."""
    replica_sets = plan_state.classifier.replica_sets
    for replica_set in replica_sets:
        for replica in replica_set.to_stop:
            plan_state.stop(replica, replica.why)
            plan_state.capacity.unbook(replica.allocation)
    served = sorted(
        (replica_set for replica_set in replica_sets if replica_set.model),
        key=lambda replica_set: -_priority(replica_set),
    )
    requests = [
        request
        for replica_set in served
        for request in _requests(plan_state, replica_set, _bring_back(plan_state, replica_set))
    ]
    lowest = min((request.model.priority for request in requests if not request.held), default=inf)
    requests = [request for request in requests if not request.held or request.model.priority > lowest]
    # A rollout comes after what is missing of its own priority, and before anything lower can take its spare GPU.
    rollouts = Rollouts(plan_state)
    for priority, rolling in groupby(
        (replica_set for replica_set in served if to_roll(plan_state, replica_set)), key=_priority
    ):
        plan_state.fill([request for request in requests if request.model.priority >= priority], down_to=priority)
        requests = [request for request in requests if request.model.priority < priority]
        for replica_set in list(rolling):
            if to_roll(plan_state, replica_set):
                rollouts.roll(replica_set)
    blocked = [request for request in plan_state.unplaced if _rolls(plan_state, request)]
    requests += [request for request in plan_state.unplaced if not _rolls(plan_state, request)]
    plan_state.unplaced = blocked
    plan_state.fill(requests, down_to=-inf)
    for replica_set in served:
        # Parts that wait for each other need a controller's order, and the one that started them may be gone.
        gated = (replica for replica in replica_set.starting if any(part.gated for _, part in replica.parts))
        plan_state.builder.await_([replica for replica in gated if replica.allocation in plan_state.running])
    _say_what_waits(plan_state, served)


def _priority(replica_set: ReplicaSet) -> int:
    assert replica_set.model
    return replica_set.model.priority


def _rolls(plan_state: PlanState, request: PlacementRequest) -> bool:
    return bool(request.replaces and not request.replaces.leaving and request.replaces.allocation in plan_state.running)


def _bring_back(plan_state: PlanState, replica_set: ReplicaSet) -> int:
    """Restarts what was stopped to make room for a version that then did not come up. Returns how many."""
    restored = 0
    for replica in replica_set.standby if replica_set.failures.unproven else ():
        fits = all(gpu.usable and gpu.fits(replica.allocation.limit_mib) for gpu in replica.allocation.gpus)
        complete = len(replica.allocation.gpus) == sum(len(part.gpus) for _, part in replica.parts)
        if (
            restored < replica_set.missing
            and fits
            and complete
            and all(h.closed in (None, "cordoned") for h in replica.hosts)
        ):
            plan_state.capacity.book(replica.allocation)
            plan_state.builder.restore(replica, f"brings back the old version: {_last_failure(replica_set)}")
            restored += 1
    return restored


def _requests(plan_state: PlanState, replica_set: ReplicaSet, restored: int) -> list[PlacementRequest]:
    missing = replica_set.missing - restored
    if missing <= 0 and not replica_set.old:
        return []
    reasons = [
        f"replaces {replica.id}: {some([h.name for h in replica.hosts if h.lost_at])} is lost"
        for replica in replica_set.lost
    ]
    reasons += [
        f"replaces {replica.id}: {replica.why}" for replica in replica_set.to_stop if replica not in replica_set.lost
    ]
    present = replica_set.wanted - missing
    usual = f"{count(replica_set.wanted, 'replica')} wanted, {present or 'none'} running"
    if replica_set.model and replica_set.scale_target and replica_set.wanted > replica_set.model.min_replicas:
        usual = f"requests ask for {count(replica_set.wanted, 'replica')}, {present or 'none'} running"
    if replica_set.failures.last:
        usual = f"tries again: {_last_failure(replica_set)}"
    elif replica_set.standby:
        usual = f"replaces {replica_set.standby[0].id}, which was stopped to make room"
    first = plan_state.request(replica_set, usual)
    requests = [
        PlacementRequest(replica_set, first.model, first.options, reason)
        for reason in (reasons + [usual] * missing)[:missing]
    ]
    requests += [
        replace(first, reason=f"replaces {u.id}: {u.why}", replaces=u) for u in replica_set.unreplaced if u.leaving
    ]
    allowed = []
    for request in requests:
        if plan_state.may_try(replica_set):
            plan_state.tries[replica_set] += 1
            allowed.append(request)
        elif not replica_set.failures.parked and not request.replaces:
            allowed.append(replace(request, held=True))
    return allowed


def _last_failure(replica_set: ReplicaSet) -> str:
    assert replica_set.failures.last
    host, replica = replica_set.failures.last
    return f"{replica.id} failed on {host.name} ({replica.message or 'no message'})"


def _turn(plan_state: PlanState, replica_set: ReplicaSet) -> Wait | None:
    """For a model that requests wait for, while a busy one on demand has a GPU that it could use."""
    assert replica_set.model
    if (
        not replica_set.scale_target
        or replica_set.kept
        or replica_set.old
        or replica_set.scale_target.starved_since == inf
    ):
        return None
    kinds = {kind for _, shape in plan_state.options.of(replica_set.model) for kind in shape.kinds}
    rivals = [
        replica
        for other in plan_state.classifier.replica_sets
        for replica in other.spare
        if _priority(other) <= replica_set.model.priority and any(gpu.kind in kinds for gpu in replica.allocation.gpus)
    ]
    times = ((replica.first.ready_at or plan_state.now) + TURN for replica in rivals)
    until = max(min(times, default=0), replica_set.scale_target.starved_since + TURN)
    if not rivals or until <= plan_state.now:
        return None
    names = some(sorted({replica.allocation.model for replica in rivals}))
    return Wait("model", replica_set.name, Why.TURN, f"it gets a GPU once {names} is idle, or has had its turn", until)


def _say_what_waits(plan_state: PlanState, replica_sets: list[ReplicaSet]) -> None:
    unplaced = Counter(request.replica_set for request in plan_state.unplaced)
    explainer = Explainer(plan_state.capacity) if unplaced else None
    waiting = plan_state.builder.waiting
    for replica_set in replica_sets:
        assert replica_set.model
        failures = replica_set.failures
        if explainer and replica_set in unplaced:
            limit_mib = (
                f"no room for {unplaced[replica_set]} of its {replica_set.wanted} replicas: each "
                if replica_set.wanted > 1
                else ""
            )
            reason = explainer.why(replica_set.model)
            reason = (
                f"{limit_mib}{reason}"
                if len(replica_set.model.profiles) == 1
                else f"{limit_mib.removesuffix('each ')}{reason}"
            )
            if any(replica.allocation in plan_state.running for replica in replica_set.unreplaced):
                reason += "; what runs now goes on serving"
            waiting.append(_turn(plan_state, replica_set) or Wait("model", replica_set.name, Why.NO_FIT, reason))
        if plan_state.now < failures.not_before and (
            replica_set.missing or replica_set.unreplaced or (failures.parked and replica_set.scale_target)
        ):
            reason = f"{_last_failure(replica_set)}; {count(failures.in_a_row, 'failure')} in a row"
            if failures.parked:
                reason += f". Tried again at {clock(failures.not_before)}, on a change, "
                reason += f"or by `llmgw retry {replica_set.name}`"
            code = Why.PARKED if failures.parked else Why.BACKOFF
            waiting.append(Wait("model", replica_set.name, code, reason, failures.not_before))
        if starting := [replica for replica in replica_set.starting if replica.allocation in plan_state.running]:
            doing = [
                f"{u.id} is starting on {u.hosts[0].name}{u.first.message and f' ({u.first.message})'}"
                for u in starting
            ]
            waiting.append(Wait("model", replica_set.name, Why.STARTING, some(doing, 2)))
