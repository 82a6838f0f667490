"""What -C, --ref and --path name, and reading the config there."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from llmgw.config.load import load
from llmgw.model.desired import Commit, Desired
from llmgw.model.errors import LlmgwError
from llmgw.source.commit import working_commit

if TYPE_CHECKING:
    from llmgw.source.mirror import Mirror

_URL = re.compile(r"[a-z][a-z0-9+.-]*://|[^/:]+:(?!:)")


@dataclass(frozen=True)
class Origin:
    source: str = "."
    ref: str | None = None
    path: str = ""

    @property
    def is_git(self) -> bool:
        """A folder is read as it is on disk, unless a ref of it is asked for or it is a bare repository."""
        if os.path.isdir(self.source):
            return bool(self.ref) or all(os.path.exists(Path(self.source, name)) for name in ("HEAD", "objects"))
        return bool(_URL.match(self.source))

    @property
    def shown(self) -> str:
        return without_credentials(self.source)

    def read(self, cache: Path, *, catalog: bool = True) -> Desired:
        if self.is_git:
            from llmgw.source.mirror import Mirror  # gitpython takes long to load, and a folder does without

            mirror = Mirror(cache, self.source)
            return self.read_commit(mirror, mirror.fetch(self.ref), catalog=catalog)
        root, repo = self.folders()
        return load(root, repo, working_commit(root) if (repo / ".git").exists() else None, catalog=catalog)

    def folders(self) -> tuple[Path, Path]:
        """For a folder on disk: the config's root, and the repo that its paths may not leave."""
        if not os.path.isdir(self.source):
            raise LlmgwError(f"{self.shown} is neither a folder nor a git URL")
        folder = Path(self.source).resolve()
        return self._root(folder), next((up for up in (folder, *folder.parents) if (up / ".git").exists()), folder)

    def read_commit(self, mirror: "Mirror", commit: Commit, *, catalog: bool = True) -> Desired:
        with mirror.checkout(commit) as folder:
            return load(self._root(folder), folder, commit, catalog=catalog)

    def _root(self, top: Path) -> Path:
        root = (top / self.path).resolve()
        if not root.is_relative_to(top.resolve()):
            raise LlmgwError(f"--path {self.path} leads outside {self.shown}")
        if not root.is_dir():
            raise LlmgwError(f"--path {self.path} is no folder of {self.shown}")
        return root


def without_credentials(text: str) -> str:
    return re.sub(r"(?<=://)[^/\s]+@", "", text)
