"""The gateway's background threads.

One follows the nodes' replicas. One follows the config and the cluster state, and publishes demand for autoscaling. One
asks the planner whether requests for a model with no replica should wait or be refused.
"""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from math import inf
from queue import SimpleQueue
from typing import Any

from llmgw.control.fleet.connections import Fleet
from llmgw.control.fleet.lease import controller_holds, holder_of
from llmgw.control.fleet.observe import Observer
from llmgw.control.fleet.session import NodeSession
from llmgw.control.fleet.state import ReplicatedState
from llmgw.control.loop.poller import ConfigPoller
from llmgw.control.loop.target import running_config, with_own_fetch
from llmgw.gateway import plan_worker
from llmgw.gateway.demand import should_publish
from llmgw.gateway.errors import ApiError
from llmgw.gateway.routing import Router
from llmgw.model.codec import encode
from llmgw.model.desired import Desired
from llmgw.model.digest import revision
from llmgw.model.errors import LlmgwError
from llmgw.model.gateway import Demand
from llmgw.model.snapshot import Snapshot
from llmgw.protocol.agent import Agent
from llmgw.store.revoked import remember_revoked
from llmgw.transport.link import Link

TICK = 0.5
REFUSAL_VALID_FOR = 2.0

log = logging.getLogger("llmgw")


class FleetWatcher:
    def __init__(self, poller: ConfigPoller, fleet: Fleet, desired: Desired, router: Router, name: str) -> None:
        self.newest = self.target = desired  # the newest valid config, and that of the target revision
        self.fleet, self.plan_worker = fleet, plan_worker.PlanWorker()
        self.on_config: Callable[[Desired, Desired], None] = lambda *_: None
        self.on_revoked: Callable[[frozenset[str]], None] = lambda _: None
        self.publishes_demand = True
        self.ready = threading.Event()  # every node has been tried, and the cluster state read
        self._poller, self._router, self._name = poller, router, name
        self._loop = asyncio.get_running_loop()
        self._cluster_state, self._observer, self._observing = (
            ReplicatedState(self.fleet),
            Observer(self.fleet),
            threading.Lock(),
        )
        self._state_changed, self._replicas_missing = threading.Event(), threading.Event()
        self._node_states: dict[NodeSession, object] = {}
        self._revoked: frozenset[str] | None = None
        self._remembered: frozenset[str] = frozenset()  # those, and the revoked keys in the state directory
        self._all_nodes = desired  # the target config, plus the nodes that only the newest config has
        self._without_replicas: list[str] = []
        self._controlled_at = -inf  # when a controller was last seen to hold the lease
        self._fetched: object = None
        self._config_inputs: object = None
        self._rejected: str | None = None
        self._holds: SimpleQueue[tuple[Link, list[str]]] = SimpleQueue()
        poller.on_change, router.on_no_replica, router.on_routes_held = (
            self._state_changed.set,
            self._state_changed.set,
            self._hold,
        )

    def start(self) -> None:
        for work, wakeup in (
            (self._follow_nodes, self.fleet.changed),
            (self._follow_cluster_state, self._state_changed),
            (self._update_refusals, self._replicas_missing),
        ):
            threading.Thread(target=_repeat, args=(work, wakeup), daemon=True).start()

    def _hold(self, link: Link, ids: list[str]) -> None:
        self._holds.put((link, ids))
        self.fleet.changed.set()

    def _follow_nodes(self) -> None:
        fleet = self.fleet
        while not self._holds.empty():
            route_link, ids = self._holds.get()
            route_link.submit(Agent.hold, ids=ids, sequence=time.monotonic_ns())
        if self._all_nodes is not fleet.cluster:
            fleet.configure(self._all_nodes)
        fleet.redial()
        fleet.heartbeat()
        for session in {*self._node_states, *fleet.sessions.values()}:
            link = session.link if session.reachable else None
            if self._node_states.get(session) != (state := (link, session.changes, session.report["state_stamp"])):
                self._node_states[session] = state
                self._loop.call_soon_threadsafe(
                    self._router.update_node, session, link, session.serving() if link else []
                )
                self._state_changed.set()
            if fleet.sessions.get(session.name) is not session:
                del self._node_states[session]

    def _follow_cluster_state(self) -> None:
        cluster_state, fleet = self._cluster_state, self.fleet
        tried = all(session.tried for session in list(fleet.sessions.values())) and len(self._node_states) >= len(
            fleet.sessions
        )
        cluster_state.read()
        revoked = frozenset(hash for hash, _ in cluster_state.under("revoked"))
        if revoked != self._revoked:
            self._revoked, self._remembered = revoked, remember_revoked(self.newest.name, revoked)
            self._loop.call_soon_threadsafe(self.on_revoked, self._remembered)
        self._follow_config()
        if controller_holds(fleet):
            self._controlled_at = time.monotonic()
        if tried:
            self.ready.set()
            self._publish_demand()
            self._publish_failing()
            for hash in self._remembered - revoked:
                with suppress(LlmgwError):
                    cluster_state.request(f"revoked/{hash}", "the nodes had lost it")

    def _follow_config(self) -> None:
        cluster_state, tip = self._cluster_state, self._poller.tip
        attempted = (cluster_state.get("attempted") or {}).get("revision")
        if self._fetched != (fetched := ((cluster_state.get("fetched") or {}).get("revision"), attempted)):
            self._fetched = fetched
            if tip.revision not in fetched:
                self._poller.wake()  # the controller has fetched another commit, after a webhook
        if self._config_inputs == (inputs := (tip.revision, tip.fetched_at, attempted)):
            return
        self._config_inputs = inputs
        if self._rejected != (rejected := tip.fault):
            self._rejected = rejected
            if rejected:
                fields = {"event": "gateway_config_rejected"}
                log.warning("the gateway keeps its API keys and settings: %s", rejected, extra={"fields": fields})
        valid = tip.desired and tip.desired.name == self.newest.name and tip.revision != revision(self.newest)
        newest = tip.desired if tip.desired and valid else self.newest
        target = running_config(self._poller, attempted, newest, self.target) or newest
        if newest is not self.newest or target is not self.target:
            self.newest, self.target = newest, target
            self._all_nodes = replace(target, nodes=tuple({**newest.node_named, **target.node_named}.values()))
            self._loop.call_soon_threadsafe(self.on_config, target, newest)
            self.fleet.changed.set()

    def _publish_demand(self) -> None:
        """Writes each autoscaled model's demand to the cluster state. This is what wakes a model from zero."""
        models = [model for model in self.target.models if model.min_replicas < model.max_replicas]
        keys = {model.name: f"demand/{model.name}/{self._name}" for model in models}
        before = {name: found for name, key in keys.items() if (found := self._cluster_state.value(key, Demand))}
        recorded = {key.partition("/")[0] for key, _ in self._cluster_state.under("demand")}

        async def measure() -> tuple[list[Demand], list[str]]:
            pools = [self._router.pool(model.name) for model in models]
            for model, pool in zip(models, pools, strict=True):
                pool.usage.seed(model, before.get(model.name), 0 if model.name in recorded else len(pool.routes))
            demands = [pool.usage.demand(model, bool(pool.routes)) for model, pool in zip(models, pools, strict=True)]
            return demands, [pool.model for pool in self._router.pools.values() if pool.awaits_verdict]

        demands, waiting = asyncio.run_coroutine_threadsafe(measure(), self._loop).result()
        for model, demand in zip(models, demands, strict=True):
            if self.publishes_demand and should_publish(model, demand, before.get(model.name)):
                self._cluster_state.put(keys[model.name], encode(demand))
        if any(key in self._cluster_state.entries for key in keys.values()):
            self._cluster_state.write()
        if waiting:
            self._without_replicas = waiting
            self._replicas_missing.set()

    def _publish_failing(self) -> None:
        """Only news is written, so that a gateway that sends a replica no requests does not contradict another."""

        async def take_news() -> dict[str, str | None]:
            news = {}
            for route in (route for pool in self._router.pools.values() for route in pool.routes):
                for kind, how in ("failing", route.failing), ("silent", route.silent):
                    if how is not None:
                        news[f"{kind}/{route.id}/{route.view['pid']}"] = how or None
                route.failing = route.silent = None
            return news

        news = asyncio.run_coroutine_threadsafe(take_news(), self._loop).result()
        changed = {key: how for key, how in news.items() if bool(how) != bool(self._cluster_state.get(key))}
        for key, how in changed.items():
            self._cluster_state.put(key, how)
        if changed:
            self._cluster_state.write()

    def _update_refusals(self) -> None:
        """Runs only after the models' demand is in the cluster state, or the plan would not know of it."""
        models, self._without_replicas = self._without_replicas, []
        if models and all(session.tried for session in list(self.fleet.sessions.values())):
            # A link that has just been lost is usually back in a moment.
            in_doubt = [s for s in list(self.fleet.sessions.values()) if not s.reachable and s.in_doubt]
            models = list(set(models) - {view["model"] for session in in_doubt for view in session.serving()})
            # In a failover, nothing holds the lease for a moment.
            failing_over = time.monotonic() < self._controlled_at + self.target.policy.lease_timeout
            controlled = failing_over or bool(holder_of(self.fleet))
            found = self.plan_worker.call(plan_worker.refusals, self.target, self.snapshot(), models, controlled)
            refusals = {name: refusal and ApiError(503, *refusal) for name, refusal in found.items()}
            self._loop.call_soon_threadsafe(partial(self._router.set_refusals, refusals, REFUSAL_VALID_FOR))
            time.sleep(TICK)

    def snapshot(self) -> Snapshot:
        with self._observing:
            snapshot = self._observer.snapshot(store_last_seen=False)
        return with_own_fetch(snapshot, self._poller.tip, controlled=controller_holds(self.fleet))


def _repeat(work: Callable[[], Any], wakeup: threading.Event) -> None:
    while True:
        wakeup.clear()
        try:
            work()
        except LlmgwError as error:
            log.warning("%s", error)
            time.sleep(1)
        except Exception:
            log.exception("the gateway failed to follow the fleet, and tries again")
            time.sleep(1)
        wakeup.wait(TICK)
