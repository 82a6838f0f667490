"""Decides quickly that data conforms to a JSON Schema.

jsonschema is slow to load and to run, and a compiled validator costs more to compile than a large config costs to
check. So this check comes first. It only ever answers "conforms" or "not sure": whatever it does not accept, and any
keyword that it does not know, is left for jsonschema to judge and to explain.
"""

import re
from collections.abc import Callable, Iterator
from functools import cache
from math import inf
from types import NoneType
from typing import Any

Schema = dict[str, Any]
Test = Callable[[Any], object]
Tests = dict[type, Test | None]  # a type that is absent is not accepted; None: every value of the type is

_CLASSES: dict[str, tuple[type, ...]] = {
    "object": (dict,),
    "array": (list,),
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "null": (NoneType,),
}
_ANNOTATIONS = {"$schema", "title", "description", "examples", "patternErrorMessage", "x-text", "x-json", "x-source"}
KNOWN_KEYWORDS = _ANNOTATIONS | {
    *("type", "enum", "allOf", "anyOf", "if", "then"),
    *("minimum", "maximum", "exclusiveMinimum", "pattern", "minLength"),
    *("items", "minItems", "maxItems", "uniqueItems"),
    *("properties", "patternProperties", "additionalProperties", "propertyNames", "required"),
    *("minProperties", "maxProperties"),
}


def precheck(rule: Schema) -> Callable[[Any], bool]:
    """The check for a schema whose references are filled in."""
    tests = _tests(rule)

    def conforms(value: Any) -> bool:
        test = tests.get(type(value), _never)
        return test is None or bool(test(value))

    return conforms


def _never(_: Any) -> bool:
    return False


def _tests(rule: Schema | bool) -> Tests:
    if isinstance(rule, bool):
        return _tests({}) if rule else {}
    if not rule.keys() <= KNOWN_KEYWORDS:
        return {}
    names = rule.get("type", list(_CLASSES))
    classes = {cls for name in ([names] if isinstance(names, str) else names) for cls in _CLASSES[name]}
    return {cls: _all_of([*_of_type(cls, rule), *_of_any_type(cls, rule)]) for cls in classes}


def _all_of(tests: list[Test]) -> Test | None:
    if len(tests) <= 1:
        return tests[0] if tests else None
    first, rest = tests[0], _all_of(tests[1:])
    assert rest
    return lambda value: first(value) and rest(value)


def _of_any_type(cls: type, rule: Schema) -> Iterator[Test]:
    if "enum" in rule:
        yield [choice for choice in rule["enum"] if type(choice) is cls and cls not in (dict, list)].__contains__
    yield from map(precheck, rule.get("allOf", ()))
    if "anyOf" in rule:
        choices = list(map(precheck, rule["anyOf"]))
        yield lambda value: any(conforms(value) for conforms in choices)
    if "if" in rule:
        then, ruled_out = precheck(rule.get("then", {})), _ruled_out(rule["if"])
        yield lambda value: ruled_out(value) or then(value)


def _ruled_out(condition: Schema) -> Test:
    """Whether an `if` is certainly false, because a property has other text than its `enum` lists."""
    enums = {key: rule["enum"] for key, rule in condition.get("properties", {}).items() if "enum" in rule}
    return lambda value: (
        type(value) is dict and any(type(value.get(key)) is str and value[key] not in enums[key] for key in enums)
    )


def _of_type(cls: type, rule: Schema) -> Iterator[Test]:
    if cls in (int, float) and rule.keys() & {"minimum", "maximum", "exclusiveMinimum"}:
        least, most, above = rule.get("minimum", -inf), rule.get("maximum", inf), rule.get("exclusiveMinimum", -inf)
        yield lambda number: least <= number <= most and number > above
    elif cls is str:
        yield from _sized(rule.get("minLength", 0), inf)
        if "pattern" in rule:
            yield re.compile(rule["pattern"]).search
    elif cls is list:
        yield from _sized(rule.get("minItems", 0), rule.get("maxItems", inf))
        if "items" in rule:
            yield _each_item(rule["items"])
        if rule.get("uniqueItems"):
            yield lambda items: {int, str}.issuperset(map(type, items)) and len(set(items)) == len(items)
    elif cls is dict:
        yield from _sized(rule.get("minProperties", 0), rule.get("maxProperties", inf))
        if "propertyNames" in rule:
            valid_name = precheck(rule["propertyNames"])
            yield lambda mapping: all(map(valid_name, mapping))
        if rule.keys() & {"properties", "patternProperties", "additionalProperties", "required"}:
            yield _each_property(rule)


def _sized(least: int, most: float) -> Iterator[Test]:
    if least == 1 and most == inf:
        yield len
    elif least or most < inf:
        yield lambda value: least <= len(value) <= most


def _each_item(rule: Schema) -> Test:
    tests = _tests(rule)

    def conforms(items: list[Any]) -> bool:
        for item in items:
            test = tests.get(type(item), _never)
            if test and not test(item):
                return False
        return True

    return conforms


def _each_property(rule: Schema) -> Test:
    """A property's tests are built when data first has it, since most configs use few of the settings."""
    declared, required = rule.get("properties", {}), frozenset(rule.get("required", ()))
    built: dict[str, Tests] = {}
    additional = cache(lambda: _tests(rule.get("additionalProperties", True)))

    def tests_for(key: str) -> Tests:
        rules = [child for pattern, child in rule.get("patternProperties", {}).items() if re.search(pattern, key)]
        if key not in declared:
            return _tests({"allOf": rules}) if rules else additional()
        built[key] = _tests({"allOf": [declared[key], *rules]} if rules else declared[key])
        return built[key]

    def conforms(mapping: dict[str, Any]) -> bool:
        for key, value in mapping.items():
            try:
                test = built[key][type(value)]
            except KeyError:
                test = (built.get(key) or tests_for(key)).get(type(value), _never)
            if test and not test(value):
                return False
        return mapping.keys() >= required

    return conforms
