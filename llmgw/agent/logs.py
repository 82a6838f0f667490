"""A replica's log: written with its secrets taken out, kept to a bounded size, and read back."""

from __future__ import annotations

import os
import select
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Callable

MAX_BYTES = 8 * 2**20  # of the log, and of the rotated log
_TAIL_BYTES = 2**20
_LONGEST_LINE = 2**16


class Redactor:
    def __init__(self, secrets: Iterable[str]) -> None:
        lines = {line.strip().encode() for secret in secrets for line in secret.splitlines()}
        # Redacting a value of a few letters would garble the log, and the gaps would reveal the value.
        self._secrets = sorted((line for line in lines if len(line) >= 4), key=len, reverse=True)
        self.longest = len(self._secrets[0]) if self._secrets else 0

    def clean(self, data: bytes) -> bytes:
        for secret in self._secrets:
            data = data.replace(secret, b"[secret]")
        return data

    def clean_text(self, text: str) -> str:
        return self.clean(text.encode(errors="replace")).decode()


class LogWriter:
    """Copies a pipe to the log, by whole lines so that no secret is split. A full disk loses only lines."""

    def __init__(self, pipe: int, path: Path, redactor: Redactor) -> None:
        self._pipe, self._path, self._redactor = pipe, path, redactor
        self._pending = b""
        self._lock = threading.Lock()
        threading.Thread(target=self._copy, daemon=True).start()

    def _copy(self) -> None:
        while select.select([self._pipe], [], []):
            self._take()

    def _take(self) -> bool:
        with self._lock:
            if not select.select([self._pipe], [], [], 0)[0]:
                return False
            data = self._redactor.clean(self._pending + os.read(self._pipe, 2**16))
            end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
            if len(data) - end > _LONGEST_LINE + self._redactor.longest:
                end = len(data) - self._redactor.longest
            self._append(data[:end])
            self._pending = data[end:]
            return True

    def flush(self) -> None:
        for _ in range(64):  # at most one pipe's worth, in case a process is still writing
            if not self._take():
                break
        with self._lock:
            self._append(self._pending and self._pending + b"\n")
            self._pending = b""

    def _append(self, data: bytes) -> None:
        with suppress(OSError):
            with self._path.open("ab") as file:
                file.write(data)
                full = file.tell() > MAX_BYTES
            if full:
                self._path.replace(_previous(self._path))


def _previous(path: Path) -> Path:
    return path.with_name(path.name + ".1")


def _end_of(path: Path, until: int | None = None) -> bytes:
    try:
        with path.open("rb") as file:
            end = file.seek(0, os.SEEK_END) if until is None else until
            return file.read(end - file.seek(max(0, end - _TAIL_BYTES)))
    except FileNotFoundError:
        return b""


def tail(path: Path, lines: int, until: int | None = None) -> list[str]:
    data = _end_of(path, until)
    if len(data) < _TAIL_BYTES and data.count(b"\n") < lines:
        data = _end_of(_previous(path)) + data
    return data.decode(errors="replace").splitlines()[-lines:] if lines else []


def follow(path: Path, lines: int, has_ended: Callable[[], bool] = bool) -> Iterator[list[str]]:
    """The last lines, then new ones as they come, across rotations, until the folder goes or `has_ended()`."""
    ended = False
    while path.parent.exists() and not ended:
        ended = has_ended()
        with suppress(FileNotFoundError), path.open("rb") as file:
            if lines >= 0:
                yield tail(path, lines, file.seek(0, os.SEEK_END))
            current = True
            while current:
                ended = has_ended()
                current = not ended and path.exists() and path.stat().st_ino == os.fstat(file.fileno()).st_ino
                yield file.read().decode(errors="replace").splitlines()
                time.sleep(0.1)
        lines = -1  # a log that follows a rotation is read from its start
        time.sleep(0.1)
