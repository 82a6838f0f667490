"""The `gateway` settings of cluster.yaml."""

from dataclasses import replace

from llmgw.config.entry import Entry, Names, seconds
from llmgw.config.files import Files
from llmgw.config.settings import controller_path
from llmgw.model.codec import read_time
from llmgw.model.gateway import ApiKey, Gateway, host_and_port, is_key_hash, is_loopback

_AS_WRITTEN = ("affinity", "max_body_mib", "max_queue", "max_per_replica")


def read_gateway(entry: Entry, files: Files) -> Gateway:
    gateway = Gateway(**{key: entry[key] for key in _AS_WRITTEN if key in entry})
    listen = host_and_port(entry["listen"]) if "listen" in entry else gateway.listen
    if not listen:
        entry.refuse("listen", '"listen" is not HOST:PORT', 'as in "127.0.0.1:8080"')
    elif "keys" not in entry and not is_loopback(listen[0]):
        entry.refuse(
            "listen", "with no API keys the gateway listens on loopback only", "make one with `llmgw key new NAME`"
        )
    tls = entry.child("tls")
    return replace(
        gateway,
        listen=listen or gateway.listen,
        tls=(controller_path(tls, "certificate", files), controller_path(tls, "key", files)) if tls.data else None,
        keys=_keys(entry) if "keys" in entry else None,
        wait=seconds(entry["wait"]) if "wait" in entry else gateway.wait,
    )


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
        models = tuple(entry["models"]) if "models" in entry else None
        keys.append(
            ApiKey(
                entry["name"],
                entry["hash"],
                models,
                entry.get("requests_per_minute"),
                expires,
                entry.get("operator", False),
            )
        )
    return tuple(keys)
