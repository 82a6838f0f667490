"""How much VRAM a model needs on each GPU, from the lock file alone."""

from dataclasses import dataclass
from math import ceil

from llmgw.model.lock import Geometry, Pin

MIB = 2**20
CUDA_CONTEXT_MIB = 768  # an allowance for what a process holds on a GPU before it has allocated anything


class NoEstimate(Exception):
    """There is no estimate, and the message says why. A guess of zero would overbook a GPU."""


@dataclass(frozen=True)
class Estimate:
    """MiB on each GPU."""

    weights: int
    cache: int
    overhead: int
    context_length: int

    @property
    def total(self) -> int:
        return self.weights + self.cache + self.overhead

    def __str__(self) -> str:
        cache = f"{self.cache} of cache for {self.context_length} tokens"
        return f"{self.total} MiB ({self.weights} of weights, {cache}, {self.overhead} of overhead)"


def geometry(pin: Pin) -> Geometry:
    if not pin.geometry:
        raise NoEstimate("llmgw cannot size this kind of model from its metadata; give a number of MiB")
    return pin.geometry


def allocatable_mib(limit_mib: int) -> float:
    """What an engine's allocator may take of a VRAM limit. A limit too small for the allowance keeps half."""
    return max(limit_mib - CUDA_CONTEXT_MIB, limit_mib / 2)


def mib(size: float) -> int:
    return ceil(size / MIB)


def loaded_bytes(pin: Pin, element_bytes: int) -> float:
    """Engines load unquantised tensors at their own precision, whatever the file's. Quantised ones keep their size."""
    stored = {"float32": 4, "float16": 2, "bfloat16": 2}.get(pin.dtype or "")
    return pin.bytes * element_bytes / stored if stored else pin.bytes
