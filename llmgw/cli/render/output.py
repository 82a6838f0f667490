"""Lines of styled text. A terminal gets them through rich. A pipe gets plain text, which saves importing rich."""

import json
import os
import re
import sys
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, TextIO

if TYPE_CHECKING:
    from rich.text import Text

Span = str | tuple[str, str]  # text, with a rich style
Line = Sequence[Span]

# Commit messages and engines' logs are untrusted text, and must not send control codes to the terminal.
_ESCAPES = re.compile(r"\x1b\[[0-9;]*m")
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def sanitize(text: str) -> str:
    return text if text.isprintable() else _CONTROLS.sub("\N{REPLACEMENT CHARACTER}", _ESCAPES.sub("", text))


def text_of(span: Span) -> str:
    return span if isinstance(span, str) else span[0]


def plain(line: Line) -> str:
    return sanitize("".join([span if isinstance(span, str) else span[0] for span in line])).rstrip()


def styled(line: Line) -> "Text":
    from rich.text import Text

    text = Text.assemble(*((sanitize(text_of(span)), "" if isinstance(span, str) else span[1]) for span in line))
    text.rstrip()
    return text


def supports_color(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def show(lines: Iterable[Line], stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    if supports_color(stream):
        from rich.console import Console

        Console(file=stream).print(*map(styled, lines), sep="\n", soft_wrap=True)
    else:
        stream.write("".join(plain(line) + "\n" for line in lines))
    stream.flush()


def note(text: str, style: str = "") -> None:
    show([[(text, style)]], sys.stderr)


def warn(warnings: Iterable[str]) -> None:
    show(([("warning: ", "yellow"), warning] for warning in warnings), sys.stderr)


def show_error(printed: str) -> None:
    """Writes an error to stderr, with each line's label in red."""
    label: Span = ("error:", "bold red")
    lines = printed.split("\n")
    show(((label, line[6:]) if line.startswith("error: ") else (line,) for line in lines), sys.stderr)


def as_json(data: dict[str, Any]) -> str:
    """Writes each item of a top-level list on one line, which reads and diffs well and can use json's C encoder."""

    def value(item: Any) -> str:
        if isinstance(item, list) and item:
            return "[\n  " + ",\n  ".join(map(json.dumps, item)) + "\n ]"
        return json.dumps(item)

    return "{\n " + ",\n ".join(f"{json.dumps(key)}: {value(item)}" for key, item in data.items()) + "\n}\n"


def columns(rows: Sequence[Sequence[Span]], indent: str = "  ") -> list[Line]:
    """Rows may be short. A row's last cell is not padded, and so does not widen its column."""
    lengths = [[len(cell if isinstance(cell, str) else cell[0]) for cell in row[:-1]] for row in rows]
    widths = [max(column) for column in zip_longest(*lengths, fillvalue=0)]
    lines: list[Line] = []
    for row, own in zip(rows, lengths, strict=True):
        line: list[Span] = [indent]
        for cell, length, width in zip(row, own, widths, strict=False):
            if width:
                line += cell, " " * (width - length + 2)
        line.append(row[-1])
        lines.append(line)
    return lines
