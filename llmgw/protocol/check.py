"""Checks a message that has arrived against its type, so that the code behind it can trust every field.

The checks are made from the annotations that mypy reads, so the two cannot disagree. Unknown keys are allowed, because
a node keeps records that a later release may have written.
"""

from __future__ import annotations

import sys
from collections import abc
from enum import Enum
from functools import cache
from typing import Any, Callable, Generic, Literal, TypeVar, Union, cast, get_args, get_origin, get_type_hints

T = TypeVar("T")

if sys.version_info >= (3, 11):
    from typing import NotRequired as NotRequired
else:

    class NotRequired(Generic[T]):
        """Marks a key of a TypedDict that may be absent."""


_NOT_REQUIRED: object = NotRequired
Check = Callable[[Any], None]
_PLAIN: dict[object, tuple[tuple[type, ...], str]] = {
    str: ((str,), "text"),
    bool: ((bool,), "true or false"),
    int: ((int,), "a whole number"),
    float: ((int, float), "a number"),
    None: ((type(None),), "null"),
    type(None): ((type(None),), "null"),
}


class Malformed(ValueError):
    """Says where in the message the fault is. It never quotes a value, which might be a secret."""

    def __init__(self, fault: str) -> None:
        self.fault = fault
        self.path: list[object] = []

    def __str__(self) -> str:
        return f"{'.'.join(map(str, self.path)) or 'it'} {self.fault}"


def checked(value: object, kind: type[T]) -> T:
    """Returns the value itself, or raises Malformed."""
    check_of(cast(Any, kind))(value)
    return cast(T, value)


@cache
def check_of(kind: Any) -> Check:
    origin, arguments = get_origin(kind), get_args(kind)
    if kind in _PLAIN:
        return _instance(*_PLAIN[kind])
    if origin is Union:
        return _any_of(arguments)
    if origin is Literal:
        return _one_of(arguments)
    if origin in (list, abc.Sequence):
        return _container((list, tuple), "a list", enumerate, check_of(arguments[0]))
    if origin in (dict, abc.Mapping):
        return _container((dict,), "an object", dict.items, check_of(arguments[1]))
    if isinstance(kind, type) and issubclass(kind, Enum):
        return _one_of(tuple(member.value for member in kind))
    if isinstance(kind, type) and issubclass(kind, dict):
        hints = kind.__annotations__
        marked = {key: get_args(hint)[0] for key, hint in hints.items() if get_origin(hint) == _NOT_REQUIRED}
        return fields({**hints, **marked}, kind.__required_keys__ - marked.keys())  # type: ignore[attr-defined]
    if isinstance(kind, type) and issubclass(kind, tuple):
        return _row([check_of(hint) for hint in get_type_hints(kind).values()])
    if kind is Any:
        return lambda _: None
    raise TypeError(f"a message cannot have a field of type {kind!r}")


def fields(kinds: abc.Mapping[str, Any], required: abc.Collection[str]) -> Check:
    """Checks an object that has these keys."""
    checks = [(key, check_of(kind)) for key, kind in kinds.items()]

    def check(value: Any) -> None:
        if not isinstance(value, dict):
            raise Malformed("is not an object")
        for key, check_field in checks:
            try:
                if key in value:
                    check_field(value[key])
                elif key in required:
                    raise Malformed("is missing")
            except Malformed as error:
                error.path.insert(0, key)
                raise

    return check


def _instance(types: tuple[type, ...], name: str) -> Check:
    def check(value: Any) -> None:
        if not isinstance(value, types):
            raise Malformed(f"is not {name}")

    return check


def _one_of(allowed: tuple[object, ...]) -> Check:
    def check(value: Any) -> None:
        if value not in allowed:
            raise Malformed(f"is none of {', '.join(map(str, allowed))}")

    return check


def _container(types: tuple[type, ...], name: str, items: Callable[[Any], Any], check_item: Check) -> Check:
    def check(value: Any) -> None:
        if not isinstance(value, types):
            raise Malformed(f"is not {name}")
        for key, item in items(value):
            try:
                check_item(item)
            except Malformed as error:
                error.path.insert(0, key)
                raise

    return check


def _row(checks: list[Check]) -> Check:
    """A NamedTuple, which JSON writes as a list."""

    def check(value: Any) -> None:
        if not isinstance(value, (list, tuple)) or len(value) != len(checks):
            raise Malformed(f"is not a list of {len(checks)}")
        for check_item, item in zip(checks, value):
            check_item(item)

    return check


def _any_of(kinds: tuple[Any, ...]) -> Check:
    nullable = type(None) in kinds
    checks = [check_of(kind) for kind in kinds if kind is not type(None)]

    def check(value: Any) -> None:
        if value is None and nullable:
            return
        errors = []
        for check_one in checks:
            try:
                check_one(value)
                return
            except Malformed as error:
                errors.append(error)
        raise max(errors, key=lambda error: len(error.path))  # the alternative that came closest

    return check
