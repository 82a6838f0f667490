"""The folders that hold commits' files. A damaged one would read as a different config, so each use checks it."""

import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from llmgw.agent.records import make_way

KEPT_FOR = 86400  # after its last use, since a config may name key files among its own


class Checkouts:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def get(self, sha: str, fill: Callable[[Path], None]) -> Path:
        """`fill` writes the commit's files into an empty folder, and may use that folder's parent as scratch space."""
        tree, checksum = self.folder / sha, self.folder / f"{sha}.sha256"
        with suppress(OSError):
            if self.keep(sha) and checksum.read_bytes() == _checksum(tree):
                return tree
        self.folder.mkdir(exist_ok=True)
        self._delete_old()
        with tempfile.TemporaryDirectory(prefix=".", dir=self.folder) as scratch:
            (fresh := Path(scratch, "tree")).mkdir()
            fill(fresh)
            make_way(checksum)
            checksum.write_bytes(wanted := _checksum(fresh))
            if tree.exists() and not _has_checksum(tree, wanted):
                tree.rename(Path(scratch, "damaged"))
            try:
                fresh.rename(tree)
            except OSError:
                if not _has_checksum(tree, wanted):  # else it was sound, or another command was first
                    raise
        return tree

    def keep(self, sha: str) -> bool:
        with suppress(FileNotFoundError):
            os.utime(self.folder / sha)
            return True
        return False

    def _delete_old(self) -> None:
        for old in self.folder.iterdir():
            with suppress(FileNotFoundError):  # another command is deleting it
                if old.is_dir() and old.stat().st_mtime < time.time() - KEPT_FOR:
                    old.with_name(f"{old.name}.sha256").unlink(missing_ok=True)
                    # Renamed first, so that a half-deleted tree is never read as a config.
                    shutil.rmtree(old.rename(old.with_name(f".{old.name.lstrip('.')}")), ignore_errors=True)


def _has_checksum(tree: Path, wanted: bytes) -> bool:
    with suppress(OSError):
        return _checksum(tree) == wanted
    return False


def _checksum(tree: Path) -> bytes:
    total = hashlib.sha256()
    for folder, folders, files in os.walk(tree):
        folders.sort()
        for name in sorted([*folders, *files]):
            path = Path(folder, name)
            total.update(bytes(path.relative_to(tree)) + b"\0")
            if path.is_symlink():
                total.update(bytes(path.readlink()) + b"\0")
            elif path.is_file():
                with path.open("rb") as file:
                    total.update(hashlib.file_digest(file, "sha256").digest())
    return total.hexdigest().encode()
