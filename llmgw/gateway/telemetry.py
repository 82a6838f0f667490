"""Asks the nodes for their GPUs' load and their engines' own metrics, which nothing else can reach."""

import re
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from llmgw.control.fleet.connections import Fleet
from llmgw.control.fleet.session import NodeSession
from llmgw.model.errors import LlmgwError
from llmgw.protocol.agent import Agent
from llmgw.protocol.report import ReplicaView
from llmgw.protocol.telemetry import Telemetry
from llmgw.transport.link import Call

PATIENCE = 5.0  # Prometheus waits 10 s by default
_GPU_LABELS = ["node", "gpu", "uuid"]
_GPU_GAUGES = {
    "utilization": ("utilization_ratio", "The part of the time in which the GPU computes", 100),
    "memory_used": ("memory_used_bytes", "VRAM in use", 1),
    "memory_total": ("memory_total_bytes", "VRAM in all", 1),
    "temperature": ("temperature_celsius", "The GPU's temperature", 1),
    "faulty": ("faulty", "1 if llmgw cannot use the GPU", 1),
}
_NAME, _LABEL = r"[a-zA-Z_:][a-zA-Z0-9_:]*", r'[a-zA-Z_][a-zA-Z0-9_]*="(?:[^"\\]|\\[\\"n])*"'
_VALUE = r"[-+]?(?:\d+\.?\d*(?:[eE][-+]?\d{1,2})?|Inf)|NaN"
_SAMPLE = re.compile(rf"({_NAME})(?:\{{((?:{_LABEL},)*(?:{_LABEL})?)\}})? +({_VALUE})(?: +\d+)?", re.ASCII)
_COMMENT = re.compile(rf"# (?:TYPE ({_NAME}) (?:counter|gauge|histogram|summary|untyped)|HELP ({_NAME}) [^\\]*)")
_OWN_LABEL = re.compile(r'(^|",)(model|node|replica)="')
_OWN_NAMES = ("llmgw_", "process_", "python_")  # the gateway's, and those that any process has


class NodeTelemetry:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._late: dict[NodeSession, Call[Telemetry]] = {}

    def measure(self, *, engines: bool) -> dict[NodeSession, Telemetry]:
        """It blocks. A node that is slow is left out, and is not asked again until it has answered."""
        calls, deadline, found = {}, time.monotonic() + PATIENCE, {}
        for session in self._fleet.reachable():
            replicas = [view["id"] for view in session.serving()] if engines else []
            is_late = (late := self._late.get(session)) and not late.answered
            if session.link and not is_late and (replicas or session.report["gpus"]):
                calls[session] = session.link.submit(Agent.telemetry, replicas=replicas)
        for session, call in calls.items():
            call.wait(deadline - time.monotonic())
            if call.answered:
                with suppress(LlmgwError):
                    found[session] = call.result()
        self._late = {session: call for session, call in (self._late | calls).items() if not call.answered}
        return found


def gpu_metrics(measured: Mapping[NodeSession, Telemetry]) -> Iterator[Metric]:
    gpus: list[tuple[list[str], Mapping[str, Any]]] = [
        ([session.name, str(gpu["index"]), gpu["uuid"]], gpu)
        for session, each in measured.items()
        for gpu in each["gpus"]
    ]
    for key, (name, text, divisor) in _GPU_GAUGES.items():
        gauge = GaugeMetricFamily(f"llmgw_gpu_{name}", text, labels=_GPU_LABELS)
        for labels, gpu in gpus:
            if gpu[key] is not None:
                gauge.add_metric(labels, gpu[key] / divisor)
        yield gauge
    errors = CounterMetricFamily("llmgw_gpu_memory_errors", "ECC errors of the VRAM", labels=[*_GPU_LABELS, "kind"])
    for labels, gpu in gpus:
        for kind in "corrected", "uncorrected":
            if gpu[f"{kind}_errors"] is not None:
                errors.add_metric([*labels, kind], gpu[f"{kind}_errors"])
    yield errors


def engine_metrics(measured: Mapping[NodeSession, Telemetry]) -> str:
    """Each family stands once, with all replicas' samples. A line that Prometheus would refuse is left out."""
    families: dict[str, tuple[dict[str, str], list[str]]] = {}
    for session, telemetry in measured.items():
        for id, text in telemetry["engines"].items():
            if view := session.replica(id):
                _add_samples(families, text, _labels(session, view))
    own = (family for name, family in families.items() if not name.startswith(_OWN_NAMES))
    return "".join(f"{line}\n" for comments, samples in own for line in (*comments.values(), *samples))


def _labels(session: NodeSession, view: ReplicaView) -> str:
    """None of these names can hold a character that would need escaping."""
    return f'model="{view["model"]}",node="{session.name}",replica="{view["id"]}"'


def _add_samples(families: dict[str, tuple[dict[str, str], list[str]]], text: str, own_labels: str) -> None:
    family = ""
    for line in text.split("\n"):
        if comment := _COMMENT.fullmatch(line):
            family = comment[1] or comment[2]
            families.setdefault(family, ({}, []))[0].setdefault(line[:6], line)
        elif sample := _SAMPLE.fullmatch(line):
            name, labels = sample[1], _OWN_LABEL.sub(r'\1exported_\2="', sample[2] or "").rstrip(",")
            family = family if family and name.startswith(family) else name
            families.setdefault(family, ({}, []))[1].append(
                f"{name}{{{own_labels}{',' * bool(labels)}{labels}}} {sample[3]}"
            )
