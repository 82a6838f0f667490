"""How many replicas of an autoscaled model the gateways' demand asks for."""

from collections.abc import Sequence
from math import ceil, inf
from typing import NamedTuple

from llmgw.model.desired import Model
from llmgw.model.gateway import HEARTBEAT, Demand

TURN = 60  # how long a busy model keeps a GPU that another model waits for
_TRUSTED_FOR = 3 * HEARTBEAT


class ScaleTarget(NamedTuple):
    """All gateways' demand for one model."""

    replicas: int
    busy: bool
    used_at: float
    starved_since: float  # infinity: no request waits for its first replica

    def wanted(self, present: int) -> int:
        """An idle model keeps the replicas that it has for `idle_after`, but does not get back any that it lost."""
        return self.replicas if self.busy else min(self.replicas, present)


def scale_target(model: Model, demands: Sequence[Demand], now: float) -> ScaleTarget | None:
    """None: the model's count is fixed. The peak of a gateway that stopped reporting counts for `idle_after` more."""
    if model.min_replicas == model.max_replicas:
        return None
    fresh = [demand for demand in demands if now < demand.at + _TRUSTED_FOR]
    fading = (demand.peak for demand in demands if now < demand.at + _TRUSTED_FOR + model.idle_after)
    peak = max(sum(demand.peak for demand in fresh), *fading, 0)
    return ScaleTarget(
        ceil(peak / model.requests_per_replica),
        any(demand.busy for demand in fresh),
        max(demand.used_at or 0 for demand in demands),
        min((demand.starved_since or inf for demand in fresh), default=inf),
    )
