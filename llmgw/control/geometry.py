"""A transformer's geometry (layers, heads, KV cache shape), from a config.json or from a GGUF file's header."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from llmgw.agent.prepare import gguf_header
from llmgw.model.lock import Cache, Geometry

MAX_LAYERS = 10_000
FULL, SLIDING, STATE, UNCACHED = "full", "sliding", "state", "uncached"
_LAYER_KINDS = {
    **dict.fromkeys(["sliding_attention", "chunked_attention"], SLIDING),
    **dict.fromkeys(["linear_attention", "mamba", "M"], STATE),
    **dict.fromkeys(["moe", "mlp", "E", "-"], UNCACHED),
}
# The defaults of transformers, for keys that a config.json of this model type leaves out.
_GEMMA_3 = {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "vocab_size": 262208,
    "max_position_embeddings": 131072,
    "sliding_window_pattern": 6,
}
_DEFAULTS: dict[str, dict[str, int]] = {
    "gemma2": {"sliding_window_pattern": 2},
    "gemma3": _GEMMA_3,
    "gemma3_text": _GEMMA_3,
    "llama4_text": {"sliding_window_pattern": 4},
    "mistral": {"sliding_window_pattern": MAX_LAYERS},  # all its layers slide
}
_ALREADY_SCALED = ("su", "longrope", "llama3")  # kinds of RoPE whose max_position_embeddings includes their factor


def dtype_of(config: Mapping[str, Any]) -> str | None:
    dtype = config.get("dtype") or config.get("torch_dtype")
    return dtype if isinstance(dtype, str) and not config.get("quantization_config") else None


def model_type_of(config: Mapping[str, Any]) -> str | None:
    return _text(config.get("model_type"))


def quantization_of(config: Mapping[str, Any]) -> str | None:
    return _text((config.get("quantization_config") or {}).get("quant_method"))


def of_config(config: Mapping[str, Any]) -> Geometry | None:
    settings = _Config(config)
    number = settings.number
    heads, hidden = number("num_attention_heads", "n_head", "n_heads"), number("hidden_size", "n_embd", "dim")
    layers = number("num_hidden_layers", "n_layer", "n_layers") or len(settings.get("layers_block_type") or ())
    # Compressed attention, as in DeepSeek V4, has caches that llmgw cannot work out.
    if not (heads and hidden and 0 < layers < MAX_LAYERS and number("vocab_size")) or settings.get("compress_ratios"):
        return None
    single = settings.get("multi_query") and not settings.get("new_decoder_architecture")
    kv_heads = 1 if single else number("num_key_value_heads", "num_kv_heads") or heads
    key = number("head_dim", "attention_head_dim") or hidden // heads
    kv_width = key + (number("v_head_dim") or key)
    if latent := number("kv_lora_rank"):  # latent attention caches one vector for all heads
        kv_heads, kv_width = 1, latent + number("qk_rope_head_dim")
    plain = Cache(layers, kv_heads, kv_width)
    caches = _caches(settings, plain)
    context_length = number("max_position_embeddings", "n_positions")
    extended = _extended_context(settings, context_length)
    return Geometry(
        layers,
        kv_heads,
        kv_width,
        hidden,
        number("vocab_size"),
        context_length or None,
        heads=heads,
        feed_forward=number("intermediate_size_mlp", "intermediate_size") or None,
        extended_context=extended if context_length and extended > context_length else None,
        caches=() if caches == (plain,) else caches,
    )


class _Config(dict[str, Any]):
    """The language model's settings."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        written = {**config, **(config.get("text_config") or {})}
        super().__init__({**_DEFAULTS.get(written.get("model_type", ""), {}), **written})

    def number(self, *names: str) -> int:
        return _largest(next((self[name] for name in names if self.get(name)), 0))


def _layer_kinds(config: _Config, layers: int) -> list[str]:
    """A layer of a kind that is not known counts as full attention, which caches the most."""
    if listed := config.get("layer_types") or config.get("layers_block_type") or config.get("hybrid_override_pattern"):
        kinds = [_LAYER_KINDS.get(kind, FULL) for kind in listed[:layers]]
        return kinds + [FULL] * (layers - len(kinds))
    if slides := config.get("hybrid_layer_pattern"):
        return [SLIDING if slide else FULL for slide in slides[:layers]]
    if linear := (config.get("linear_attn_config") or {}).get("kda_layers"):
        return [STATE if layer in linear else FULL for layer in range(1, layers + 1)]
    for name, kind in ("full_attention_interval", STATE), ("sliding_window_pattern", SLIDING):
        if isinstance(period := config.get(name), int) and period > 0:
            return [kind if layer % period else FULL for layer in range(1, layers + 1)]
    return [FULL] * layers


def _caches(config: _Config, plain: Cache) -> tuple[Cache, ...]:
    number = config.number
    window = config.get("use_sliding_window") is not False and number("sliding_window", "attention_chunk_size")
    sliding = replace(plain, kv_heads=number("swa_num_key_value_heads") or plain.kv_heads, window=window or None)
    full = replace(
        plain,
        kv_heads=number("num_global_key_value_heads") or plain.kv_heads,
        kv_width=2 * number("global_head_dim") or plain.kv_width,
        index_bytes=_index_bytes(config),
    )
    state = Cache(0, state_bytes=_state_bytes(config))
    of_kind = {FULL: full, SLIDING: sliding if window else full, STATE: state if state.state_bytes else full}
    counts = Counter(of_kind[kind] for kind in _layer_kinds(config, plain.layers) if kind != UNCACHED)
    return tuple(replace(cache, layers=count) for cache, count in counts.items())


def _index_bytes(config: _Config) -> int:
    """Sparse attention keeps a key for each token, by which it chooses the tokens to attend to."""
    if width := config.number("index_head_dim"):
        return width + 4  # in fp8, with a scale
    return 2 * _largest((config.get("sparse_attention_config") or {}).get("sparse_index_dim", 0))


def _state_bytes(config: _Config) -> int:
    """Of one linear-attention or Mamba layer: a matrix for each head at 32 bits, and the inputs of a convolution."""
    number = config.number
    if kimi := config.get("linear_attn_config"):
        heads, width = _largest(kimi.get("num_heads", 0)), _largest(kimi.get("head_dim", 0))
        matrices, channels, kernel = heads * width * width, 3 * heads * width, kimi.get("short_conv_kernel_size", 4)
    elif values := number("linear_num_value_heads") * number("linear_value_head_dim"):
        key = number("linear_key_head_dim")
        matrices, channels = values * key, values + 2 * number("linear_num_key_heads") * key
        kernel = number("linear_conv_kernel_dim")
    else:
        inner = number("mamba_num_heads", "mamba_n_heads") * number("mamba_head_dim", "mamba_d_head")
        size = number("ssm_state_size", "mamba_d_state")
        matrices, channels = inner * size, inner + 2 * number("n_groups", "mamba_n_groups") * size
        kernel = number("conv_kernel", "mamba_d_conv")
    return int(matrices and 4 * matrices + 2 * channels * max(kernel - 1, 0))


def _extended_context(config: _Config, context_length: int) -> int:
    """The most that any supported release of vLLM allows. They differ in how they read YaRN."""
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    longest = config.number("model_max_length")
    if not str(config.get("model_type")).startswith("gemma3"):
        for scaling in [part for part in rope.values() if isinstance(part, dict)] or [rope]:
            kind = scaling.get("rope_type") or scaling.get("type")
            original = scaling.get("original_max_position_embeddings") if "yarn" in str(kind) else None
            if kind not in _ALREADY_SCALED:
                longest = max(longest, int((original or context_length) * (scaling.get("factor") or 1)))
    return longest


def of_gguf(read: Callable[[int], bytes]) -> Geometry | None:
    """`read` gives the next bytes from an offset. The metadata comes first in the file, so little is read."""
    found = gguf_header.metadata(read)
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
        heads=heads,
        feed_forward=number("feed_forward_length") or None,
    )


def _largest(value: Any) -> int:
    """Some models give a number per layer."""
    return int(max(value, default=0) if isinstance(value, list) else value)


def _text(value: Any) -> str | None:
    return value if isinstance(value, str) else None
