"""The admission rule: whether a node has room for a launch.

The planner, the agent and the simulation all use this one rule. If they judged differently, the planner would order
the same start again and again while the agent kept refusing it.
"""

from __future__ import annotations

IDLE_GPU_MIB = 1024  # a GPU counts as idle while other processes use no more than this, as a desktop session does


def is_idle(foreign_mib: int) -> bool:
    return foreign_mib <= IDLE_GPU_MIB


class Vram:
    """One GPU's VRAM and what is booked on it. A booking has a VRAM limit, or takes the whole GPU if that is None."""

    __slots__ = ("bookings", "free", "idle", "usable_mib")

    def __init__(self, memory_mib: int, foreign_mib: int, reserve_mib: int) -> None:
        self.usable_mib = self.free = memory_mib - foreign_mib - reserve_mib
        self.idle = foreign_mib <= IDLE_GPU_MIB and self.usable_mib > 0  # whether it can be taken whole once unbooked
        self.bookings = 0

    @property
    def whole(self) -> bool:
        return self.idle and not self.bookings

    def fits(self, limit_mib: int | None) -> bool:
        return self.free >= limit_mib if limit_mib else self.whole

    def cost(self, limit_mib: int | None) -> int:
        return limit_mib or max(self.usable_mib, 1)

    def book(self, limit_mib: int | None) -> None:
        self.free -= self.cost(limit_mib)
        self.bookings += 1

    def unbook(self, limit_mib: int | None) -> None:
        self.free += self.cost(limit_mib)
        self.bookings -= 1
