"""A transformer's geometry, from a config.json or from the head of a GGUF file."""

import struct
from collections.abc import Callable, Mapping
from typing import Any

from llmgw.model.lock import Geometry

MAX_HEADER_BYTES = 64 * 2**20
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9


def dtype_of(config: Mapping[str, Any]) -> str | None:
    dtype = config.get("dtype") or config.get("torch_dtype")
    return dtype if isinstance(dtype, str) and not config.get("quantization_config") else None


def of_config(config: Mapping[str, Any]) -> Geometry | None:
    config = {**config, **(config.get("text_config") or {})}

    def number(*names: str) -> int:
        return _largest(next((config[name] for name in names if config.get(name)), 0))

    heads, hidden = number("num_attention_heads", "n_head", "n_heads"), number("hidden_size", "n_embd", "dim")
    layers, vocabulary = number("num_hidden_layers", "n_layer", "n_layers"), number("vocab_size")
    if not (heads and hidden and layers and vocabulary):
        return None
    single = config.get("multi_query") and not config.get("new_decoder_architecture")
    kv_heads = 1 if single else number("num_key_value_heads", "num_kv_heads") or heads
    kv_width = 2 * (number("head_dim") or hidden // heads)
    if latent := number("kv_lora_rank"):  # latent attention caches one vector for all heads
        kv_heads, kv_width = 1, latent + number("qk_rope_head_dim")
    return Geometry(
        layers, kv_heads, kv_width, hidden, vocabulary, number("max_position_embeddings", "n_positions") or None
    )


def of_gguf(read: Callable[[int], bytes]) -> Geometry | None:
    """`read` gives the next bytes from an offset. The metadata comes first in the file, so little is read."""
    found = _Header(read).metadata()
    architecture = found.get("general.architecture")

    def number(name: str) -> int:
        return _largest(found.get(f"{architecture}.{name}", 0))

    heads, hidden, layers = number("attention.head_count"), number("embedding_length"), number("block_count")
    vocabulary = number("vocab_size") or found.get("tokenizer.ggml.tokens", 0)
    if not (heads and hidden and layers and vocabulary):
        return None
    kv_width = sum(number(f"attention.{part}_length") or hidden // heads for part in ("key", "value"))
    return Geometry(
        layers,
        number("attention.head_count_kv") or heads,
        kv_width,
        hidden,
        vocabulary,
        number("context_length") or None,
    )


def _largest(value: Any) -> int:
    """Some models give a number per layer."""
    return int(max(value, default=0) if isinstance(value, list) else value)


class _Header:
    def __init__(self, read: Callable[[int], bytes]) -> None:
        self._read, self._data, self._at = read, bytearray(), 0

    def metadata(self) -> dict[str, Any]:
        """An array of text is given as its length."""
        if self._take(4) != b"GGUF" or self._number("I") < 2:
            raise ValueError("it is not a GGUF file of version 2 or later")
        _tensors, pairs = self._number("Q"), self._number("Q")
        return {self._value(_STRING): self._value(self._number("I")) for _ in range(pairs)}

    def _value(self, kind: int, nested: bool = False) -> Any:
        if kind == _STRING:
            return self._take(self._number("Q")).decode(errors="replace")
        if kind == _ARRAY and not nested:
            kind, length = self._number("I"), self._number("Q")
            items = [self._value(kind, nested=True) for _ in range(length)]
            return length if kind == _STRING else items
        if kind not in _NUMBERS:
            raise ValueError(f"its header has a value of type {kind}")
        return self._number(_NUMBERS[kind])

    def _number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._take(struct.calcsize(f"<{code}")))[0]

    def _take(self, length: int) -> bytearray:
        self._at += length
        while len(self._data) < self._at:
            more = self._read(len(self._data)) if self._at <= MAX_HEADER_BYTES else b""
            if not more:
                raise ValueError("its header is cut off, or past the limit of size")
            self._data += more
        return self._data[self._at - length : self._at]
