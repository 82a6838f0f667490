"""The models as one API key sees them: what a name stands for, and the list at /v1/models."""

import asyncio
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import msgspec

from llmgw.gateway.catalog import Catalog
from llmgw.gateway.errors import ApiError
from llmgw.gateway.routes import Route
from llmgw.gateway.routing import Router
from llmgw.model.gateway import ApiKey, split_adapter
from llmgw.model.text import did_you_mean

ENGINE_TIMEOUT = 2.0
_STARTED_AT = int(time.time())


class _Meta(msgspec.Struct):
    n_ctx: int | None = None


class _Served(msgspec.Struct):
    max_model_len: int | None = None  # from vLLM and SGLang
    meta: _Meta | None = None  # from llama.cpp


class _Listing(msgspec.Struct):
    data: list[_Served]


class Models:
    def __init__(self, catalog: Catalog, router: Router) -> None:
        self._catalog, self._pools = catalog, router.pools

    def resolve(self, requested: str, key: ApiKey) -> tuple[str, str, str | None]:
        """The name or alias in it, the entry that this stands for, and the adapter."""
        catalog = self._catalog
        name, adapter = split_adapter(requested, catalog.names)
        routes = self._routes(catalog.names.get(name, name))
        model = catalog.names.get(name) or (name if routes else None)
        known = (
            not adapter
            or adapter in catalog.adapters.get(model or "", ())
            or any(adapter in r.adapters for r in routes)
        )
        if not model or not known or (adapter and model in catalog.upstreams):
            hint = did_you_mean(requested, self.names(key)) or "see /v1/models"
            raise ApiError(404, "model_not_found", f'there is no model named "{requested[:100]}"; {hint}')
        if not catalog.allows(key, model, adapter):
            by_team = catalog.allows(replace(key, team=""), model, adapter)
            who = f"the team {key.team}" if by_team else f"the API key {key.name}"
            raise ApiError(403, "model_not_allowed", f"{who} may not use {requested}")
        return name, model, adapter or None

    def names(self, key: ApiKey) -> dict[str, str]:
        """Each with its entry. An adapter is listed once a replica serves it, or while its model has no replica."""
        catalog = self._catalog
        names = {name: name for name, pool in self._pools.items() if pool.routes} | catalog.names
        listed = {name: model for name, model in names.items() if catalog.allows(key, model)}
        for model in set(names.values()):
            routes = self._routes(model)
            adapters = (
                {name for route in routes for name in route.adapters} if routes else catalog.adapters.get(model, ())
            )
            listed |= {f"{model}:{adapter}": model for adapter in adapters if catalog.allows(key, model, adapter)}
        return dict(sorted(listed.items()))

    async def describe(self, names: dict[str, str]) -> list[dict[str, Any]]:
        """As OpenAI's clients expect, and with each model's kind and context length where those are known."""
        unasked = {(route.view["model"], route.view["digest"]): route for route in self._unasked(names.values())}
        await asyncio.gather(*map(_ask_context_length, unasked.values()))
        entry = {"object": "model", "created": _STARTED_AT, "owned_by": "llmgw"}
        return [
            {
                "id": name,
                **entry,
                "root": model,
                "parent": None if name == model or name in self._catalog.names else model,
                "kind": self._kind(model),
                "context_length": self._context_length(model),
            }
            for name, model in names.items()
        ]

    def _routes(self, model: str) -> list[Route]:
        return self._pools[model].routes if model in self._pools else []

    def _unasked(self, models: Iterable[str]) -> Iterable[Route]:
        """Replicas that were launched alike have the same context, so one answers for all."""
        for routes in map(self._routes, set(models)):
            known = {route.view["digest"] for route in routes if route.context_length is not None}
            yield from (route for route in routes if route.view["digest"] not in known and route.api["routes"])

    def _kind(self, model: str) -> str | None:
        entry = self._catalog.upstreams.get(model) or self._catalog.models.get(model)
        proven = (route.view["proof"]["kind"] for route in self._routes(model) if route.view["proof"])
        return (entry.kind if entry else None) or next(filter(None, proven), None)

    def _context_length(self, model: str) -> int | None:
        """The shortest, since a request may go to any replica."""
        lengths = [route.context_length for route in self._routes(model) if route.context_length]
        if not lengths and model in self._catalog.models:
            lengths = [each.context_length for each in self._catalog.models[model].profiles if each.context_length]
        return min(lengths, default=None)


async def _ask_context_length(route: Route) -> None:
    head = b"GET /v1/models HTTP/1.1\r\n%b\r\n" % route.headers
    if answer := await route.connections.ask(head, b"", ENGINE_TIMEOUT, whole=True):
        route.context_length = 0
        with suppress(msgspec.MsgspecError, IndexError, RecursionError, UnicodeError):
            served = msgspec.json.decode(answer[1], type=_Listing).data[0]
            route.context_length = served.max_model_len or (served.meta.n_ctx if served.meta else 0) or 0
