"""A file of training examples in the repo, read and checked."""

import json
import re
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

from llmgw.config.files import File
from llmgw.config.problems import MOST_SHOWN, ConfigError, Problem
from llmgw.model.digest import digest
from llmgw.model.training import Reading
from llmgw.trainer.examples import EXPECTED, FIRST_PAIRS, Example, Reader
from llmgw.trainer.rows import GZIP, PARQUET, Bad, fields, read_rows, text_of, unpacked

MAX_BYTES = 64 * 2**20
_ROLES = ("system", "user", "assistant")


class Examples(NamedTuple):
    found: list[tuple[int, Example]]  # each with its line
    notes: Sequence[str] = ()

    @property
    def digest(self) -> str:
        """Of what they say, however their file was saved."""
        return digest([each["messages"] if each.keys() == {"messages"} else each for _, each in self.found])

    @property
    def file(self) -> bytes:
        return "".join(json.dumps({"line": line, **example}) + "\n" for line, example in self.found).encode()

    @property
    def longest(self) -> int:
        """In characters."""
        return max(len(json.dumps(example, ensure_ascii=False)) for _, example in self.found)


def read_examples(name: str, data: bytes, reading: Reading) -> Examples:
    reader, found, is_readable = Reader(reading.columns, reading.ignore_fields), [], True
    faults: list[Bad] = []
    try:
        data = unpacked(data, MAX_BYTES)
        for line, example in reader.examples(read_rows(name, data, reader.is_header, MAX_BYTES)):
            if not isinstance(example, Bad):
                found.append((line, example))
            elif len(faults) <= MOST_SHOWN or reading.skip_invalid:
                faults.append(Bad(example.message, example.hint, line))
            else:
                break
    except Bad as bad:
        faults, is_readable = [*faults, bad], False
    if faults and not (reading.skip_invalid and found and is_readable):
        file = File(name, data.decode(json.detect_encoding(data), "replace") if not data.startswith(PARQUET) else "")
        raise ConfigError(file.problem(bad.line, bad.message, bad.hint) for bad in faults[: MOST_SHOWN + 1])
    if not found:
        raise ConfigError([Problem(name, 0, "it has no training examples", "; ".join(reader.notes()) or EXPECTED)])
    skipped = [
        f"examples that are not valid are left out: {len(faults)}, as line {bad.line}: {bad}" for bad in faults[:1]
    ]
    return Examples(found, [*reader.notes(), *skipped])


def first_reading(name: str, data: bytes) -> Examples | None:
    """As the first release read the file, or None if it refused it. The runs that it made are named after this."""
    try:
        if data.startswith((PARQUET, GZIP)) or re.match(r"\s*(\[|\{ *\n)", text_of(data)):
            return None
        rows = read_rows(name, data, lambda names: any(names.issuperset(pair) for pair in FIRST_PAIRS))
        found = [(line, {"messages": _first_messages(row)}) for line, row in rows]
    except (Bad, TypeError, KeyError, ValueError, AttributeError):
        return None
    return Examples(found) if found else None


def _first_messages(row: Any) -> list[dict[str, str]]:
    row = fields(row)
    [form] = [form for form in (*FIRST_PAIRS, ("messages",)) if row.keys() >= set(form)]
    if form == ("messages",):
        said = [(each["role"], each["content"]) for each in map(fields, row["messages"])]
    else:
        names = (*(["system"] if row.get("system") else []), *form)
        said = [(role, row[name]) for role, name in zip(_ROLES[-len(names) :], names, strict=True)]
    roles = [role for role, _ in said]
    if (
        not all(role in _ROLES and text.strip() for role, text in said)
        or roles[-1:] != ["assistant"]
        or roles[0] == "assistant"
    ):
        raise ValueError
    return [{"role": role, "content": unicodedata.normalize("NFC", text.strip())} for role, text in said]
