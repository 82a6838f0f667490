"""One request of a client, and what is learnt about it on its way."""

import os
from dataclasses import dataclass, field
from time import monotonic

from aiohttp import web

from llmgw.gateway.payload import Payload
from llmgw.gateway.tokens import Tokens
from llmgw.model.gateway import ApiKey

REQUEST_ID, SERVED_BY = "X-Request-Id", "X-Llmgw-Served-By"


@dataclass(slots=True)
class Record:
    """What the access log, the metrics and the usage are made from."""

    id: str = field(default_factory=lambda: f"req_{os.urandom(12).hex()}")
    began: float = field(default_factory=monotonic)
    key: ApiKey | None = None
    model: str = ""  # the entry that it asks for, with the adapter
    served_by: str = ""  # likewise, the one whose answer it gets
    replica: str = ""
    status: int = 499  # as other proxies log a client that left before its answer
    code: str = ""  # of its error
    queued_for: float = 0
    first_token_after: float | None = None
    tokens: Tokens = field(default_factory=Tokens)
    headers: dict[str, str] = field(default_factory=dict)  # for its response, whichever that is
    stream: web.StreamResponse | None = None  # once the client has been sent its head


@dataclass(slots=True)
class Call:
    """A request for a model, once it is known what it asks for and that it may."""

    request: web.BaseRequest
    record: Record
    key: ApiKey
    payload: Payload
    requested: str  # the name or alias that it used
    entry: str
    adapter: str | None
    asks_for_usage: bool = False  # the gateway does, and keeps the counts from the client

    @property
    def team(self) -> str:
        """Who takes turns in a queue. An API key with no team is a team of its own."""
        return self.key.team or f"/{self.key.name}"
