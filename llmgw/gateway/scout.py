"""The gateway's threads: one follows the nodes' replicas, and one the config and the fleet record."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from queue import SimpleQueue
from typing import Any

from llmgw.control.fleet import Fleet
from llmgw.control.lease import holder_of
from llmgw.control.loop.feed import Feed
from llmgw.control.member import Member
from llmgw.control.observe import Observer
from llmgw.control.record import Record
from llmgw.gateway import oracle
from llmgw.gateway.demand import is_news
from llmgw.gateway.errors import ApiError
from llmgw.gateway.routes import Router
from llmgw.model.codec import decode, encode
from llmgw.model.desired import Desired
from llmgw.model.digest import revision
from llmgw.model.errors import LlmgwError
from llmgw.model.gateway import Demand
from llmgw.model.snapshot import Snapshot
from llmgw.store.revoked import remember_revoked
from llmgw.transport.link import Link

TICK = 0.5
VERDICT_HOLDS = 2.0

log = logging.getLogger("llmgw")


class Scout:
    def __init__(self, feed: Feed, first: Desired, router: Router, name: str) -> None:
        """`name` tells this gateway's demand from another's, and is the same after a restart."""
        self.newest = self.followed = first  # the newest valid config, and the one that the fleet goes by
        self.fleet, self.oracle = Fleet(first, watch=True), oracle.Oracle()
        self.on_config: Callable[[Desired, Desired], None] = lambda *_: None
        self.on_revoked: Callable[[frozenset[str]], None] = lambda _: None
        self.informed = threading.Event()  # every node has been tried, and the record read
        self._feed, self._router, self._name = feed, router, name
        self._loop = asyncio.get_running_loop()
        self._record, self._observer, self._observing = Record(self.fleet), Observer(self.fleet), threading.Lock()
        self._woken, self._starving = threading.Event(), threading.Event()
        self._heard: dict[Member, object] = {}
        self._revoked: frozenset[str] | None = None
        self._reach = first  # with the nodes of both
        self._starved: list[str] = []
        self._fetched: object = None
        self._judged: object = None
        self._holds: SimpleQueue[tuple[Link, list[str]]] = SimpleQueue()
        feed.on_change, router.on_starving, router.on_holds = self._woken.set, self._woken.set, self._hold

    def start(self) -> None:
        for work, bell in (
            (self._follow_nodes, self.fleet.changed),
            (self._follow_record, self._woken),
            (self._judge, self._starving),
        ):
            threading.Thread(target=_repeat, args=(work, bell), daemon=True).start()

    def _hold(self, link: Link, ids: list[str]) -> None:
        self._holds.put((link, ids))
        self.fleet.changed.set()

    def _follow_nodes(self) -> None:
        fleet = self.fleet
        while not self._holds.empty():
            holder, ids = self._holds.get()
            holder.submit("hold", ids=ids, sequence=time.monotonic_ns())
        if self._reach is not fleet.desired:
            fleet.configure(self._reach)
        fleet.redial()
        fleet.beat()
        for member in {*self._heard, *fleet.members.values()}:
            link = member.link if member.reachable else None
            if self._heard.get(member) != (state := (link, member.news, member.report.get("record"))):
                self._heard[member] = state
                self._loop.call_soon_threadsafe(self._router.hear, member, link, member.serving() if link else [])
                self._woken.set()
            if fleet.members.get(member.name) is not member:
                del self._heard[member]

    def _follow_record(self) -> None:
        record, fleet = self._record, self.fleet
        tried = all(member.tried for member in list(fleet.members.values())) and len(self._heard) >= len(fleet.members)
        record.read()
        revoked = frozenset(hash for hash, _ in record.under("revoked"))
        if revoked != self._revoked:
            self._revoked = revoked
            self._loop.call_soon_threadsafe(self.on_revoked, remember_revoked(self.newest.name, revoked))
        self._follow_config()
        if tried:
            self.informed.set()
            self._leave_demand()

    def _follow_config(self) -> None:
        record, tip = self._record, self._feed.tip
        attempted = (record.get("attempted") or {}).get("revision")
        if self._fetched != (fetched := ((record.get("fetched") or {}).get("revision"), attempted)):
            self._fetched = fetched
            if tip.revision not in fetched:
                self._feed.wake()  # the loop has had a webhook
        if self._judged == (judged := (tip.revision, tip.fetched_at, attempted)):
            return
        self._judged = judged
        valid = tip.desired and tip.desired.name == self.newest.name and tip.revision != revision(self.newest)
        newest = tip.desired if tip.desired and valid else self.newest
        followed = newest
        if attempted and attempted != revision(newest):
            followed = self._feed.load(attempted) or newest
        if newest is not self.newest or followed is not self.followed:
            self.newest, self.followed = newest, followed
            self._reach = replace(followed, nodes=tuple({**newest.node_named, **followed.node_named}.values()))
            self._loop.call_soon_threadsafe(self.on_config, followed, newest)
            self.fleet.changed.set()

    def _leave_demand(self) -> None:
        models = [model for model in self.followed.models if model.min_replicas < model.max_replicas]
        keys = {model.name: f"demand/{model.name}/{self._name}" for model in models}
        before = {name: decode(Demand, found) for name, key in keys.items() if (found := self._record.get(key))}

        async def measure() -> tuple[list[Demand], list[str]]:
            lanes = [self._router.lane(model.name) for model in models]
            for model, lane in zip(models, lanes, strict=True):
                lane.usage.seed(model, before.get(model.name), len(lane.routes))
            demands = [lane.usage.demand(model, bool(lane.routes)) for model, lane in zip(models, lanes, strict=True)]
            return demands, [lane.model for lane in self._router.lanes.values() if lane.queued and not lane.routes]

        demands, starving = asyncio.run_coroutine_threadsafe(measure(), self._loop).result()
        for model, demand in zip(models, demands, strict=True):
            if is_news(model, demand, before.get(model.name)):
                self._record.put(keys[model.name], encode(demand))
        if any(key in self._record.entries for key in keys.values()):
            self._record.write()
        if starving:
            self._starved = starving
            self._starving.set()

    def _judge(self) -> None:
        """Only after their demand is in the record, or the plan would not know of it."""
        models, self._starved = self._starved, []
        if models:
            found = self.oracle.ask(
                oracle.verdicts, self.followed, self.snapshot(), models, bool(holder_of(self.fleet))
            )
            refusals = {name: verdict and ApiError(503, *verdict) for name, verdict in found.items()}
            self._loop.call_soon_threadsafe(partial(self._router.judge, refusals, VERDICT_HOLDS))
            time.sleep(TICK)

    def snapshot(self) -> Snapshot:
        with self._observing:
            return self._observer.snapshot(leave_sightings=False)


def _repeat(work: Callable[[], Any], bell: threading.Event) -> None:
    while True:
        bell.clear()
        try:
            work()
        except LlmgwError as error:
            log.warning("%s", error)
            time.sleep(1)
        except Exception:
            log.exception("the gateway failed to follow the fleet, and tries again")
            time.sleep(1)
        bell.wait(TICK)
