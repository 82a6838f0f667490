"""Turns what the controller does and sees into its log, its metrics and its notifications."""

import json
import logging
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

from llmgw.control.loop.controller import Role
from llmgw.control.loop.gpu_hours import GpuHours
from llmgw.control.loop.metrics import Metrics
from llmgw.control.loop.notifier import Notifier
from llmgw.control.loop.poller import Tip
from llmgw.control.loop.target import Target
from llmgw.control.task import Outcome, Result
from llmgw.model.codec import decode_checked, encode
from llmgw.model.desired import Desired
from llmgw.model.digest import revision
from llmgw.model.plan import Plan
from llmgw.model.snapshot import Snapshot
from llmgw.model.steps.base import Step
from llmgw.model.text import iso
from llmgw.planner.health import Condition, Health, Level, health
from llmgw.planner.plan import plan as make_plan
from llmgw.store.conditions import read_conditions, write_conditions

log = logging.getLogger("llmgw")
_NOTIFIED = {
    "step_failed",
    "commit_rejected",
    "commit_held",
    "node_lost",
    "model_parked",
    "model_short",
    "model_failing",
    "model_unwakeable",
    "rollout_halted",
    "job_failed",
    "standstill",
    "fleet_unreachable",
}
_WARNED = {*_NOTIFIED, "fetch_failed", "model_silent", "node_unreachable", "node_damaged", "node_removed"}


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


class Monitor:
    def __init__(self, notifier: Notifier | None) -> None:
        self.metrics, self.gpu_hours = Metrics(), GpuHours()
        self.snapshot: Snapshot | None = None  # the latest, while this controller is the active one
        self.cluster, self.state = "", "starting"
        self._notifier = notifier
        self._logged: dict[str, Mapping[tuple[str, str], str]] = {}  # by topic, and then by event and name
        self._open: dict[tuple[str, str], Condition] = {}  # reported and not yet cleared, by code and name

    def watch(self, cluster: str) -> None:
        """Takes up the conditions that an earlier run reported for this cluster."""
        self.cluster = cluster
        for data in read_conditions(cluster):
            with suppress(ValueError):
                condition = decode_checked(Condition, data)
                self._open.setdefault((condition.code, condition.name), condition)

    def event(self, event: str, message: str, **fields: object) -> None:
        level = logging.WARNING if event in _WARNED else logging.INFO
        log.log(level, "%s", message, extra={"fields": {"event": event, **fields}})
        if self._notifier and fields.get("condition", event) in _NOTIFIED:
            named = {key: fields[key] for key in ("condition", "name") if key in fields}
            self._notifier.send(self.cluster, event, message, **named)

    def _log_once(self, topic: str, facts: Mapping[tuple[str, str], str]) -> None:
        """Logs each fact when it becomes true."""
        for (event, name), message in facts.items():
            if (event, name) not in self._logged.get(topic, {}):
                self.event(event, message, name=name)
        self._logged[topic] = facts

    def role(self, role: Role, why: str) -> None:
        self.state = role
        self.metrics.active.set(role is Role.ACTIVE)
        self.snapshot = self.snapshot if role is Role.ACTIVE else None
        if role is not Role.ACTIVE:
            self.gpu_hours.pause()
        self._log_once("role", {("role", role): f"{role}: {why}"})

    def chose(self, tip: Tip, target: Target) -> None:
        message = f"fetched {tip.revision}" + (", which rewrites history (a force-push)" * tip.rewritten)
        self._log_once("source", {("fetched", tip.revision): message} if tip.revision else {})

    def has_no_config(self, why: str) -> None:
        """Each new reason is reported, since whoever fixes one error needs to hear of the next."""
        message = f"the controller has no config yet, and goes on trying: {why}"
        self._open = {key: condition for key, condition in self._open.items() if condition.message == message}
        self._judged(Health.unknown("standstill", message, time.time()))

    def looked(self, desired: Desired, snapshot: Snapshot) -> None:
        self._judge(desired, snapshot, make_plan(desired, snapshot))

    def planned(self, desired: Desired, snapshot: Snapshot, plan: Plan) -> None:
        self.snapshot = snapshot
        self.gpu_hours.observe(desired, snapshot, plan)
        self.metrics.planned(snapshot.taken_at)
        self._judge(desired, snapshot, plan)
        facts = {("warning", text): text for text in plan.warnings}
        if snapshot.cluster_state.applied and snapshot.cluster_state.applied.revision == revision(desired):
            facts["applied", revision(desired)] = f"applied {revision(desired)}"
        self._log_once("fleet", facts)

    def _judge(self, desired: Desired, snapshot: Snapshot, plan: Plan) -> None:
        if self.state == Role.STANDBY:
            self.metrics.forget_fleet()  # so that a sum over all controllers counts each replica once
        else:
            self.metrics.measure_fleet(desired, snapshot, plan)
        self._judged(health(desired, snapshot, plan))

    def _judged(self, verdict: Health) -> None:
        self.metrics.judged(verdict)
        codes = {condition.code for condition in verdict.conditions}
        for why, code in ("fetch_failed", "fetch_failed"), ("rejected", "commit_rejected"), ("held", "commit_held"):
            self.metrics.troubles.labels(why).set(code in codes)
        before = set(self._open)
        if verdict.level is not Level.UNKNOWN:
            self._clear(verdict.conditions)
        if self.state != Role.STANDBY:  # the leader reports what begins
            self._begin(verdict.conditions)
        if self.cluster and set(self._open) != before:
            write_conditions(self.cluster, map(encode, self._open.values()))

    def _begin(self, conditions: Sequence[Condition]) -> None:
        for condition in conditions:
            key = condition.code, condition.name
            if condition.code in _WARNED and key not in self._open:
                self._open[key] = condition
                self.event(condition.code, condition.message, name=condition.name)

    def _clear(self, conditions: Sequence[Condition]) -> None:
        """A model's shortage does not end because the model is tried again, but only when it has its replicas."""
        lasting = {(condition.code, condition.name) for condition in conditions}
        short = {each.name for each in conditions if each.kind == "model" and each.code != "model_waiting"}
        for key, condition in list(self._open.items()):
            becomes_lost = condition.code == "node_unreachable" and ("node_lost", condition.name) in lasting
            if not (key in lasting or becomes_lost or (condition.kind == "model" and condition.name in short)):
                del self._open[key]
                self.event("cleared", f"cleared: {condition.headline}", condition=condition.code, name=condition.name)

    def began(self, step: Step) -> None:
        self.event("step_began", f"{step.title}: {step.reason}", step=encode(step))

    def ended(self, outcome: Outcome) -> None:
        self.metrics.steps.labels(outcome.step.action, outcome.result).inc()
        event = "step_failed" if outcome.result is Result.FAILED else "step_ended"
        message = f"{outcome.step.title}: {outcome.result}" + (f": {outcome.message}" if outcome.message else "")
        self.event(
            event,
            message,
            result=outcome.result,
            seconds=round(outcome.seconds, 2),
            last_lines=list(outcome.last_lines),
        )
