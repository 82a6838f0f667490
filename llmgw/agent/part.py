"""A file that is being downloaded. It gets its name only once it has the right digest.

Pieces arrive in any order. The `prefix` is how much is there without a gap, and that is what a later run resumes from,
and what peers may copy. A journal beside the file records it. A file without a journal was written in order.
"""

from __future__ import annotations

import hashlib
import os
import time
from pathlib import Path
from typing import Callable

from llmgw.agent import records
from llmgw.agent.formats import DownloadJournal

_BLOCK = 2**20
_HASHED_AT_ONCE = 64 * _BLOCK  # so that progress is still reported while a long prefix is read again


def partial(path: Path) -> Path:
    return path.with_name(f".{path.name}.part")


def _journal(path: Path) -> Path:
    return path.with_name(f".{path.name}.prefix")


def bytes_on_disk(path: Path) -> int:
    """How many of the file's bytes need not be fetched again."""
    if path.exists() or not partial(path).exists():
        return path.stat().st_size if path.exists() else 0
    size, journal = partial(path).stat().st_size, records.read(_journal(path), DownloadJournal)
    return max(0, min(size, journal["prefix"])) if journal else size


class Part:
    def __init__(self, path: Path, size: int | None, digest: str, watcher: Callable[[Part], None]) -> None:
        """`digest` is a SHA-256, or the shorter id of a git blob. `watcher` is called often, and may raise."""
        self.path, self.size, self.digest, self._watcher = path, size, digest, watcher
        path.parent.mkdir(parents=True, exist_ok=True)
        self._open(bytes_on_disk(path))

    def _open(self, prefix: int) -> None:
        self._descriptor = os.open(partial(self.path), os.O_RDWR | os.O_CREAT, 0o666)
        self.prefix, self._hashed, self._hasher = prefix, 0, hashlib.sha256()
        self.drop_pieces()
        self._note_prefix()

    def close(self) -> None:
        os.close(self._descriptor)

    def drop_pieces(self) -> None:
        """Keeps only the prefix."""
        os.ftruncate(self._descriptor, self.prefix)
        self.received = self.prefix
        self._end_of: dict[int, int] = {}  # of each run of bytes beyond the prefix, by its start
        self._start_of: dict[int, int] = {}

    def restart(self) -> None:
        """It is a new file, by which a peer that was copying the old one knows to stop."""
        self.prefix = 0
        self._watcher(self)  # first, or peers would be offered as much of the new file as the old one had
        self.discard()
        self.close()
        self._open(0)

    def discard(self) -> None:
        partial(self.path).unlink(missing_ok=True)
        _journal(self.path).unlink(missing_ok=True)

    def write(self, at: int, data: bytes) -> None:
        """One thread at a time."""
        written = 0
        while written < len(data):
            written += os.pwrite(self._descriptor, memoryview(data)[written:], at + written)
        self.received += written
        start = self._start_of.pop(at, at)
        self._end_of[start], self._start_of[at + written] = at + written, start
        while self.prefix in self._end_of:
            self.prefix = self._end_of.pop(self.prefix)
            del self._start_of[self.prefix]

    def follow(self) -> None:
        """Hashes what has arrived, while that is still in memory, and records the progress."""
        end = min(self.prefix, self._hashed + _HASHED_AT_ONCE)
        while self._hashed < end:
            data = os.pread(self._descriptor, min(_BLOCK, end - self._hashed), self._hashed)
            self._hasher.update(data)
            self._hashed += len(data) or end - self._hashed  # a file that was cut short fails by its digest
        if time.monotonic() > self._noted_at + 1:
            self._note_prefix()
        self._watcher(self)

    @property
    def is_followed(self) -> bool:
        return self._hashed == self.prefix

    def _note_prefix(self) -> None:
        self._noted_at = time.monotonic()
        records.write(_journal(self.path), DownloadJournal(prefix=self.prefix), durable=False)

    def finish(self) -> bool:
        """Gives the file its name if it has the digest, and says whether it has."""
        self.follow()
        while not self.is_followed:
            self.follow()
        if (self._blob_id() if len(self.digest) == 40 else self._hasher.hexdigest()) != self.digest:
            return False
        os.fsync(self._descriptor)
        partial(self.path).replace(self.path)
        self.discard()
        return True

    def _blob_id(self) -> str:
        hasher = hashlib.sha1(b"blob %d\0" % self.prefix)
        for at in range(0, self.prefix, _BLOCK):
            hasher.update(os.pread(self._descriptor, _BLOCK, at))
        return hasher.hexdigest()
