"""Whether an answer is what a check expects."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from llmgw.agent.checks.workflow import first_missing
from llmgw.protocol.readiness import EngineCheck

_ABSENT = object()


class Mismatch(NamedTuple):
    expected: str
    got: str


def shown(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def expectation(check: EngineCheck) -> str:
    parts = [f"{name} to be {shown(value)}" for name, value in check.get("json", {}).items()]
    parts += [_containing(text) for text in check.get("contains", ())]
    parts += [f"an answer with {check['required']}"] if "required" in check else []
    parts += ["every node class and file of the workflow"] if "graph" in check else []
    return " and ".join(parts) or "a status of success"


def _containing(text: str) -> str:
    return f"an answer that contains {shown(text)}"


def text_of(check: EngineCheck, answer: str) -> str:
    """The part of an answer that people read."""
    found = field(answer, check["text"]) if "text" in check else answer
    return found if isinstance(found, str) else answer


def mismatch(check: EngineCheck, answer: str) -> Mismatch | None:
    """The first thing that is wrong with the body of an answer."""
    data = _parsed(answer)
    if "required" in check and field(data, check["required"]) in (_ABSENT, None):
        return Mismatch(f"an answer with {check['required']}", answer)
    for name, value in check.get("json", {}).items():
        found = field(data, name)
        if found != value or isinstance(found, bool) != isinstance(value, bool):
            got = f"an answer without that field: {answer}" if found is _ABSENT else shown(found)
            return Mismatch(f"{name} to be {shown(value)}", got)
    searched = field(data, check["text"]) if "text" in check else answer
    for text in check.get("contains", ()):
        # An engine may escape any letter in its JSON, so the decoded texts count too.
        if not any(text in each for each in _texts([searched, None if "text" in check else data])):
            return Mismatch(_containing(text), shown(searched) if "text" in check and any(_texts(searched)) else answer)
    if "graph" in check and (missing := first_missing(check["graph"], data)):
        return Mismatch(*missing)
    return None


def field(value: Any, name: str) -> Any:
    """`length` is the size of a list or a text. A name may lead into text that is JSON, as a tool's arguments are."""
    for part in name.split("."):
        inner = _parsed(value) if isinstance(value, str) else value
        if isinstance(inner, dict) and part in inner:
            value = inner[part]
        elif part == "length" and isinstance(value, (list, str)):
            value = len(value)
        elif isinstance(inner, list) and part.isdecimal() and len(part) < 10 and int(part) < len(inner):
            value = inner[int(part)]
        else:
            return _ABSENT
    return value


def _texts(value: Any) -> Iterator[str]:
    left = [value]
    while left:
        item = left.pop()
        if isinstance(item, str):
            yield item
        elif isinstance(item, (dict, list)):
            left += item.values() if isinstance(item, dict) else item


def _parsed(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return _ABSENT
