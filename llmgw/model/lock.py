"""llmgw.lock: what was pinned, and what is known of each source's size."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from llmgw.model.codec import always
from llmgw.model.source import pinned

LOCK_FILE = "llmgw.lock"
LOCK_FORMAT = 1


@dataclass(frozen=True)
class Geometry:
    """What sizes a transformer's cache and buffers."""

    layers: int
    kv_heads: int
    kv_width: int  # the numbers cached per token, layer and head: a key and a value, or one latent vector
    hidden: int
    vocabulary: int
    context_length: int | None = None


@dataclass(frozen=True)
class Pin:
    revision: str
    bytes: int  # of the files that hold tensors
    dtype: str | None = None  # of those tensors, unless they are quantised
    geometry: Geometry | None = None


@dataclass(frozen=True)
class Lock:
    format: int = always(LOCK_FORMAT)
    engines: Mapping[str, str] = field(default_factory=dict)  # for where the config names no version
    sources: Mapping[str, Pin] = field(default_factory=dict)

    def pin(self, source: str) -> str:
        return pinned(source, self.sources[source].revision) if source in self.sources else source
