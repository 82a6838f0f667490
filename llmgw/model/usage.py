"""Sums of the gateways' usage."""

from collections.abc import Iterable, Sequence
from typing import Any

from llmgw.model.text import iso
from llmgw.protocol.usage import Sheet, day_of

GROUPS = ("team", "key", "model", "day")
COUNTS = ("requests", "prompt_tokens", "completion_tokens")
DAY = 86400


def day_at(time: float) -> str:
    return iso(time)[:10]


def summed(sheets: Iterable[Sheet], by: Sequence[str]) -> list[dict[str, Any]]:
    """One row for each combination of the groups, in order, with its counts."""
    totals: dict[tuple[str, ...], list[int]] = {}
    for sheet in sheets:
        for row in sheet["rows"]:
            fields: dict[str, Any] = {**row, "day": day_of(sheet["name"])}
            counts = totals.setdefault(tuple(fields[group] for group in by), [0] * len(COUNTS))
            counts[:] = [before + fields[name] for before, name in zip(counts, COUNTS, strict=True)]
    return [dict(zip((*by, *COUNTS), (*names, *counts), strict=True)) for names, counts in sorted(totals.items())]
