"""Who may come in, and how often."""

import time
from collections.abc import Collection
from dataclasses import dataclass

from llmgw.gateway.errors import ApiError
from llmgw.model.gateway import Key, key_hash

ANONYMOUS = Key("", "", operator=True)


@dataclass
class _Bucket:
    tokens: float
    at: float


class Auth:
    def __init__(self) -> None:
        self.open = False
        self.revoked: Collection[str] = ()
        self._keys: dict[str, Key] = {}
        self._buckets: dict[str, _Bucket] = {}

    def configure(self, keys: tuple[Key, ...] | None, on_loopback: bool) -> None:
        """Keys that a commit takes away leave a gateway on the network shut, never open."""
        self.open = keys is None and on_loopback
        self._keys = {key.hash: key for key in keys or ()}
        self._buckets = {hash: bucket for hash, bucket in self._buckets.items() if hash in self._keys}

    def admit(self, token: str) -> Key:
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

    def charge(self, key: Key) -> None:
        """A minute's allowance may be spent at once, and comes back evenly."""
        rate = key.requests_per_minute
        if not rate:
            return
        now = time.monotonic()
        bucket = self._buckets.get(key.hash) or self._buckets.setdefault(key.hash, _Bucket(rate, now))
        bucket.tokens, bucket.at = min(rate, bucket.tokens + (now - bucket.at) * rate / 60), now
        if bucket.tokens < 1:
            message = f"the API key {key.name} may make {rate} requests a minute"
            raise ApiError(429, "rate_limit_exceeded", message, (1 - bucket.tokens) * 60 / rate)
        bucket.tokens -= 1


def allows(key: Key, model: str, adapter: str | None) -> bool:
    """A model's name stands for its adapters too."""
    return key.models is None or model in key.models or (bool(adapter) and f"{model}:{adapter}" in key.models)
