"""Which drivers and GPUs a build for CUDA runs on."""

from collections.abc import Sequence
from dataclasses import dataclass

from llmgw.model.snapshot import SeenGpu


@dataclass(frozen=True)
class Requirement:
    cuda: float  # the oldest CUDA that the driver may offer
    capability: float  # the oldest compute capability that the build has code for

    # If the driver does not report a value, the requirement counts as met.

    def fits_gpu(self, gpu: SeenGpu) -> bool:
        return not gpu.compute_capability or float(gpu.compute_capability) >= self.capability

    def fits(self, cuda: str | None, gpu: SeenGpu) -> bool:
        return self.fits_gpu(gpu) and (not cuda or float(cuda) >= self.cuda)


CUDA_13 = Requirement(13.0, 7.5)  # it dropped Maxwell, Pascal and Volta


def runs_cuda_13(cuda: str | None, gpus: Sequence[SeenGpu]) -> bool:
    """conda chooses a build by the driver alone, and a driver for CUDA 13 still runs GPUs that CUDA 13 has dropped."""
    return all(CUDA_13.fits(cuda, gpu) for gpu in gpus)
