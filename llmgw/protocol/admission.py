"""The admission rule: whether a replica or a job fits in the free VRAM of its GPUs.

The agent calls `admit` before every start (agent/replicas.py), and refuses a launch that does not fit. The planner and
the simulation use the same rule. If they judged differently, the planner would ask for the same start again and again
while the agent kept refusing it.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import cast

from llmgw.protocol.errors import ErrorKind, Refusal
from llmgw.protocol.launch import AnyLaunch
from llmgw.protocol.report import GpuSurvey, GpuView

IDLE_GPU_MIB = 1024  # a GPU counts as idle while other processes use no more than this, as a desktop session does


def is_idle(foreign_mib: int) -> bool:
    return foreign_mib <= IDLE_GPU_MIB


class Vram:
    """One GPU's VRAM and what is booked on it. A booking has a VRAM limit, or takes the whole GPU if that is None."""

    __slots__ = ("bookings", "free", "idle", "usable_mib", "whole")

    def __init__(self, memory_mib: int, foreign_mib: int, reserve_mib: int) -> None:
        self.usable_mib = self.free = memory_mib - foreign_mib - reserve_mib
        self.idle = foreign_mib <= IDLE_GPU_MIB and self.usable_mib > 0  # whether one booking may take all of it
        self.bookings = 0
        self.whole = self.idle  # whether it can be taken whole now

    def fits(self, limit_mib: int | None) -> bool:
        return self.free >= limit_mib if limit_mib else self.whole

    def cost(self, limit_mib: int | None) -> int:
        return limit_mib or max(self.usable_mib, 1)

    def book(self, limit_mib: int | None) -> None:
        self.free -= self.cost(limit_mib)
        self.bookings += 1
        self.whole = False

    def unbook(self, limit_mib: int | None) -> None:
        self.free += self.cost(limit_mib)
        self.bookings -= 1
        self.whole = self.idle and not self.bookings


def admit(launch: AnyLaunch, running: Collection[AnyLaunch], read_gpus: Callable[[], GpuSurvey]) -> None:
    """Raises Refusal if the launch does not fit in VRAM, a GPU is faulty, or the node trains all the jobs it may.

    The GPUs are read only if the launch needs one.
    """
    run = launch["replica"].get("run")
    others = {other["replica"].get("run", run) for other in running} - {run}
    if run and len(others) >= cast(int, launch.get("max_jobs", 1)):
        raise Refusal("another job trains on this node", ErrorKind.MOVED)
    if not launch["cards"] or launch.get("prepare_only"):
        return
    survey = read_gpus()
    present = {gpu["uuid"]: gpu for gpu in survey["gpus"]}
    for uuid in launch["cards"]:
        gpu = present.get(uuid)
        if not gpu or gpu["error"]:
            why = (gpu and gpu["error"]) or survey["driver_error"] or "it is gone"
            raise Refusal(f"GPU {uuid} cannot be used: {why}")
        booked = [_limit(other) for other in running if uuid in other["cards"] and not other.get("prepare_only")]
        vram = Vram(gpu["memory_mib"], gpu["foreign_mib"], launch["reserve_mib"])
        for limit in booked:
            vram.book(limit)
        if not vram.fits(_limit(launch)):
            raise Refusal(f"GPU {gpu['index']} {_why_it_does_not_fit(gpu, vram, booked, _limit(launch))}")


def _limit(launch: AnyLaunch) -> int | None:
    return launch["replica"].get("share_mib")


def _why_it_does_not_fit(gpu: GpuView, vram: Vram, booked: Collection[int | None], limit: int | None) -> str:
    others = f"{gpu['foreign_mib']} MiB are used by {', '.join(gpu['foreign_processes']) or 'other processes'}"
    if booked and not (limit and all(booked)):
        return "is no longer free: a replica or a job is on it"
    if not limit:
        return f"is no longer free: {others}"
    return f"has {max(vram.free, 0)} MiB free now, and {limit} are needed" + (
        f"; {others}" if gpu["foreign_mib"] else ""
    )
