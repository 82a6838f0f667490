"""Which replica may preempt which."""

from functools import cache
from math import inf
from typing import NamedTuple


class Priority(NamedTuple):
    """Compared field by field. A replica may preempt any replica whose priority is lower.

    From the top: each model priority, with the replicas whose turn is over just below the others of that priority.
    Below all of those come the idle replicas, the least recently used lowest.
    """

    active: bool  # False: an autoscaled replica that no request uses
    level: int = 0  # the model's `priority`
    holds_turn: bool = True  # False: an autoscaled replica that has had its turn, while another model waits
    used_at: float = 0  # of an idle replica


LOWEST = Priority(active=False, used_at=-inf)


@cache
def normal(level: int) -> Priority:
    return Priority(active=True, level=level)


@cache
def turn_over(level: int) -> Priority:
    return Priority(active=True, level=level, holds_turn=False)


def idle(used_at: float) -> Priority:
    return Priority(active=False, used_at=used_at)
