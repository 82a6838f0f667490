"""Finds a request's API key, and rejects one that is not valid."""

import base64
import time
from collections.abc import Collection
from contextlib import suppress

from aiohttp import web

from llmgw.gateway.errors import ApiError
from llmgw.model.gateway import ApiKey, Gateway, is_loopback, key_hash

ANONYMOUS = ApiKey("", "", operator=True)


class Auth:
    def __init__(self) -> None:
        self.on_loopback = False
        self._settings = Gateway(keys=())
        self.revoked: Collection[str] = ()
        self._keys: dict[str, ApiKey] = {}

    def configure(self, settings: Gateway) -> None:
        self._settings, self._keys = settings, {key.hash: key for key in settings.keys or ()}

    @property
    def open(self) -> bool:
        """Without `keys`, only a gateway on loopback is open to everyone. On the network it rejects every request."""
        return self._settings.keys is None and self.on_loopback

    def trusts(self, request: web.BaseRequest) -> bool:
        """Whether the client is on this machine, and does not come through a proxy or by a rebound DNS name."""
        host = request.host.rpartition(":")[0].strip("[]") or request.host
        proxied = "X-Forwarded-For" in request.headers or "Forwarded" in request.headers
        return self._settings.trust_loopback and self.on_loopback and is_loopback(host) and not proxied

    def authenticate(self, token: str) -> ApiKey:
        """Rejects an API key that is missing, unknown, revoked or expired."""
        if self.open:
            return ANONYMOUS
        key = self._keys.get(key_hash(token))
        if not key or key.hash in self.revoked:
            why = (
                "this API key is revoked"
                if key
                else "this API key is not known"
                if token
                else "send an API key, as Authorization: Bearer KEY or as x-api-key"
            )
            raise ApiError(401, "invalid_api_key", why)
        if key.expires and time.time() >= key.expires:
            raise ApiError(401, "invalid_api_key", "this API key has expired")
        return key


def token_of(request: web.BaseRequest) -> str:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    # Basic is for browsers. It counts only for GET, since a browser also sends it when another site forges a request.
    if scheme.lower() == "basic" and request.method == "GET":
        with suppress(ValueError):
            return base64.b64decode(token).decode().partition(":")[2]
    return (token if scheme.lower() == "bearer" and token else request.headers.get("X-Api-Key", "")).strip()
