"""What a training job borrows from the engines: a Python with torch, and the converter for its adapter.

It also estimates the built-in trainer's VRAM.
"""

from llmgw.engines import llamacpp, vllm
from llmgw.engines.base import dependency, on_node
from llmgw.engines.cuda import Requirement, runs_cuda_13
from llmgw.engines.memory import CUDA_CONTEXT_MIB, loaded_bytes, mib
from llmgw.model.desired import Model, Node
from llmgw.model.engine_settings import EngineSettings
from llmgw.model.lock import Pin
from llmgw.model.snapshot import SeenNode
from llmgw.model.training import Job, Lora
from llmgw.protocol.launch import Arg

_TORCH = Requirement(12.0, 5.0)  # conda-forge's build for CUDA 12
_FOUR_BITS = Requirement(12.0, 6.0)
_CHARACTERS_IN_A_TOKEN, _USUAL_LENGTH = 3.5, 2048
_NF4_BYTES = 0.516  # for each weight, with its share of the scales


def adapter_converter(model: Model, node: Node) -> Arg | None:
    """The script that turns an adapter into GGUF, if one of the model's engines needs that."""
    if not any(profile.engine == "llamacpp" for profile in model.profiles):
        return None
    return llamacpp.converter(_settings(node, "llamacpp"), llamacpp.LORA_CONVERTER)


def _settings(node: Node, engine: str) -> EngineSettings:
    return node.engines.get(engine) or EngineSettings()


def _own_python(node: Node) -> str | None:
    return _settings(node, "vllm").python or _settings(node, "llamacpp").python


def _own_vllm(node: Node) -> str | None:
    settings = _settings(node, "vllm")
    return settings.command[0] if settings.command and not settings.image else None


def _borrowed(job: Job, model: Model | None, node: Node) -> EngineSettings | None:
    """The vLLM that llmgw installs for the job's model, if the job is to train in its Python."""
    profile = next((p for p in model.profiles if p.engine == "vllm" and p.need), None) if model else None
    settings = profile and profile.settings_on(node)
    return settings if settings and job.gpu_count and settings.is_installed else None


def trainer_python(job: Job, model: Model | None, node: Node, seen: SeenNode) -> Arg:
    """A Python that the node has, or will have for the job's model, so that torch is not installed twice."""
    if configured := _own_python(node):
        return on_node(configured)
    is_recent = runs_cuda_13(seen.cuda, seen.gpus)
    fallback = llamacpp.python(_settings(node, "llamacpp"), (13 if is_recent else 12) if job.gpu_count else None)
    if program := _own_vllm(node):
        return dependency("python_of", program=on_node(program), otherwise=fallback)
    if settings := _borrowed(job, model, node):
        return [vllm.ENGINE.environment(settings), "/bin/python"]
    if job.gpu_count and not is_recent:
        return fallback  # a vLLM that happens to be installed may be one that these GPUs cannot run
    titles = [f"vLLM-{vllm.ENGINE.version(_settings(node, 'vllm'))}-", "vLLM-"]
    return dependency("installed_python", titles=titles, otherwise=fallback)


def torch_requirement(job: Job, model: Model | None, node: Node) -> Requirement | None:
    """What the job's torch needs of a GPU. None if llmgw does not install it, and so cannot tell."""
    if not job.uses_python or job.image or _own_python(node) or _own_vllm(node):
        return None
    if settings := _borrowed(job, model, node):
        return vllm.ENGINE.requirement(vllm.ENGINE.version(settings))
    return _FOUR_BITS if job.lora and job.lora.quantize else _TORCH


def estimate(lora: Lora, pin: Pin, longest: int | None) -> tuple[int, str] | None:
    """`longest` is the longest example in characters. A GPU trains at 16 bits, and keeps only each layer's input."""
    if not (shape := pin.geometry):
        return None
    hidden, wide, cached = shape.hidden, shape.feed_forward or 4 * shape.hidden, shape.kv_heads * shape.kv_width
    weights = loaded_bytes(pin, 2)
    if lora.quantize and not pin.quantization:
        # The embeddings and the output layer stay at 16 bits. They may be one tensor.
        table, in_layers = shape.vocabulary * hidden, shape.layers * hidden * (2 * hidden + cached + 3 * wide)
        unquantized = min(max(weights / 2 - in_layers, table), 2 * table)
        weights = 2 * unquantized + (weights / 2 - unquantized) * _NF4_BYTES
    adapter = shape.layers * lora.rank * (9 * hidden + cached + 3 * wide) * 16  # with its gradients and AdamW's state
    limit = min(filter(None, (lora.max_length, shape.context_length)), default=_USUAL_LENGTH)
    length = min(limit, round(longest / _CHARACTERS_IN_A_TOKEN) if longest else lora.max_length or _USUAL_LENGTH)
    # The logits exist at 16 bits, and three times at 32: as such, as log-probabilities and as gradients.
    per_token = 2 * shape.layers * hidden + 2 * (24 * hidden + 10 * wide) + 14 * shape.vocabulary
    parts = mib(weights), mib(adapter), mib(lora.batch_size * length * per_token), CUDA_CONTEXT_MIB
    how = f"{parts[0]} of weights, {parts[1]} for the adapter, {parts[2]} for a batch of {length} tokens each"
    return sum(parts), f"{sum(parts)} MiB ({how}, {parts[3]} of overhead)"
