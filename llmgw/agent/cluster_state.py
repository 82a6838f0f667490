"""A keeper's copy of the cluster state.

The record maps keys to `{rank, value}`. Of two entries for one key the higher rank wins, so copies can be merged in
any order, any number of times, by anyone, and end alike. What a key means is the controller's business.
"""

from __future__ import annotations

import json
from contextlib import suppress
from pathlib import Path

from llmgw.agent import records
from llmgw.agent.home import Home
from llmgw.agent.wire import Json


def newer(entries: Json, than: Json) -> Json:
    """The entries that would change `than` if they were merged into it."""
    return {key: entry for key, entry in entries.items() if key not in than or _outranks(entry, than[key])}


def _outranks(one: Json, other: Json) -> bool:
    if one["rank"] != other["rank"]:
        return bool(one["rank"] > other["rank"])
    return one != other and json.dumps(one, sort_keys=True) > json.dumps(other, sort_keys=True)


def _path(home: Home) -> Path:
    return home.records / "fleet.json"


def read(home: Home) -> Json:
    entries: Json = (records.read(_path(home)) or {}).get("entries", {})
    return entries


def stamp(home: Home) -> str | None:
    """Changes whenever the copy does. None: this node has no copy."""
    with suppress(FileNotFoundError):
        status = _path(home).stat()
        return f"{status.st_ino}-{status.st_mtime_ns}-{status.st_size}"
    return None


def merge(home: Home, entries: Json, now: float) -> None:
    """An entry may name a time at which it `expires`: that is how the record stays small."""
    kept = read(home)
    merged = {**kept, **newer(entries, kept)}
    merged = {key: entry for key, entry in merged.items() if entry.get("expires", now) >= now}
    if merged != kept:
        records.write(_path(home), {"entries": merged})


def discard(home: Home) -> None:
    _path(home).unlink(missing_ok=True)
