"""The machine's CPUs, memory and GPUs."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from pathlib import Path

from llmgw.agent import nvml, procs
from llmgw.protocol.report import GpuSurvey, GpuView, Machine

MIB = 2**20


def machine() -> Machine:
    return {"cpus": os.cpu_count() or 0, "memory_mib": _meminfo("MemTotal"), "arch": os.uname().machine}


def _meminfo(key: str) -> int:
    return int(Path("/proc/meminfo").read_text().partition(f"{key}:")[2].split()[0]) // 1024


def read_gpus(own_pids: Collection[int] = (), booked: Mapping[str, int | None] | None = None) -> GpuSurvey:
    """`booked` has the VRAM limits of this cluster's replicas and jobs by UUID, with None for a whole GPU."""
    reading = nvml.DRIVER.read()
    return {
        "gpus": [_gpu(gpu, own_pids, booked or {}) for gpu in reading.gpus],
        "cuda": reading.cuda,
        "driver_error": reading.error,
        "driver_seconds": reading.slow_start or None,
    }


def _gpu(gpu: nvml.Gpu, own_pids: Collection[int], booked: Mapping[str, int | None]) -> GpuView:
    held = {pid: size // MIB for pid, size in gpu.processes.items()}
    if gpu.memory:
        total, used = (size // MIB for size in gpu.memory)
    elif gpu.error:
        total, used = 0, 0
    else:  # an integrated GPU works in the machine's memory, and only its processes count as using it
        total, used = _meminfo("MemTotal"), sum(held.values())
    ours = sum(mib for pid, mib in held.items() if pid in own_pids)
    if gpu.uuid in booked and not ours and not any(mib and procs.find(pid) for pid, mib in held.items()):
        # In a container the driver gives the host's pids or none, and under WSL it gives no process's VRAM.
        # The booked VRAM is then assumed to be in use by this cluster.
        ours, held = booked[gpu.uuid] or total, {}
    others = sorted((-mib, pid) for pid, mib in held.items() if pid not in own_pids)
    return {
        "index": gpu.index,
        "uuid": gpu.uuid,
        "name": gpu.name,
        "compute_capability": gpu.capability,
        "minor": None if gpu.minor == gpu.index else gpu.minor,
        "memory_mib": total,
        "foreign_mib": max(0, used - ours),
        "foreign_processes": [procs.describe(pid) for _, pid in others[:4]],
        "error": gpu.error,
    }


def held_by(pids: Collection[int]) -> list[tuple[nvml.Gpu, int]]:
    """The GPUs on which these processes hold VRAM, each with the MiB that they hold."""
    gpus = nvml.DRIVER.read().gpus
    held = [(gpu, sum(size // MIB for pid, size in gpu.processes.items() if pid in pids)) for gpu in gpus]
    return [(gpu, mib) for gpu, mib in held if mib]


def used_mib(uuids: Collection[str]) -> int:
    return sum(gpu["foreign_mib"] for gpu in read_gpus()["gpus"] if gpu["uuid"] in uuids)
