"""Small JSON files that survive a crash at any moment, and the locks around them."""

from __future__ import annotations

import errno
import fcntl
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypedDict, TypeVar

from llmgw.protocol.check import Malformed, checked
from llmgw.protocol.errors import Refusal

Json = dict[str, Any]
FORMAT = 1
_SECTOR = 512
_BALLAST = "ballast"
_BALLAST_BYTES = 2**20


T = TypeVar("T")
_Versioned = TypedDict("_Versioned", {"format": int}, total=False)  # noqa: UP013 - its annotation must not be text


class Damaged(Exception):
    """A record that exists, and cannot be used."""


def load(path: Path, kind: type[T]) -> T | None:
    """The record, or None if there is none. Raises Damaged if it cannot be read or does not have this type."""
    try:
        record = json.loads(path.read_bytes())
        version = checked(record, _Versioned).get("format", FORMAT)
        if version > FORMAT:
            raise Refusal(f"{path} was written by a later llmgw (format {version}); upgrade this controller")
        return checked(record, kind)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise Damaged(f"{path} cannot be read: {error.strerror}") from None
    except Malformed as error:
        raise Damaged(f"{path} is damaged: {error}") from None
    except (ValueError, RecursionError):
        raise Damaged(f"{path} is damaged: it is not JSON") from None


def read(path: Path, kind: type[T]) -> T | None:
    """Like `load`, but a damaged record counts as none. Its next write replaces it."""
    try:
        return load(path, kind)
    except Damaged:
        return None


def damage(path: Path, kind: type[object]) -> list[str]:
    """What is wrong with the record, if anything."""
    try:
        load(path, kind)
    except Damaged as error:
        return [str(error)]
    return []


def _serialized(record: Mapping[str, object]) -> bytes:
    return json.dumps({**record, "format": FORMAT}, separators=(",", ":")).encode()


def holds(path: Path, record: Mapping[str, object]) -> bool:
    """Whether the file is exactly what `write` would make of this record."""
    with suppress(OSError):
        return path.read_bytes() == _serialized(record)
    return False


def write(path: Path, record: Mapping[str, object], *, durable: bool = True) -> None:
    data = _serialized(record)
    try:
        _replace(path, data, durable)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not _drop_ballast(path):
            raise
        _replace(path, data, durable)


def overwrite(path: Path, record: Mapping[str, object]) -> None:
    """Writes in place, which works on a full disk.

    The record must fit in one sector, and be read only under the lock that its writer holds.
    """
    data = _serialized(record).ljust(_SECTOR)
    try:
        with path.open("r+b") as file:
            file.write(data)
            file.truncate()
            file.flush()
            os.fsync(file.fileno())
    except OSError:  # there is no file yet, or it is damaged
        write(path, record)


def _replace(path: Path, data: bytes, durable: bool) -> None:
    staging = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with open(os.open(staging, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644), "wb") as file:
            file.write(data)
            file.flush()
            if durable:
                os.fsync(file.fileno())
        make_way(path)
        staging.replace(path)
    finally:
        staging.unlink(missing_ok=True)


def make_way(path: Path) -> None:
    """Deletes an empty folder where a file belongs. Only damage leaves one there."""
    with suppress(OSError):
        path.rmdir()


def keep_ballast(folder: Path) -> None:
    """Reserves a little disk space, so that on a full disk a lease can still be taken and a replica stopped."""
    path = folder / _BALLAST
    if not path.exists():
        with suppress(OSError):
            room = os.statvfs(folder)
            if room.f_bavail * room.f_frsize > 4 * _BALLAST_BYTES:
                path.write_bytes(os.urandom(_BALLAST_BYTES))


def _drop_ballast(near: Path) -> bool:
    ballast = next((folder / _BALLAST for folder in near.parents[0].parents if (folder / _BALLAST).exists()), None)
    if ballast:
        ballast.unlink(missing_ok=True)
    return ballast is not None


@contextmanager
def locked(path: Path, mode: int = fcntl.LOCK_EX) -> Iterator[None]:
    """A file lock that excludes both threads and processes, and is released when its holder exits."""
    make_way(path)
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o644)
    try:
        fcntl.flock(descriptor, mode)
        yield
    finally:
        os.close(descriptor)
