"""The entries of the cluster state, and the rule that merges them.

Of two entries for one key, the one with the higher rank wins. So copies can be merged in any order, any number of times
and by anyone, and still end up the same. control/fleet/state.py says what each key means.
"""

import json
from collections.abc import Mapping
from typing import Any, Optional, TypedDict

from llmgw.protocol.check import NotRequired


class Entry(TypedDict):
    rank: list[float]  # compared element by element
    value: Any
    expires: NotRequired[float]  # when it is dropped, which is how the state stays small


Entries = Mapping[str, Entry]


class StateCopy(TypedDict):
    entries: Entries
    stamp: Optional[str]


class Stamps(TypedDict):
    """A copy's stamps around a merge. They tell a controller whether it has missed somebody else's entries."""

    before: Optional[str]
    after: Optional[str]


def newer(entries: Entries, than: Entries) -> dict[str, Entry]:
    """The entries that would change `than` if they were merged into it."""
    return {key: entry for key, entry in entries.items() if key not in than or _outranks(entry, than[key])}


def unexpired(entries: Entries, now: float) -> dict[str, Entry]:
    return {key: entry for key, entry in entries.items() if entry.get("expires", now) >= now}


def _outranks(one: Entry, other: Entry) -> bool:
    """A tie goes by the entries' text, so that every copy picks the same one."""
    if one["rank"] != other["rank"]:
        return one["rank"] > other["rank"]
    return one != other and json.dumps(one, sort_keys=True) > json.dumps(other, sort_keys=True)
