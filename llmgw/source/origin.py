"""What -C, --ref and --path name, and reading the config there."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from llmgw.config.load import load
from llmgw.model.desired import Commit, Desired
from llmgw.model.digest import digest
from llmgw.model.errors import LlmgwError

if TYPE_CHECKING:
    from llmgw.source.mirror import Mirror

_URL = re.compile(r"[a-z][a-z0-9+.-]*://|[^/:]+:(?!:)")
_LOOK_BACK = 50
URGENT_FETCH_TIMEOUT = 5.0


@dataclass(frozen=True)
class Origin:
    source: str = "."
    ref: str | None = None
    path: str = ""
    signers: str | None = None  # a file of keys, one of which must have signed the commit

    @property
    def is_git(self) -> bool:
        """A folder is read as it is on disk, unless a commit of it is asked for or it is a bare repository."""
        if os.path.isdir(self.source):
            bare = all(os.path.exists(Path(self.source, name)) for name in ("HEAD", "objects"))
            return bool(self.ref or self.signers) or bare
        return bool(_URL.match(self.source))

    @property
    def shown(self) -> str:
        return re.sub(r"^(https?://)[^/]+@", r"\1", self.source)

    def mirror(self, cache: Path) -> "Mirror":
        from llmgw.source.mirror import Mirror  # GitPython is slow to import, and a folder does not need it

        return Mirror(cache, self.source)

    def read(self, cache: Path, *, catalog: bool = True, urgent: bool = False) -> Desired:
        """An `urgent` caller can make do with a cached commit. If there is one, the fetch gets little time."""
        if self.is_git:
            mirror = self.mirror(cache)
            hurry = urgent and any(mirror.recent(self.ref, 1))
            commit = mirror.fetch(self.ref, URGENT_FETCH_TIMEOUT) if hurry else mirror.fetch(self.ref)
            return self.read_commit(mirror, commit, catalog=catalog)
        root, repo = self.folders()
        if not (repo / ".git").exists():
            return load(root, repo, catalog=catalog)
        from llmgw.source.commit import working_commit  # it loads subprocess

        return load(root, repo, working_commit(root), catalog=catalog)

    def folders(self) -> tuple[Path, Path]:
        """For a folder on disk: the config's root, and the repo that its paths may not leave."""
        if not os.path.isdir(self.source):
            raise LlmgwError(f"{self.shown} is neither a folder nor a git URL")
        folder = Path(self.source).resolve()
        return self._root(folder), next((up for up in (folder, *folder.parents) if (up / ".git").exists()), folder)

    def read_commit(self, mirror: "Mirror", commit: Commit, *, catalog: bool = True) -> Desired:
        if self.signers:
            mirror.verify(commit, self.signers)
        folder = mirror.checkout(commit)
        return load(self._root(folder), folder, commit, catalog=catalog, fetch_lfs=partial(mirror.fetch_lfs, folder))

    def _root(self, top: Path) -> Path:
        root = (top / self.path).resolve()
        if not root.is_relative_to(top.resolve()):
            raise LlmgwError(f"--path {self.path} leads outside {self.shown}")
        if not root.is_dir():
            raise LlmgwError(f"--path {self.path} is not a folder of {self.shown}")
        return root

    # The methods below use only the cached clone, so they work when the remote is down or its tip is invalid.

    @property
    def _good_ref(self) -> str:
        return f"refs/llmgw/good/{digest([self.ref, self.path])}"

    def remember(self, cache: Path, desired: Desired) -> None:
        if self.is_git and desired.commit:
            self.mirror(cache).keep(self._good_ref, desired.commit)

    def read_cached(self, cache: Path, name: str) -> Desired | None:
        with suppress(LlmgwError):
            if self.is_git:
                mirror = self.mirror(cache)
                return self.read_commit(mirror, mirror.commit(name))
        return None

    def last_good(self, cache: Path) -> Desired | None:
        """What this controller last applied."""
        return self.read_cached(cache, self._good_ref)

    def nearest_cluster(self, cache: Path) -> Desired | None:
        """The nodes, and no models, of the newest cached commit whose cluster.yaml can be read."""
        if not self.is_git:
            return None
        mirror = self.mirror(cache)
        for commit in mirror.recent(self.ref, _LOOK_BACK):
            with suppress(LlmgwError):
                return self.read_commit(mirror, commit, catalog=False)
        return None
