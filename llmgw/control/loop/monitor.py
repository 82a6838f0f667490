"""The controller's log, metrics and notifications."""

import json
import logging
import queue
import threading
import time
import urllib.request
from collections import Counter as Count
from collections.abc import Sequence
from contextlib import suppress

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector

from llmgw.control.loop.controller import Role
from llmgw.control.loop.poller import Tip
from llmgw.control.loop.target import Target
from llmgw.control.task import Outcome, Result
from llmgw.model.codec import encode
from llmgw.model.desired import Desired, Model, Node
from llmgw.model.digest import revision
from llmgw.model.plan import Plan, Why
from llmgw.model.snapshot import Snapshot, ready_counts
from llmgw.model.steps.base import Step
from llmgw.model.text import iso

log = logging.getLogger("llmgw")
_NOTIFIED = {
    "step_failed",
    "commit_rejected",
    "commit_held",
    "node_lost",
    "model_parked",
    "model_short",
    "job_failed",
    "standstill",
}
_QUEUED = 200


class JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        head = {"time": iso(record.created), "level": record.levelname.lower(), "event": "message"}
        trace = {"trace": self.formatException(record.exc_info)} if record.exc_info else {}
        return json.dumps({**head, **getattr(record, "fields", {}), "message": record.getMessage(), **trace})


def log_as_json() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(JsonLines())
    log.addHandler(handler)
    log.setLevel(logging.INFO)


class Notifier:
    """Posts from a thread of its own, and drops what it cannot deliver. The URL is a secret, and is never logged."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._queue: queue.Queue[dict[str, object]] = queue.Queue(_QUEUED)
        threading.Thread(target=self._deliver, daemon=True).start()

    def send(self, body: dict[str, object]) -> None:
        with suppress(queue.Full):
            self._queue.put_nowait(body)

    def _deliver(self) -> None:
        while body := self._queue.get():
            for pause in 1, 5, 0:
                try:
                    request = urllib.request.Request(
                        self._url, json.dumps(body).encode(), {"Content-Type": "application/json"}
                    )
                    urllib.request.urlopen(request, timeout=10).close()
                    break
                except Exception as error:
                    log.warning("a notification was not delivered (%s)", getattr(error, "code", type(error).__name__))
                    time.sleep(pause)


class Monitor:
    def __init__(self, notifier: Notifier | None) -> None:
        self.registry = CollectorRegistry()
        self.snapshot: Snapshot | None = None  # the latest, while this controller is the active one
        self.cluster, self.state = "", "starting"
        self._notifier = notifier
        self._conditions: dict[str, dict[tuple[str, str], str]] = {}
        ProcessCollector(registry=self.registry)

        def gauge(name: str, text: str, *labels: str) -> Gauge:
            return Gauge(f"llmgw_{name}", text, labels, registry=self.registry)

        self._active = gauge("active", "1 while this controller holds the fleet")
        self._in_sync = gauge("in_sync", "1 while every model runs as the config asks")
        self._troubles = gauge("source_trouble", "1 while the newest config cannot be followed", "why")
        self._nodes = gauge("nodes", "Nodes of the config", "state")
        self._wanted = gauge("replicas_wanted", "The fewest replicas that the config asks for", "model")
        self._ready = gauge("replicas_ready", "Replicas that are ready, on reachable nodes", "model")
        self._waiting = gauge("waiting", "What the plan waits for", "kind", "code")
        self._planned_at = gauge("last_plan_timestamp_seconds", "When it last planned")
        self._plans = Counter("llmgw_plans", "Plans made", registry=self.registry)
        self._steps = Counter("llmgw_steps", "Steps ended", ["action", "result"], registry=self.registry)

    def event(self, event: str, message: str, **fields: object) -> None:
        alarming = event in _NOTIFIED or event in ("fetch_failed", "node_unreachable")
        log.log(
            logging.WARNING if alarming else logging.INFO, "%s", message, extra={"fields": {"event": event, **fields}}
        )
        if self._notifier and event in _NOTIFIED:
            text = f"llmgw {self.cluster}: {message}".replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
            self._notifier.send(
                {
                    "format": 1,
                    "event": event,
                    "cluster": self.cluster,
                    "time": iso(time.time()),
                    "message": message,
                    "text": text,
                }
            )

    def _set_conditions(self, topic: str, conditions: dict[tuple[str, str], str]) -> None:
        """Emits an event when a condition begins, and not again until the condition has ended."""
        for (event, name), message in conditions.items():
            if (event, name) not in self._conditions.get(topic, {}):
                self.event(event, message, name=name)
        self._conditions[topic] = conditions

    def role(self, role: Role, why: str) -> None:
        self.state = role
        self._active.set(role is Role.ACTIVE)
        self.snapshot = self.snapshot if role is Role.ACTIVE else None
        self._set_conditions("role", {("role", role): f"{role}: {why}"})

    def chose(self, tip: Tip, target: Target) -> None:
        name = tip.revision or "the config"
        conditions = {
            ("fetched", name): tip.revision
            and f"fetched {name}" + (", which rewrites history (a force-push)" * tip.rewritten),
            ("fetch_failed", ""): tip.fetch_error,
            ("commit_rejected", name): target.rejected and f"{name} is rejected: {target.rejected}",
            ("commit_held", name): target.awaiting_approval
            and f"{name} is awaiting `llmgw approve`: {target.awaiting_approval}",
            ("standstill", ""): target.blocked,
        }
        self._set_conditions("source", {key: message for key, message in conditions.items() if message})
        for why, trouble in (
            ("fetch_failed", tip.fetch_error),
            ("rejected", target.rejected),
            ("held", target.awaiting_approval),
        ):
            self._troubles.labels(why).set(bool(trouble))

    def planned(self, desired: Desired, snapshot: Snapshot, plan: Plan) -> None:
        self.snapshot = snapshot
        ready, conditions = ready_counts(snapshot), {("warning", text): text for text in plan.warnings}
        for wait in plan.waiting:
            if (wait.kind, wait.code) == ("node", Why.UNREACHABLE):
                lost = (
                    snapshot.taken_at >= (snapshot.node_named[wait.name].silent_since or 0) + desired.policy.lost_after
                )
                conditions["node_lost" if lost else "node_unreachable", wait.name] = (
                    f"{wait.name} is {'lost' if lost else 'unreachable'}: {wait.reason}"
                )
            elif wait.code is Why.PARKED:
                conditions["model_parked", wait.name] = f"{wait.name} is parked: {wait.reason}"
            elif wait.code is Why.FAILED:
                conditions["job_failed", wait.name] = f"the job {wait.name} failed: {wait.reason}"
            elif wait.kind == "model":
                key, has, wanted = (
                    ("model_short", wait.name),
                    ready[wait.name],
                    desired.model_named[wait.name].min_replicas,
                )
                if has < wanted and wait.code is not Why.STARTING:
                    conditions[key] = f"{wait.name} has {has} of {wanted} replicas: {wait.reason}"
        for key, message in self._conditions.get("fleet", {}).items():
            model = desired.model_named.get(key[1])
            if key[0] == "model_short" and model and ready[model.name] < model.min_replicas:
                conditions.setdefault(key, message)  # a retry after a failure does not end the shortage
        if snapshot.cluster_state.applied and snapshot.cluster_state.applied.revision == revision(desired):
            conditions["applied", revision(desired)] = f"applied {revision(desired)}"
        self._set_conditions("fleet", conditions)
        self._measure(desired.models, desired.nodes, snapshot, plan, ready)

    def _measure(
        self, models: Sequence[Model], nodes: Sequence[Node], snapshot: Snapshot, plan: Plan, ready: Count[str]
    ) -> None:
        self._plans.inc()
        self._planned_at.set(snapshot.taken_at)
        self._in_sync.set(plan.in_sync)
        for gauge in self._wanted, self._ready, self._waiting:
            gauge.clear()
        for model in models:
            self._wanted.labels(model.name).set(model.min_replicas)
            self._ready.labels(model.name).set(ready[model.name])
        for wait in plan.waiting:
            self._waiting.labels(wait.kind, wait.code).inc()
        unreachable = sum(not snapshot.node_named[node.name].reachable for node in nodes)
        self._nodes.labels("reachable").set(len(nodes) - unreachable)
        self._nodes.labels("unreachable").set(unreachable)

    def began(self, step: Step) -> None:
        self.event("step_began", f"{step.title}: {step.reason}", step=encode(step))

    def ended(self, outcome: Outcome) -> None:
        self._steps.labels(outcome.step.action, outcome.result).inc()
        event = "step_failed" if outcome.result is Result.FAILED else "step_ended"
        message = f"{outcome.step.title}: {outcome.result}" + (f": {outcome.message}" if outcome.message else "")
        self.event(
            event,
            message,
            result=outcome.result,
            seconds=round(outcome.seconds, 2),
            last_lines=list(outcome.last_lines),
        )
