"""Folders that are built once and then shared, also between machines.

An entry is complete only once it has its manifest, which is written last. Its lock is a file beside it.
"""

from __future__ import annotations

import fcntl
import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Callable

from llmgw.agent import records
from llmgw.agent.formats import WeightsManifest
from llmgw.agent.home import short_hash
from llmgw.agent.records import Json
from llmgw.protocol.errors import ErrorKind, Refusal

MANIFEST = ".llmgw.json"
MARGIN_BYTES = 256 * 2**20  # left free for records and logs


def entry_name(title: str, *identity: object) -> str:
    return f"{re.sub(r'[^A-Za-z0-9.]+', '-', title).strip('-.')[:80]}-{short_hash(*identity)}"


def image_entry_name(image: str, reference: str) -> str:
    return entry_name(f"image {image.partition('@')[0]}", reference)


def lock_of(entry: Path) -> Path:
    return entry.with_name(f".{entry.name}.lock")


def is_complete(entry: Path) -> bool:
    """A damaged manifest counts too. Building the entry again would delete files that running engines use."""
    return os.path.lexists(entry / MANIFEST)


def has_file(path: Path, size: int | None) -> bool:
    """A file that was emptied or cut short counts as missing. `size` is None if it was not recorded."""
    with suppress(FileNotFoundError):
        return size in (path.stat().st_size, None)
    return False


def is_being_built(entry: Path) -> bool:
    with suppress(BlockingIOError), records.locked(lock_of(entry), fcntl.LOCK_EX | fcntl.LOCK_NB):
        return False
    return True


def building(entry: Path, announce: Callable[[str], None]) -> AbstractContextManager[None]:
    """The entry's lock."""
    entry.parent.mkdir(parents=True, exist_ok=True)
    if is_being_built(entry):
        announce(f"waiting for another replica to fetch {entry.name}")
    return records.locked(lock_of(entry))


def get_or_build(
    entry: Path,
    build: Callable[[], Json],
    announce: Callable[[str], None],
    *,
    resumes: bool = False,
    is_whole: Callable[[Path], bool] = is_complete,
) -> None:
    """Unless the entry `is_whole`, calls `build`, which returns the manifest.

    The entry's folder is emptied first, unless the build `resumes`.
    """
    if is_whole(entry):
        return
    with building(entry, announce):
        if not is_whole(entry):
            if not resumes:
                import shutil

                shutil.rmtree(entry, ignore_errors=True)
            entry.mkdir(exist_ok=True)
            records.write(entry / MANIFEST, build())


def complete_entries(folder: Path) -> list[Path]:
    with suppress(OSError):
        return sorted(filter(is_complete, folder.iterdir()))
    return []


def downloads(folder: Path) -> Iterator[tuple[Path, WeightsManifest]]:
    for entry in complete_entries(folder):
        if manifest := records.read(entry / MANIFEST, WeightsManifest):
            yield entry, manifest


def downloaded_sources(folder: Path) -> dict[str, str]:
    """Each with its commit."""
    return {source: manifest["commit"] for _, manifest in downloads(folder) for source in manifest["sources"]}


def require_disk(folder: Path, needed: int, doing: str) -> None:
    room = os.statvfs(folder)
    free = room.f_bavail * room.f_frsize
    if needed and needed + MARGIN_BYTES > free:
        sizes = f"{(needed + MARGIN_BYTES) / 1e9:.2f} GB, and {folder} has {free / 1e9:.2f} GB free"
        raise Refusal(f"not enough disk: {doing} needs {sizes}", ErrorKind.DOWNLOAD)


def size(folder: Path, counted: set[int]) -> int:
    """The bytes of the files whose inodes are not in `counted`, which they then join. So hard links count once."""
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):
                if (status := os.lstat(os.path.join(parent, name))).st_ino not in counted:
                    counted.add(status.st_ino)
                    total += status.st_size
    return total
