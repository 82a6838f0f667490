"""The limits of API keys and teams, and the usage that they are judged by.

A gateway has one ledger, which all of its workers ask. `usage_sync` exchanges its sheets with other gateways'.
"""

import asyncio
import os
import time
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from llmgw.gateway.errors import ApiError
from llmgw.model.gateway import ApiKey, Team
from llmgw.model.text import clock, count
from llmgw.model.usage import DAY, day_at
from llmgw.protocol.usage import Sheet, UsageRow, day_of

SYNC_EVERY = 1.0
_NEWS_TAKES = 2.5 * SYNC_EVERY  # from one gateway to another
_TRUSTED_FOR = 5 * SYNC_EVERY  # another gateway's requests in flight, after its sheet last changed


class Used(NamedTuple):
    """One request that was answered."""

    team: str
    key: str
    model: str
    prompt_tokens: int
    completion_tokens: int


class _Holder(NamedTuple):
    id: str  # as sheets name it
    title: str
    limits: ApiKey | Team


@dataclass
class _OwnSheet:
    name: str
    rows: dict[tuple[str, str, str], UsageRow] = field(default_factory=dict)
    tokens: Counter[str] = field(default_factory=Counter)  # by holder
    sequence: int = 0
    stored: int = 0  # the sequence that a node has
    changed: bool = False
    in_flight: Mapping[str, int] = field(default_factory=dict)  # as of `sequence`

    def sheet(self) -> Sheet:
        rows = [row.copy() for row in self.rows.values()]
        return {"name": self.name, "sequence": self.sequence, "rows": rows, "in_flight": self.in_flight}


def has_limits(key: ApiKey, team: Team | None) -> bool:
    return bool(key.requests_per_minute) or any(
        each and (each.tokens_per_day or each.max_concurrent) for each in (key, team)
    )


class Ledger:
    def __init__(self) -> None:
        self._own: dict[str, _OwnSheet] = {}  # by day
        self._others: dict[str, Sheet] = {}  # by name
        self._changed_at: dict[str, float] = {}  # when each of those was seen to change
        self._others_tokens: Counter[tuple[str, str]] = Counter()  # by day and holder
        self._tickets: dict[Hashable, list[str]] = {}  # the holders whose `max_concurrent` each request counts against
        self._in_flight: Counter[str] = Counter()
        self._allowances: dict[str, tuple[float, float]] = {}  # by API key: the requests that it has left, and when
        self._day_number, self._day = 0, ""

    def _today(self) -> str:
        if (number := int(time.time() // DAY)) != self._day_number:
            self._day_number, self._day = number, day_at(number * DAY)
        return self._day

    def _sheet(self) -> _OwnSheet:
        day = self._today()
        return self._own.get(day) or self._own.setdefault(day, _OwnSheet(f"{day}_{os.urandom(6).hex()}"))

    async def admit(self, ticket: Hashable, key: ApiKey, team: Team | None) -> None:
        """Raises ApiError if the request is over a limit. `finish` must follow either way."""
        holders = [_Holder(f"key/{key.name}", f"the API key {key.name}", key)]
        holders += [_Holder(f"team/{team.name}", f"the team {team.name}", team)] if team else []
        for holder in holders:
            self._check_tokens(holder)
        self._tickets[ticket], deadline = [], time.monotonic() + _NEWS_TAKES
        limited = [holder for holder in holders if holder.limits.max_concurrent]
        while full := [each for each in limited if self._is_full(each, self._in_flight_elsewhere(each.id))]:
            # Another gateway's requests may have ended already, so those alone are no reason to refuse at once.
            if time.monotonic() > deadline or any(self._is_full(holder, 0) for holder in full):
                title, most = full[0].title, count(full[0].limits.max_concurrent or 0, "request")
                message = f"{title} may have {most} at a time (max_concurrent); this lifts when one of them ends"
                raise ApiError(429, "concurrency_limit_exceeded", message, 1)
            await asyncio.sleep(0.1)
        self._use_allowance(key)
        if ticket in self._tickets:  # else its client has left meanwhile
            self._tickets[ticket] = [holder.id for holder in limited]
            for holder in limited:
                self._in_flight[holder.id] += 1

    def finish(self, ticket: Hashable, used: Used | None) -> None:
        for holder in self._tickets.pop(ticket, ()):
            self._in_flight[holder] -= 1
        if used:
            sheet, names = self._sheet(), (used.team, used.key, used.model)
            row = sheet.rows.get(names) or sheet.rows.setdefault(names, _new_row(used))
            row["requests"] += 1
            row["prompt_tokens"] += used.prompt_tokens
            row["completion_tokens"] += used.completion_tokens
            row["last_used"], sheet.changed = int(time.time()), True
            for holder in f"key/{used.key}", f"team/{used.team}":
                sheet.tokens[holder] += used.prompt_tokens + used.completion_tokens

    def tokens_today(self, holder: str) -> int:
        return self._sheet().tokens[holder] + self._others_tokens[self._day, holder]

    def _check_tokens(self, holder: _Holder) -> None:
        if (limit := holder.limits.tokens_per_day) and (used := self.tokens_today(holder.id)) >= limit:
            lifts_at = (self._day_number + 1) * DAY
            message = (
                f"{holder.title} has used {used:,} of its {limit:,} tokens for today (tokens_per_day); "
                f"this lifts at {clock(lifts_at)}"
            )
            error = ApiError(429, "insufficient_quota", message, lifts_at - time.time())
            error.final = True
            raise error

    def _is_full(self, holder: _Holder, elsewhere: int) -> bool:
        return self._in_flight[holder.id] + elsewhere >= (holder.limits.max_concurrent or 0)

    def _in_flight_elsewhere(self, holder: str) -> int:
        since = time.monotonic() - _TRUSTED_FOR
        return sum(
            self._others[name]["in_flight"].get(holder, 0) for name, at in self._changed_at.items() if at > since
        )

    def _use_allowance(self, key: ApiKey) -> None:
        """A token bucket for each API key. It holds one minute's requests, and refills at a steady rate."""
        if rate := key.requests_per_minute:
            now = time.monotonic()
            left, at = self._allowances.get(key.hash, (rate, now))
            if (left := min(rate, left + (now - at) * rate / 60)) < 1:
                seconds = (1 - left) * 60 / rate
                message = f"the API key {key.name} may make {rate} requests a minute (requests_per_minute)"
                raise ApiError(429, "rate_limit_exceeded", f"{message}; this lifts in {seconds + 0.5:.0f}s", seconds)
            self._allowances[key.hash] = left - 1, now

    def unstored(self) -> list[Sheet]:
        """A sheet with requests in flight is always among them, which shows the others that its gateway lives."""
        today = self._sheet()
        for sheet in self._own.values():
            in_flight = dict(+self._in_flight) if sheet is today else {}
            if sheet.changed or in_flight or sheet.in_flight:
                sheet.sequence, sheet.changed, sheet.in_flight = sheet.sequence + 1, False, in_flight
        return [sheet.sheet() for sheet in self._own.values() if sheet.sequence > sheet.stored]

    def note_stored(self, sheets: Iterable[Sheet]) -> None:
        for sheet in sheets:
            own = self._own[day_of(sheet["name"])]
            own.stored = max(own.stored, sheet["sequence"])

    def sequences(self) -> dict[str, int]:
        own = {sheet.name: sheet.sequence for sheet in self._own.values()}
        return own | {name: sheet["sequence"] for name, sheet in self._others.items()}

    def merge(self, sheets: Iterable[Sheet], since: str, are_news: bool) -> None:
        """Takes in other gateways' sheets, and forgets the days before `since`. Old news may be a dead gateway's."""
        for sheet in sheets:
            self._count(self._others.get(sheet["name"]), -1)
            self._count(sheet, 1)
            self._others[sheet["name"]] = sheet
            self._changed_at |= {sheet["name"]: time.monotonic()} if are_news else {}
        for name in [name for name in self._others if name < since]:
            del self._others[name]
            self._others_tokens = Counter({key: n for key, n in self._others_tokens.items() if key[0] >= since})
        trusted = time.monotonic() - _TRUSTED_FOR
        self._changed_at = {name: at for name, at in self._changed_at.items() if at > trusted and name >= since}
        self._own = {day: own for day, own in self._own.items() if day >= since or own.sequence > own.stored}

    def _count(self, sheet: Sheet | None, sign: int) -> None:
        if sheet:
            for row in sheet["rows"]:
                tokens = sign * (row["prompt_tokens"] + row["completion_tokens"])
                for holder in f"key/{row['key']}", f"team/{row['team']}":
                    self._others_tokens[day_of(sheet["name"]), holder] += tokens

    def sheets(self) -> list[Sheet]:
        return [*self._others.values(), *(sheet.sheet() for sheet in self._own.values())]


def _new_row(used: Used) -> UsageRow:
    return UsageRow(
        team=used.team, key=used.key, model=used.model, requests=0, prompt_tokens=0, completion_tokens=0, last_used=0
    )
