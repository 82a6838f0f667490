"""Reads a snapshot from a file, which may have been written by hand."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from llmgw.config.jsonfile import read_json, refuse
from llmgw.config.problems import ConfigError, Fault, Problem
from llmgw.model.codec import decode
from llmgw.model.snapshot import Snapshot


def read_snapshot(path: Path) -> Snapshot:
    file, data = read_json(path, "snapshot")
    refuse(file, list(_contradictions(data["nodes"])))
    try:
        return decode(Snapshot, data)
    except ValueError as error:
        raise ConfigError([Problem(file.name, 0, f"one of its times is no real time: {error}")]) from None


def _contradictions(nodes: list[dict[str, Any]]) -> Iterator[Fault]:
    yield from _repeats(nodes, ("nodes",), "name")
    for at, node in enumerate(nodes):
        yield from _repeats(node.get("gpus", []), ("nodes", at, "gpus"), "index")
        yield from _repeats(node.get("replicas", []), ("nodes", at, "replicas"), "id")


def _repeats(items: list[dict[str, Any]], where: tuple[str | int, ...], key: str) -> Iterator[Fault]:
    if len({item[key] for item in items}) < len(items):
        seen: Counter[Any] = Counter()
        for at, item in enumerate(items):
            seen[item[key]] += 1
            if seen[item[key]] > 1:
                yield Fault((*where, at, key), f'the {key} "{item[key]}" is listed twice')
