"""The lease: which controller may change this node.

It lasts while its agent lives and its heartbeat is fresh, so it never needs breaking. The epoch only rises. Every
function here is called under the node's lock.
"""

from __future__ import annotations

import os
import time

from llmgw.agent import procs, records
from llmgw.agent.home import Home
from llmgw.agent.wire import Json, Refusal


def _now() -> float:
    """The same for every process of one boot, and deaf to changes of the clock."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


class Lease:
    def __init__(self, home: Home) -> None:
        self._path = home.records / "lease.json"

    def _read(self) -> tuple[Json, bool]:
        lease = records.read(self._path) or {"epoch": 0}
        return lease, bool(procs.recorded(lease, "agent")) and _now() < lease["expires"]

    def view(self) -> Json:
        lease, live = self._read()
        return {"epoch": lease["epoch"], "holder": lease["holder"] if live else None}

    def take(self, epoch: int, holder: Json, ttl: float, outrank: bool) -> None:
        """With `outrank`, a live lease of a lower epoch gives way: that is how a healed partition ends."""
        lease, live = self._read()
        same = lease.get("holder", {}).get("id") == holder["id"]
        if live and not same and not (outrank and (epoch, holder["id"]) > (lease["epoch"], lease["holder"]["id"])):
            raise Refusal(f"{lease['holder']['name']} holds the fleet", "held")
        if epoch < lease["epoch"]:
            raise Refusal(f"{lease['holder']['name']} has held the fleet since (epoch {lease['epoch']})", "fenced")
        record = {"epoch": epoch, "holder": holder, "ttl": ttl, "expires": _now() + ttl}
        records.write(self._path, {**record, "agent": procs.find(os.getpid())})

    def check(self) -> Json:
        lease, live = self._read()
        if not lease.get("agent") or lease["agent"][0] != os.getpid() or not live:
            now = f"{lease['holder']['name']} holds it" if live else "its heartbeat stopped for too long"
            raise Refusal(f"this controller does not hold the fleet: {now}", "fenced")
        return lease

    def renew(self) -> None:
        lease = self.check()
        records.write(self._path, {**lease, "expires": _now() + lease["ttl"]})

    def release(self) -> None:
        lease, _ = self._read()
        if lease.get("agent") and lease["agent"][0] == os.getpid():
            records.write(self._path, {**lease, "agent": None})
