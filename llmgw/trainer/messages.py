"""The messages of one training example, from the ways in which people write them to the way that templates read."""

from __future__ import annotations

import json
import re
import unicodedata
from collections.abc import Callable, Iterator
from typing import Any

from llmgw.trainer.rows import JSON, Bad, Number, fields

Message = dict[str, Any]
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}
REASONING = ("reasoning_content", "reasoning", "thinking")


def text(name: str, value: Any, *, may_be_empty: bool = False) -> str:
    """Blank lines around it go, and the first line keeps its indent. A lone space before a word is no indent."""
    if value is not None and not isinstance(value, str):
        raise Bad(f'"{name}" must be text')
    if not (value and value.strip()):
        if may_be_empty:
            return ""
        raise Bad(f'"{name}" is empty')
    if re.search("[\0\ud800-\udfff]", value):
        raise Bad(f'"{name}" has a NUL, or half of a character')
    body = value.strip()
    indent = value[: len(value) - len(value.lstrip())].rpartition("\n")[2]
    is_indent = not indent.strip(" \t") and (indent != " " or "\n " in body)
    return unicodedata.normalize("NFC", indent * is_indent + body)


def parsed(name: str, value: Any) -> Any:
    """A table's cell, and some formats, have JSON as text."""
    if not isinstance(value, str):
        return value
    try:
        return JSON.decode(value.strip())
    except (ValueError, RecursionError):
        raise Bad(f'"{name}" is text, and not JSON') from None


def plain(value: Any) -> Any:
    """As JSON means it, with numbers as numbers."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    if isinstance(value, Number):
        return json.loads(value)
    if value is None or isinstance(value, (str, bool)):
        return value
    raise Bad(f"it has a value of the type {type(value).__name__}, which JSON lacks")


def counts(name: str, value: Any) -> bool:
    """Whether a weight leaves its answer in the loss."""
    word = str(value).strip().lower()
    if word not in ("0", "0.0", "false", "1", "1.0", "true"):
        raise Bad(
            f'"{name}" is {word[:20]}, and llmgw knows only 0 and 1', "to do without it, list it in ignore_fields"
        )
    return word in ("1", "1.0", "true")


def read_messages(name: str, value: Any, ignored: set[str], note: Callable[[str], None]) -> list[Message]:
    """`note` gets the name of each field that is not used."""
    items = parsed(name, value)
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise Bad(f'"{name}" must be a list of {{"role": ..., "content": ...}}')
    found = []
    for item in items:
        given = {key: each for key, each in fields(item).items() if key not in ignored and each is not None}
        found.append(_message(given))
        for key in given:
            note(f"{name}.{key}")
    return found


def _message(given: dict[str, Any]) -> Message:
    """It takes the fields that it uses out of `given`."""
    written = str(given.pop("role", None) or given.pop("from", "")).lower()
    if not (role := _ROLES.get(written)):
        raise Bad(f'a message\'s "role" is "{written[:30]}", and must be system, developer, user, assistant or tool')
    content, thoughts = _parts(given.pop("content") if "content" in given else given.pop("value", None))
    if role != "assistant":
        keys: tuple[str, ...] = ("name", "tool_call_id") if role == "tool" else ()
        names = {key: str(given.pop(key)) for key in keys if key in given}
        return {"role": role, "content": text("content", content, may_be_empty=role == "tool"), **names}
    calls = given.pop("tool_calls", None) or given.pop("function_call", None)
    if written == "function_call":
        content, calls = "", content
    message: Message = {"role": role, "content": text("content", content, may_be_empty=bool(calls))}
    if calls:
        calls = parsed("tool_calls", calls)
        message["tool_calls"] = [_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    thoughts = next((given.pop(key) for key in REASONING if key in given), thoughts)
    if thoughts := text("reasoning_content", thoughts, may_be_empty=True):
        message["reasoning_content"] = thoughts
    if not all([counts(key, given.pop(key)) for key in ("weight", "loss", "train") if key in given]):  # noqa: C419
        message["weight"] = 0
    return message


def _parts(content: Any) -> tuple[Any, str]:
    """The text, and any reasoning. Parts are joined as vLLM and llama.cpp join those of a request."""
    if not isinstance(content, list):
        return content, ""
    found: dict[str, list[str]] = {"text": [], "thinking": []}
    for kind, words in _each_part(content):
        found[kind].append(words)
    return "\n".join(found["text"]), "\n".join(found["thinking"])


def _each_part(parts: list[Any]) -> Iterator[tuple[str, str]]:
    for part in (each if isinstance(each, dict) else {"type": "text", "text": each} for each in parts):
        kind = str(part.get("type", "text")).removeprefix("input_").removeprefix("output_")
        if kind not in ("text", "thinking") or not isinstance(part.get(kind), str):
            raise Bad(f'a part of the content has the type "{kind[:30]}", and llmgw trains only on text')
        yield kind, part[kind]


def _call(call: Any) -> dict[str, Any]:
    """Templates want the arguments as an object, where OpenAI's format has them as text."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise Bad("a tool call needs the function's name")
    arguments = plain(parsed("arguments", function.get("arguments") or {}))
    id = {"id": str(call["id"])} if call.get("id") else {}
    return {**id, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def read_tools(value: Any) -> list[dict[str, Any]]:
    tools = parsed("tools", value)
    if not isinstance(tools, list):
        raise Bad('"tools" must be a list')
    functions = [
        tool.get("function", tool) if isinstance(tool, dict) else None
        for tool in plain([parsed("tools", each) for each in tools])
    ]
    if not all(isinstance(function, dict) and isinstance(function.get("name"), str) for function in functions):
        raise Bad('each of the "tools" needs a name')
    return [{"type": "function", "function": function} for function in functions]
