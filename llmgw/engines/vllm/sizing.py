"""vLLM's VRAM: the GPU memory fraction that it is given, how much it needs to start, and how large a batch fits.

vLLM gives its KV cache what is left of its budget after a trial run of the largest batch. It refuses to start unless
that holds one request of the longest context and, for a hybrid model, one block for each sequence of a batch.
"""

from contextlib import suppress
from math import ceil, floor

from llmgw.engines import memory
from llmgw.engines.arguments import has_flag, number_of, value_of
from llmgw.engines.base import Placed
from llmgw.model.desired import Profile
from llmgw.model.lock import Cache, Geometry, Pin
from llmgw.model.snapshot import SeenGpu

WHOLE_GPU_FRACTION = 0.92  # vLLM's own default
SEQUENCES = 32  # in a batch, for the estimate of a profile that does not say
BATCH_TOKENS = 8192  # vLLM's default on an H100. It is 2048 on smaller GPUs, and 16384 from 160 GiB on
_LARGE_MIB, _HUGE_MIB = 70 * 1024, 160 * 1024

# These allowances have not been measured on a GPU.
_WORKING_MIB = 1280  # the minimum for activations and CUDA graphs, to which a twentieth of the weights is added
_GRAPHS_MIB = 768  # CUDA graphs and workspaces, where the batch decides
_SAMPLER_COPIES = 10  # of a sequence's row of the vocabulary, at 32 bits: logits, their sorted values and indices

_BLOCK_TOKENS = 16
_HYBRID_BLOCK_TOKENS = 128  # a hybrid model's block grows by at most this until it holds a layer's state
_STATE_BLOCKS = 3  # for one request: its state, and those that prefix caching keeps


def stages(profile: Profile) -> int:
    return max(1, profile.gpus_per_node * profile.nodes // (profile.tp * profile.dp))


def gpu_memory_utilization(placed: Placed) -> float:
    """The fraction of each GPU's memory for --gpu-memory-utilization.

    vLLM counts only what it allocates once CUDA is up, so the CUDA context is subtracted from the VRAM limit first.
    """
    fractions = []
    for gpu in placed.gpus:
        budget = placed.profile.share_mib or gpu.memory_mib - gpu.foreign_mib - placed.node.reserve_mib
        fractions.append(memory.allocatable_mib(budget) / gpu.memory_mib)
    return floor(min(*fractions, 1 if placed.profile.share_mib else WHOLE_GPU_FRACTION) * 10_000) / 10_000


def batch_flags(placed: Placed) -> list[str]:
    """vLLM sizes its batch by the whole GPU, however little of it the replica may use."""
    profile, flags = placed.profile, []
    sequences = _requested_sequences(profile) or (_fitting_sequences(placed) if placed.gpus else None)
    if sequences and not has_flag(profile, "--max-num-seqs"):
        flags += ["--max-num-seqs", str(sequences)]
    huge = any(gpu.memory_mib >= _HUGE_MIB for gpu in placed.gpus)
    if profile.auto_share and huge and not has_flag(profile, "--max-num-batched-tokens"):
        flags += ["--max-num-batched-tokens", str(BATCH_TOKENS)]
    return flags


def _requested_sequences(profile: Profile) -> int | None:
    """Each data-parallel rank has a batch of its own."""
    return ceil(profile.max_concurrent / profile.dp) if profile.max_concurrent else number_of(profile, "--max-num-seqs")


def _default_sequences(gpu: SeenGpu, mib: float) -> int:
    """What vLLM would choose on such a GPU if it had this much VRAM."""
    return 1024 if mib >= _LARGE_MIB and "a100" not in gpu.name.lower() else 256


def _fitting_sequences(placed: Placed) -> int | None:
    """None: vLLM's own choice fits."""
    profile, gpu = placed.profile, placed.gpus[0]
    if profile.auto_share:
        return SEQUENCES
    sequences = _default_sequences(gpu, profile.share_mib or gpu.memory_mib)
    budget = gpu_memory_utilization(placed) * gpu.memory_mib + memory.CUDA_CONTEXT_MIB
    with suppress(memory.NoEstimate):
        while profile.pin and sequences > SEQUENCES and estimate(profile, profile.pin, sequences).total > budget:
            sequences //= 2
    return sequences if sequences < _default_sequences(gpu, gpu.memory_mib) else None


def estimate(profile: Profile, pin: Pin, sequences: int | None = None) -> memory.Estimate:
    shape = memory.geometry(pin)
    in_args = has_flag(profile, "--max-model-len")
    tokens = number_of(profile, "--max-model-len") if in_args else profile.context_length or shape.context_limit
    if not tokens:
        raise memory.NoEstimate("its context is unknown; set context_length")
    sequences = sequences or _requested_sequences(profile) or SEQUENCES
    batch = number_of(profile, "--max-num-batched-tokens") or min(BATCH_TOKENS, sequences * tokens)
    element_bytes = 4 if value_of(profile, "--dtype") in ("float32", "float") else 2
    weight_bytes = (
        memory.loaded_bytes(pin, element_bytes) * ceil(shape.layers / stages(profile)) / shape.layers / profile.tp
    )
    cache = _cache_bytes(profile, shape, tokens, batch, sequences, element_bytes)
    activations = batch * (4 * shape.hidden + 3 * (shape.feed_forward or 4 * shape.hidden) / profile.tp) * element_bytes
    sampler = sequences * shape.vocabulary * 4 * _SAMPLER_COPIES
    working = max(_WORKING_MIB + memory.mib(weight_bytes / 20), _GRAPHS_MIB + memory.mib(max(activations, sampler)))
    return memory.Estimate(memory.mib(weight_bytes), memory.mib(cache), memory.CUDA_CONTEXT_MIB + working, tokens)


def _cache_bytes(
    profile: Profile, shape: Geometry, tokens: int, batch: int, sequences: int, element_bytes: int
) -> float:
    """vLLM sorts layers into groups of one kind and equal size. A block has one page for each layer of a group."""
    kinds = shape.caches or (Cache(shape.layers, shape.kv_heads, shape.kv_width),)
    counts, depth = [kind.layers for kind in kinds], stages(profile)
    group = max(counts) if max(counts) < 1.5 * min(counts) else min(counts)
    fp8 = (value_of(profile, "--kv-cache-dtype") or "").startswith("fp8")

    def per_token(kind: Cache) -> int:
        # With more GPUs than key heads, each GPU keeps a copy of one. Sparse attention has an fp8 format of its own.
        size = 1 if fp8 and not kind.index_bytes else element_bytes
        return ceil(kind.kv_heads / profile.tp) * kind.kv_width * size + kind.index_bytes

    widest, state = max(map(per_token, kinds)), max(kind.state_bytes for kind in kinds) / profile.tp
    step = (_HYBRID_BLOCK_TOKENS if state else _BLOCK_TOKENS) * widest
    page = step * max(1, ceil(state / step)) if step else state
    keeps_all = has_flag(profile, "--disable-hybrid-kv-cache-manager", "--disable-sliding-window")

    def blocks(kind: Cache) -> int:
        if kind.state_bytes:
            return _STATE_BLOCKS
        if kind.window and not keeps_all:  # the window, the batches in flight, and a block that is partly outside
            return ceil(min(tokens, kind.window + (depth + 1) * batch) * per_token(kind) / page) + 1
        return ceil(tokens * per_token(kind) / page)

    total = sum(ceil(kind.layers / group) * blocks(kind) for kind in kinds)
    if state:
        total = max(total, sequences) + 1  # vLLM keeps one block empty
    uneven = depth > 1 and len(kinds) > 1  # a pipeline stage may get more than its part of a group
    return total * page * min(group, ceil(group / depth) + uneven)
