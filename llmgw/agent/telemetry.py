"""Measures the GPUs, and fetches the engines' own metrics from their loopback ports."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from http.client import HTTPException

from llmgw.agent import nvml, probe
from llmgw.agent.folder import Folder
from llmgw.agent.home import Home
from llmgw.protocol.errors import Refusal
from llmgw.protocol.telemetry import GpuTelemetry, Telemetry

ENGINE_TIMEOUT = 3.0
MAX_METRICS_BYTES = 2**20


def measure(home: Home, replicas: Sequence[str]) -> Telemetry:
    with ThreadPoolExecutor(16) as pool:
        texts = pool.map(partial(_engine_metrics, home), replicas)
        gpus = list(map(_gpu, nvml.DRIVER.read(with_load=True).gpus))
        return {"gpus": gpus, "engines": {id: text for id, text in zip(replicas, texts) if text}}


def _gpu(gpu: nvml.Gpu) -> GpuTelemetry:
    return {
        "index": gpu.index,
        "uuid": gpu.uuid,
        "faulty": bool(gpu.error),
        "memory_total": gpu.memory[0] if gpu.memory else None,
        "memory_used": gpu.memory[1] if gpu.memory else None,
        "utilization": gpu.load.utilization,
        "temperature": gpu.load.temperature,
        "corrected_errors": gpu.load.corrected_errors,
        "uncorrected_errors": gpu.load.uncorrected_errors,
    }


def _engine_metrics(home: Home, id: str) -> str:
    """Empty if the engine has none, is slow, or has too many."""
    with suppress(OSError, HTTPException, Refusal, UnicodeError):
        folder = Folder(home, id)
        launch = folder.require_replica()
        if folder.state() == "ready":  # or its port might be another program's by now
            port, headers = launch["ports"]["http"], probe.auth_header(launch)
            with probe.request(port, "/metrics", ENGINE_TIMEOUT, headers=headers) as response:
                if response.status == 200 and response.headers.get("Content-Type", "").startswith("text/plain"):
                    data = response.read(MAX_METRICS_BYTES)
                    return data.decode() if len(data) < MAX_METRICS_BYTES else ""
    return ""
