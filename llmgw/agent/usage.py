"""This node's copies of the usage sheets, as `records/usage/NAME.SEQUENCE.json`.

A listing thus says which copies are new, and no file has to be read for it.
"""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from llmgw.agent import records
from llmgw.agent.home import Home
from llmgw.protocol.errors import Refusal
from llmgw.protocol.usage import Sheet

_FILE = re.compile(r"(\d{4}-\d\d-\d\d_[0-9a-f]+)\.(\d+)\.(json|damaged)")


class UsageFolder:
    def __init__(self, home: Home) -> None:
        self._folder, self._lock = home.records / "usage", home.records / "usage.lock"

    def _locked(self) -> AbstractContextManager[None]:
        return records.locked(self._lock)

    def _path(self, name: str, sequence: int) -> Path:
        return self._folder / f"{name}.{sequence}.json"

    def _index(self, since: str, suffix: str = "json") -> dict[str, int]:
        files = os.listdir(self._folder) if self._folder.is_dir() else []
        found = filter(None, (_FILE.fullmatch(file) for file in files if file >= since))
        return dict(sorted((match[1], int(match[2])) for match in found if match[3] == suffix))

    def index(self, since: str) -> dict[str, int]:
        with self._locked():
            return self._index(since)

    def damaged(self, since: str) -> dict[str, int]:
        with self._locked():
            return self._index(since, "damaged")

    def read(self, names: Sequence[str]) -> list[Sheet]:
        """A damaged copy is set aside, so that a gateway replaces it by another node's."""
        sheets = []
        with self._locked():
            index = self._index(min(names, default=""))
            for path in [self._path(name, index[name]) for name in names if name in index]:
                if sheet := records.read(path, Sheet):
                    sheets.append(sheet)
                else:
                    path.replace(path.with_suffix(".damaged"))
        return sheets

    def write(self, sheets: Sequence[Sheet]) -> None:
        with self._locked():
            self._folder.mkdir(exist_ok=True)
            index = self._index(min((sheet["name"] for sheet in sheets), default=""))
            for sheet in sheets:
                name, path = sheet["name"], self._path(sheet["name"], sheet["sequence"])
                if path.parent != self._folder or not _FILE.fullmatch(path.name):
                    raise Refusal(f"{name!r} is not the name of a usage sheet")
                if sheet["sequence"] > index.get(name, 0):
                    records.write(path, sheet)
                    self._path(name, index.get(name, 0)).unlink(missing_ok=True)
