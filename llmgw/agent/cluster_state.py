"""This node's copy of the cluster state.

It has a lock of its own, and is read with none, so that gateways never wait for the node's lock.
"""

from __future__ import annotations

import json
import time
import zlib
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from llmgw.agent import records
from llmgw.agent.formats import StoredState
from llmgw.agent.home import Home
from llmgw.protocol.check import Malformed, checked
from llmgw.protocol.cluster_state import KEPT_FOR, Ages, Copy, Entries, Entry, Stamps, StateCopy
from llmgw.protocol.errors import Refusal


def _path(home: Home) -> Path:
    return home.records / "fleet.json"


def _locked(home: Home) -> AbstractContextManager[None]:
    return records.locked(home.records / "fleet.lock")


def _load(home: Home) -> tuple[Copy, list[str]]:
    """The entries that are sound, and what is wrong with the rest."""
    copy, damage = Copy(), []
    try:
        stored = records.load(_path(home), StoredState) or StoredState(entries={})
    except records.Damaged as error:
        return copy, [str(error)]
    now, written = home.clock.now(), stored.get("written", {})
    for key, entry in stored["entries"].items():
        try:
            if "checksums" in stored and stored["checksums"].get(key) != _checksum(key, entry):
                raise Malformed("does not have its checksum")
            copy.entries[key] = checked(entry, Entry)
            copy.written[key] = written[key] if key in written else now - _age_by_wall_clock(entry)
        except Malformed as error:
            damage = [f"{_path(home)} is damaged: in the entry {key[:80]}, {error}"]
    return copy, damage


def _checksum(key: str, entry: object) -> int:
    return zlib.crc32(json.dumps([key, entry]).encode())


def _age_by_wall_clock(entry: Entry) -> float:
    """For a copy that an earlier release wrote."""
    now = time.time()
    return max(0, now - entry.get("at", entry["expires"] - KEPT_FOR if "expires" in entry else now))


def damage(home: Home) -> list[str]:
    try:
        return _load(home)[1]
    except Refusal as refusal:
        return [str(refusal)]


def read(home: Home) -> StateCopy:
    before = stamp(home)  # if the copy changes meanwhile, the stamp is the older one, and it is read again
    copy, _ = _load(home)
    return {"entries": copy.entries, "ages": copy.ages(copy.entries, home.clock.now()), "stamp": before}


def stamp(home: Home) -> str | None:
    """Changes whenever the copy does. None: this node has no copy."""
    with suppress(OSError):
        status = _path(home).lstat()
        return f"{status.st_ino}-{status.st_mtime_ns}-{status.st_size}"
    return None


def merge(home: Home, entries: Entries, ages: Ages) -> Stamps:
    with _locked(home):
        before, (copy, damaged), now = stamp(home), _load(home), home.clock.now()
        if any([copy.merge(entries, ages, now), copy.expire(now), damaged]):
            written = {key: round(at, 3) for key, at in copy.written.items()}
            checksums = {key: _checksum(key, entry) for key, entry in copy.entries.items()}
            records.write(_path(home), StoredState(entries=copy.entries, written=written, checksums=checksums))
        return {"before": before, "after": stamp(home)}


def discard(home: Home, unless_changed_since: str | None) -> None:
    with _locked(home):
        if stamp(home) == unless_changed_since:
            _path(home).unlink(missing_ok=True)
