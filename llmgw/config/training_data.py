"""Training examples, from JSON Lines or CSV, to conversations."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Iterator
from typing import Any

from llmgw.config.files import File
from llmgw.config.problems import MOST_SHOWN, ConfigError, Problem, shortened
from llmgw.model.text import some

MAX_BYTES = 64 * 2**20
Conversation = list[dict[str, str]]
_COLUMNS = (("q", "a"), ("question", "answer"), ("prompt", "completion"))
_ROLES = ("system", "user", "assistant")
_EXPECTED = 'an example has "q" and "a", "question" and "answer", "prompt" and "completion", or in JSON "messages"'
_HEADER_WITHIN = 10  # lines; a spreadsheet may have a title above it


class _Bad(Exception):
    pass


def read_examples(file: File) -> list[tuple[int, Conversation]]:
    """Each with its line. The content decides the format, since names are often wrong."""
    file = File(file.name, file.text.replace("\r\n", "\n").replace("\r", "\n"))
    first = file.text.lstrip()[:1]
    examples, problems = [], []
    for line, row in _json_rows(file) if first in "{[" or file.name.lower().endswith(".jsonl") else _csv_rows(file):
        try:
            if isinstance(row, _Bad):
                raise row
            examples.append((line, _conversation(row)))
        except _Bad as bad:
            problems.append(file.problem(line, *bad.args))
            if len(problems) > MOST_SHOWN:
                break
    if problems or not examples:
        raise ConfigError(problems or [Problem(file.name, 0, "it has no training examples", _EXPECTED)])
    return examples


def _json_rows(file: File) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(file.text.split("\n"), 1):
        text = line.strip().lstrip("\N{BYTE ORDER MARK}")  # as files that were joined have
        try:
            if text:
                yield number, json.loads(text, object_pairs_hook=_fields, parse_int=str, parse_float=str, strict=False)
        except _Bad as bad:
            yield number, bad
        except (ValueError, RecursionError) as error:
            if text[0] == "[" or text == "{":
                yield number, _Bad("this begins one JSON document of many lines", "write one example on each line")
                return
            cause = (
                error.msg.removesuffix(" at") if isinstance(error, json.JSONDecodeError) else "it is nested too deeply"
            )
            curly = "\N{LEFT DOUBLE QUOTATION MARK}" in text
            yield number, _Bad(f"this is not JSON: {cause}", "it has curly quotes" if curly else "")


def _fields(items: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = {name.strip().lower(): value for name, value in items}
    if len(fields) < len(items):
        raise _Bad("a field is there twice")
    return fields


def _csv_rows(file: File) -> Iterator[tuple[int, Any]]:
    lines = file.text.split("\n", _HEADER_WITHIN)
    headers = (
        (at, mark) for at, line in enumerate(lines[:_HEADER_WITHIN]) for mark in ",;\t|" if _is_header(line, mark)
    )
    at, delimiter = next(headers, (0, ""))
    if not delimiter:
        yield 1, _Bad("no line near the top names the columns", _EXPECTED)
        return
    csv.field_size_limit(MAX_BYTES)
    reader = csv.reader(io.StringIO("\n".join(lines[at:])), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = at + 1
    try:
        names = [name.strip().lower() for name in next(reader)]
        if twice := next((name for name in names if name and names.count(name) > 1), None):
            yield line, _Bad(f'the column "{shortened(twice)}" is there twice')
        line += 1
        for cells in reader:
            if any(cell.strip() for cell in cells[len(names) :]):
                hint = f'put quotes around text that has a "{delimiter}" in it'
                yield line, _Bad(f"the row has {len(cells)} cells, and the header {len(names)}", hint)
            elif any(cell.strip() for cell in cells) and [cell.strip().lower() for cell in cells] != names:
                yield line, dict(zip(names, [*cells, *[""] * len(names)], strict=False))
            line = at + reader.line_num + 1
    except csv.Error:
        yield line, _Bad("a quote is not closed, or is followed by more text", 'inside quotes, write a quote as ""')


def _is_header(line: str, delimiter: str) -> bool:
    names = {name.strip(' "').lower() for name in line[:10_000].split(delimiter)}
    return any(names.issuperset(columns) for columns in _COLUMNS)


def _conversation(row: Any) -> Conversation:
    if not isinstance(row, dict):
        raise _Bad("a line holds one JSON object", _EXPECTED)
    forms = [form for form in (*_COLUMNS, ("messages",)) if all(name in row for name in form)]
    if len(forms) != 1:
        found = some([f'"{shortened(name)}"' for name in row], 6) or "no field"
        raise _Bad(f"it has {found}, which is {'more than one' if forms else 'no'} known form", _EXPECTED)
    if forms[0] == ("messages",):
        return _messages(row["messages"])
    names = (*(["system"] if row.get("system") else []), *forms[0])
    return [
        {"role": role, "content": _text(name, row[name])}
        for role, name in zip(_ROLES[-len(names) :], names, strict=True)
    ]


def _messages(messages: Any) -> Conversation:
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise _Bad('"messages" must be a list of {"role": ..., "content": ...}')
    if not all(message.get("role") in _ROLES for message in messages):
        raise _Bad(f'a message\'s "role" must be one of {", ".join(_ROLES)}')
    if len(messages) < 2 or messages[-1]["role"] != "assistant" or messages[0]["role"] == "assistant":
        raise _Bad("the messages must begin with a question, and end with the assistant's answer")
    return [{"role": message["role"], "content": _text("content", message.get("content"))} for message in messages]


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str | None):
        raise _Bad(f'"{name}" must be text')
    if not (value and value.strip()):
        raise _Bad(f'"{name}" is empty')
    if re.search("[\0\ud800-\udfff]", value):
        raise _Bad(f'"{name}" has a NUL, or half of a character')
    return unicodedata.normalize("NFC", value.strip())
