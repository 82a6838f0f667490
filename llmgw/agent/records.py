"""Small JSON files that survive a crash at any moment, and the locks around them."""

from __future__ import annotations

import errno
import fcntl
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from llmgw.protocol.errors import Refusal

Json = dict[str, Any]
FORMAT = 1
_SECTOR = 512
_BALLAST = "ballast"
_BALLAST_BYTES = 2**20


def read(path: Path) -> Json | None:
    """The record, or None if there is none.

    Invalid JSON counts as none: writes are atomic, so llmgw did not write it.
    """
    try:
        record: Json = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    if record.get("format", FORMAT) > FORMAT:
        raise Refusal(f"{path} was written by a later llmgw (format {record['format']}); upgrade this controller")
    return record


def write(path: Path, record: Mapping[str, object], *, durable: bool = True) -> None:
    data = json.dumps({**record, "format": FORMAT}, separators=(",", ":")).encode()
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
    data = json.dumps({**record, "format": FORMAT}, separators=(",", ":")).encode().ljust(_SECTOR)
    try:
        with path.open("r+b") as file:
            file.write(data)
            file.truncate()
            file.flush()
            os.fsync(file.fileno())
    except FileNotFoundError:
        write(path, record)


def _replace(path: Path, data: bytes, durable: bool) -> None:
    staging = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with open(os.open(staging, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644), "wb") as file:
            file.write(data)
            file.flush()
            if durable:
                os.fsync(file.fileno())
        staging.replace(path)
    finally:
        staging.unlink(missing_ok=True)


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
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o644)
    try:
        fcntl.flock(descriptor, mode)
        yield
    finally:
        os.close(descriptor)
