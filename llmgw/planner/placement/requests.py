"""A replica that should be started, and the place that was found for it."""

from dataclasses import dataclass

from llmgw.model.desired import Model, Profile
from llmgw.planner.placement.options import Option, Shape
from llmgw.planner.state import priority
from llmgw.planner.state.hosts import Allocation, Spot
from llmgw.planner.state.replicas import Replica, ReplicaSet


@dataclass(eq=False, slots=True)
class PlacementRequest:
    replica_set: ReplicaSet
    model: Model
    options: tuple[Option, ...]
    reason: str
    replaces: Replica | None = None
    reserve_only: bool = False  # its model is backing off: nothing starts, but lower models cannot take the room
    takes_turn: bool = True  # from a model of its own priority that has had its turn

    @property
    def preempts_below(self) -> priority.Priority:
        level = self.model.priority
        takes_turn = self.takes_turn and self.replica_set.may_take_turn
        return priority.normal(level) if takes_turn else priority.turn_over(level)


@dataclass(eq=False, slots=True)
class Placement(Allocation):
    request: PlacementRequest
    profile: Profile
    shape: Shape


def placement(request: PlacementRequest, option: Option, spots: tuple[Spot, ...]) -> Placement:
    model, (profile, shape) = request.model, option
    return Placement(model.name, priority.normal(model.priority), shape.limit_mib, spots, request, profile, shape)
