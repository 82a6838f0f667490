"""The lease: which controller may change this node.

A lease lasts only while the agent that took it lives and its heartbeat is fresh, so nobody ever has to break one. The
epoch only rises. Every function here is called under the node's lock.
"""

from __future__ import annotations

import os

from llmgw.agent import procs, records
from llmgw.agent.clock import since_boot
from llmgw.agent.formats import LeaseRecord
from llmgw.agent.home import Home
from llmgw.protocol.errors import ErrorKind, Refusal
from llmgw.protocol.report import Holder, LeaseView

_NEVER_TAKEN: LeaseRecord = {"epoch": 0, "holder": {"id": "", "name": ""}, "ttl": 0, "expires": 0, "agent": None}


class Lease:
    def __init__(self, home: Home) -> None:
        self._path = home.records / "lease.json"

    def _load(self) -> LeaseRecord:
        return records.read(self._path, LeaseRecord) or _NEVER_TAKEN

    def _save(self, lease: LeaseRecord) -> None:
        records.overwrite(self._path, lease)

    def _agent(self) -> procs.Process | None:
        return procs.find(os.getpid())

    def _is_own(self, lease: LeaseRecord) -> bool:
        return procs.recorded(lease, "agent") == self._agent()

    def _live(self, lease: LeaseRecord) -> bool:
        return bool(procs.recorded(lease, "agent")) and since_boot() < lease["expires"]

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
        self._save(
            {"epoch": epoch, "holder": holder, "ttl": ttl, "expires": since_boot() + ttl, "agent": self._agent()}
        )

    def check(self) -> LeaseRecord:
        lease = self._load()
        if not self._is_own(lease) or not self._live(lease):
            now = f"{lease['holder']['name']} holds it" if self._live(lease) else "its heartbeat stopped for too long"
            raise Refusal(f"this controller does not hold the fleet: {now}", ErrorKind.FENCED)
        return lease

    def renew(self, reach: int | None) -> bool:
        """Says whether the holder's reach has changed."""
        lease = self.check()
        self._save({**lease, "holder": {**lease["holder"], "reach": reach}, "expires": since_boot() + lease["ttl"]})
        return reach != lease["holder"].get("reach")

    def release(self) -> None:
        lease = self._load()
        if self._is_own(lease):
            self._save({**lease, "agent": None})
