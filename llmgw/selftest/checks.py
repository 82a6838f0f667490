"""Proves one thing about an engine's environment: `checks.py CHECK ARGUMENT...` exits with 0 if it holds."""

import importlib
import os
import sys


def imports(*modules: str) -> None:
    for module in modules:
        importlib.import_module(module)


def gpu(uuid: str) -> None:
    import torch

    torch.cuda.init()
    seen = [f"GPU-{torch.cuda.get_device_properties(index).uuid}" for index in range(torch.cuda.device_count())]
    if seen != [uuid]:
        sys.exit(f"error: it was given {uuid}, and sees {', '.join(seen) or 'no GPU'}")
    ones = torch.ones(64, 64, device="cuda")
    if (ones @ ones).sum().item() != 64**3:
        sys.exit("error: the GPU multiplies matrices wrongly")


def kernels(capability: str) -> None:
    """Builds what vLLM builds as it starts on such a GPU. That takes the compilers, but no GPU."""
    import torch

    if not torch.cuda.is_available():
        os.environ["FLASHINFER_CUDA_ARCH_LIST"] = capability + ("a" if float(capability) >= 9 else "")
    from flashinfer.jit.gemm.fp8_blockscale import gen_fp8_blockscale_gemm_sm90_module
    from flashinfer.jit.sampling import gen_sampling_module

    gen_sampling_module().build(verbose=False)
    if capability == "9.0":
        gen_fp8_blockscale_gemm_sm90_module().build(verbose=False)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
