"""The machine's CPUs, memory and cards."""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from llmgw.agent import procs
from llmgw.agent.wire import Json

MIB = 2**20
DRIVER_PATIENCE = 8.0

_asking = threading.Lock()


def machine() -> Json:
    return {"cpus": os.cpu_count() or 0, "memory_mib": _meminfo("MemTotal"), "arch": os.uname().machine}


def _meminfo(key: str) -> int:
    return int(Path("/proc/meminfo").read_text().partition(f"{key}:")[2].split()[0]) // 1024


def has_driver() -> bool:
    try:
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return False
    return True


def cards(own_pids: Collection[int] = (), booked: Mapping[str, int | None] | None = None) -> Json:
    """`gpus`, with `cuda` or `driver_error`. `booked` has the MiB that our replicas hold by UUID; None is a whole card.

    A wedged driver blocks its caller for ever, so it is asked from a thread that can be left behind.
    """
    if not has_driver():
        return {"gpus": []}
    answer: Json = {"gpus": [], "driver_error": "the NVIDIA driver does not answer"}

    def ask() -> None:
        nonlocal answer
        try:
            answer = _ask(own_pids, booked or {})
        finally:
            _asking.release()

    if _asking.acquire(timeout=DRIVER_PATIENCE / 2):
        thread = threading.Thread(target=ask, daemon=True)
        thread.start()
        thread.join(DRIVER_PATIENCE)
    return answer


def _ask(own_pids: Collection[int], booked: Mapping[str, int | None]) -> Json:
    import pynvml as nvml

    try:
        nvml.nvmlInit()
        try:
            cuda = nvml.nvmlSystemGetCudaDriverVersion()
            found = [_card(nvml, index, own_pids, booked) for index in range(nvml.nvmlDeviceGetCount())]
        finally:
            nvml.nvmlShutdown()  # an open handle would keep the driver from being unloaded
    except nvml.NVMLError as error:
        absent = error.value == nvml.NVML_ERROR_DRIVER_NOT_LOADED
        return {"gpus": []} if absent else {"gpus": [], "driver_error": f"the NVIDIA driver says: {error}"}
    return {"gpus": found, "cuda": f"{cuda // 1000}.{cuda % 1000 // 10}"}


def _card(nvml: Any, index: int, own_pids: Collection[int], booked: Mapping[str, int | None]) -> Json:
    card: Json = {"index": index}

    def optional(function: Any, *args: Any) -> Any:
        try:
            return function(handle, *args)
        except (nvml.NVMLError_NotSupported, nvml.NVMLError_FunctionNotFound, nvml.NVMLError_NoPermission):
            return None

    try:
        handle = nvml.nvmlDeviceGetHandleByIndex(index)
        card.update(uuid=nvml.nvmlDeviceGetUUID(handle), name=nvml.nvmlDeviceGetName(handle))
        capability = optional(nvml.nvmlDeviceGetCudaComputeCapability)
        card["compute_capability"] = capability and f"{capability[0]}.{capability[1]}"
        minor = optional(nvml.nvmlDeviceGetMinorNumber)
        card["minor"] = None if minor == index else minor
        # The second version leaves what the driver reserves for itself out of `used`.
        memory = optional(nvml.nvmlDeviceGetMemoryInfo, nvml.nvmlMemory_v2) or optional(nvml.nvmlDeviceGetMemoryInfo)
        users = optional(nvml.nvmlDeviceGetGraphicsRunningProcesses) or []
        users += optional(nvml.nvmlDeviceGetComputeRunningProcesses) or []
        if (optional(nvml.nvmlDeviceGetMigMode) or [0])[0] == nvml.NVML_DEVICE_MIG_ENABLE:
            card["error"] = "it is split by MIG, which llmgw does not support"
    except nvml.NVMLError as error:
        return {**card, "error": str(error)}
    held = {user.pid: (user.usedGpuMemory or 0) // MIB for user in users}
    # A card with no memory of its own works in the machine's, and only its processes count as using it.
    total, used = (memory.total // MIB, memory.used // MIB) if memory else (_meminfo("MemTotal"), sum(held.values()))
    ours = sum(mib for pid, mib in held.items() if pid in own_pids)
    if card["uuid"] in booked and not ours and not any(procs.find(pid) for pid in held):
        # In a container the driver gives the host's pids, or none. What we booked is then taken to be ours.
        ours, held = booked[card["uuid"]] or total, {}
    foreign = sorted((-mib, pid) for pid, mib in held.items() if pid not in own_pids)
    card.update(memory_mib=total, foreign_mib=max(0, used - ours), own_mib=ours)
    card["foreign_processes"] = [procs.describe(pid) for _, pid in foreign[:4]]
    return card


def used_mib(uuids: Collection[str]) -> int:
    return sum(card.get("foreign_mib", 0) for card in cards()["gpus"] if card.get("uuid") in uuids)
