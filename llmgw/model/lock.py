"""llmgw.lock: what was pinned, and what is known of each source's size."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from llmgw.model.codec import always
from llmgw.model.source import pinned

LOCK_FILE = "llmgw.lock"
LOCK_FORMAT = 1


@dataclass(frozen=True)
class Cache:
    """The KV cache that each layer of one kind keeps for a request."""

    layers: int
    kv_heads: int = 0
    kv_width: int = 0
    window: int | None = None  # the latest tokens that it attends to; None: all
    index_bytes: int = 0  # per token, for sparse attention
    state_bytes: int = 0  # of a linear-attention or Mamba layer, however long the request


@dataclass(frozen=True)
class Geometry:
    """The dimensions of a transformer that decide the size of its KV cache and buffers."""

    layers: int
    kv_heads: int
    kv_width: int  # the numbers cached per token, layer and head: a key and a value, or one latent vector
    hidden: int
    vocabulary: int
    context_length: int | None = None
    heads: int | None = None
    feed_forward: int | None = None
    extended_context: int | None = None  # where RoPE scaling allows more than `context_length`
    caches: tuple[Cache, ...] = ()  # empty: every layer attends to the whole context

    @property
    def context_limit(self) -> int | None:
        return self.extended_context or self.context_length

    @property
    def complete(self) -> bool:
        """The first release did not write `heads` or later fields. `llmgw lock` adds them without moving the pin."""
        return self.heads is not None


@dataclass(frozen=True)
class Pin:
    revision: str
    bytes: int  # of the files that hold tensors
    dtype: str | None = None  # of those tensors, unless they are quantised
    geometry: Geometry | None = None
    model_type: str | None = None
    quantization: str | None = None
    projector_bytes: int = 0  # of the file by which a GGUF model sees and hears, which is not among `bytes`


@dataclass(frozen=True)
class Lock:
    format: int = always(LOCK_FORMAT)
    engines: Mapping[str, str] = field(default_factory=dict)  # engine versions, used where the config names none
    sources: Mapping[str, Pin] = field(default_factory=dict)
    images: Mapping[str, str] = field(default_factory=dict)  # the digest of each tag
    datasets: Mapping[str, str] = field(default_factory=dict)  # the commit of each, by its source
    slurm: Mapping[str, Mapping[str, str]] = field(default_factory=dict)  # for "enroot 4.2.1": each file's SHA-256

    def pin(self, source: str) -> str:
        return pinned(source, self.sources[source].revision) if source in self.sources else source

    def pin_dataset(self, source: str) -> str:
        return pinned(source, self.datasets[source]) if source in self.datasets else source

    def pin_image(self, image: str) -> str:
        return f"{image}@{self.images[image]}" if image in self.images else image
