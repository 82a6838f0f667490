"""Checks data against the JSON Schemas in `schemas/`, and types YAML's unquoted scalars by them."""

import json
import re
from collections.abc import Callable
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from llmgw.config.precheck import Schema, precheck
from llmgw.config.problems import Fault
from llmgw.config.tree import Document, Items, Map, Plain

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel carries the folder inside the package; a checkout has it beside.
FOLDER = _PACKAGE / "schemas" if (_PACKAGE / "schemas").is_dir() else _PACKAGE.parent / "schemas"

# No leading zero: YAML 1.1 reads 010 as 8 and YAML 1.2 as 10, so it is neither.
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9_]{0,17})(?<!_)")
_FLOAT = re.compile(r"[-+]?((0|[1-9][0-9]{0,17})(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]{1,2})?")
_JSON_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,18})(\.[0-9]{1,30})?([eE][-+]?[0-9]{1,2})?")
_JSON_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None}
_ANY: Schema = {}
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


@cache
def schema(name: str) -> Schema:
    """The named schema with its references filled in."""
    whole = json.loads((FOLDER / f"{name}.schema.json").read_bytes())
    definitions = whole.pop("definitions")

    def inline(part: Any) -> Any:
        if isinstance(part, list):
            return [inline(item) for item in part]
        if not isinstance(part, dict):
            return part
        # Draft 7 ignores what stands beside a reference, so a described one is wrapped in allOf.
        reference = part.get("$ref") or part.get("allOf", [{}])[0].get("$ref")
        if reference:
            return inline(definitions[reference.rpartition("/")[2]])
        return {key: inline(value) for key, value in part.items()}

    inlined: Schema = inline(whole)
    return inlined


def faults(name: str, data: Any) -> list[Fault]:
    """Everything that the schema finds wrong. jsonschema is loaded only for data that the precheck does not accept."""
    if _precheck(name)(data):
        return []
    from llmgw.config.faults import explain

    return explain(schema(name), data)


@cache
def _precheck(name: str) -> Callable[[Any], bool]:
    return precheck(schema(name))


def typed(name: str, document: Document) -> Any:
    """The document as plain data, each unquoted scalar read as the type that its setting has."""
    return _typed(document.root, schema(name))


def _typed(value: Any, rule: Schema) -> Any:
    kind = type(value)
    if kind is Plain:
        return _scalar(str(value), rule)
    if "x-json" in rule:
        return _as_json(value)
    if kind is Map:
        known, other = rule.get("properties", _ANY), rule.get("additionalProperties") or _ANY
        data = dict(value)
        for key, item in value.items():
            if type(item) is Plain:
                data[key] = _scalar(str(item), known.get(key, other))
            elif type(item) is not str:
                data[key] = _typed(item, known.get(key, other))
        return data
    if kind is Items:
        each = rule.get("items", _ANY)
        return [_typed(item, each) for item in value]
    return value


def _as_json(value: Any) -> Any:
    """For data that no schema describes. Unquoted, only what JSON itself would read as such is not text."""
    if type(value) is Map:
        return {key: _as_json(item) for key, item in value.items()}
    if type(value) is Items:
        return [_as_json(item) for item in value]
    if type(value) is not Plain:
        return value
    text = str(value)
    if text.lower() in _JSON_WORDS:
        return _JSON_WORDS[text.lower()]
    return json.loads(text) if _JSON_NUMBER.fullmatch(text) else text


def _scalar(text: str, rule: Schema) -> Any:
    types = rule.get("type", ())
    if text in ("", "~", "null", "Null", "NULL"):
        return {} if types == "object" else [] if "array" in types else None
    if "x-text" in rule:
        return text
    if "integer" in types or "number" in types:
        number = _number(text)
        if number is not None:
            return number
    if "boolean" in types:
        return _BOOLEANS.get(text.lower(), text)
    return text


@lru_cache(maxsize=1024)
def _number(text: str) -> float | None:
    if _INTEGER.fullmatch(text):
        return int(text.replace("_", ""))
    if _FLOAT.fullmatch(text):
        number = float(text)
        return int(number) if number.is_integer() else number
    return None
