"""The gateway's settings and API keys, and the demand that it writes to the cluster state."""

import hashlib
import ipaddress
import re
from collections.abc import Container
from dataclasses import dataclass

from llmgw.model.codec import Time

STDERR = "stderr"
HEARTBEAT = 15.0  # how often a gateway renews demand that has not changed


@dataclass(frozen=True)
class ApiKey:
    name: str
    hash: str
    models: tuple[str, ...] | None = None  # None: all
    requests_per_minute: int | None = None
    expires: float | None = None
    operator: bool = False  # it may also see the fleet page and the metrics
    team: str = ""
    tokens_per_day: int | None = None
    max_concurrent: int | None = None


@dataclass(frozen=True)
class Team:
    """Its limits are for all of its API keys together."""

    name: str
    models: tuple[str, ...] | None = None  # None: all
    tokens_per_day: int | None = None
    max_concurrent: int | None = None


@dataclass(frozen=True)
class Gateway:
    listen: tuple[str, int] = ("127.0.0.1", 8080)
    tls: tuple[str, str] | None = None  # the files of the certificate and its key
    keys: tuple[ApiKey, ...] | None = None  # None: clients need no API key
    affinity: bool = True
    max_body_mib: int = 32
    max_queue: int = 1000
    max_per_replica: int = 256
    wait: float = 600
    teams: tuple[Team, ...] = ()
    workers: int = 1
    cors: tuple[str, ...] = ()  # the origins whose pages may call it
    access_log: str | None = None  # a file, or STDERR
    request_timeout: float | None = None
    trust_loopback: bool = True  # a client on this machine needs no API key for the page and the metrics


@dataclass(frozen=True, slots=True)
class Demand:
    """The load that one gateway sees for one model. Autoscaling is based on it."""

    at: Time
    peak: int = 0  # the highest sustained number of concurrent requests within the model's `idle_after`
    busy: bool = False  # the model has requests now, or had some a moment ago
    used_at: Time | None = None
    starved_since: Time | None = None  # when requests began to wait with no replica


def key_hash(key: str) -> str:
    """An API key is random, so it needs neither a salt nor a slow hash."""
    return "sha256:" + hashlib.sha256(key.encode(errors="replace")).hexdigest()


def is_key_hash(text: str) -> bool:
    return bool(re.fullmatch(r"sha256:[0-9a-f]{64}", text))


def split_adapter(requested: str, names: Container[str]) -> tuple[str, str]:
    """`MODEL:ADAPTER` as its two parts. An alias may have a colon itself, and then comes first."""
    name, colon, adapter = requested.rpartition(":")
    return (name, adapter) if colon and requested not in names else (requested, "")


def is_own_path(path: str) -> bool:
    """Whether the gateway itself answers there, so that no engine can."""
    return path in ("/", "/healthz", "/metrics", "/fleet.json") or f"{path}/".startswith("/v1/models/")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def host_and_port(text: str) -> tuple[str, int] | None:
    host, _, port = text.rpartition(":")
    return (host.strip("[]"), int(port)) if host and port.isdecimal() and len(port) < 6 and int(port) < 2**16 else None
