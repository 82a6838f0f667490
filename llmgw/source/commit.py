"""Asking git about one commit."""

import subprocess
from dataclasses import replace
from pathlib import Path

from llmgw.model.desired import Commit

_CONFIG_PATHS = ("cluster.yaml", "catalog", "runtimes", "training", "llmgw.lock")
DESCRIBE = ("log", "-1", "--no-show-signature", "--format=%H%n%s%n%an")


def parse_commit(output: str) -> Commit:
    sha, subject, author = output.split("\n")[:3]
    return Commit(sha, subject, author)


def working_commit(root: Path) -> Commit | None:
    """The commit that a folder is a checkout of, if git can tell."""

    def git(*args: str) -> str:
        command = ["git", "--no-optional-locks", "-C", str(root), *args]
        return subprocess.run(command, capture_output=True, text=True, errors="replace", check=True).stdout

    try:
        changes = git("status", "--porcelain", "--untracked-files=no", "--", ".")
        changes += git("ls-files", "--others", "--exclude-standard", "--", *_CONFIG_PATHS)
        return replace(parse_commit(git(*DESCRIBE)), dirty=bool(changes))
    except (OSError, subprocess.CalledProcessError):
        return None
