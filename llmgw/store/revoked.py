"""A gateway's copy of the revoked API keys, for when it starts and cannot read the cluster state."""

from contextlib import suppress
from typing import TypedDict

from llmgw.agent import records
from llmgw.store.paths import state_dir


class _Revoked(TypedDict):
    hashes: list[str]


def remember_revoked(cluster: str, hashes: frozenset[str]) -> frozenset[str]:
    """Saves these hashes, and returns them together with those saved earlier."""
    path = state_dir() / "revoked" / f"{cluster}.json"
    with suppress(OSError):
        stored = records.read(path, _Revoked)
        known = frozenset(stored["hashes"] if stored else ())
        hashes |= known
        if hashes != known:
            path.parent.mkdir(parents=True, exist_ok=True)
            records.write(path, {"hashes": sorted(hashes)})
    return hashes
