"""This node's copy of the cluster state. Every function here is called under the node's lock."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from llmgw.agent import records
from llmgw.agent.home import Home
from llmgw.protocol.cluster_state import Entries, newer, unexpired


def _path(home: Home) -> Path:
    return home.records / "fleet.json"


def read(home: Home) -> Entries:
    entries: Entries = (records.read(_path(home)) or {}).get("entries", {})
    return entries


def stamp(home: Home) -> str | None:
    """Changes whenever the copy does. None: this node has no copy."""
    with suppress(FileNotFoundError):
        status = _path(home).stat()
        return f"{status.st_ino}-{status.st_mtime_ns}-{status.st_size}"
    return None


def merge(home: Home, entries: Entries, now: float) -> None:
    kept = read(home)
    merged = unexpired({**kept, **newer(entries, kept)}, now)
    if merged != kept:
        records.write(_path(home), {"entries": merged})


def discard(home: Home) -> None:
    _path(home).unlink(missing_ok=True)
