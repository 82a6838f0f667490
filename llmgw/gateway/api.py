"""The gateway's HTTP routes: the OpenAI API, the health check and the operators' pages."""

import base64
import logging
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress

import msgspec
from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from llmgw.engines import ENGINES
from llmgw.engines.api import OPENAI, paths
from llmgw.gateway import images
from llmgw.gateway.auth import Auth, allows
from llmgw.gateway.counters import Counters
from llmgw.gateway.errors import ApiError
from llmgw.gateway.metrics import Metrics
from llmgw.gateway.relay import Fields, Relay
from llmgw.gateway.routing import ModelPool, Router
from llmgw.model.desired import Desired
from llmgw.model.gateway import ApiKey, is_loopback
from llmgw.model.text import did_you_mean
from llmgw.protocol.launch import EngineApi

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]
_AFFINITY_PATHS = ("/v1/chat/completions", "/v1/completions", "/v1/responses")
_fields, _text = msgspec.json.Decoder(Fields).decode, msgspec.json.Decoder(str).decode

log = logging.getLogger("llmgw")


class Api:
    def __init__(self, router: Router, auth: Auth) -> None:
        self.pages: dict[str, Handler] = {"/metrics": self._metrics}  # for operators
        self.on_loopback = False
        self.metrics = Metrics(router.pools)
        self._router, self._auth = router, auth
        self._names: dict[str, str] = {}
        self._aliases: dict[str, tuple[str, ...]] = {}
        self._adapters: dict[str, set[str]] = {}
        self._apis: dict[str, list[EngineApi]] = {}  # by model, the API of each profile
        self._paths = {path for engine in ENGINES.values() for path in paths(engine.api)}
        self._started_at = int(time.time())

    def configure(self, configs: Iterable[Desired]) -> None:
        """Later configs take precedence. Earlier ones supply the models that only they define."""
        self._names, self._aliases, self._adapters, self._apis = {}, {}, {}, {}
        for desired in configs:
            for model in desired.models:
                self._names |= dict.fromkeys((model.name, *model.aliases), model.name)
                self._aliases[model.name] = model.aliases
                self._adapters[model.name] = set(model.adapters)
                self._apis[model.name] = [ENGINES[profile.engine].api for profile in model.profiles]
            for job in desired.jobs:
                if job.serve and job.model:
                    self._adapters[job.model].add(job.name)

    @property
    def aliased(self) -> dict[str, str]:
        return {name: model for name, model in self._names.items() if name != model}

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        path, counters = request.path, None
        try:
            if path in self._paths or path in self._router.paths:
                counters = self.metrics.of("", "")
                key = self._auth.authenticate(_token(request))
                counters = self.metrics.of("", key.name)
                _require_method(request, "POST")
                self._auth.enforce_rate_limit(key)
                body = await self._body(request)
                fields, pool, adapter = self._parse(body, key)
                counters = self.metrics.of(f"{pool.model}:{adapter}" if adapter else pool.model, key.name)
                return await self._serve(request, body, fields, pool, adapter, counters)
            return await self._handle_get(request)
        except ApiError as error:
            failure = error
        except Exception as error:  # its message may quote a prompt, so only its type is logged
            log.error("a request to %s failed with %s", path, type(error).__name__)
            failure = ApiError(500, "internal_error", "the gateway failed")
        finally:
            if counters:
                counters.requests += 1
        if counters:
            counters.errors[failure.code] += 1
        return failure.response()

    async def _body(self, request: web.BaseRequest) -> bytes:
        limit, parts, size = self._router.settings.max_body_mib * 2**20, [], 0
        if (request.content_length or 0) <= limit:
            if request.headers.get("Expect", "").lower() == "100-continue":
                await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
                request.writer.output_size = 0
            try:
                while size <= limit and (part := await request.content.readany()):
                    parts.append(part)
                    size += len(part)
            except (web.RequestPayloadError, HttpProcessingError, ConnectionError):
                raise ApiError(400, "invalid_request", "the body cannot be read") from None
            if size <= limit:
                return b"".join(parts)
        raise ApiError(413, "request_too_large", f"the body exceeds the limit of {limit // 2**20} MiB")

    def _parse(self, body: bytes, key: ApiKey) -> tuple[Fields, ModelPool, str | None]:
        try:
            fields = _fields(body)
            requested = _text(fields["model"])
        except (msgspec.MsgspecError, KeyError, RecursionError, UnicodeError) as error:
            cause = f" ({error})" if isinstance(error, msgspec.DecodeError) else ""
            raise ApiError(400, "invalid_request", f'the body must be a JSON object with a "model"{cause}') from None
        model, adapter = self._resolve_model(requested, key)
        return fields, self._router.pool(model), adapter

    def _resolve_model(self, requested: str, key: ApiKey) -> tuple[str, str | None]:
        name, _, adapter = requested.partition(":")
        pool = self._router.pools.get(self._names.get(name, name))
        model = self._names.get(name) or (name if pool and pool.routes else None)
        routes = pool.routes if pool and adapter else ()
        known = (
            not adapter or adapter in self._adapters.get(model or "", ()) or any(adapter in r.adapters for r in routes)
        )
        if not model or not known:
            hint = did_you_mean(requested, self._model_names(key)) or "see /v1/models"
            raise ApiError(404, "model_not_found", f'there is no model named "{requested[:100]}"; {hint}')
        if not self._allows(key, model, adapter):
            raise ApiError(403, "model_not_allowed", f"the API key {key.name} may not use {requested}")
        return model, adapter or None

    def _allows(self, key: ApiKey, model: str, adapter: str | None) -> bool:
        """An API key may name a model by an alias, so that it outlives the model's renaming."""
        return any(allows(key, name, adapter) for name in (model, *self._aliases.get(model, ())))

    async def _serve(
        self,
        request: web.BaseRequest,
        body: bytes,
        fields: Fields,
        pool: ModelPool,
        adapter: str | None,
        counters: Counters,
    ) -> web.StreamResponse:
        path, router = request.path, self._router
        api = self._api_for(pool, path)
        pool.usage.begin()
        try:
            shunned = pool.shunned(_text(fields["model"]).partition(":")[0])
            if path in api["workflows"]:
                return await images.generate(router, pool, shunned, body, api["workflows"][path], counters)
            by_conversation = router.settings.affinity and path in _AFFINITY_PATHS
            return await Relay(router, request, pool, adapter, counters).run(
                fields, len(body), by_conversation, shunned
            )
        finally:
            pool.usage.end()

    def _api_for(self, pool: ModelPool, path: str) -> EngineApi:
        """The API of the model's running replicas, or else of its profiles. Raises if that API lacks the path."""
        apis = [pool.routes[0].api] if pool.routes else self._apis.get(pool.model, [OPENAI])
        for api in apis:
            if path in api["routes"] or path in api["workflows"]:
                return api
        where = f"{apis[0]['routes'][0]} and the like" if apis[0]["routes"] else " and ".join(apis[0]["workflows"])
        raise ApiError(400, "not_supported", f"{pool.model} is served at {where}")

    def _model_names(self, key: ApiKey) -> list[str]:
        """An adapter is listed once a replica serves it. For a model with no replica, all its adapters are listed."""
        pools = self._router.pools
        names = {name: name for name, pool in pools.items() if pool.routes} | self._names
        listed = [name for name, model in names.items() if self._allows(key, model, None)]
        for model in set(names.values()):
            routes = pools[model].routes if model in pools else []
            adapters = (
                {name for route in routes for name in route.adapters} if routes else self._adapters.get(model, ())
            )
            listed += [f"{model}:{adapter}" for adapter in adapters if self._allows(key, model, adapter)]
        return sorted(listed)

    async def _handle_get(self, request: web.BaseRequest) -> web.StreamResponse:
        path = request.path
        if path != "/healthz" and path not in self.pages and not f"{path}/".startswith("/v1/models/"):
            raise ApiError(404, "unknown_url", f"there is no route {path[:100]}")
        _require_method(request, "GET")
        if path == "/healthz":
            return web.json_response({"healthy": True})
        if path in self.pages:
            return await self._operator_page(request)
        key = self._auth.authenticate(_token(request))
        entry = {"object": "model", "created": self._started_at, "owned_by": "llmgw"}
        if requested := path[len("/v1/models/") :]:
            self._resolve_model(requested, key)
            return web.json_response({"id": requested, **entry})
        return web.json_response({"object": "list", "data": [{"id": name, **entry} for name in self._model_names(key)]})

    async def _operator_page(self, request: web.BaseRequest) -> web.StreamResponse:
        """Only a client on this machine needs no API key, and not if it comes through a proxy or a rebound DNS name."""
        host = request.host.rpartition(":")[0].strip("[]") or request.host
        proxied = "X-Forwarded-For" in request.headers or "Forwarded" in request.headers
        if not (self.on_loopback and is_loopback(host) and not proxied):
            try:
                if self._auth.open or not self._auth.authenticate(_token(request)).operator:
                    raise ApiError(
                        401, "invalid_api_key", 'this needs an API key with "operator: true", as the password'
                    )
            except ApiError as error:
                response = error.response()
                response.headers["WWW-Authenticate"] = 'Basic realm="llmgw"'
                return response
        return await self.pages[request.path](request)

    async def _metrics(self, request: web.BaseRequest) -> web.StreamResponse:
        return web.Response(body=generate_latest(self.metrics.registry), headers={"Content-Type": CONTENT_TYPE_LATEST})


def _require_method(request: web.BaseRequest, method: str) -> None:
    if request.method != method:
        raise ApiError(405, "method_not_allowed", f"{request.path[:100]} takes {method}")


def _token(request: web.BaseRequest) -> str:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    # Basic is for browsers. It counts only for GET, since a browser also sends it when another site forges a request.
    if scheme.lower() == "basic" and request.method == "GET":
        with suppress(ValueError):
            return base64.b64decode(token).decode().partition(":")[2]
    return token.strip() if scheme.lower() == "bearer" else ""
