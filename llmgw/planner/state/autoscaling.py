"""How many replicas demand asks for, and which of them give way to another model."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, inf

from llmgw.model.desired import Model
from llmgw.model.gateway import HEARTBEAT, Demand

TURN = 60  # how long a busy model keeps a GPU that another waits for
IDLE = -(2.0**50)  # the priority of a replica that nobody uses, less than any model's
_TRUSTED_FOR = 3 * HEARTBEAT


@dataclass(frozen=True)
class ScaleTarget:
    """All gateways' demand for one model."""

    replicas: int
    busy: bool
    used_at: float
    starved_since: float  # infinity: no request waits for its first replica

    def wanted(self, model: Model, present: int) -> int:
        """One that is idle keeps what it has for `idle_after`, and gets nothing back that it has lost."""
        return min(
            max(self.replicas if self.busy else min(self.replicas, present), model.min_replicas), model.max_replicas
        )


def scale_target(model: Model, demands: Sequence[Demand], now: float) -> ScaleTarget | None:
    """None: its count is fixed. What a gateway said before it fell silent wears off."""
    if model.min_replicas == model.max_replicas:
        return None
    heard = [demand for demand in demands if now < demand.at + _TRUSTED_FOR]
    fading = (demand.peak for demand in demands if now < demand.at + _TRUSTED_FOR + model.idle_after)
    peak = max(sum(demand.peak for demand in heard), *fading, 0)
    return ScaleTarget(
        ceil(peak / model.requests_per_replica),
        any(demand.busy for demand in heard),
        max(demand.used_at or 0 for demand in demands),
        min((demand.starved_since or inf for demand in heard), default=inf),
    )
