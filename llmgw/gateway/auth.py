"""API keys: authentication (401), the models that a key may use (403), and rate limiting (429)."""

import time
from collections.abc import Collection
from dataclasses import dataclass

from llmgw.gateway.errors import ApiError
from llmgw.model.gateway import ApiKey, key_hash

ANONYMOUS = ApiKey("", "", operator=True)


@dataclass
class _TokenBucket:
    tokens: float
    refilled_at: float


class Auth:
    def __init__(self) -> None:
        self.open = False
        self.revoked: Collection[str] = ()
        self._keys: dict[str, ApiKey] = {}
        self._buckets: dict[str, _TokenBucket] = {}

    def configure(self, keys: tuple[ApiKey, ...] | None, on_loopback: bool) -> None:
        """Without `keys`, only a gateway on loopback is open to everyone. On the network it rejects every request."""
        self.open = keys is None and on_loopback
        self._keys = {key.hash: key for key in keys or ()}
        self._buckets = {hash: bucket for hash, bucket in self._buckets.items() if hash in self._keys}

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
                else "send an API key, as Authorization: Bearer KEY"
            )
            raise ApiError(401, "invalid_api_key", why)
        if key.expires and time.time() >= key.expires:
            raise ApiError(401, "invalid_api_key", "this API key has expired")
        return key

    def enforce_rate_limit(self, key: ApiKey) -> None:
        """A token bucket for each API key. It holds one minute's requests, and refills at a steady rate."""
        rate = key.requests_per_minute
        if not rate:
            return
        now = time.monotonic()
        bucket = self._buckets.get(key.hash) or self._buckets.setdefault(key.hash, _TokenBucket(rate, now))
        bucket.tokens, bucket.refilled_at = min(rate, bucket.tokens + (now - bucket.refilled_at) * rate / 60), now
        if bucket.tokens < 1:
            message = f"the API key {key.name} may make {rate} requests a minute"
            raise ApiError(429, "rate_limit_exceeded", message, (1 - bucket.tokens) * 60 / rate)
        bucket.tokens -= 1


def allows(key: ApiKey, model: str, adapter: str | None) -> bool:
    """An API key that may use a model may also use its adapters."""
    return key.models is None or model in key.models or (bool(adapter) and f"{model}:{adapter}" in key.models)
