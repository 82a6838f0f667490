"""Everything that a launch can mention. Nodes store launches, so a name and its arguments are a released format."""

from __future__ import annotations

import os
from typing import Callable

from llmgw.agent.prepare import conda, gguf, pypi, weights

NEEDS: dict[str, Callable[..., object]] = {
    "port": lambda context, name: context.launch["ports"][name],
    "head": lambda context, name: context.launch["head"][name],
    "expand": lambda context, path: os.path.expanduser(path),
    "path": weights.on_node,
    "hub": weights.from_hub,
    "conda": conda.environment,
    "pypi": pypi.unpacked,
    "gguf": gguf.gguf,
    "beside": gguf.beside,
}
