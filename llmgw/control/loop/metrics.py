"""The controller's Prometheus metrics."""

import time
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector

from llmgw.model.desired import Desired
from llmgw.model.plan import Plan
from llmgw.model.snapshot import Snapshot, ready_counts
from llmgw.planner.health import Health, Level

STALE_AFTER = 180.0  # the controller judges the fleet at least once a minute, unless it is stuck


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self._health: Health | None = None
        self._judged_at = time.monotonic()
        ProcessCollector(registry=self.registry)

        def gauge(name: str, text: str, *labels: str) -> Gauge:
            return Gauge(f"llmgw_{name}", text, labels, registry=self.registry)

        self.active = gauge("active", "1 while this controller holds the fleet")
        self.troubles = gauge("source_trouble", "1 while the newest config cannot be followed", "why")
        self.steps = Counter("llmgw_steps", "Steps ended", ["action", "result"], registry=self.registry)
        self._nodes = gauge("nodes", "Nodes of the config", "state")
        self._wanted = gauge("replicas_wanted", "The fewest replicas that the config asks for", "model")
        self._ready = gauge("replicas_ready", "Replicas that are ready, on reachable nodes", "model")
        self._waiting = gauge("waiting", "What the plan waits for", "kind", "code")
        self._conditions = gauge("conditions", "What keeps the fleet from being healthy", "code")
        self._planned_at = gauge("last_plan_timestamp_seconds", "When it last planned")
        self._plans = Counter("llmgw_plans", "Plans made", registry=self.registry)
        # These are worked out at each scrape, so that a controller that is stuck does not go on showing green.
        gauge("in_sync", "1 while every model runs as the config asks").set_function(self._is_in_sync)
        gauge("health_age_seconds", "How long ago the fleet's health was judged").set_function(self._age)
        levels = gauge("health", "1 for the level of the fleet's health, and 0 for the others", "level")
        for level in Level:
            levels.labels(level).set_function(partial(self._has_level, level))

    def _age(self) -> float:
        return time.monotonic() - self._judged_at

    def _current(self) -> Health | None:
        return self._health if self._age() < STALE_AFTER else None

    def _is_in_sync(self) -> bool:
        return bool((health := self._current()) and health.in_sync)

    def _has_level(self, level: Level) -> bool:
        return level is (health.level if (health := self._current()) else Level.UNKNOWN)

    def judged(self, health: Health) -> None:
        self._health, self._judged_at = health, time.monotonic()
        self._conditions.clear()
        for condition in health.conditions:
            self._conditions.labels(condition.code).inc()

    def planned(self, at: float) -> None:
        self._plans.inc()
        self._planned_at.set(at)

    def forget_fleet(self) -> None:
        for gauge in self._wanted, self._ready, self._waiting, self._nodes:
            gauge.clear()

    def measure_fleet(self, desired: Desired, snapshot: Snapshot, plan: Plan) -> None:
        ready = ready_counts(snapshot, desired.aliased)
        self.forget_fleet()
        for model in desired.models:
            self._wanted.labels(model.name).set(model.min_replicas)
            self._ready.labels(model.name).set(ready[model.name])
        for wait in plan.waiting:
            self._waiting.labels(wait.kind, wait.code).inc()
        reachable = sum(node.reachable and node.name in desired.node_named for node in snapshot.nodes)
        self._nodes.labels("reachable").set(reachable)
        self._nodes.labels("unreachable").set(len(desired.nodes) - reachable)
