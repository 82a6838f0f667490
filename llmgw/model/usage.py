"""Sums of usage."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from llmgw.model.gpu_owners import Use
from llmgw.model.text import iso
from llmgw.protocol.usage import Sheet, day_of

GROUPS = ("team", "key", "model", "day")
COUNTS = ("requests", "prompt_tokens", "completion_tokens")
GPU_GROUPS = ("node", "model", "day")
GPU_HOURS = tuple(f"{use}_hours" for use in Use)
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


def gpu_hours(sheets: Iterable[Sheet], by: Sequence[str]) -> list[dict[str, Any]]:
    """One row for each combination of the groups, in order, with its GPU-hours for each use."""
    totals: dict[tuple[str, ...], dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for sheet in sheets:
        for row in sheet.get("gpus", ()):
            fields = {"node": row["node"], "model": row["model"], "day": day_of(sheet["name"])}
            totals[tuple(fields[group] for group in by)][f"{row['use']}_hours"] += row["seconds"] / 3600
    return [
        {**dict(zip(by, names, strict=True)), **{column: round(hours[column], 4) for column in GPU_HOURS}}
        for names, hours in sorted(totals.items())
    ]
