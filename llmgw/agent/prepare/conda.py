"""Environments from conda-forge, made by py-rattler. Its wheel need only be unzipped: a node needs no pip or conda."""

from __future__ import annotations

import asyncio
import os
import sys
from pathlib import Path
from typing import Any

from llmgw.agent import cache, nvml
from llmgw.agent.prepare import pypi
from llmgw.agent.prepare.context import Context
from llmgw.agent.records import Json
from llmgw.protocol.errors import ErrorKind, Refusal

# The last release that runs on Python 3.9.
RATTLER = {
    "x86_64": (
        "py_rattler-0.25.0-cp38-abi3-manylinux_2_17_x86_64.manylinux2014_x86_64.whl",
        "b642304155f492c7dd3eb772df5e8e97942bff445ab8e343dc7a173e3efbfcf1",
    ),
    "aarch64": (
        "py_rattler-0.25.0-cp38-abi3-manylinux_2_28_aarch64.whl",
        "4520a66fa8d27d07e544275f76a3eef04e58ba83c37e505f6c2a5511837480ff",
    ),
}
_UNPACKED_RATIO = 5  # llama.cpp's 204 MB of packages unpack to 933 MB


def environment(context: Context, title: str, specs: list[str]) -> Path:
    entry = context.engines / cache.entry_name(title, specs)
    return context.install(entry, lambda: install(context, title, specs, entry))


def install(context: Context, title: str, specs: list[str], prefix: Path) -> Json:
    machine = os.uname().machine
    if machine not in RATTLER:
        raise Refusal(f"llmgw cannot install engines on {machine}; set the engine's command")
    sys.path.insert(0, str(pypi.unpacked(context, "py-rattler", *RATTLER[machine])))
    if cuda := nvml.DRIVER.read().cuda:  # rattler would ask CUDA itself, and read any failure as "no driver"
        os.environ.setdefault("CONDA_OVERRIDE_CUDA", cuda)
    context.announce(f"installing {title}")
    try:
        return {"packages": asyncio.run(_install(context, specs, prefix))}
    except Refusal:
        raise
    except Exception as error:  # rattler's exceptions have no common base
        raise Refusal(f"installing {title} failed: {str(error).strip()}", ErrorKind.DOWNLOAD) from None


async def _install(context: Context, specs: list[str], prefix: Path) -> list[str]:
    import rattler

    packages = context.engines / "conda"
    records = await rattler.solve(
        [os.environ.get("LLMGW_CONDA_CHANNEL") or "conda-forge"],
        specs,
        gateway=rattler.Gateway(cache_dir=packages / "index"),
        virtual_packages=rattler.VirtualPackage.detect(rattler.VirtualPackageOverrides.from_env()),
    )
    total = sum(record.size or 0 for record in records)
    cache.require_disk(prefix, total * _UNPACKED_RATIO, context.doing)
    sizes = {record.name.normalized: record.size or 0 for record in records}
    await rattler.install(
        records, prefix, packages / "packages", show_progress=False, reporter=_ProgressReporter(context, sizes)
    )
    return sorted(record.file_name for record in records)


class _ProgressReporter:
    """rattler's InstallerReporter. The token that one callback returns comes back in the next."""

    def __init__(self, context: Context, sizes: dict[str, int]) -> None:
        self._context, self._sizes = context, sizes
        self._names = list(sizes)
        self._done = [0] * len(sizes)

    def on_populate_cache_start(self, operation: int, name: str) -> int:
        return self._names.index(name)

    def on_download_start(self, token: int) -> int:
        return token

    def on_download_progress(self, token: int, done: int, total: int | None) -> None:
        self._done[token] = done
        self._context.progress(sum(self._done), sum(self._sizes.values()))

    def on_populate_cache_complete(self, token: int) -> None:
        self.on_download_progress(token, self._sizes[self._names[token]], None)

    def __getattr__(self, name: str) -> Any:
        return lambda *_: 0
