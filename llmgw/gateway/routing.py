"""Keeps each model's routes up to date, and gives requests a route or lets them wait. Only the event loop uses this."""

import asyncio
from collections.abc import Callable, Mapping
from time import monotonic

from llmgw.control.fleet.session import NodeSession
from llmgw.engines.api import paths
from llmgw.gateway.call import Record
from llmgw.gateway.catalog import Catalog
from llmgw.gateway.connections import ConnectionPool
from llmgw.gateway.counters import Counters
from llmgw.gateway.errors import ApiError
from llmgw.gateway.outliers import Outliers
from llmgw.gateway.pool import Claim, ModelPool
from llmgw.gateway.routes import NodeRoutes, Route
from llmgw.model.desired import Node, Policy
from llmgw.model.gateway import Gateway
from llmgw.protocol.report import ReplicaView
from llmgw.transport.link import Link
from llmgw.transport.pipe import Pipe

MAX_QUEUED_BYTES = 2**28
AVOIDED_FOR = 1.0
REQUESTS_PER_SLOT = 2  # one that the engine works on, and the next, so that it never waits for the gateway


class Router:
    def __init__(self, settings: Gateway, dial_tunnel: Callable[[Node], Pipe]) -> None:
        self.settings, self._dial_tunnel = settings, dial_tunnel
        self.pools: dict[str, ModelPool] = {}
        self.paths: set[str] = set()  # every URL path that any replica has offered
        self.on_no_replica: Callable[[], None] = lambda: None
        self.on_routes_held: Callable[[Link, list[str]], None] = lambda *_: None
        self._nodes: dict[str, NodeRoutes] = {}
        self._closing: set[asyncio.Task[None]] = set()
        self._slots: Mapping[tuple[str, str], int] = {}
        self._aliased: Mapping[str, str] = {}
        self._policy = Policy()
        self.outliers = Outliers()

    def configure(self, settings: Gateway, policy: Policy, catalog: Catalog) -> None:
        self.settings, self._slots = settings, catalog.slots
        self._policy, self.outliers.hung_after = policy, policy.hung_after
        routes = [route for node in self._nodes.values() for route in node.routes.values() if not route.withdrawn]
        for route in routes:
            for pool in self._pools_of(route):
                pool.routes.remove(route)
        self._aliased = catalog.aliased
        for route in routes:
            self._add(route)

    def _add(self, route: Route) -> None:
        """With teams, the backlog stays here, where they take turns. In an engine's own queue they would not."""
        most, slots = self.settings.max_per_replica, self._slots.get((route.view["model"], route.view["profile"] or ""))
        route.limit = min(most, REQUESTS_PER_SLOT * slots) if slots and self.settings.teams else most
        if route.api["workflows"]:
            route.limit = 1  # it runs one at a time, and what waits there could not go to a new replica
        for pool in self._pools_of(route):
            pool.routes.append(route)

    def _pools_of(self, route: Route) -> list[ModelPool]:
        """A renamed model's replica stays in its old pool too, where requests may still be waiting."""
        model = route.view["model"]
        return [self.pool(name) for name in (model, self._aliased.get(model)) if name]

    def pool(self, model: str) -> ModelPool:
        return self.pools.get(model) or self.pools.setdefault(model, ModelPool(model))

    def update_node(self, session: NodeSession, link: Link | None, views: list[ReplicaView]) -> None:
        """Sets a node's ready replicas. Without a link it has none, since their ports may become other replicas'."""
        node = self._nodes.get(session.name)
        if node and node.link is not link:
            for route in list(node.routes.values()):
                self._withdraw(route)
            closing = asyncio.create_task(self._nodes.pop(session.name).close())
            self._closing.add(closing)
            closing.add_done_callback(self._closing.discard)
        if not link:
            return
        if not (node := self._nodes.get(session.name)):
            node = self._nodes[session.name] = NodeRoutes(session, link, self._dial_tunnel)
        ready = {(view["id"], view["pid"]): view for view in views}
        for key, route in node.routes.items():
            if key not in ready:
                self._withdraw(route)
        for key, view in ready.items():
            if key in node.routes:
                node.routes[key].view = view
            else:
                node.routes[key] = Route(view["id"], session, view, ConnectionPool(node.connector(view)))
                self._add(node.routes[key])
                self.paths |= paths(node.routes[key].api)
            for pool in self._pools_of(node.routes[key]):
                pool.refusal = None
                self._review_soon(pool)
        self._update_holds(node)

    def _withdraw(self, route: Route) -> None:
        if not route.withdrawn:
            route.withdrawn, route.connections.keep_alive = True, False
            route.connections.clean_up()
            for pool in self._pools_of(route):
                pool.routes.remove(route)
                self._review_soon(pool)

    def _review_soon(self, pool: ModelPool) -> None:
        """Not at once, since the same report may bring another route."""
        if pool.queued:
            asyncio.get_running_loop().call_soon(pool.review)

    def _update_holds(self, node: NodeRoutes) -> None:
        """Tells the agent which replicas this gateway still routes to.

        A stop waits until no gateway holds the replica, so that no request is on its way to it.
        """
        node.routes = {key: route for key, route in node.routes.items() if route.in_flight or not route.withdrawn}
        held = sorted(route.id for route in node.routes.values())
        if held != node.held:
            node.held = held
            self.on_routes_held(node.link, held)

    def release(self, pool: ModelPool, route: Route, team: str) -> None:
        route.in_flight -= 1
        pool.working[team] -= 1
        for each in self._pools_of(route):
            if each.queued:
                each.hand_out()
        if route.withdrawn and not route.in_flight and (node := self._nodes.get(route.session.name)):
            self._update_holds(node)

    async def acquire(self, pool: ModelPool, claim: Claim, counters: Counters, record: Record) -> Route:
        """The caller releases the route. Room goes straight to those who wait, so no new request gets ahead of them."""
        if route := pool.take(claim):
            return route
        if error := pool.why_unservable(claim):
            raise error
        self._make_room_to_wait(pool, claim)
        future, began, wait = pool.enqueue(claim), monotonic(), self.settings.wait
        counters.queued += 1
        if not pool.routes:
            self.on_no_replica()  # wakes a model that is scaled to zero; see demand.py
        try:
            while claim.outwaits_others and pool.routes and not future.done():
                await asyncio.wait([future], timeout=1)
            async with asyncio.timeout(wait):
                route = await future
                return route
        except TimeoutError:
            why = "its replicas were all busy" if pool.routes else "no replica of it became ready"
            raise ApiError(503, "model_unavailable", f"{pool.model}: {why} for {wait:g}s", 5) from None
        finally:
            pool.dequeue(claim)
            counters.queued -= 1
            record.queued_for += monotonic() - began
            if not route and future.done() and not future.cancelled() and not future.exception():
                self.release(pool, future.result(), claim.team)  # it ended just as its turn came

    def _make_room_to_wait(self, pool: ModelPool, claim: Claim) -> None:
        """A team that has filled the queue loses its latest request, and not another team its first."""
        while pool.queued >= self.settings.max_queue or self._lacks_memory_for(claim):
            full = ApiError(429, "queue_full", f"{pool.queued} requests are waiting for {pool.model} already", 1)
            if not (last := pool.last_of_longest_queue(claim.team)):
                raise full
            pool.fail(last, full)

    def _lacks_memory_for(self, claim: Claim) -> bool:
        queued_bytes = sum(pool.queued_bytes for pool in self.pools.values())
        return bool(queued_bytes) and queued_bytes + claim.size > MAX_QUEUED_BYTES

    def set_refusals(self, refusals: Mapping[str, ApiError | None], valid_for: float) -> None:
        for model, refusal in refusals.items():
            pool = self.pool(model)
            pool.refusal, pool.refusal_expires = refusal, monotonic() + valid_for
            if refusal:
                pool.review()

    def clean_up(self) -> None:
        for pool in self.pools.values():
            for route in pool.routes:
                route.connections.clean_up()
                self.outliers.look_at(route, pool.routes)
            pool.soak.judge(self._policy, self.outliers.suspect_after)
            if pool.queued:  # an ejection may have begun or ended
                pool.review()
