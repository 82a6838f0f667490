"""The conditions that this machine's controller has reported, so that it can clear them after a restart."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypedDict

from llmgw.agent import records
from llmgw.protocol.errors import Refusal
from llmgw.store.paths import state_dir


class _Stored(TypedDict):
    conditions: list[Any]


def _path(cluster: str) -> Path:
    return state_dir() / "conditions" / f"{cluster}.json"


def read_conditions(cluster: str) -> list[Any]:
    with suppress(Refusal):
        if stored := records.read(_path(cluster), _Stored):
            return stored["conditions"]
    return []


def write_conditions(cluster: str, conditions: Iterable[object]) -> None:
    with suppress(OSError):
        _path(cluster).parent.mkdir(parents=True, exist_ok=True)
        records.write(_path(cluster), {"conditions": list(conditions)})
