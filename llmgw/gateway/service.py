"""The part that every process of a gateway has: it follows the fleet, and answers HTTP requests."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from time import monotonic

from aiohttp import web

from llmgw.control.fleet.connections import Fleet
from llmgw.control.loop.poller import ConfigPoller
from llmgw.gateway.accounts import Accounts
from llmgw.gateway.api import Api
from llmgw.gateway.auth import Auth
from llmgw.gateway.fleetpage import FleetPage
from llmgw.gateway.metrics import Metrics
from llmgw.gateway.pages import Pages
from llmgw.gateway.routing import Router
from llmgw.gateway.watcher import FleetWatcher
from llmgw.model.desired import Desired
from llmgw.model.gateway import is_loopback

LAST_WRITES_TAKE = 6.0  # at most, to clients that read slowly


class Service:
    def __init__(self, poller: ConfigPoller, desired: Desired, accounts: Accounts, name: str) -> None:
        """`name` tells its demand from that of other gateways and workers."""
        self.desired, self.stopping, self.fleet = desired, asyncio.Event(), Fleet(desired, watch=True)
        self._router = Router(desired.gateway, lambda node: self.fleet.dialer.dial_tunnel(desired.name, node))
        self._auth, self.metrics = Auth(), Metrics(self._router.pools)
        self._api = Api(self._router, self._auth, self.metrics, accounts, desired)
        self.watcher = FleetWatcher(poller, self.fleet, desired, self._router, name)
        self._api.pages = Pages(self._api, self._auth, accounts, self.fleet, FleetPage(self.watcher)).by_path
        self._api.why_not_ready = self._why_not_ready
        self.watcher.on_config = self._configure
        self.watcher.on_revoked = lambda revoked: setattr(self._auth, "revoked", revoked)
        # aiohttp's own log would quote what a client sent.
        quiet = logging.Logger("aiohttp", logging.CRITICAL + 1)
        self.http = web.Server(self._api.handle, access_log=None, logger=quiet, handler_cancellation=True)

    def _configure(self, target: Desired, newest: Desired) -> None:
        """API keys and limits come from the newest valid commit, even if that is not yet the target revision."""
        self.desired = newest
        self._api.configure(newest, target)
        self._router.configure(newest.gateway, target.policy, self._api.catalog)
        self._auth.configure(newest.gateway)

    def listens_on(self, host: str) -> None:
        self._auth.on_loopback = is_loopback(host)

    def close_idle_connections(self) -> bool:
        """Each of the others closes when its request has ended. Says whether there are any."""
        self.http.pre_shutdown()  # this alone would leave an idle connection open, and its next request unanswered
        for connection in self.http.connections:
            if connection not in self._api.busy:
                connection.force_close()
        return bool(self._api.busy)

    def _why_not_ready(self) -> str | None:
        if self.stopping.is_set():
            return "it is stopping"
        return None if self.fleet.reachable() or self.desired.upstreams else "no node is reachable"

    async def start(self) -> None:
        """Returns once every node has been tried, and the cluster state read."""
        self._configure(self.desired, self.desired)
        self.watcher.start()
        while not (self.watcher.ready.is_set() or self.stopping.is_set()):
            await asyncio.sleep(0.02)

    async def run(self, every_second: Callable[[], Awaitable[None]]) -> None:
        """Returns once it is told to stop."""
        while not self.stopping.is_set():
            self._router.clean_up()
            await every_second()
            with suppress(TimeoutError):
                await asyncio.wait_for(self.stopping.wait(), 1)

    async def close(self) -> None:
        """Open requests get `request_grace` to end."""
        ends_at = monotonic() + self.desired.policy.request_grace
        while self.close_idle_connections() and monotonic() < ends_at:
            await asyncio.sleep(0.05)
        self._api.cut_short()
        await self.http.shutdown(LAST_WRITES_TAKE / 2)  # it waits twice
        await self._api.close()
