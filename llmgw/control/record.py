"""The fleet record: what must outlive any one node, copied to a few keepers.

| key              | value                                         | the entry that wins                     |
|------------------|-----------------------------------------------|-----------------------------------------|
| `node/<name>`    | what was last seen of the node                | the later sighting                      |
| `silence/<name>` | when it was first missed, after that sighting | the later sighting, then the first miss |
| `applied`        | the commit last applied, and by whom          | the higher epoch, then the later        |
| `retry/<model>`  | when an operator asked for another try        | the later                               |

Keys that this release does not know are kept and passed on.
"""

import hashlib
import time
from collections.abc import Iterator
from typing import Any

from llmgw.agent.fleetrecord import newer
from llmgw.agent.wire import Json
from llmgw.control.fleet import Fleet, answers
from llmgw.control.member import Member
from llmgw.model.codec import decode, encode
from llmgw.model.errors import LlmgwError
from llmgw.model.snapshot import Applied, FleetRecord

KEPT_FOR = 30 * 86400.0  # how long an entry that nobody renews is kept


class Record:
    def __init__(self, fleet: Fleet) -> None:
        self.entries: Json = {}
        self._fleet = fleet
        self._copies: dict[Member, tuple[str | None, Json]] = {}  # what each node is known to have, with its stamp

    def get(self, key: str) -> Any:
        return self.entries.get(key, {}).get("value")

    def under(self, prefix: str) -> Iterator[tuple[str, Any]]:
        found = ((key, entry["value"]) for key, entry in sorted(self.entries.items()) if key.startswith(f"{prefix}/"))
        return ((key.partition("/")[2], value) for key, value in found if value is not None)

    def put(self, key: str, value: Any, rank: list[float] | None = None, *, lasting: bool = False) -> None:
        """With no rank, it outranks the entry that it replaces, even if that came from a clock that is ahead."""
        now = round(time.time(), 3)
        rank = rank or [max(now, self.entries.get(key, {"rank": [0]})["rank"][0] + 0.001)]
        entry = {"rank": rank, "value": value} | ({} if lasting else {"expires": now + KEPT_FOR})
        self.entries |= newer({key: entry}, self.entries)

    def note_applied(self, applied: Applied, epoch: int) -> None:
        epoch = max(epoch, self.entries.get("applied", {"rank": [0]})["rank"][0])
        self.put("applied", encode(applied), [epoch, applied.at], lasting=True)

    def view(self) -> FleetRecord:
        applied = self.get("applied")
        return FleetRecord(applied and decode(Applied, applied), dict(self.under("retry")))

    def read(self) -> None:
        """From every node that has a copy, keeper or not: the keepers change with the list of nodes."""
        reachable = self._fleet.reachable()
        for member in reachable:
            if not member.report["record"]:
                self._copies.pop(member, None)
        changed = [m for m in reachable if m.report["record"] != self._copies.get(m, (None,))[0]]
        for member, copy in self._fleet.ask(changed, "read_record"):
            if isinstance(copy, Exception):
                raise LlmgwError(f"{member.name}: {copy}")
            self._copies[member] = copy["stamp"], copy["entries"]
            self.entries |= newer(copy["entries"], self.entries)
        now = time.time()
        self.entries = {key: entry for key, entry in self.entries.items() if entry.get("expires", now) >= now}

    def write(self) -> int:
        """Returns how many nodes have all of it now. Another node stands in for a keeper that is unreachable."""
        ranked = sorted(self._fleet.members.values(), key=lambda member: hashlib.sha256(member.name.encode()).digest())
        number = self._fleet.desired.policy.keepers
        keepers = [member for member in ranked if member.reachable][:number]
        news = {member: newer(self.entries, self._copies.get(member, (None, {}))[1]) for member in keepers}
        stored = {member for member in keepers if not news[member]}
        calls = [
            (m, m.link.submit("merge_record", entries=news[m], now=time.time())) for m in keepers if news[m] and m.link
        ]
        for member, stamps in answers(calls):
            if not isinstance(stamps, Exception):
                stored.add(member)
                in_step = stamps[0] == self._copies.get(member, (None,))[0]
                self._copies[member] = stamps[1] if in_step else "", dict(self.entries)
                member.report = {**member.report, "record": stamps[1]}
        if stored == set(ranked[:number]):
            for member in [member for member in self._copies if member not in stored and member.reachable]:
                list(self._fleet.ask([member], "discard_record", stamp=self._copies.pop(member)[0]))
        return len(stored)

    def write_request(self) -> None:
        if not self.write():
            raise LlmgwError("the request was not recorded: no node could store it")
