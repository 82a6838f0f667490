"""What vLLM refuses to do with given weights, as far as the lock file tells before any download."""

from collections.abc import Iterator, Sequence

from llmgw.engines.arguments import has_flag, number_of, value_of
from llmgw.engines.vllm.sizing import stages
from llmgw.model.desired import Conflict, Node, Profile
from llmgw.model.lock import Geometry, Pin
from llmgw.model.source import names_gguf

_NO_FLOAT16 = ("gemma2", "gemma3", "gemma3_text", "glm4")
_QUANTIZED_FROM = {"fp8": 7.5, "awq": 7.5, "mxfp4": 8.0, "fbgemm_fp8": 8.0}  # compute capability
_OVERRIDES = ("--hf-overrides", "--hf-config-path", "--rope-scaling", "--config")
_ALLOW_LONG = "VLLM_ALLOW_LONG_MAX_MODEL_LEN"


def conflicts(profile: Profile, pin: Pin, nodes: Sequence[Node]) -> Iterator[Conflict]:
    if value_of(profile, "--dtype") in ("float16", "half") and pin.model_type in _NO_FLOAT16:
        yield Conflict("args", f"vLLM refuses float16 for {pin.model_type} models; remove --dtype")
    if pin.geometry and not has_flag(profile, *_OVERRIDES):
        yield from _context(profile, pin.geometry, nodes)
        yield from _split(profile, pin.geometry)
    if names_gguf(profile.source) and not any(_may_read_gguf(profile, n) for n in nodes):
        message = "vLLM 0.33.0 reads GGUF only through a plugin; use llamacpp, or add vllm-gguf-plugin to packages"
        yield Conflict("engine", message, fatal=False)


def _may_read_gguf(profile: Profile, node: Node) -> bool:
    settings = profile.settings_on(node)
    return bool(not settings.is_installed or settings.packages) or settings.version not in (None, "0.33.0")


def _context(profile: Profile, shape: Geometry, nodes: Sequence[Node]) -> Iterator[Conflict]:
    key = "context_length" if profile.context_length else "args"
    requested, limit = profile.context_length or number_of(profile, "--max-model-len"), shape.context_limit
    if requested and limit and requested > limit and not any(_allows_long(profile, node) for node in nodes):
        message = f"a context of {requested} tokens is more than the model's limit of {limit}; "
        if shape.complete:
            yield Conflict(key, message + "lower it, or extend the limit with --hf-overrides in args")
        else:  # RoPE scaling may raise the limit
            yield Conflict(key, message + "lower it, or run `llmgw lock` to read the limit anew", fatal=False)


def _allows_long(profile: Profile, node: Node) -> bool:
    return str({**node.env, **profile.env}.get(_ALLOW_LONG)).strip().lower() in ("1", "true")


def _split(profile: Profile, shape: Geometry) -> Iterator[Conflict]:
    def splits(tp: int) -> bool:
        return not (shape.heads or tp) % tp and not (shape.kv_heads % tp and tp % shape.kv_heads)

    if not splits(profile.tp):
        gpus = profile.gpus_per_node * profile.nodes // profile.dp
        best = max(tp for tp in range(1, profile.tp) if splits(tp) and not gpus % tp)
        heads = f"{shape.heads} attention heads and " * bool(shape.heads) + f"{shape.kv_heads} key heads"
        yield Conflict("tp", f"the model's {heads} cannot be split over {profile.tp} GPUs; set tp: {best}")
    if stages(profile) > shape.layers:
        message = f"the model's {shape.layers} layers cannot fill {stages(profile)} pipeline stages"
        yield Conflict("tp", f"{message}; raise tp or dp, or use fewer GPUs")


def oldest_gpu(profile: Profile) -> tuple[float, str] | None:
    pin, dtype = profile.pin, value_of(profile, "--dtype")
    if dtype == "bfloat16":
        return 8.0, "--dtype bfloat16"
    if pin and profile.auto_share and pin.model_type in _NO_FLOAT16 and dtype in (None, "auto"):
        return 8.0, f"the estimate for {pin.model_type} at 16 bits"  # on older GPUs vLLM loads the model at 32 bits
    if pin and pin.quantization in _QUANTIZED_FROM:
        return _QUANTIZED_FROM[pin.quantization], f"{pin.quantization} quantization"
    return None
