"""What a node measures when a gateway asks. No plan depends on it."""

from collections.abc import Mapping, Sequence
from typing import Optional, TypedDict


class GpuTelemetry(TypedDict):
    """A figure that the driver does not give is None."""

    index: int
    uuid: str
    faulty: bool
    utilization: Optional[int]  # percent
    memory_used: Optional[int]  # bytes
    memory_total: Optional[int]
    temperature: Optional[int]  # degrees Celsius
    corrected_errors: Optional[int]  # of its memory, since the driver was loaded
    uncorrected_errors: Optional[int]


class Telemetry(TypedDict):
    gpus: Sequence[GpuTelemetry]
    engines: Mapping[str, str]  # by replica, what its engine serves at /metrics
