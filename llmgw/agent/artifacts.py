"""Artifacts: folders that are copied between nodes and the controller's state directory, in numbered pieces.

An artifact (`item` is its name) exists only once it is complete and has its manifest, which holds the digest of every
piece. Until then it has a hidden name, and an interrupted transfer resumes from there.

A copy that is found damaged as it is read is set aside. The node then lacks the artifact, so a plan brings another.
"""

from __future__ import annotations

import errno
import hashlib
import os
import re
import stat
from contextlib import AbstractContextManager, suppress
from itertools import islice
from pathlib import Path

from llmgw.agent import records
from llmgw.agent.formats import ArtifactManifest
from llmgw.protocol.agent import ArtifactFile, Manifest
from llmgw.protocol.errors import ErrorKind, Refusal

PIECE_BYTES = 2**20
MAX_FILES = 100_000
MANIFEST = ".llmgw.json"
_CACHE_METADATA = (MANIFEST, ".users")  # the weights cache keeps these beside a download's files
_DAMAGE = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EIO)  # other errors say nothing of the file
_ITEM = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*")


def checksum(piece: bytes) -> str:
    return hashlib.sha256(piece).hexdigest()


def _remove(path: Path) -> None:
    import shutil

    path.unlink() if path.is_symlink() else shutil.rmtree(path, ignore_errors=True)


def _inside(folder: Path, name: str) -> Path:
    if name == MANIFEST or any(part in ("", ".", "..") for part in name.split("/")):
        raise Refusal(f"{name!r} is not a valid name for a file of an artifact")
    return folder / name


def _files(folder: Path) -> Manifest | None:
    found = records.read(folder / MANIFEST, ArtifactManifest)
    return found["files"] if found else None


class ArtifactStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, item: str, staging: bool = False) -> Path:
        if not _ITEM.fullmatch(item):
            raise Refusal(f"{item!r} is not a valid name for an artifact")
        return self.folder / (f".{item}.part" if staging else item)

    def items(self) -> list[str]:
        """The artifacts' names. A link into a shared folder is not followed, since the mount may hang."""
        with suppress(FileNotFoundError):
            return sorted(name for name in os.listdir(self.folder) if name[0] != ".")
        return []

    def manifest(self, item: str) -> Manifest:
        found = _files(self.path(item))
        if found is None:
            raise self._set_aside(item, "its list of files cannot be read")
        return found

    def piece(self, item: str, name: str, number: int, digest: str) -> bytes:
        try:
            with _inside(self.path(item), name).open("rb") as file:
                if checksum(piece := os.pread(file.fileno(), PIECE_BYTES, number * PIECE_BYTES)) == digest:
                    return piece
            fault = f"piece {number} of {name} does not have its digest"
        except OSError as error:
            if error.errno not in _DAMAGE:
                raise
            fault = f"{name} cannot be read: {error.strerror}"
        own = self.manifest(item).get(name)
        if not own or digest not in own["pieces"][number : number + 1]:
            raise Refusal(f"{item} has changed")
        raise self._set_aside(item, fault)

    def verify(self, item: str) -> None:
        """Reads all of it, and raises unless it is here and sound."""
        for name, file in self.manifest(item).items():
            for number, digest in enumerate(file["pieces"]):
                self.piece(item, name, number, digest)

    def _aside(self, item: str) -> Path:
        return self.folder / f".{item}.damaged"

    def _set_aside(self, item: str, fault: str) -> Refusal:
        if not self.path(item).exists():
            return Refusal(f"{item} is not here", ErrorKind.DOWNLOAD)
        with self._locked(), suppress(OSError):
            _remove(self._aside(item))
            self.path(item).rename(self._aside(item))
        return Refusal(f"the copy of {item} is damaged, and is set aside: {fault}", ErrorKind.NODE)

    def damage(self) -> list[str]:
        """The copies that were set aside, and that no sound one has replaced."""
        return [f"{path} is damaged, and may be deleted" for path in sorted(self.folder.glob(self._aside("*").name))]

    def _locked(self) -> AbstractContextManager[None]:
        self.folder.mkdir(parents=True, exist_ok=True)
        return records.locked(self.folder / ".lock")

    def begin(self, item: str, manifest: Manifest) -> dict[str, int] | None:
        """By file, the first piece that is needed. None: the item is here already."""
        staging = self.path(item, staging=True)
        with self._locked():
            if self.path(item).exists():
                return None
            if _files(staging) != manifest:
                _remove(staging)
                staging.mkdir()
                records.write(staging / MANIFEST, {"files": manifest})
            needed = {}
            for name, file in manifest.items():
                path = _inside(staging, name)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.touch(0o755 if file["executable"] else 0o644)
                needed[name] = max(0, (path.stat().st_size - 1) // PIECE_BYTES)  # the last piece may be incomplete
            return needed

    def put(self, item: str, name: str, number: int, piece: bytes, digest: str) -> None:
        if checksum(piece) != digest:
            raise Refusal(f"piece {number} of {name} in {item} does not have its digest")
        with self._locked():
            if not self.path(item).exists():
                with _inside(self.path(item, staging=True), name).open("r+b") as file:
                    file.seek(number * PIECE_BYTES)
                    file.write(piece)
                    file.flush()
                    os.fsync(file.fileno())

    def finish(self, item: str) -> None:
        staging = self.path(item, staging=True)
        with self._locked():
            if not self.path(item).exists():
                files = _files(staging)
                if files is None or any(
                    (staging / name).stat().st_size != file["size"] for name, file in files.items()
                ):
                    raise Refusal(f"{item} has not arrived whole")
                staging.rename(self.path(item))
                _remove(self._aside(item))

    def seal(self, item: str, source: Path, extra: dict[str, bytes] | None = None, follow: bool = False) -> None:
        """Makes an artifact from a file, or from a folder's regular files.

        Symlinks are skipped unless `follow` is set, since a job could link to a file that only this process may read.
        """
        staging, files = self.path(item, staging=True), {}
        _remove(staging)
        staging.mkdir(parents=True)
        walked = (Path(top, name) for top, _, names in os.walk(source, followlinks=follow) for name in names)
        found = list(islice(walked, MAX_FILES + 1)) if source.is_dir() else [source]
        if len(found) > MAX_FILES:
            raise Refusal(f"{source} has more than the limit of {MAX_FILES} files")
        for path in sorted(found):
            name = str(path.relative_to(source)) if path != source else path.name
            real = path.resolve() if follow else path
            if stat.S_ISREG(real.lstat().st_mode) and name.partition("/")[0] not in (*_CACHE_METADATA, *(extra or ())):
                files[name] = _copy(real, staging / name)
        for name, data in (extra or {}).items():
            (staging / name).write_bytes(data)
            files[name] = described(data)
        records.write(staging / MANIFEST, {"files": files})
        with self._locked():
            self.drop(item)
            staging.rename(self.path(item))

    def link(self, item: str, shared: Path) -> bool:
        """Links to the artifact in a folder that the nodes share. Returns whether this store has the artifact now."""
        target = ArtifactStore(shared).path(item)
        with self._locked():
            if target.exists() and not self.path(item).exists():
                self.path(item).unlink(missing_ok=True)
                self.path(item).symlink_to(target)
            return self.path(item).exists()

    def drop(self, item: str) -> None:
        path = self.path(item)
        _remove(self._aside(item))
        if path.is_symlink():
            _remove(path.resolve())
            path.unlink()
        elif path.exists():
            _remove(path.rename(path.with_name(f".{item}.{os.urandom(4).hex()}")))


def described(data: bytes) -> ArtifactFile:
    pieces = [checksum(data[at : at + PIECE_BYTES]) for at in range(0, len(data), PIECE_BYTES)]
    return {"size": len(data), "executable": data.startswith(b"#!"), "pieces": pieces}


def _copy(source: Path, target: Path) -> ArtifactFile:
    target.parent.mkdir(parents=True, exist_ok=True)
    pieces = []
    with open(os.open(source, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as read, target.open("wb") as written:
        while piece := read.read(PIECE_BYTES):
            written.write(piece)
            pieces.append(checksum(piece))
        written.flush()
        os.fsync(written.fileno())
        executable = bool(os.fstat(read.fileno()).st_mode & stat.S_IXUSR)
        target.chmod(0o755 if executable else 0o644)
        return {"size": written.tell(), "executable": executable, "pieces": pieces}
