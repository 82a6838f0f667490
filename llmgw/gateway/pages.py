"""What people and Prometheus read: the page and its data, and the metrics.

An operator sees the fleet. Any other API key sees its own models and usage, and nothing else.
"""

import asyncio
from collections.abc import Iterable
from math import inf
from time import monotonic, time
from typing import Any

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Metric, generate_latest
from prometheus_client.registry import Collector

from llmgw.control.fleet.connections import Fleet
from llmgw.gateway.accounts import Accounts
from llmgw.gateway.api import Api, Page
from llmgw.gateway.auth import ANONYMOUS, Auth, token_of
from llmgw.gateway.call import Record
from llmgw.gateway.errors import ApiError
from llmgw.gateway.fleetpage import HEADERS, FleetPage
from llmgw.gateway.telemetry import NodeTelemetry, engine_metrics, gpu_metrics
from llmgw.model.gateway import ApiKey, Team
from llmgw.model.text import iso
from llmgw.model.usage import day_at
from llmgw.web.page import page

LOAD_FRESH_FOR = 5.0


class Pages:
    def __init__(self, api: Api, auth: Auth, accounts: Accounts, fleet: Fleet, fleet_page: FleetPage) -> None:
        self._api, self._auth, self._accounts, self._fleet_page = api, auth, accounts, fleet_page
        self._telemetry, self._measuring = NodeTelemetry(fleet), asyncio.Lock()
        self._gpus: dict[str, Any] = {}
        self._measured_at = -inf
        self.by_path: dict[str, Page] = {
            "/": self._html,
            "/fleet.json": self._fleet,
            "/activity.json": self._activity,
            "/key.json": self._key,
            "/metrics": self._metrics,
        }

    def _viewer(self, request: web.BaseRequest, record: Record, *, operator: bool) -> ApiKey:
        """A trusted client needs no API key. If it brings a valid one, the page is that key's."""
        trusted, refusal = self._auth.trusts(request), None
        try:
            key = None if self._auth.open else self._auth.authenticate(token_of(request))
        except ApiError as error:
            key, refusal = None, error if token_of(request) else None
        record.key = key
        if key and (key.operator or not operator):
            return key
        if trusted:
            return ANONYMOUS
        record.headers["WWW-Authenticate"] = 'Basic realm="llmgw"'
        needed = 'an API key with "operator: true"' if operator else "an API key"
        raise refusal or ApiError(401, "invalid_api_key", f"this needs {needed}, as a bearer token or as the password")

    async def _html(self, request: web.BaseRequest, record: Record) -> web.StreamResponse:
        for_user = not self._viewer(request, record, operator=False).operator
        return web.Response(text=page(for_user=for_user), content_type="text/html", headers=HEADERS)

    async def _fleet(self, request: web.BaseRequest, record: Record) -> web.StreamResponse:
        self._viewer(request, record, operator=True)
        return await self._fleet_page.data(request)

    async def _activity(self, request: web.BaseRequest, record: Record) -> web.StreamResponse:
        self._viewer(request, record, operator=True)
        async with self._measuring:
            if monotonic() > self._measured_at + LOAD_FRESH_FOR:
                measured = await asyncio.to_thread(self._telemetry.measure, engines=False)
                self._gpus = {session.name: telemetry["gpus"] for session, telemetry in measured.items()}
                self._measured_at = monotonic()
        models = await self._api.models.describe(self._api.models.names(ANONYMOUS))
        return _json(models=models, needs_key=not self._auth.open, usage=await self._accounts.usage(), gpus=self._gpus)

    async def _key(self, request: web.BaseRequest, record: Record) -> web.StreamResponse:
        key = self._viewer(request, record, operator=False)
        team, rows = self._api.catalog.teams.get(key.team), await self._accounts.usage()
        own = [row for row in rows if row["key"] == key.name]
        return _json(
            key={
                **_limits(key, own),
                "requests_per_minute": key.requests_per_minute,
                "expires": key.expires and iso(key.expires),
            },
            team=team and _limits(team, [row for row in rows if row["team"] == team.name]),
            models=await self._api.models.describe(self._api.models.names(key)),
            needs_key=not self._auth.open,
            usage=own,
        )

    async def _metrics(self, request: web.BaseRequest, record: Record) -> web.StreamResponse:
        self._viewer(request, record, operator=True)
        own = list((await self._accounts.reading()).collect())
        body = await asyncio.to_thread(self._exposition, own, request.query.get("engines") != "false")
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})

    def _exposition(self, own: list[Metric], engines: bool) -> bytes:
        measured, registry = self._telemetry.measure(engines=engines), CollectorRegistry()
        registry.register(_Collected([*own, *gpu_metrics(measured)]))
        return generate_latest(registry) + engine_metrics(measured).encode()


class _Collected(Collector):
    def __init__(self, metrics: list[Metric]) -> None:
        self._metrics = metrics

    def collect(self) -> Iterable[Metric]:
        return self._metrics


def _limits(holder: ApiKey | Team, rows: list[dict[str, Any]]) -> dict[str, Any]:
    today = day_at(time())
    return {
        "name": holder.name,
        "tokens_today": sum(row["prompt_tokens"] + row["completion_tokens"] for row in rows if row["day"] == today),
        "tokens_per_day": holder.tokens_per_day,
        "max_concurrent": holder.max_concurrent,
    }


def _json(**data: object) -> web.Response:
    return web.json_response({"format": 1, "today": day_at(time()), **data}, headers=HEADERS)
