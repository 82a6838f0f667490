"""Python environments: conda-forge's Python, and in it what pip installs."""

from __future__ import annotations

import os
import shutil
from pathlib import Path
from typing import Any

from llmgw.agent import cache
from llmgw.agent.prepare import conda
from llmgw.agent.prepare.context import Context
from llmgw.agent.records import Json
from llmgw.protocol.errors import ErrorKind

# pip cannot say beforehand how much it will write. This keeps it from starting on a disk that is nearly full.
_DISK_BYTES = 2 * 2**30


def environment(
    context: Context,
    title: str,
    specs: list[str],
    packages: list[str] | None = None,
    requirements: list[Any] | None = None,
    constraints: list[str] | None = None,
) -> Path:
    """`requirements` are arguments that resolve to requirements files. Missing files are skipped."""
    files = [path for path in map(context.resolve, requirements or ()) if os.path.exists(path)]
    entry = context.engines / cache.entry_name(title, specs, packages, files, constraints)

    def build() -> Json:
        cache.require_disk(entry, _DISK_BYTES, f"installing {title}")
        manifest = conda.install(context, title, specs, entry)
        context.announce(f"installing {title} with pip")
        (entry / "constraints.txt").write_text("\n".join(constraints or ()))
        (entry / "tmp").mkdir()  # gigabytes of wheels would not fit in a /tmp that is in memory
        wanted = [*(packages or ()), *(arg for file in files for arg in ("-r", file))]
        pip = [str(entry / "bin/python"), "-I", "-m", "pip", "install", "--no-cache-dir", "--no-input"]
        env = {**os.environ, "TMPDIR": str(entry / "tmp"), "PIP_ROOT_USER_ACTION": "ignore", "PIP_USER": "0"}
        if wanted:
            context.run(
                [*pip, "--progress-bar=off", "-c", str(entry / "constraints.txt"), *wanted], ErrorKind.DOWNLOAD, env=env
            )
        shutil.rmtree(entry / "tmp")
        return manifest

    return context.install(entry, build)
