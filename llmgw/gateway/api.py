"""The gateway's HTTP routes, and what happens around every request: its id, its limits, its count and its log line."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from aiohttp import web

from llmgw.gateway import cors, payload
from llmgw.gateway.access_log import AccessLog
from llmgw.gateway.accounts import Accounts
from llmgw.gateway.auth import Auth, token_of
from llmgw.gateway.call import REQUEST_ID, Call, Record
from llmgw.gateway.catalog import Catalog
from llmgw.gateway.dispatch import Dispatcher
from llmgw.gateway.errors import ApiError
from llmgw.gateway.ledger import Used, has_limits
from llmgw.gateway.metrics import Metrics
from llmgw.gateway.models import Models
from llmgw.gateway.routing import Router
from llmgw.gateway.uploads import Uploads
from llmgw.model.desired import Desired

Page = Callable[[web.BaseRequest, Record], Awaitable[web.StreamResponse]]
_PROBES = ("/healthz", "/readyz")

log = logging.getLogger("llmgw")


class Api:
    def __init__(self, router: Router, auth: Auth, metrics: Metrics, accounts: Accounts, desired: Desired) -> None:
        self.pages: dict[str, Page] = {}
        self.busy: set[object] = set()  # the connections that have a request
        self.why_not_ready: Callable[[], str | None] = lambda: None
        self._router, self._auth, self._metrics, self._accounts = router, auth, metrics, accounts
        self._dispatcher = Dispatcher(router, metrics, Catalog(desired, desired))
        self._uploads, self._access_log = Uploads(), AccessLog()
        self._deadlines: set[asyncio.Timeout] = set()
        self._is_cutting_short = False
        self.models = Models(self.catalog, router)

    def configure(self, newest: Desired, target: Desired) -> None:
        self._dispatcher.catalog = Catalog(newest, target)
        self._dispatcher.upstreams.configure(newest)
        self.models, self._access_log.target = Models(self.catalog, self._router), newest.gateway.access_log

    async def close(self) -> None:
        await self._dispatcher.upstreams.close()
        await asyncio.wait([asyncio.ensure_future(asyncio.to_thread(self._access_log.flush))], timeout=5)

    @property
    def catalog(self) -> Catalog:
        return self._dispatcher.catalog

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        record, path, origins = Record(), request.path, self._router.settings.cors
        record.headers = {REQUEST_ID: record.id, "Request-Id": record.id}  # as OpenAI and as Anthropic name it
        if origins and path not in self.pages:
            record.headers |= cors.headers_for(request, origins)
        self.busy.add(request.protocol)
        try:
            try:
                response = await self._route(request, record)
            except ApiError as error:
                response = await self._fail(request, record, error)
            except Exception as error:  # its message may quote a prompt, so only its type is logged
                log.error("the request %s to %s failed with %s", record.id, path[:100], type(error).__name__)
                response = await self._fail(request, record, ApiError(500, "internal_error", "the gateway failed"))
            if response is not record.stream:
                response.headers.update(record.headers)
            record.status = response.status
            return response
        finally:
            self.busy.discard(request.protocol)
            if self._access_log.target and path not in _PROBES:
                self._access_log.note(request, record)

    async def _fail(self, request: web.BaseRequest, record: Record, error: ApiError) -> web.StreamResponse:
        record.code = error.code
        if record.stream is None:
            return error.response(request.path)
        try:
            async with asyncio.timeout(1):
                await record.stream.write(error.event(request.path))
        except OSError:  # the client has stopped reading
            if request.transport:
                request.transport.abort()
        return record.stream

    async def _route(self, request: web.BaseRequest, record: Record) -> web.StreamResponse:
        path = request.path
        if cors.is_preflight(request) and path not in self.pages:
            return cors.preflight(request, self._router.settings.cors)
        is_own = path in _PROBES or path in self.pages or f"{path}/".startswith("/v1/models/")
        if (path in self.catalog.paths or path in self._router.paths) and (request.method == "POST" or not is_own):
            return await self._infer(request, record)
        if not is_own:
            raise ApiError(404, "unknown_url", f"there is no route {path[:100]}")
        _require_method(request, "GET", "HEAD")
        if path == "/healthz":
            return web.json_response({"healthy": True})
        if path == "/readyz":
            why = self.why_not_ready()
            return web.json_response({"ready": not why, "reason": why}, status=503 if why else 200)
        return await self.pages.get(path, self._list_models)(request, record)

    async def _list_models(self, request: web.BaseRequest, record: Record) -> web.StreamResponse:
        record.key = key = self._auth.authenticate(token_of(request))
        if requested := request.path[len("/v1/models/") :]:
            [entry] = await self.models.describe({requested: self.models.resolve(requested, key)[1]})
            return web.json_response(entry)
        return web.json_response({"object": "list", "data": await self.models.describe(self.models.names(key))})

    async def _infer(self, request: web.BaseRequest, record: Record) -> web.StreamResponse:
        is_limited = False
        try:
            record.key = key = self._auth.authenticate(token_of(request))
            _require_method(request, "POST")
            if is_limited := has_limits(key, team := self.catalog.teams.get(key.team)):
                await self._accounts.admit(record.id, key, team)
            body = await self._uploads.read(request, self._router.settings.max_body_mib * 2**20)
            parsed = payload.parse(request.path, request.headers.get("Content-Type", ""), body)
            call = Call(request, record, key, parsed, *self.models.resolve(parsed.model, key))
            record.model = f"{call.entry}:{call.adapter}" if call.adapter else call.entry
            return await self._serve(call)
        except Exception as error:
            record.code = error.code if isinstance(error, ApiError) else "internal_error"
            raise
        finally:
            self._metrics.count(record)
            if (used := _used(record)) or is_limited:
                self._accounts.finish(record.id, used)

    async def _serve(self, call: Call) -> web.StreamResponse:
        counters, seconds = self._metrics.of(call.record.model, call.key.name), self._router.settings.request_timeout
        try:
            async with asyncio.timeout(seconds) as deadline:
                self._deadlines.add(deadline)
                try:
                    return await self._dispatcher.serve(call, counters)
                finally:
                    self._deadlines.remove(deadline)
        except TimeoutError:
            if self._is_cutting_short:
                raise ApiError(
                    503, "gateway_stopped", "the gateway was stopped before the answer was complete", 1
                ) from None
            message = f"the request took longer than {seconds:g}s (gateway.request_timeout)"
            raise ApiError(504, "request_timeout", message) from None

    def cut_short(self) -> None:
        """Ends the open requests with an error, and counts them."""
        self._is_cutting_short = True
        for deadline in self._deadlines:
            if not deadline.expired():
                deadline.reschedule(0)


def _used(record: Record) -> Used | None:
    key, tokens = record.key, record.tokens
    return (
        Used(key.team, key.name, record.served_by, tokens.prompt, tokens.completion)
        if key and record.served_by
        else None
    )


def _require_method(request: web.BaseRequest, *methods: str) -> None:
    if request.method not in methods:
        raise ApiError(405, "method_not_allowed", f"{request.path[:100]} takes {methods[0]}")
