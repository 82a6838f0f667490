"""Turns jsonschema's findings into sentences."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from jsonschema import Draft7Validator, ValidationError

from llmgw.config.problems import MOST_SHOWN, Fault, Location, shortened
from llmgw.model.source import respelt
from llmgw.model.text import did_you_mean

_TYPES = {
    "string": "text",
    "integer": "a whole number",
    "number": "a number",
    "boolean": "true or false",
    "object": "a mapping",
    "array": "a list",
}
_BOUNDS = {"minimum": "at least", "maximum": "at most", "exclusiveMinimum": "more than"}


def explain(schema: dict[str, Any], data: Any) -> list[Fault]:
    errors = islice(Draft7Validator(schema).iter_errors(data), 10 * MOST_SHOWN)
    return list(islice((fault for error in errors for fault in _sentences(error)), 10 * MOST_SHOWN))


def _sentences(error: ValidationError) -> Iterator[Fault]:
    where = tuple(error.absolute_path)
    rule: Any = error.schema
    value: Any = error.instance
    if error.validator == "additionalProperties":
        for key in _unknown(rule, value):
            yield Fault(
                (*where, key), f'no setting named "{shortened(key)}"', _hint_for_key(key, rule), unknown_key=True
            )
    elif error.validator == "required":
        # A misspelt key is one mistake, and is reported as such.
        guesses = {did_you_mean(key, rule["properties"]) for key in _unknown(rule, value)[:MOST_SHOWN]}
        for key in rule["required"]:
            if key not in value and did_you_mean(key, [key]) not in guesses:
                yield Fault(where, f'"{key}" is missing', rule["properties"][key].get("description", ""))
    elif "propertyNames" in error.absolute_schema_path:
        yield Fault((*where, value), f"{_shown(value)} is not a valid key", rule["patternErrorMessage"])
    else:
        yield Fault(where, *_wrong_value(error, _subject(where), rule, value))


def _wrong_value(error: ValidationError, subject: str, rule: Any, value: Any) -> tuple[str, str]:
    keyword, expected = str(error.validator), error.validator_value
    if value is None:
        return f"{subject} has no value", "give it one or remove it; quote text that is empty, null or ~"
    if keyword == "type":
        types = [expected] if isinstance(expected, str) else [name for name in rule["type"] if name != "null"]
        wanted = "text" if "x-text" in rule else " or ".join(_TYPES[name] for name in types)
        return f"{subject} must be {wanted}, not {_shown(value)}", _hint_for_type(value, types)
    if keyword == "pattern":
        meant = respelt(value) if "x-source" in rule else None
        return f"{subject} cannot be {_shown(value)}", f"write {meant}" if meant else rule["patternErrorMessage"]
    if keyword == "enum" and rule["type"] == "integer":
        return f"{subject} must be {rule['enum'][-1]}, not {_shown(value)}", "a later format needs a later llmgw"
    if keyword == "enum":
        choices = ", ".join(rule["enum"])
        return f"{subject} must be one of {choices}, not {_shown(value)}", did_you_mean(str(value), rule["enum"])
    if keyword in _BOUNDS:
        return f"{subject} must be {_BOUNDS[keyword]} {expected}, not {_shown(value)}", rule.get("description", "")
    if keyword in ("minItems", "maxItems"):
        return f"{subject} must list {'at least' if keyword == 'minItems' else 'at most'} {expected}", ""
    if keyword in ("minProperties", "maxProperties"):
        return f"{subject} must have one of {' and '.join(rule['properties'])}", ""
    return f"{subject}: {shortened(error.message, 200)}", ""


def _unknown(rule: Any, value: dict[str, Any]) -> list[str]:
    if rule.get("additionalProperties") is not False:
        return []
    patterns = rule.get("patternProperties", ())
    return [key for key in value if key not in rule["properties"] and not any(re.match(p, key) for p in patterns)]


def _hint_for_key(key: str, rule: Any) -> str:
    if "\N{NO-BREAK SPACE}" in key:
        return "the line has a no-break space; type it again with plain spaces"
    if " " in key and "prompt" in rule["properties"]:
        return "inside { }, a comma ends a value; put the prompt in quotes"
    for name, child in rule["properties"].items():
        if key in child.get("items", child).get("properties", ()):
            return f'did you mean to indent it under "{name}"?'
    return did_you_mean(key, rule["properties"]) or f"the settings here are {', '.join(rule['properties'])}"


def _hint_for_type(value: Any, types: list[str]) -> str:
    if isinstance(value, str) and {"integer", "number"} & set(types):
        if re.fullmatch(r"0\d+", value):
            return "a leading zero can mean octal; write it without"
        if re.fullmatch(r"-?\d{1,18}(\.\d+)?", value):
            return "write it without quotes"
    if types == ["array"] and isinstance(value, str):
        return "write a list as [first, second]"
    if "string" in types and isinstance(value, dict | list):
        return "put quotes around it if it is meant as text"
    return ""


def _subject(where: Location) -> str:
    if not where:
        return "the document"
    return f'an entry of "{where[-2]}"' if isinstance(where[-1], int) and len(where) > 1 else f'"{where[-1]}"'


def _shown(value: Any) -> str:
    if isinstance(value, dict | list):
        return "a mapping" if isinstance(value, dict) else "a list"
    return shortened(json.dumps(value, ensure_ascii=False))
