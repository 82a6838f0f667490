"""A file of training data as rows of named fields: JSON Lines, a JSON array, CSV or Parquet, with or without gzip."""

from __future__ import annotations

import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any

Rows = Iterator[tuple[int, Any]]  # each with its line, or for Parquet its number. A row that cannot be read is a `Bad`
PARQUET, GZIP = b"PAR1", b"\x1f\x8b"
_HEADER_WITHIN = 10  # lines; a spreadsheet may have a title above it
_BETWEEN = re.compile(r"[\s,\ufeff]*")


class Bad(Exception):
    """Why a row or a file cannot be used."""

    def __init__(self, message: str, hint: str = "", line: int = 0) -> None:
        super().__init__(f"{message}; {hint}" if hint else message)
        self.message, self.hint, self.line = message, hint, line


class Number(str):
    """A number in JSON, as it was written. As an answer, 1.50 is not 1.5."""


class Twice(dict[str, Any]):
    """An object in JSON that has a key twice."""


def _object(items: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(items)
    return found if len(found) == len(items) else Twice(found)


JSON = json.JSONDecoder(object_pairs_hook=_object, parse_int=Number, parse_float=Number, strict=False)


def fields(row: dict[str, Any]) -> dict[str, Any]:
    """With its names in lower case."""
    found = {name.strip().lower(): value for name, value in row.items()}
    if len(found) < len(row) or isinstance(row, Twice):
        raise Bad("a field is there twice")
    return found


def unpacked(data: bytes, limit: int | None = None) -> bytes:
    if not data.startswith(GZIP):
        return data
    try:
        data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(limit + 1 if limit else -1)
    except (OSError, EOFError, zlib.error) as error:
        raise Bad(f"it cannot be unpacked: {error}") from None
    if limit and len(data) > limit:
        raise _too_large(limit)
    return data


def _too_large(limit: int) -> Bad:
    return Bad(f"unpacked, it is larger than the limit of {limit // 2**20} MiB", "keep it on the hub, or on the nodes")


def text_of(data: bytes) -> str:
    try:
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        message = f"the file is not UTF-8: byte 0x{data[error.start]:02x} is from another encoding"
        raise Bad(message, "save it as UTF-8", data.count(b"\n", 0, error.start) + 1) from None


def read_rows(name: str, data: bytes, is_header: Callable[[set[str]], bool], limit: int | None = None) -> Rows:
    """The content decides the format, since names are often wrong."""
    if data.startswith(PARQUET):
        return _parquet(data, limit)
    text = text_of(data)
    start = text.lstrip()
    if re.match(r"(.*\n)?\[ *\n|\[|\{ *\n", start):  # a stray first line is then named as no JSON
        return _documents(text)
    return _lines(text) if start[:1] in "{" or name.lower().endswith(".jsonl") else _csv(text, is_header)


def _not_json(error: Exception, text: str) -> Bad:
    cause = error.msg.removesuffix(" at") if isinstance(error, json.JSONDecodeError) else "it is nested too deeply"
    return Bad(f"this is not JSON: {cause}", "it has curly quotes" if "\N{LEFT DOUBLE QUOTATION MARK}" in text else "")


def _lines(text: str) -> Rows:
    for number, line in enumerate(text.split("\n"), 1):
        try:
            if line := line.strip().lstrip("\N{BYTE ORDER MARK}"):  # as files that were joined have
                yield number, JSON.decode(line)
        except (ValueError, RecursionError) as error:
            yield number, _not_json(error, line)


def _documents(text: str) -> Rows:
    """The items of an array, or objects of many lines each. Raises Bad, since nothing after an error can be trusted."""
    at, counted, line, is_open = 0, 0, 1, False
    while (gap := _BETWEEN.match(text, at)) and (at := gap.end()) < len(text):
        line, counted = line + text.count("\n", counted, at), at
        if text[at] == "]["[not is_open]:
            at, is_open = at + 1, not is_open
            continue
        try:
            row, at = JSON.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            bad = _not_json(error, text[at : at + 1000])
            raise Bad(bad.message, bad.hint, getattr(error, "lineno", line)) from None
        yield line, row
    if is_open:
        raise Bad("the array is not closed", "the file may be cut short", text.count("\n") + 1)


def _csv(text: str, is_header: Callable[[set[str]], bool]) -> Rows:
    lines = text.split("\n", _HEADER_WITHIN)
    headers = (
        (at, mark)
        for at, line in enumerate(lines[:_HEADER_WITHIN])
        for mark in ",;\t|"
        if is_header({name.strip(' "').lower() for name in line[:10_000].split(mark)})
    )
    at, delimiter = next(headers, (0, ""))
    if not delimiter:
        raise Bad("no line near the top names the columns", "name them with `columns` in the job", 1)
    csv.field_size_limit(2**31 - 1)
    # Spaces after a delimiter are an indent, unless the file is laid out with them.
    is_spaced = f"{delimiter} " in lines[at] or bool(
        re.search(rf'(^|{re.escape(delimiter)}) +"(?!")', text, re.MULTILINE)
    )
    reader = csv.reader(
        io.StringIO("\n".join(lines[at:])), delimiter=delimiter, skipinitialspace=is_spaced, strict=True
    )
    line = at + 1
    try:
        names = [name.strip().lower() for name in next(reader)]
        if twice := next((name for name in names if name and names.count(name) > 1), None):
            raise Bad(f'the column "{twice[:60]}" is there twice', line=line)
        line += 1
        for cells in reader:
            if any(cell.strip() for cell in cells[len(names) :]):
                hint = f'put quotes around text that has a "{delimiter}" in it'
                yield line, Bad(f"the row has {len(cells)} cells, and the header {len(names)}", hint)
            elif any(cell.strip() for cell in cells) and [cell.strip().lower() for cell in cells] != names:
                yield line, dict(zip(names, [*cells, *[""] * len(names)], strict=False))
            line = at + reader.line_num + 1
    except csv.Error:
        raise Bad(
            "a quote is not closed, or is followed by more text", 'inside quotes, write a quote as ""', line
        ) from None


def _parquet(data: bytes, limit: int | None) -> Rows:
    import pyarrow
    import pyarrow.parquet

    number = size = 0
    try:
        for batch in pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data)).iter_batches(256):
            if limit and (size := size + batch.nbytes) > limit:
                raise _too_large(limit)
            for row in batch.to_pylist():
                number += 1
                yield number, _without_nulls(row)
    except (pyarrow.ArrowException, OSError) as error:
        raise Bad(f"it cannot be read as Parquet: {error}") from None


def _without_nulls(value: Any) -> Any:
    """In Parquet every object of a column has the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return Number(value) if type(value) in (int, float) else value
