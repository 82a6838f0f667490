"""Warns of a start that is likely to fail."""

from llmgw.engines import ENGINES
from llmgw.engines.memory import CUDA_CONTEXT_MIB
from llmgw.planner.placement.requests import Placement

_SIZE_KEYS = ("gpu_memory_mib", "gpu_class")


def start_warnings(placement: Placement) -> list[str]:
    profile, model = placement.profile, placement.owner
    if not profile.need:
        if ENGINES[profile.engine].installs_for_cpu or profile.settings_on(placement.first_host.node).command:
            return []
        advice = f'add "gpu: {{}}" to its profile, or set engines.{profile.engine}.command'
        return [f"{model} will fail: the {profile.engine} that llmgw installs needs a GPU; {advice}"]
    why = _why_too_small(placement)
    if not why or any(conflict.key in _SIZE_KEYS for conflict in profile.conflicts):  # the config warns of those
        return []
    return [f"{model} may not fit: {why}"]


def _why_too_small(placement: Placement) -> str | None:
    limit_mib, estimate = placement.limit_mib, placement.profile.estimate
    if not estimate:
        too_small = limit_mib and limit_mib < CUDA_CONTEXT_MIB
        return f"its VRAM limit is {limit_mib} MiB, and CUDA alone takes more" if too_small else None
    needed_mib, breakdown = estimate
    gpu = min(placement.gpus, key=lambda gpu: gpu.usable_mib)
    if limit_mib and needed_mib > limit_mib:
        given = f"its VRAM limit is {limit_mib} MiB; raise gpu_memory_mib, or make it auto"
    elif needed_mib > gpu.usable_mib:
        given = f"it is given {gpu.kind.gpu_class} GPUs; raise min_memory_gb or gpus_per_node"
    else:
        return None
    return f"it needs about {breakdown} of each GPU, and {given}"
