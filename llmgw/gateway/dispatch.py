"""Decides who answers a request: the model or upstream that it names, or one of that entry's fallbacks."""

from aiohttp import web

from llmgw.engines.api import CHAT, OPENAI
from llmgw.gateway import images
from llmgw.gateway.call import Call
from llmgw.gateway.catalog import Catalog
from llmgw.gateway.counters import Counters
from llmgw.gateway.errors import ApiError
from llmgw.gateway.metrics import Metrics
from llmgw.gateway.pool import ModelPool
from llmgw.gateway.relay import Relay
from llmgw.gateway.routing import Router
from llmgw.gateway.upstreams import FAILED, Upstreams
from llmgw.protocol.launch import EngineApi

# With these an entry says that it cannot answer now. Any other error is its answer.
_CANNOT_ANSWER = ("model_unavailable", "model_parked", "queue_full", "replica_failed", FAILED, "upstream_busy")


class Dispatcher:
    def __init__(self, router: Router, metrics: Metrics, catalog: Catalog) -> None:
        self.catalog, self.upstreams = catalog, Upstreams()
        self._router, self._metrics = router, metrics
        self._refuse_usage: set[str] = set()

    async def serve(self, call: Call, counters: Counters) -> web.StreamResponse:
        """No fallback has the model's adapters, so a request for one has none."""
        names = [call.entry] if call.adapter else self.catalog.answerers(call.entry, call.key)
        if len(names) == 1:
            return await self._ask(call.entry, call, counters)
        if call.entry not in self.catalog.upstreams:  # a request that it would never take is no case for a fallback
            self._api_for(self._router.pool(call.entry), call.request.path)
        failures: dict[str, ApiError] = {}
        for name in sorted(names, key=self._has_no_replica):
            is_own = name == call.entry
            try:
                response = await self._ask(name, call, counters if is_own else self._metrics.of(name, call.key.name))
            except ApiError as error:
                cannot_answer = error.code in _CANNOT_ANSWER or (error.code == "not_supported" and not is_own)
                if error.final or not cannot_answer:
                    raise
                failures[name] = error
            else:
                counters.fallbacks.update([] if is_own else [name])
                return response
        own = failures.pop(call.entry)
        others = "; ".join(map(str, failures.values()))
        raise ApiError(own.status, own.code, f"{own}. No fallback answered either: {others}", own.retry_after)

    def _has_no_replica(self, name: str) -> bool:
        """Such a model is asked last, since it keeps a request waiting. A model that only sleeps keeps its turn."""
        catalog = self.catalog
        return not (name in catalog.upstreams or name in catalog.sleepers or self._router.pool(name).routes)

    async def _ask(self, name: str, call: Call, counters: Counters) -> web.StreamResponse:
        """A server that refuses to be asked for a stream's token counts is asked again without, and from then on."""
        call.asks_for_usage = call.payload.lacks_usage and name not in self._refuse_usage
        try:
            return await self._ask_once(name, call, counters)
        except ApiError as error:
            if not (call.asks_for_usage and error.status < 500 and "stream_options" in error.message):
                raise
        call.asks_for_usage = False
        response = await self._ask_once(name, call, counters)
        self._refuse_usage.add(name)
        return response

    async def _ask_once(self, name: str, call: Call, counters: Counters) -> web.StreamResponse:
        if upstream := self.catalog.upstreams.get(name):
            return await self.upstreams.ask(upstream, call, counters)
        path, pool = call.request.path, self._router.pool(name)
        api = self._api_for(pool, path)
        # The engine would answer without the adapter, or from what an adapter has left in its prompt cache.
        if path in api.get("unscaled_routes", ()) and (self.catalog.adapters.get(name) or call.adapter):
            message = f"{name} has adapters, and its engine cannot choose among them at {path}; use {CHAT}"
            raise ApiError(400, "not_supported", message)
        pool.usage.begin()
        try:
            if output := api["workflows"].get(path):
                return await images.generate(self._router, call, pool, output, counters)
            return await Relay(self._router, call, pool, counters).run()
        finally:
            pool.usage.end()

    def _api_for(self, pool: ModelPool, path: str) -> EngineApi:
        """The API of the model's running replicas, or else of its profiles. Raises if that API lacks the path."""
        apis = [pool.routes[0].api] if pool.routes else self.catalog.apis.get(pool.model) or [OPENAI]
        for api in apis:
            if path in api["routes"] or path in api["workflows"]:
                return api
        where = ", ".join(apis[0]["routes"] or apis[0]["workflows"])
        raise ApiError(400, "not_supported", f"{pool.model} is served at {where}")
