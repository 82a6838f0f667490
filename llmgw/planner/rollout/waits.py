"""Says what each model waits for: room, its turn, a soak, the end of a backoff, or a replica that is starting."""

from collections import Counter
from collections.abc import Iterator, Sequence
from math import inf

from llmgw.model.plan import Wait, Why
from llmgw.model.text import clock, count, duration, some
from llmgw.planner.placement.explain import Explainer
from llmgw.planner.placement.options import Options
from llmgw.planner.rollout.scheduler import Scheduler
from llmgw.planner.state.autoscaling import TURN
from llmgw.planner.state.replicas import Replica, ReplicaSet


def model_waits(replica_sets: Sequence[ReplicaSet], scheduler: Scheduler) -> Iterator[Wait]:
    now, stopped = scheduler.now, scheduler.builder.stopped
    short = Counter(request.replica_set for request in scheduler.unplaced)
    explainer = Explainer(scheduler.capacity.hosts)
    for replica_set in replica_sets:
        if replica_set in short:
            turn = _turn(replica_set, replica_sets, scheduler.options, now)
            yield turn or _no_fit(replica_set, short[replica_set], explainer, scheduler)
        failures = replica_set.failures
        if replica_set.halted:
            yield _halted(replica_set)
        elif now < failures.not_before and (
            replica_set.missing or replica_set.unreplaced or (failures.parked and replica_set.scale_target)
        ):
            yield _backoff(replica_set)
        elif replica_set.soak and scheduler.soaks(replica_set):
            yield _soak(replica_set, now)
        if starting := [replica for replica in replica_set.starting if replica not in stopped]:
            yield Wait("model", replica_set.name, Why.STARTING, some([_progress(each) for each in starting], 2))


def _soak(replica_set: ReplicaSet, now: float) -> Wait:
    ready = [replica for replica in replica_set.soaking if replica.ready]
    first = min(ready, key=lambda replica: replica.first.ready_at or 0, default=None)
    then = (
        f"{count(len(replica_set.old), 'old replica')} will be replaced" if replica_set.old else "the rollout is done"
    )
    reason = f"{first.id if first else 'the first new replica'} takes traffic for {duration(replica_set.soak)}"
    until = (first.first.ready_at or 0) + replica_set.soak if first else 0
    return Wait(
        "model", replica_set.name, Why.SOAK, f"{reason} (rollout.soak), and then {then}", until if until > now else None
    )


def _halted(replica_set: ReplicaSet) -> Wait:
    reason = (
        f"the new version did not pass its soak: {replica_set.failures.summary}. The old version serves on; "
        f"fix the config, or run `llmgw retry {replica_set.name}`"
    )
    return Wait("model", replica_set.name, Why.HALTED, reason)


def _no_fit(replica_set: ReplicaSet, short: int, explainer: Explainer, scheduler: Scheduler) -> Wait:
    assert replica_set.model
    stopped = scheduler.builder.stopped
    reason = explainer.why_model(replica_set.model, scheduler.barred(replica_set))
    if replica_set.wanted > 1:
        subject = "each " if len(replica_set.model.profiles) == 1 else ""
        reason = f"no room for {short} of its {replica_set.wanted} replicas: {subject}{reason}"
    if staying := [replica for replica in replica_set.unreplaced if replica not in stopped]:
        reason += "; what runs now goes on serving"
        outdated = sum(bool(replica.outdated) for replica in staying)
        if outdated and (replica_set.kept or scheduler.builder.starts.get(replica_set.name)):
            reason += f", with the old version on {count(outdated, 'replica')}"
    return Wait("model", replica_set.name, Why.NO_FIT, reason)


def _turn(replica_set: ReplicaSet, replica_sets: Sequence[ReplicaSet], options: Options, now: float) -> Wait | None:
    """For a model with waiting requests and no replica, while a busy autoscaled model has a GPU that it could use."""
    model, target = replica_set.model, replica_set.scale_target
    if not model or not target or replica_set.kept or replica_set.old or target.starved_since == inf:
        return None
    kinds = {kind for option in options.of(model) for kind in option.shape.kinds}
    rivals = [
        replica
        for other in replica_sets
        for replica in other.above_min
        if other.priority <= model.priority and any(gpu.kind in kinds for gpu in replica.allocation.gpus)
    ]
    if not rivals:
        return None
    until = max(min(replica.first.ready_at or now for replica in rivals), target.starved_since) + TURN
    names = some(sorted({replica.allocation.owner for replica in rivals}))
    reason = f"it gets a GPU once {names} is idle, or has had its turn"
    return Wait("model", model.name, Why.TURN, reason, until) if until > now else None


def _backoff(replica_set: ReplicaSet) -> Wait:
    failures = replica_set.failures
    reason = f"{failures.summary}; {count(failures.in_a_row, 'failure')} in a row"
    if failures.parked:
        reason += f". Tried again at {clock(failures.not_before)}, on a change, or by `llmgw retry {replica_set.name}`"
    return Wait("model", replica_set.name, Why.PARKED if failures.parked else Why.BACKOFF, reason, failures.not_before)


def _progress(replica: Replica) -> str:
    message = replica.first.message
    return f"{replica.id} is starting on {replica.hosts[0].name}" + (f" ({message})" if message else "")
