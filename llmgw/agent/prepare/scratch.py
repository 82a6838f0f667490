"""The folders that a replica's engine may write."""

from __future__ import annotations

import base64
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

from llmgw.agent import cache
from llmgw.agent.home import machine_name
from llmgw.agent.prepare.context import Context
from llmgw.protocol.errors import Refusal


def scratch_folder(
    context: Context,
    folders: list[str] | None = None,
    files: dict[str, str] | None = None,
    links: dict[str, Any] | None = None,
    data: dict[str, str] | None = None,
) -> Path:
    """`data` has files too, in base64."""
    root = context.folder.scratch
    root.mkdir(exist_ok=True)
    for name in folders or ():
        context.account.folder(root / name)
    for name, text in (files or {}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    for name, encoded in (data or {}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(base64.b64decode(encoded))
    for name, target in (links or {}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).symlink_to(context.resolve(target))
    return root


def kernel_cache(context: Context, environment: Any) -> Path:
    """A folder for compiled kernels, which outlives the replica.

    Its build files name their compilers, so each environment and CUDA toolkit has its own folder. So does each machine
    and user, since compilers' caches are not safe to share.
    """
    title = Path(context.resolve(environment)).name
    name = cache.entry_name(title, os.environ.get("CUDA_HOME"), context.launch["run_as"])
    return context.account.folder(context.folder.home.workdir / "kernels" / machine_name() / name)


def link(context: Context, name: str, target: Any) -> str:
    """Makes a symlink to the target in the engine's working directory, and returns its name.

    A container gets a copy, since nothing can be mounted into one that runs already.
    """
    path, source = context.account.folder(context.folder.scratch) / name, Path(context.resolve(target))
    if "container" not in context.launch:
        path.unlink(missing_ok=True)
        path.symlink_to(source)
    elif not os.path.lexists(path):
        with tempfile.TemporaryDirectory(dir=context.folder.path) as staging:  # where the engine cannot meddle
            copy = Path(staging, name)
            (shutil.copytree if source.is_dir() else shutil.copy)(source, copy)
            copy.rename(path)
    return name


def within(context: Context, path: Any, name: str) -> Path:
    """The path itself if it is a file, else the named file in it."""
    found = Path(context.resolve(path))
    if found.is_dir() and not (found / name).is_file():
        raise Refusal(f"{found} has no file named {name}")
    return found / name if found.is_dir() else found
