"""What trainers and adapters need."""

from __future__ import annotations

import fcntl
import json
import os
import shutil
import socket
import struct
from contextlib import suppress
from pathlib import Path
from typing import Any

from llmgw.agent import cache, records
from llmgw.agent.artifacts import MANIFEST, ArtifactStore
from llmgw.agent.formats import WeightsManifest
from llmgw.agent.prepare import gguf
from llmgw.agent.prepare.context import Context
from llmgw.agent.records import Json
from llmgw.agent.supervisor.adapters import rank_of
from llmgw.protocol.errors import ErrorKind, Refusal

_SIOCGIFADDR = 0x8915


def artifact(context: Context, item: str, expected: bool = False) -> Path:
    """An artifact's path. An `expected` artifact may be missing now: it arrives before the gang is released."""
    store = ArtifactStore(context.folder.home.artifacts)
    if not expected:
        store.verify(item)
    return store.path(item)


def workspace(context: Context, name: str, item: str | None = None) -> Path:
    """A folder that the job may write, which begins as a copy of the item."""
    folder = context.folder.scratch / name
    if not folder.exists():
        if item:
            shutil.copytree(artifact(context, item), folder, ignore=lambda *_: [MANIFEST])
        context.account.folder(folder)
        for path in folder.rglob("*"):
            context.account.chown(path)
    return folder


def python_of(context: Context, program: Any, otherwise: Any) -> str:
    """The Python of the environment that a program of the user's is in."""
    found = shutil.which(context.resolve(program))
    beside = [folder / "python" for folder in (Path(found).parent, Path(found).resolve().parent)] if found else []
    return next((str(path) for path in beside if path.exists()), None) or context.resolve(otherwise)


def installed_python(context: Context, titles: list[str], otherwise: Any) -> str:
    entries = cache.complete_entries(context.engines)
    found = (entry for title in titles for entry in reversed(entries) if entry.name.startswith(title))
    return next((str(entry / "bin/python") for entry in found), None) or context.resolve(otherwise)


def overlay(context: Context, python: Any, pip: Any, packages: list[str]) -> Path:
    """Installs the packages into a folder, without their dependencies, so that pip brings no second torch."""
    program = context.resolve(python)
    entry = context.engines / cache.entry_name("packages", program, packages)

    def build() -> Json:
        command = [program, context.resolve(pip), "install", "--no-deps", "--no-input", "--no-cache-dir"]
        context.announce(f"installing {', '.join(packages)}")
        env = {**os.environ, "PIP_ROOT_USER_ACTION": "ignore", "PIP_USER": "0", "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
        context.run([*command, "--progress-bar=off", "--target", str(entry), *packages], ErrorKind.DOWNLOAD, env=env)
        return {"packages": packages}

    return context.install(entry, build)


def requirements(
    context: Context, python: Any, pip: Any, modules: Any, installer: str, requirements: list[str]
) -> Path:
    """Installs into a folder whatever the requirements need that the Python and the `modules` beside it lack."""
    program, beside = context.resolve(python), context.resolve(modules)
    entry = context.engines / cache.entry_name("requirements", program, beside, requirements)

    def build() -> Json:
        context.announce(f"installing {', '.join(requirements)}")
        wishes = json.dumps({"packages": [], "requirements": requirements})
        env = {**os.environ, "PYTHONPATH": beside, "PYTHONNOUSERSITE": "1"}
        context.run([program, "-c", installer, str(entry), context.resolve(pip), wishes], ErrorKind.DOWNLOAD, env=env)
        return {"requirements": requirements}

    return context.install(entry, build)


def revision(context: Context, weights: Any) -> str:
    """The hub's commit of the weights, or "" for weights from a path on the node."""
    path = Path(context.resolve(weights))
    entry = next((folder for folder in (path, *path.parents) if folder.parent == context.weights), None)
    manifest = records.read(entry / cache.MANIFEST, WeightsManifest) if entry else None
    return manifest["commit"] if manifest else ""


def interface(context: Context, towards: Any) -> str:
    """The network interface for gloo. By default gloo uses the host name, which often resolves to the loopback."""
    with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((context.resolve(towards), 9))  # this sends nothing
        own = socket.inet_aton(probe.getsockname()[0])
        for _, name in socket.if_nameindex():
            with suppress(OSError):
                if fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))[20:24] == own:
                    return name
    raise Refusal(f"no IPv4 interface leads to {context.resolve(towards)}; set GLOO_SOCKET_IFNAME in the node's env")


def lora_rank(context: Context, adapters: list[Any], least: int, choices: list[int]) -> int:
    needed = max([least, *(rank_of(Path(context.resolve(adapter))) for adapter in adapters)])
    if needed > choices[-1]:
        raise Refusal(f"an adapter has rank {needed}, and the engine takes at most {choices[-1]}")
    return next(choice for choice in choices if choice >= needed)


def lora_gguf(context: Context, adapter: Any, python: Any, script: Any, base: Any) -> Path:
    """Returns the adapter as a GGUF file that exists, or raises, since llama.cpp crashes on a missing file."""
    source = Path(context.resolve(adapter))
    ready = [source] if source.suffix == ".gguf" else sorted(source.glob("*.gguf"))
    if len(ready) == 1:
        return ready[0]
    source = source if source.is_dir() else source.parent
    rank_of(source)

    def command() -> list[str]:
        config = source / "base" if (source / "base").is_dir() else Path(context.resolve(base))
        if not (config / "config.json").exists():
            raise Refusal(f"converting {source.name} needs its base's config.json; give the adapter as a GGUF file")
        return [context.resolve(python), context.resolve(script), str(source), "--base", str(config)]

    return gguf.converted(context, source, "an adapter", command)
