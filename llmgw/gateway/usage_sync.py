"""Stores this gateway's usage on the nodes, and reads the other gateways' from there."""

import asyncio
import logging
import time
from math import inf

from llmgw.control.fleet.connections import Fleet
from llmgw.control.fleet.usage import UsageStore, latest_of
from llmgw.gateway.ledger import SYNC_EVERY, Ledger
from llmgw.model.usage import DAY, day_at
from llmgw.protocol.usage import Sheet

DAYS_KEPT = 7  # in memory, for the page
READ_EVERY_WITHOUT_LIMITS, REPLICATE_EVERY = 5.0, 3600.0

log = logging.getLogger("llmgw")


def first_day_kept() -> str:
    return day_at(time.time() - (DAYS_KEPT - 1) * DAY)


class UsageSync:
    def __init__(self, fleet: Fleet, ledger: Ledger) -> None:
        self.has_limits = False
        self._fleet, self._ledger = fleet, ledger
        self._store = UsageStore(fleet, patience=SYNC_EVERY)
        self._read_at, self._stored_at = -inf, time.monotonic()
        self._writing = asyncio.Lock()

    async def run(self) -> None:
        while True:
            await asyncio.sleep(SYNC_EVERY)
            await self.write()
            if self.has_limits or time.monotonic() > self._read_at + READ_EVERY_WITHOUT_LIMITS:
                await self.read()

    async def replicate(self) -> None:
        while True:
            store = UsageStore(self._fleet, patience=30)
            await asyncio.to_thread(store.replicate)
            await asyncio.sleep(REPLICATE_EVERY)

    async def write(self) -> None:
        async with self._writing:
            sheets = self._ledger.unstored()
            if not sheets or await asyncio.to_thread(self._store.write, sheets):
                self._ledger.note_stored(sheets)
                self._stored_at = time.monotonic()
            elif time.monotonic() > self._stored_at + 60:
                self._stored_at, fields = time.monotonic(), {"event": "usage_not_stored"}
                log.warning("no node has stored the usage for a minute; it is kept in memory", extra={"fields": fields})

    async def read(self) -> None:
        """The first time it asks every node, since the state nodes may have changed while no gateway ran."""
        since, is_first = first_day_kept(), self._read_at == -inf
        sheets = await asyncio.to_thread(self._fetch, since, self._ledger.sequences(), is_first)
        if sheets is not None:
            self._ledger.merge(sheets, since, are_news=not is_first)
            self._read_at = time.monotonic()

    def _fetch(self, since: str, known: dict[str, int], everywhere: bool) -> list[Sheet] | None:
        store = UsageStore(self._fleet, patience=5) if everywhere else self._store
        indexes = store.indexes(self._fleet.reachable() if everywhere else store.state_nodes(), since)
        wanted = [name for name, sequence in latest_of(indexes).items() if sequence > known.get(name, 0)]
        sheets = [sheet for sheet in store.newest(indexes, wanted) if sheet["sequence"] > known.get(sheet["name"], 0)]
        return sheets if indexes else None
