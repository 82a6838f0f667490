"""Reads the GPUs through NVML, the NVIDIA driver's management library.

A field that cannot be read is left empty. A GPU is unusable only if it has failed, is split by MIG, or gives no UUID or
memory size, without which it could be neither pinned nor booked.
"""

from __future__ import annotations

import ctypes
import threading
import time
from dataclasses import dataclass, field, replace
from typing import Any, Callable

SLOW_START = 2.0  # seconds. A driver with persistence mode comes up in a fraction of this
_BUSY_TIMEOUT = 4.0  # how long to wait for an earlier reading to end


@dataclass(frozen=True)
class Load:
    utilization: int | None = None  # percent
    temperature: int | None = None  # degrees Celsius
    corrected_errors: int | None = None
    uncorrected_errors: int | None = None


@dataclass(frozen=True)
class Gpu:
    index: int
    uuid: str = ""
    name: str = ""
    capability: str | None = None
    minor: int | None = None
    pci: tuple[int, int, int] | None = None  # domain, bus and device
    memory: tuple[int, int] | None = None  # total and used bytes. None with no error: it shares the machine's memory
    processes: dict[int, int] = field(default_factory=dict)  # bytes by pid; 0 where the driver does not say
    error: str | None = None
    load: Load = Load()


@dataclass(frozen=True)
class Reading:
    gpus: tuple[Gpu, ...] = ()
    cuda: str | None = None  # the newest CUDA that the driver runs
    error: str | None = None
    slow_start: int = 0  # the seconds that the driver took to come up, if it was slow


def is_installed() -> bool:
    try:
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return False
    return True


class Driver:
    """NVML is closed after each reading, since an open handle keeps the driver from being unloaded or a GPU reset.

    Without persistence mode, though, the driver shuts idle GPUs down and takes a second or more to bring each up again.
    A driver that was slow to come up is therefore kept open, so that each process waits for it only once.
    """

    def __init__(self) -> None:
        self.timeout = 30.0  # seconds for one reading
        self._reading = threading.Lock()
        self._slow_start = 0  # not 0: NVML is open

    def read(self, *, with_load: bool = False) -> Reading:
        """A hung driver blocks its caller for ever, so it is called from a thread that can be abandoned."""
        if not is_installed():
            return Reading()
        answer = Reading(error="the NVIDIA driver does not answer")

        def ask() -> None:
            nonlocal answer
            try:
                answer = self._ask(with_load)
            finally:
                self._reading.release()

        deadline = time.monotonic() + self.timeout
        if self._reading.acquire(timeout=min(_BUSY_TIMEOUT, self.timeout)):
            thread = threading.Thread(target=ask, daemon=True)
            thread.start()
            thread.join(deadline - time.monotonic())
        return answer

    def _ask(self, with_load: bool) -> Reading:
        import pynvml as nvml

        began, known, self._slow_start = time.monotonic(), self._slow_start, 0
        try:
            if not known:
                nvml.nvmlInit()
            try:
                cuda = _field(nvml, nvml.nvmlSystemGetCudaDriverVersion)
                gpus = tuple(_gpu(nvml, index, with_load) for index in range(nvml.nvmlDeviceGetCount()))
                took = time.monotonic() - began
                self._slow_start = known or (round(took) if took > SLOW_START else 0)
            finally:
                if not self._slow_start:
                    nvml.nvmlShutdown()
        except nvml.NVMLError as error:
            absent = error.value == nvml.NVML_ERROR_DRIVER_NOT_LOADED
            return Reading(error=None if absent else f"the NVIDIA driver says: {error}")
        return Reading(gpus, cuda and f"{cuda // 1000}.{cuda % 1000 // 10}", None, self._slow_start)


def _field(nvml: Any, function: Callable[..., Any], *args: Any) -> Any:
    """None if the field cannot be read. Only a failed GPU raises, since other codes vary: WSL says "unknown error"."""
    try:
        return function(*args)
    except UnicodeDecodeError as error:
        return error.object.decode(errors="replace")
    except nvml.NVMLError as error:
        if error.value in (nvml.NVML_ERROR_GPU_IS_LOST, nvml.NVML_ERROR_RESET_REQUIRED):
            raise
        return None


def _gpu(nvml: Any, index: int, with_load: bool) -> Gpu:
    gpu = Gpu(index)

    def read(function: Callable[..., Any], *args: Any) -> Any:
        return _field(nvml, function, handle, *args)

    try:
        handle = nvml.nvmlDeviceGetHandleByIndex(index)
        gpu = replace(gpu, uuid=read(nvml.nvmlDeviceGetUUID) or "", name=read(nvml.nvmlDeviceGetName) or "")
        capability, pci = read(nvml.nvmlDeviceGetCudaComputeCapability), read(nvml.nvmlDeviceGetPciInfo)
        users = read(nvml.nvmlDeviceGetGraphicsRunningProcesses) or []
        users += read(nvml.nvmlDeviceGetComputeRunningProcesses) or []
        gpu = replace(
            gpu,
            capability=capability and f"{capability[0]}.{capability[1]}",
            minor=read(nvml.nvmlDeviceGetMinorNumber),
            pci=pci and (pci.domain, pci.bus, pci.device),
            processes={user.pid: user.usedGpuMemory or 0 for user in users},
        )
        # The second version leaves what the driver reserves for itself out of `used`.
        memory = read(nvml.nvmlDeviceGetMemoryInfo, nvml.nvmlMemory_v2) or read(nvml.nvmlDeviceGetMemoryInfo)
        gpu = replace(
            gpu, memory=memory and (memory.total, memory.used), load=_load(nvml, read) if with_load else Load()
        )
        if (read(nvml.nvmlDeviceGetMigMode) or [0])[0] == nvml.NVML_DEVICE_MIG_ENABLE:
            return replace(gpu, error="it is split by MIG, which llmgw does not support")
    except nvml.NVMLError as error:
        return replace(gpu, error=str(error))
    if not (gpu.uuid and gpu.uuid.isascii()):
        return replace(gpu, error="the driver gives no UUID for it")
    return gpu if memory else replace(gpu, error=_why_no_memory(nvml, handle))


def _load(nvml: Any, read: Callable[..., Any]) -> Load:
    rates = read(nvml.nvmlDeviceGetUtilizationRates)
    errors = (
        read(nvml.nvmlDeviceGetTotalEccErrors, kind, nvml.NVML_VOLATILE_ECC)
        for kind in (nvml.NVML_MEMORY_ERROR_TYPE_CORRECTED, nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED)
    )
    return Load(rates and rates.gpu, read(nvml.nvmlDeviceGetTemperature, nvml.NVML_TEMPERATURE_GPU), *errors)


def _why_no_memory(nvml: Any, handle: Any) -> str | None:
    """NVML answers "not supported" for an integrated GPU, which is no fault."""
    try:
        nvml.nvmlDeviceGetMemoryInfo(handle)
    except nvml.NVMLError as error:
        return None if error.value == nvml.NVML_ERROR_NOT_SUPPORTED else f"its VRAM cannot be read: {error}"
    return "its VRAM could not be read"


DRIVER = Driver()
