"""One revision of a git repository."""

from __future__ import annotations

import os
import shutil
from pathlib import Path
from typing import Any

from llmgw.agent import cache
from llmgw.agent.prepare.context import Context
from llmgw.agent.records import Json
from llmgw.protocol.errors import ErrorKind


def checkout(context: Context, url: str, revision: str, git: Any, submodules: bool = False) -> Path:
    """`git` is resolved, and so installed, only if the node has no git."""
    name = url.rstrip("/").rpartition("/")[2].removesuffix(".git")
    entry = context.engines / cache.entry_name(f"{name} {revision[:12]}", url, revision, *["submodules"] * submodules)

    def build() -> Json:
        program = [shutil.which("git") or context.resolve(git), "-C", str(entry)]
        context.announce(f"fetching {name} at {revision}")
        local = ["-c", "protocol.file.allow=always"] * url.startswith(("file://", "/"))
        for args in (
            ["init", "--quiet", "--template="],
            ["config", "remote.origin.url", url],  # where git-lfs looks for its server
            ["fetch", "--quiet", "--depth=1", "--", url, revision],
            ["-c", "advice.detachedHead=false", "checkout", "--quiet", "FETCH_HEAD"],
            *[[*local, "submodule", "--quiet", "update", "--init", "--recursive"]] * submodules,
        ):
            context.run([*program, *args], ErrorKind.DOWNLOAD, env={**os.environ, "GIT_TERMINAL_PROMPT": "0"})
        return {"commit": (entry / ".git/HEAD").read_text().strip()}

    return context.install(entry, build)
