"""The data of the fleet page. It is planned only on request, and cached for all viewers."""

import asyncio
import gzip
from time import monotonic

from aiohttp import web

from llmgw.control.fleet.lease import holder_of
from llmgw.gateway.watcher import FleetWatcher
from llmgw.web.page import live_data

FRESH_FOR = 1.0
HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff", "X-Frame-Options": "DENY"}


class FleetPage:
    def __init__(self, watcher: FleetWatcher) -> None:
        self._watcher = watcher
        self._latest: asyncio.Future[tuple[bytes, bytes, float]] | None = None

    async def data(self, request: web.BaseRequest) -> web.StreamResponse:
        latest = self._latest
        if not latest or (latest.done() and (latest.exception() or monotonic() > latest.result()[2])):
            latest = self._latest = asyncio.ensure_future(asyncio.to_thread(self._build))
        plain, gzipped, _ = await asyncio.shield(latest)
        if "gzip" in request.headers.get("Accept-Encoding", ""):
            return web.Response(
                body=gzipped, content_type="application/json", headers=HEADERS | {"Content-Encoding": "gzip"}
            )
        return web.Response(body=plain, content_type="application/json", headers=HEADERS)

    def _build(self) -> tuple[bytes, bytes, float]:
        """The JSON, its gzip, and when they expire.

        A slow plan is cached longer, to use at most a quarter of a core.
        """
        watcher, began = self._watcher, monotonic()
        views = (view for session in watcher.fleet.reachable() for view in session.report["replicas"])
        tails = {view["id"]: view["tail"] for view in views if view["tail"]}
        plain = watcher.plan_worker.call(live_data, watcher.target, watcher.snapshot(), holder_of(watcher.fleet), tails)
        return plain, gzip.compress(plain, 3), monotonic() + max(FRESH_FOR, 3 * (monotonic() - began))
