"""The `gateway` settings of cluster.yaml."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from llmgw.config.entry import Entry, Names, seconds
from llmgw.config.files import Files
from llmgw.config.settings import controller_path, duration
from llmgw.model.codec import read_time
from llmgw.model.gateway import STDERR, ApiKey, Gateway, Team, host_and_port, is_key_hash, is_loopback
from llmgw.model.text import did_you_mean

_AS_WRITTEN = ("affinity", "max_body_mib", "max_queue", "max_per_replica", "workers", "trust_loopback", "access_log")
_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://[a-z0-9._:\[\]-]+")


def read_gateway(entry: Entry, files: Files) -> Gateway:
    gateway = Gateway(**{key: entry[key] for key in _AS_WRITTEN if key in entry})
    listen = host_and_port(entry["listen"]) if "listen" in entry else gateway.listen
    if not listen:
        entry.refuse("listen", '"listen" is not HOST:PORT', 'as in "127.0.0.1:8080"')
    elif "keys" not in entry and not is_loopback(listen[0]):
        entry.refuse(
            "listen", "with no API keys the gateway listens on loopback only", "make one with `llmgw key new NAME`"
        )
    if not gateway.trust_loopback and "keys" not in entry:
        hint = "make one with `llmgw key new NAME --operator`"
        entry.refuse("trust_loopback", "with no API keys, nobody could see the page or the metrics", hint)
    if gateway.access_log not in (None, STDERR) and not entry["access_log"].startswith(("/", "~/")):
        entry.refuse("access_log", '"access_log" is "stderr", or a path that begins with "/" or "~/"')
    tls = entry.child("tls")
    return replace(
        gateway,
        listen=listen or gateway.listen,
        tls=(controller_path(tls, "certificate", files), controller_path(tls, "key", files)) if tls.data else None,
        keys=_keys(entry) if "keys" in entry else None,
        wait=seconds(entry["wait"]) if "wait" in entry else gateway.wait,
        request_timeout=duration(entry, "request_timeout", shortest=1) if "request_timeout" in entry else None,
        teams=tuple(Team(name, **_limits(data)) for name, data in entry.get("teams", {}).items()),
        cors=_origins(entry),
    )


def _limits(data: Mapping[str, Any]) -> dict[str, Any]:
    """What a team and an API key both have."""
    models = tuple(data["models"]) if "models" in data else None
    return {"models": models, **{key: data.get(key) for key in ("tokens_per_day", "max_concurrent")}}


def _origins(entry: Entry) -> tuple[str, ...]:
    """As a browser writes them: in lower case, with no slash and no default port."""
    origins = []
    for index, written in enumerate(entry.get("cors", ())):
        origin = written.lower().removesuffix("/")
        origins.append(origin.removesuffix(":443" if origin.startswith("https:") else ":80"))
        if origin == "*" and "keys" not in entry:
            entry.refuse(
                ("cors", index), 'with no API keys, "*" would let any web page use the models', "name the origin"
            )
        elif origin != "*" and not _ORIGIN.fullmatch(origin):
            entry.refuse(
                ("cors", index), "an origin is a scheme and a host, with no path", "as in https://chat.example.org"
            )
    return tuple(origins)


def _keys(gateway: Entry) -> tuple[ApiKey, ...]:
    """An API key's models need not be in the catalog, or retiring a model would wait on every key that names it."""
    names, hashes, keys = Names("an API key"), Names("an API key"), []
    for entry in gateway.children("keys"):
        names.claim(entry["name"], entry, "name")
        hashes.claim(entry["hash"], entry, "hash")
        if not is_key_hash(entry["hash"]):
            hint = "if this is the API key itself, it is no secret any more; make another with `llmgw key new`"
            entry.refuse("hash", 'a hash is "sha256:" and 64 digits', hint, quote=False)
        expires = None
        try:
            expires = read_time(entry["expires"]) if "expires" in entry else None
        except ValueError:
            entry.refuse("expires", '"expires" is no date', "as in 2027-03-31, or 2027-03-31T12:00:00Z")
        if "team" in entry and entry["team"] not in (teams := gateway.get("teams", {})):
            hint = did_you_mean(entry["team"], teams) or f'add "{entry["team"]}: {{}}" under gateway.teams'
            entry.refuse("team", f'there is no team named "{entry["team"]}"', hint)
        own = {key: entry[key] for key in ("requests_per_minute", "operator", "team") if key in entry}
        keys.append(ApiKey(entry["name"], entry["hash"], expires=expires, **own, **_limits(entry.data)))
    return tuple(keys)
