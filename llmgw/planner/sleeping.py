"""Finds the models at zero replicas that could not start if they were asked for, and warns of them."""

from collections import Counter
from collections.abc import Sequence

from llmgw.model.desired import Model, Profile
from llmgw.planner.builder import PlanBuilder
from llmgw.planner.placement.explain import Explainer
from llmgw.planner.placement.feasibility import Nearness, judge, profile_requirements
from llmgw.planner.placement.options import Options
from llmgw.planner.placement.requests import PlacementRequest
from llmgw.planner.placement.search import Search
from llmgw.planner.start_warnings import why_too_small
from llmgw.planner.state.capacity import Capacity
from llmgw.planner.state.hosts import Allocation, Host
from llmgw.planner.state.replicas import Replica, ReplicaSet


def try_sleeping(replica_sets: Sequence[ReplicaSet], capacity: Capacity, builder: PlanBuilder) -> dict[str, str]:
    """Returns why, for each model that requests should wake and could not.

    It tries each model at zero in the room that it could take, and leaves the bookings as it found them.
    """
    sleeping = [each for each in replica_sets if each.model and not each.wanted]
    unwakeable: dict[str, str] = {}
    if not sleeping:
        return unwakeable
    search, mark = Search(capacity, Options(capacity)), capacity.mark()
    closed = [host for host in capacity.hosts if host.closed or any(gpu.withheld for gpu in host.gpus.values())]
    lasting = _free_what_passes(replica_sets, builder.stopped, capacity)
    for replica_set in sorted(sleeping, key=lambda each: each.priority):
        model = replica_set.model
        assert model
        while lasting and lasting[-1].priority.level < model.priority:
            capacity.unbook(lasting.pop())
        found = search.find(PlacementRequest(replica_set, model, search.options.of(model), ""), {}, frozenset())
        if not found and not any(_may_wait_for(closed, model, profile) for profile in model.profiles):
            why_not = _why(model, capacity.hosts)
            builder.warnings.append(f"{model.name} has no replica now, and none could start: {why_not}")
            if model.max_replicas:
                unwakeable[model.name] = why_not
        elif found and found.gpus and (why := why_too_small(found)):
            builder.warnings.append(f"{model.name} has no replica now, and one may not fit: {why}")
    capacity.undo(mark)
    return unwakeable


def _free_what_passes(
    replica_sets: Sequence[ReplicaSet], stopped: set[Replica], capacity: Capacity
) -> list[Allocation]:
    """Unbooks jobs, and replicas that stop or scale down by themselves. Returns the rest, the lowest priority last."""
    left = Counter({each.name: each.model.min_replicas for each in replica_sets if each.model})
    going, lasting = {replica.allocation for replica in stopped}, []
    for allocation in dict.fromkeys(allocation for gpu in capacity.gpus for allocation in gpu.allocations):
        if allocation not in going and left[allocation.owner] > 0:
            left[allocation.owner] -= 1
            lasting.append(allocation)
        else:
            capacity.unbook(allocation)
    return sorted(lasting, key=lambda allocation: -allocation.priority.level)


def _may_wait_for(closed: Sequence[Host], model: Model, profile: Profile) -> bool:
    """Whether a node that is unreachable, cordoned or lent might run it later."""
    requirements = profile_requirements(profile, tuple(sorted(model.node_selector.items())))
    return not profile.fatal_conflict and any(
        judge(requirements, host).nearness is Nearness.CLOSED or not (host.seen.reachable or host.gpus)
        for host in closed
    )


def _why(model: Model, hosts: Sequence[Host]) -> str:
    why = Explainer(hosts).why_model(model)
    return f"it {why}" if len(model.profiles) == 1 else why
