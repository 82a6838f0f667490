"""The files of a config, none of which may lie outside its repo."""

import json
import os
import re
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from llmgw.config.lfs import MAX_POINTER_BYTES, Pointer, pointer_in
from llmgw.config.problems import ConfigError, Problem
from llmgw.model.errors import LlmgwError

MAX_FILE_BYTES = 4 * 2**20
MAX_FILES = 20_000
FetchLfs = Callable[[Pointer], Path]  # gives the file that a pointer stands for, or raises LlmgwError
_ALMOST_YAML = re.compile(r"\.(yam|ymal|yalm|ya?ml\.txt)$", re.IGNORECASE)


class File(NamedTuple):
    name: str  # relative to the config's root
    text: str

    def problem(self, line: int, message: str, hint: str = "") -> Problem:
        lines = self.text.split("\n", max(line, 0))
        return Problem(self.name, line, message, hint, lines[line - 1] if 0 < line <= len(lines) else "")


def decoded(name: str, data: bytes) -> File:
    try:
        return File(name, data.decode(json.detect_encoding(data)))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        message = f"the file is not UTF-8: byte 0x{data[error.start]:02x} is from another encoding"
        raise ConfigError([Problem(name, line, message, "save it as UTF-8")]) from None


class Files:
    """Reads below `root`. A link or a `..` may lead anywhere inside `repo`, which holds the root, and no further."""

    def __init__(self, root: Path, repo: Path | None = None, fetch_lfs: FetchLfs | None = None) -> None:
        self._fetch_lfs = fetch_lfs
        self.root = os.path.realpath(root)
        self._repo = os.path.join(os.path.realpath(repo or root), "")
        self._plain: set[str] = set()  # names that a listing showed to be no link

    def exists(self, name: str) -> bool:
        return os.path.lexists(os.path.join(self.root, name))

    def path(self, name: str) -> str:
        path = os.path.join(self.root, name)
        if name in self._plain:
            return path
        path = os.path.realpath(path)
        if not (path + "/").startswith(self._repo):
            raise _refusal(name, "it leads outside the repo")
        if ".git" in path[len(self._repo) :].split("/"):
            raise _refusal(name, "it leads into .git")
        return path

    def read(self, name: str, limit: int = MAX_FILE_BYTES) -> File:
        return decoded(name, self.read_bytes(name, limit))

    def below(self, name: str) -> list[str]:
        """The file, or those in the folder, less hidden ones and Python's caches."""
        if not os.path.isdir(self.path(name)):
            return [name]
        problems: list[Problem] = []
        names = self._listed(name, problems, only_yaml=False)
        if problems:
            raise ConfigError(problems)
        return [name for name in names if "/__pycache__/" not in name]

    def read_bytes(self, name: str, limit: int) -> bytes:
        data = self._as_stored(name, limit)
        pointer = pointer_in(data)
        return self._from_lfs(name, pointer, limit).read_bytes() if pointer else data

    def content_path(self, name: str) -> str:
        """For a file that another program reads. It need not exist."""
        path = self.path(name)
        is_small = os.path.isfile(path) and os.access(path, os.R_OK) and os.path.getsize(path) <= MAX_POINTER_BYTES
        pointer = pointer_in(self._as_stored(name, MAX_FILE_BYTES)) if is_small else None
        return str(self._from_lfs(name, pointer, MAX_FILE_BYTES)) if pointer else path

    def _from_lfs(self, name: str, pointer: Pointer, limit: int) -> Path:
        if pointer.size > limit:
            raise _too_large(name, limit)
        if not self._fetch_lfs:
            fix = "install git-lfs, and run `git lfs pull`"
            raise ConfigError([Problem(name, 0, "it is in Git LFS, and this folder has only its pointer", fix)])
        try:
            return self._fetch_lfs(pointer)
        except LlmgwError as error:
            raise _refusal(name, f"it is in Git LFS, and {error}") from None

    def _as_stored(self, name: str, limit: int) -> bytes:
        try:
            # Without O_NONBLOCK, opening a pipe would wait for ever.
            descriptor = os.open(self.path(name), os.O_RDONLY | os.O_NONBLOCK)
        except OSError as error:
            raise _refusal(name, f"it cannot be read: {error.strerror}") from None
        try:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode):
                raise _refusal(name, "it is not a file")
            if status.st_size > limit:
                raise _too_large(name, limit)
            return os.read(descriptor, status.st_size)
        finally:
            os.close(descriptor)

    def yaml_in(self, folder: str, problems: list[Problem]) -> list[str]:
        """The YAML files below a folder, which may be absent. Hidden files, such as editors leave, are passed over."""
        return self._listed(folder, problems, only_yaml=True) if self.exists(folder) else []

    def _listed(self, folder: str, problems: list[Problem], only_yaml: bool) -> list[str]:
        names = []
        for name in self._walk(folder, set(), problems, only_yaml):
            names.append(name)
            if len(names) > MAX_FILES:
                raise _refusal(folder, f"it holds more than the limit of {MAX_FILES} files")
        return sorted(names)

    def _walk(self, top: str, visited: set[str], problems: list[Problem], only_yaml: bool) -> Iterator[str]:
        # A folder that cannot be listed is an error, never empty: an empty catalog would stop every model.
        folders = [top]
        while folders:
            folder = folders.pop()
            try:
                path = self.path(folder)
                entries = [] if path in visited else sorted(os.scandir(path), key=lambda entry: entry.name)
            except ConfigError as error:
                problems += error.problems
                continue
            except OSError as error:
                problems.append(Problem(folder, 0, f"it cannot be listed: {error.strerror}"))
                continue
            visited.add(path)
            for entry in entries:
                name = f"{folder}/{entry.name}"
                if entry.name.startswith("."):
                    continue
                if _is_folder(entry):
                    folders.append(name)
                elif not only_yaml or entry.name.lower().endswith((".yaml", ".yml")):
                    if not entry.is_symlink():
                        self._plain.add(name)
                    yield name
                elif _ALMOST_YAML.search(entry.name):
                    problems.append(
                        Problem(name, 0, "it would not be read", "end its name with .yaml, or move it away")
                    )


def _is_folder(entry: os.DirEntry[str]) -> bool:
    """A broken link counts as a folder, so that it is reported as one that cannot be listed."""
    if entry.is_symlink():
        return os.path.isdir(entry) or not os.path.exists(entry)
    return entry.is_dir()


def _refusal(name: str, message: str) -> ConfigError:
    return ConfigError([Problem(name, 0, message)])


def _too_large(name: str, limit: int) -> ConfigError:
    return _refusal(name, f"it is larger than the limit of {limit // 2**20} MiB")
