"""The metadata at the head of a GGUF file."""

from __future__ import annotations

import struct
from typing import Any, Callable

MAX_HEADER_BYTES = 64 * 2**20
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9


def metadata(read: Callable[[int], bytes]) -> dict[str, Any]:
    """`read` gives the next bytes from an offset. An array of text is given as its length. Raises ValueError."""
    return _Header(read).metadata()


class _Header:
    def __init__(self, read: Callable[[int], bytes]) -> None:
        self._read, self._data, self._at = read, bytearray(), 0

    def metadata(self) -> dict[str, Any]:
        if self._take(4) != b"GGUF" or self._number("I") < 2:
            raise ValueError("it is not a GGUF file of version 2 or later")
        _tensors, pairs = self._number("Q"), self._number("Q")
        return {self._value(_STRING): self._value(self._number("I")) for _ in range(pairs)}

    def _value(self, kind: int, nested: bool = False) -> Any:
        if kind == _STRING:
            return self._take(self._number("Q")).decode(errors="replace")
        if kind == _ARRAY and not nested:
            kind, length = self._number("I"), self._number("Q")
            items = [self._value(kind, nested=True) for _ in range(length)]
            return length if kind == _STRING else items
        if kind not in _NUMBERS:
            raise ValueError(f"its header has a value of type {kind}")
        return self._number(_NUMBERS[kind])

    def _number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._take(struct.calcsize(f"<{code}")))[0]

    def _take(self, length: int) -> bytearray:
        self._at += length
        while len(self._data) < self._at:
            more = self._read(len(self._data)) if self._at <= MAX_HEADER_BYTES else b""
            if not more:
                raise ValueError("its header is cut off, or past the limit of size")
            self._data += more
        return self._data[self._at - length : self._at]
