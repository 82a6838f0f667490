"""A GPU's class, and whether a GPU meets a profile's requirement."""

import re
from dataclasses import dataclass
from functools import cache

_WORD = re.compile(r"[a-z0-9]+")
_MEMORY = re.compile(r"\d+gb?")
_BRANDS = frozenset({"nvidia", "geforce", "tesla", "quadro", "grid", "rtx", "gtx"})


@dataclass(frozen=True)
class GpuRequirement:
    """The GPUs that a profile can use. With no field set, any GPU."""

    gpu_class: str | None = None
    min_compute_capability: float | None = None
    min_memory_gb: float | None = None


def gib(memory_mib: int) -> int:
    return (memory_mib + 512) // 1024


@cache
def gpu_class_of(name: str, memory_mib: int) -> str:
    """The model token and the memory in GiB: `a100-80g`.

    The token is the first word with a digit in it, without any "RTX" or "GTX" joined to it. A name with no digit
    (TITAN Xp) gives all its words except the brands.
    """
    words = [word for word in _WORD.findall(name.lower()) if word not in _BRANDS and not _MEMORY.fullmatch(word)]
    numbered = next((word for word in words if any(letter.isdigit() for letter in word)), None)
    token = numbered.removeprefix("rtx").removeprefix("gtx") if numbered else "".join(words)
    return f"{token or 'gpu'}-{gib(memory_mib)}g"


def class_gib(gpu_class: str) -> int:
    return int(gpu_class.rpartition("-")[2][:-1])


def gres_type(name: str) -> str:
    """What Slurm's users call the GPU: `a100`, `rtx3090`."""
    token = gpu_class_of(name, 0).rpartition("-")[0]
    series = re.search(r"[rg]tx", name.lower())
    return (series[0] if series and token[0].isdigit() else "") + token


def shortfall(need: GpuRequirement, gpu_class: str, capability: str | None) -> str | None:
    """Why GPUs of this class and capability do not meet the requirement, or None if they do."""
    if need.gpu_class and need.gpu_class != gpu_class:
        return "GPUs of another class"
    if need.min_memory_gb and class_gib(gpu_class) < need.min_memory_gb:
        return "smaller GPUs"
    if need.min_compute_capability:
        if capability is None:
            return "GPUs of unknown compute capability"
        if float(capability) < need.min_compute_capability:
            return "older GPUs"
    return None
