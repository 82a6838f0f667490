"""The pointers that Git LFS keeps in a commit, in place of large files."""

import re
from typing import NamedTuple

MAX_POINTER_BYTES = 1024
_POINTER = re.compile(
    rb"version https://git-lfs\.github\.com/spec/v1\r?\n(?:ext-.*\n)*oid sha256:([0-9a-f]{64})\r?\nsize (\d{1,18})\s*"
)


class Pointer(NamedTuple):
    sha256: str
    size: int


def pointer_in(data: bytes) -> Pointer | None:
    found = _POINTER.fullmatch(data) if len(data) <= MAX_POINTER_BYTES else None
    return Pointer(found[1].decode(), int(found[2])) if found else None
