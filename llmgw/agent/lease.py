"""The lease: which controller may change this node.

A lease lasts only while the agent that took it lives and its heartbeat is fresh, so nobody ever has to break one. The
epoch only rises. Every function here is called under the node's lock.
"""

from __future__ import annotations

import os
import time
from typing import TypedDict, cast

from llmgw.agent import procs, records
from llmgw.agent.home import Home
from llmgw.protocol.errors import ErrorKind, Refusal
from llmgw.protocol.report import Holder, LeaseView


def _now() -> float:
    """The same for every process of one boot, and not affected when the wall clock is set."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


class LeaseRecord(TypedDict, total=False):
    """lease.json. On a node that was never leased, it has only the epoch."""

    epoch: int
    holder: Holder
    ttl: float
    expires: float  # by the boot clock
    agent: object  # the process through which it is held; None once it was released


class Lease:
    def __init__(self, home: Home) -> None:
        self._path = home.records / "lease.json"

    def _load(self) -> LeaseRecord:
        return cast(LeaseRecord, records.read(self._path) or {"epoch": 0})

    def _save(self, lease: LeaseRecord) -> None:
        records.overwrite(self._path, lease)

    def _agent(self) -> object:
        return list(procs.find(os.getpid()) or ())

    def _live(self, lease: LeaseRecord) -> bool:
        return bool(procs.recorded(lease, "agent")) and _now() < lease["expires"]

    def view(self) -> LeaseView:
        lease = self._load()
        return {"epoch": lease["epoch"], "holder": lease["holder"] if self._live(lease) else None}

    def take(self, epoch: int, holder: Holder, ttl: float, outrank: bool) -> None:
        """With `outrank`, a live lease of a lower epoch gives way: that is how a healed partition ends."""
        lease = self._load()
        rival = self._live(lease) and lease["holder"]["id"] != holder["id"]
        if rival and not (outrank and (epoch, holder["id"]) > (lease["epoch"], lease["holder"]["id"])):
            raise Refusal(f"{lease['holder']['name']} holds the fleet", ErrorKind.HELD)
        if epoch < lease["epoch"]:
            raise Refusal(
                f"{lease['holder']['name']} has held the fleet since (epoch {lease['epoch']})", ErrorKind.FENCED
            )
        self._save({"epoch": epoch, "holder": holder, "ttl": ttl, "expires": _now() + ttl, "agent": self._agent()})

    def check(self) -> LeaseRecord:
        lease = self._load()
        if lease.get("agent") != self._agent() or not self._live(lease):
            now = f"{lease['holder']['name']} holds it" if self._live(lease) else "its heartbeat stopped for too long"
            raise Refusal(f"this controller does not hold the fleet: {now}", ErrorKind.FENCED)
        return lease

    def renew(self) -> None:
        lease = self.check()
        self._save({**lease, "expires": _now() + lease["ttl"]})

    def release(self) -> None:
        lease = self._load()
        if lease.get("agent") == self._agent():
            self._save({**lease, "agent": None})
