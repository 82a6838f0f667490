"""Says what each model waits for: room, its turn, the end of a backoff, or a replica that is starting."""

from collections import Counter
from collections.abc import Container, Iterator, Sequence
from math import inf

from llmgw.model.plan import Wait, Why
from llmgw.model.text import clock, count, some
from llmgw.planner.placement.explain import Explainer
from llmgw.planner.placement.options import Options
from llmgw.planner.placement.requests import PlacementRequest
from llmgw.planner.state.autoscaling import TURN
from llmgw.planner.state.hosts import Host
from llmgw.planner.state.replicas import Replica, ReplicaSet


def model_waits(
    replica_sets: Sequence[ReplicaSet],
    unplaced: Sequence[PlacementRequest],
    stopped: Container[Replica],
    options: Options,
    hosts: Sequence[Host],
    now: float,
) -> Iterator[Wait]:
    short = Counter(request.replica_set for request in unplaced)
    explainer = Explainer(hosts)
    for replica_set in replica_sets:
        if replica_set in short:
            turn = _turn(replica_set, replica_sets, options, now)
            yield turn or _no_fit(replica_set, short[replica_set], explainer, stopped)
        failures = replica_set.failures
        if now < failures.not_before and (
            replica_set.missing or replica_set.unreplaced or (failures.parked and replica_set.scale_target)
        ):
            yield _backoff(replica_set)
        if starting := [replica for replica in replica_set.starting if replica not in stopped]:
            yield Wait("model", replica_set.name, Why.STARTING, some([_progress(each) for each in starting], 2))


def _no_fit(replica_set: ReplicaSet, short: int, explainer: Explainer, stopped: Container[Replica]) -> Wait:
    assert replica_set.model
    reason = explainer.why_model(replica_set.model)
    if replica_set.wanted > 1:
        subject = "each " if len(replica_set.model.profiles) == 1 else ""
        reason = f"no room for {short} of its {replica_set.wanted} replicas: {subject}{reason}"
    if any(replica not in stopped for replica in replica_set.unreplaced):
        reason += "; what runs now goes on serving"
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
