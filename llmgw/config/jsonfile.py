"""JSON files that users hand in: snapshots, saved plans and workflows."""

import json
from pathlib import Path
from typing import Any

from llmgw.config.files import File, decoded
from llmgw.config.problems import MOST_SHOWN, ConfigError, Fault, Problem
from llmgw.config.schema import faults
from llmgw.config.tree import documents

MAX_JSON_BYTES = 64 * 2**20


def parse_json(file: File) -> Any:
    try:
        return json.loads(file.text)
    except json.JSONDecodeError as error:
        raise ConfigError(
            [file.problem(error.lineno, f"this is not JSON: {error.msg.removesuffix(' at').removesuffix(' starting')}")]
        ) from None
    except (RecursionError, ValueError):
        raise ConfigError([Problem(file.name, 0, "it is nested too deeply, or has too long a number")]) from None


def read_json(path: Path, kind: str) -> tuple[File, Any]:
    """A file that has the shape of the named schema, and its data."""
    try:
        with path.open("rb") as stream:
            raw = stream.read(MAX_JSON_BYTES + 1)
    except OSError as error:
        raise ConfigError([Problem(str(path), 0, f"it cannot be read: {error.strerror}")]) from None
    if len(raw) > MAX_JSON_BYTES:
        raise ConfigError([Problem(str(path), 0, f"it is larger than the limit of {MAX_JSON_BYTES // 2**20} MiB")])
    file = decoded(str(path), raw)
    data = parse_json(file)
    for other, key in ("snapshot", "taken_at"), ("plan", "steps"):
        if other != kind and isinstance(data, dict) and key in data:
            raise ConfigError([Problem(file.name, 0, f"it is a {other}, and a {kind} is needed here")])
    refuse(file, faults(kind, data))
    return file, data


def refuse(file: File, found: list[Fault]) -> None:
    """Raises ConfigError if anything was found. JSON is YAML, so the YAML reader can tell the lines."""
    if not found:
        return
    try:
        line_of = documents(file, [])[0].line_of
    except (ConfigError, IndexError):
        line_of = None
    problems = []
    for location, message, hint, _ in found[: 2 * MOST_SHOWN]:
        trail = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location).lstrip(".")
        problems.append(file.problem(line_of(location) if line_of else 0, f"{message} (at {trail or 'the top'})", hint))
    raise ConfigError(problems)
