"""Turns a prepared command into one that runs it in a container, which sees only the files that the command names."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from llmgw.agent import procs
from llmgw.agent.messages import PreparedCommand
from llmgw.agent.prepare import gpus
from llmgw.agent.prepare.context import Context
from llmgw.agent.prepare.selection import are_one_gguf, is_shard
from llmgw.agent.runtimes.base import Image, Mount
from llmgw.agent.runtimes.named import runtime_of
from llmgw.protocol.containers import PASSWORD
from llmgw.protocol.errors import Refusal
from llmgw.protocol.launch import is_beside_slurm

# The kinds of dependency whose files a container gets, and whether it may write them.
_MOUNTED = {"path": False, "hub": False, "gguf": False, "projector": False, "git": False, "kernels": True}
_MOUNTED_FOR_JOBS = {**_MOUNTED, "shelf": False, "pypi": False}


def loopback(context: Context) -> str:
    """A container with a network of its own must listen on all of it. Only loopback leads there from the node."""
    runtime = runtime_of(context.launch)
    return "0.0.0.0" if runtime and runtime.publishes(context.launch["container"]) else "127.0.0.1"


def gpu_numbers(context: Context, uuids: list[str]) -> str:
    runtime = runtime_of(context.launch)
    sees_only_these = runtime and runtime.hides_other_gpus
    return ",".join(map(str, range(len(uuids)))) if sees_only_these else gpus.numbers(context, uuids)


def in_container(context: Context, command: PreparedCommand) -> PreparedCommand:
    launch, runtime = context.launch, runtime_of(context.launch)
    assert runtime
    container = launch["container"]
    image = runtime.fetch(context, container)
    secrets = {name: os.environ[name] for name in launch["secrets"] if name != PASSWORD}
    marks = {procs.MARK_VARIABLE: launch["mark"]} | (
        {} if is_beside_slurm(launch) else {procs.CONTAINER_VARIABLE: runtime.name}
    )
    inside: PreparedCommand = {
        **command,
        "argv": _argv(image, list(command["argv"]), container["entrypoint"]),
        "env": {**container["env"], **secrets, **command["env"], **marks},
    }
    scratch = str(context.account.folder(context.folder.scratch))
    mounts = {mount.destination: mount for mount in (*_mounts(context), Mount(scratch, scratch, writable=True))}
    return runtime.wrap(context, image, inside, sorted(mounts.values(), key=lambda mount: mount.destination))


def _argv(image: Image, argv: list[str], for_entrypoint: bool) -> list[str]:
    if for_entrypoint:
        if not (whole := [*image.entrypoint, *(argv or image.arguments)]) or whole[0].startswith("-"):
            raise Refusal("the image has no entrypoint", fix='give its engine a "command"')
        return whole
    # An image often has its program only as its entrypoint, and not on its PATH.
    is_entrypoint = image.entrypoint and os.path.basename(image.entrypoint[0]) == argv[0]
    return [image.entrypoint[0], *argv[1:]] if is_entrypoint else argv


def _mounts(context: Context) -> Iterator[Mount]:
    mounted = _MOUNTED_FOR_JOBS if "output" in context.launch else _MOUNTED
    for kind, text in context.resolved:
        if kind not in mounted or not os.path.exists(text):
            continue
        path = Path(text)
        beside = path.parent.iterdir() if is_shard(text) else ()
        shards = [other for other in beside if are_one_gguf(other.name, path.name)]
        yield from (Mount(str(each.resolve()), str(each), mounted[kind]) for each in (path, *shards))
        if kind == "path" and path.is_dir():
            yield from _link_targets(path)


def _link_targets(folder: Path) -> Iterator[Mount]:
    """A snapshot in Hugging Face's own cache is a folder of links to files outside it."""
    for link in (path for path in folder.rglob("*") if path.is_symlink() and path.exists()):
        target = Path(os.path.normpath(link.parent / os.readlink(link)))
        if folder not in (target, *target.parents):
            yield Mount(str(link.resolve()), str(target))
