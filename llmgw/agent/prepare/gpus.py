"""GPUs by number, for engines that take no UUIDs in CUDA_VISIBLE_DEVICES."""

from __future__ import annotations

import ctypes
import os
import uuid

from llmgw.agent import nvml
from llmgw.agent.prepare.context import Context
from llmgw.protocol.errors import ErrorKind, Refusal


def numbers(context: Context, uuids: list[str]) -> str:
    """The numbers that CUDA gives these GPUs under CUDA_DEVICE_ORDER=PCI_BUS_ID.

    They are worked out at each start, since a GPU that fails or is removed shifts the numbers of those after it.
    """
    order = _counted_by_cuda() or _in_pci_order()
    for wanted in uuids:
        if wanted not in order:
            raise Refusal(f"CUDA does not list {wanted}; see that `nvidia-smi -L` does", ErrorKind.NODE)
    return ",".join(str(order.index(wanted)) for wanted in uuids)


def _counted_by_cuda() -> list[str]:
    """Only CUDA knows which GPUs it skips, such as those that a container denies. Listing them allocates no VRAM."""
    os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count, device, identity = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
    if cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
        return []
    found = []
    for number in range(count.value):
        failed = cuda.cuDeviceGet(ctypes.byref(device), number) or cuda.cuDeviceGetUuid(identity, device)
        found.append("" if failed else f"GPU-{uuid.UUID(bytes=identity.raw)}")
    return found


def _in_pci_order() -> list[str]:
    """The fallback if only the engine can load CUDA, as when its `command` enters a container."""
    gpus = [gpu for gpu in nvml.DRIVER.read().gpus if gpu.uuid]
    if all(gpu.pci for gpu in gpus):
        gpus.sort(key=lambda gpu: gpu.pci or ())
    return [gpu.uuid for gpu in gpus]
