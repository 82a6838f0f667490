"""Weights as a GGUF file. Other formats are converted by llama.cpp's own script."""

from __future__ import annotations

import os
import re
import shutil
from pathlib import Path
from typing import Any, Callable

from llmgw.agent import cache, procs, records
from llmgw.agent.formats import ConversionManifest
from llmgw.agent.prepare import eviction, gguf_header
from llmgw.agent.prepare.context import Context
from llmgw.agent.prepare.selection import is_projector, projector_for
from llmgw.agent.records import Json
from llmgw.protocol.errors import ErrorKind, Refusal

_POOLS_LAST_TOKEN = 3  # in a GGUF file's pooling_type


def gguf(context: Context, weights: Any, python: Any, script: Any) -> Path:
    """`python` and `script` are resolved, and so installed, only if there is something to convert."""
    source = Path(context.resolve(weights))
    if source.is_file():
        with source.open("rb") as file:
            if file.read(4) == b"GGUF":
                return source
        if not (source.parent / "config.json").exists():
            raise Refusal(f"{source.name} is not GGUF; to have it converted, name the repo or folder with config.json")
        source = source.parent
    if not (source / "config.json").exists():
        found = [path for path in sorted(source.glob("*.gguf")) if "-of-" not in path.name or "-00001-of-" in path.name]
        found = [path for path in found if not is_projector(path.name)]
        if len(found) != 1:
            raise Refusal(f"{source} has no config.json and {len(found)} GGUF files; name one file as the source")
        return found[0]

    def command() -> list[str]:
        return [context.resolve(python), context.resolve(script), str(source), "--outtype", "auto"]

    return converted(context, source, "the weights", command)


def projector(context: Context, weights: Any, python: Any, script: Any) -> Path | str:
    """The file by which the model sees and hears, or "" if it has none."""
    source = Path(context.resolve(weights))
    if source.is_dir() and (source / "config.json").exists():
        return _converted_projector(context, source, python, script)
    # A download holds only the model's own. A user's folder counts only if it is the source, and so holds one model.
    entry = next((folder for folder in source.parents if folder.parent == context.weights), None)
    if entry and cache.is_complete(entry):
        return min((path for path in entry.rglob("*.gguf") if is_projector(path.name) and path != source), default="")
    name = projector_for("", (path.name for path in source.glob("*.gguf"))) if source.is_dir() else None
    return source / name if name else ""


def _converted_projector(context: Context, source: Path, python: Any, script: Any) -> Path | str:
    if not re.search(rb'"(vision|audio)_config"\s*:\s*{', (source / "config.json").read_bytes()):
        return ""

    def command() -> list[str]:
        return [context.resolve(python), context.resolve(script), str(source), "--mmproj", "--outtype", "f16"]

    try:
        return converted(context, source, "the projector", command, "mmproj")
    except Refusal as refusal:
        if refusal.kind is not ErrorKind.ENGINE:
            raise
        print("llmgw: this model's projector cannot be converted, so it takes only text", flush=True)
        return ""


def converted(context: Context, source: Path, what: str, command: Callable[[], list[str]], kind: str = "gguf") -> Path:
    files = [(path.name, path.stat()) for path in sorted(source.iterdir()) if path.is_file() and path.name[0] != "."]
    identity = [(name, status.st_size, status.st_mtime_ns) for name, status in files]
    entry = context.weights / cache.entry_name(f"{kind} {source.name}", source, identity)
    target = entry / ("model.gguf" if kind == "gguf" else f"{kind}.gguf")

    def build() -> Json:
        argv = command()
        context.announce(f"converting {what} to GGUF")
        context.make_room(entry, sum(status.st_size for _, status in files))
        convert(context, argv, target)
        return {"bytes": target.stat().st_size}

    def is_whole(entry: Path) -> bool:
        manifest = records.read(entry / cache.MANIFEST, ConversionManifest)
        return cache.is_complete(entry) and cache.has_file(target, manifest["bytes"] if manifest else None)

    eviction.note_use(entry, context.folder)
    cache.get_or_build(entry, build, context.announce, resumes=True, is_whole=is_whole)
    return target


def convert(context: Context, command: list[str], target: Path) -> None:
    """Runs as the engines' user, since a converter reads whatever the model's author put in it."""
    staging = context.account.folder(target.parent / "staging")
    env = {**context.account.environment(), **context.launch["env"], "HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
    env.update({procs.MARK_VARIABLE: context.launch["mark"], "PYTHONNOUSERSITE": "1", "PYTHONPATH": ""})
    made = staging / target.name
    context.run(
        [*command, "--outfile", str(made)], ErrorKind.ENGINE, env=env, cwd=staging, **context.account.popen_options()
    )
    with made.open("rb") as file:
        os.fsync(file.fileno())
    made.replace(target)
    shutil.rmtree(staging)


def embedding_batch(context: Context, model: Any, tokens: int | None, pooling: str | None, least: int) -> int:
    """The batch in which llama.cpp can take the longest input that fits the context.

    A causal model that pools by its last token reads an input in parts, and is spared the VRAM of a large batch.
    """
    with open(context.resolve(model), "rb") as file:
        try:
            found = gguf_header.metadata(lambda at: os.pread(file.fileno(), 2**20, at))
        except ValueError:  # llama.cpp says what is wrong with the file
            found = {}
    prefix = f"{found.get('general.architecture')}."
    last = pooling == "last" if pooling else found.get(prefix + "pooling_type") == _POOLS_LAST_TOKEN
    if last and found.get(prefix + "attention.causal", True):
        return least
    return max(least, min(filter(None, (tokens, found.get(prefix + "context_length"))), default=0))


def beside(context: Context, program: Any, name: str, otherwise: Any) -> str:
    """Finds a file near the user's program, as in a checkout of llama.cpp that has the program in build/bin."""
    if found := shutil.which(context.resolve(program)):
        for folder in list(Path(found).resolve().parents)[:3]:
            if (folder / name).is_file():
                return str(folder / name)
    return context.resolve(otherwise)
