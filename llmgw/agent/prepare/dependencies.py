"""The kinds of dependency that a launch can name. Nodes store launches, so these are a released format."""

from __future__ import annotations

import os
import socket
from typing import Any, Callable

from llmgw.agent.prepare import conda, container, gguf, git, pypi, python, scratch, training, weights
from llmgw.agent.prepare.context import Context
from llmgw.protocol.errors import Refusal


def _of_head(context: Context, name: str) -> object:
    """While a replica is only being prepared it has no head, and nothing is run with the value."""
    return "127.0.0.1" if context.launch.get("prepare_only") else context.launch["head"][name]


def _ip(context: Context, host: Any) -> str:
    name = context.resolve(host)
    try:
        return str(socket.getaddrinfo(name, None)[0][4][0])
    except OSError as error:
        raise Refusal(f"this node cannot resolve its address {name}: {error.strerror}") from None


RESOLVERS: dict[str, Callable[..., object]] = {
    # This part's address, API key and ports by name, and those of the first part of a replica that spans nodes.
    "own": lambda context, name: {**context.launch, **context.launch["ports"]}[name],
    "head": _of_head,
    "ip": _ip,
    "variable": lambda context, name: os.environ.get(name, ""),
    "expand": lambda context, path: os.path.expanduser(path),
    "loopback": container.loopback,
    "gpu_numbers": container.gpu_numbers,
    "path": weights.on_node,
    "hub": weights.from_hub,
    "conda": conda.environment,
    "pypi": pypi.unpacked,
    "python": python.environment,
    "git": git.checkout,
    "scratch": scratch.scratch_folder,
    "kernels": scratch.kernel_cache,
    "within": scratch.within,
    "gguf": gguf.gguf,
    "projector": gguf.projector,
    "embedding_batch": gguf.embedding_batch,
    "beside": gguf.beside,
    "link": scratch.link,
    "folder_of": lambda context, path: os.path.dirname(context.resolve(path)),
    "shelf": training.artifact,
    "workspace": training.workspace,
    "python_of": training.python_of,
    "installed_python": training.installed_python,
    "overlay": training.overlay,
    "requirements": training.requirements,
    "revision": training.revision,
    "interface": training.interface,
    "lora_rank": training.lora_rank,
    "lora_gguf": training.lora_gguf,
}
