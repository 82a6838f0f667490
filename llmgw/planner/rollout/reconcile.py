"""The stage that stops, starts and replaces replicas, and the order in which it does so."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from math import inf

from llmgw.model.text import count, some
from llmgw.planner.builder import PlanBuilder
from llmgw.planner.placement.requests import PlacementRequest
from llmgw.planner.rollout.rolling import Rollouts, to_roll
from llmgw.planner.rollout.scheduler import Scheduler
from llmgw.planner.rollout.waits import model_waits
from llmgw.planner.state.capacity import Capacity
from llmgw.planner.state.hosts import Closed, Host
from llmgw.planner.state.priority import LOWEST, normal
from llmgw.planner.state.replicas import Replica, ReplicaSet


def plan_models(
    replica_sets: Sequence[ReplicaSet], max_rollouts: int, now: float, capacity: Capacity, builder: PlanBuilder
) -> list[PlacementRequest]:
    """Returns the requests that fit nowhere.

    Each phase counts only on room that earlier phases free, so no two steps can wait for each other.
    """
    scheduler = Scheduler(replica_sets, now, capacity, builder)
    for replica_set in replica_sets:
        for replica in replica_set.to_stop:
            scheduler.stop(replica, replica.why)
            capacity.unbook(replica.allocation)
    in_catalog = [replica_set for replica_set in replica_sets if replica_set.model]
    in_catalog.sort(key=lambda replica_set: -replica_set.priority)
    requests = _all_requests(scheduler, in_catalog)
    # A rollout comes after the missing replicas of its own priority, and before a lower model can take its spare GPU.
    rollouts = Rollouts(scheduler, in_catalog, max_rollouts)
    outdated = (replica_set for replica_set in in_catalog if replica_set.old and to_roll(scheduler, replica_set))
    for level, group in groupby(outdated, key=lambda replica_set: replica_set.priority):
        scheduler.schedule([request for request in requests if request.model.priority >= level], down_to=normal(level))
        requests = [request for request in requests if request.model.priority < level]
        for replica_set in list(group):
            if to_roll(scheduler, replica_set):
                rollouts.roll(replica_set)
    # What found no room gets another try in the room that the rollouts have freed.
    requests += [request for request in scheduler.unplaced if not _is_rollout(scheduler, request)]
    scheduler.unplaced = [request for request in scheduler.unplaced if _is_rollout(scheduler, request)]
    scheduler.schedule(requests, down_to=LOWEST)
    for replica_set in in_catalog:
        # Parts that wait for each other need a controller's order, and the controller that started them may be gone.
        for replica in replica_set.starting:
            if scheduler.runs(replica) and any(part.gated for _, part in replica.parts):
                builder.await_ready([replica])
    builder.waiting += model_waits(in_catalog, scheduler)
    return scheduler.unplaced


def _is_rollout(scheduler: Scheduler, request: PlacementRequest) -> bool:
    return bool(request.replaces and not request.replaces.leaving and scheduler.runs(request.replaces))


def _all_requests(scheduler: Scheduler, replica_sets: Sequence[ReplicaSet]) -> list[PlacementRequest]:
    requests = []
    for replica_set in replica_sets:
        missing = replica_set.missing - _roll_back(scheduler, replica_set)
        if missing or replica_set.old:
            requests += _after_backoff(scheduler, replica_set, _requests(scheduler, replica_set, missing))
    lowest = min((request.model.priority for request in requests if not request.reserve_only), default=inf)
    return [request for request in requests if not request.reserve_only or request.model.priority > lowest]


def _roll_back(scheduler: Scheduler, replica_set: ReplicaSet) -> int:
    """Restarts the old version's standbys while the new version does not come up. Returns how many replicas."""
    restored = 0
    if replica_set.failures.unproven:
        for replica in replica_set.standby:
            if restored < replica_set.missing and _can_restore(replica, scheduler.barred(replica_set)):
                scheduler.restore(replica, f"brings back the old version: {replica_set.failures.summary}")
                restored += 1
    return restored


def _can_restore(replica: Replica, barred: frozenset[Host]) -> bool:
    gpus = replica.allocation.gpus
    return (
        barred.isdisjoint(replica.hosts)
        and len(gpus) == sum(len(part.gpus) for _, part in replica.parts)
        and all(gpu.usable and gpu.fits(replica.allocation.limit_mib) for gpu in gpus)
        and all(host.closed in (None, Closed.CORDONED) for host in replica.hosts)
    )


def _requests(scheduler: Scheduler, replica_set: ReplicaSet, missing: int) -> list[PlacementRequest]:
    """For the missing replicas, and for the old replicas that must leave their nodes."""
    model = replica_set.model
    assert model
    reasons = [
        f"replaces {replica.id}: {some([host.name for host in replica.hosts if host.lost_at])} is lost"
        for replica in replica_set.lost
    ]
    reasons += [f"replaces {each.id}: {each.why}" for each in replica_set.to_stop if each not in replica_set.lost]
    reasons += [_usual_reason(replica_set, missing)] * missing
    options = scheduler.options.of(model)
    return [PlacementRequest(replica_set, model, options, reason) for reason in reasons[:missing]] + [
        PlacementRequest(replica_set, model, options, f"replaces {replica.id}: {replica.why}", replica)
        for replica in replica_set.unreplaced
        if replica.leaving
    ]


def _usual_reason(replica_set: ReplicaSet, missing: int) -> str:
    assert replica_set.model
    if replica_set.failures.last:
        return f"tries again: {replica_set.failures.summary}"
    if replica_set.standby:
        return f"replaces {replica_set.standby[0].id}, which was stopped to make room"
    wanted, running = count(replica_set.wanted, "replica"), replica_set.wanted - missing or "none"
    if replica_set.scale_target and replica_set.wanted > replica_set.model.min_replicas:
        return f"requests ask for {wanted}, {running} running"
    return f"{wanted} wanted, {running} running"


def _after_backoff(
    scheduler: Scheduler, replica_set: ReplicaSet, requests: list[PlacementRequest]
) -> list[PlacementRequest]:
    """The requests that the model's failures allow now. The others only reserve their room, unless it is parked."""
    if not replica_set.failures.last:
        return requests
    allowed = []
    for request in requests:
        if scheduler.may_try(replica_set):
            scheduler.tries[replica_set] += 1
            allowed.append(request)
        elif not replica_set.failures.parked and not request.replaces:
            allowed.append(replace(request, reserve_only=True))
    return allowed
