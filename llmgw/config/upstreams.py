"""The catalog's upstreams, and every entry's `fallback`."""

from collections.abc import Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from urllib.parse import urlsplit

from llmgw.config.entry import Entry
from llmgw.config.files import Files
from llmgw.config.settings import duration, read_secret
from llmgw.model.text import did_you_mean
from llmgw.model.upstream import Upstream

_BESIDE_UPSTREAM = ("name", "aliases", "kind", "fallback", "upstream")


def read_upstream(owner: Entry, files: Files) -> Upstream:
    for key in owner.data:
        if key not in _BESIDE_UPSTREAM and not key.startswith("x-"):
            hint = 'to use it when a model cannot answer, give it an entry of its own, and name that in "fallback"'
            owner.refuse(key, f'an upstream has no "{key}"', hint if key == "profiles" else "")
    entry = owner.child("upstream")
    if problem := _url_problem(entry["url"]):
        entry.refuse("url", f'"url" {problem}', "write it as in https://api.example.org/v1", quote=False)
    return Upstream(
        name=owner["name"],
        url=entry["url"].rstrip("/"),
        model=entry.get("model", owner["name"]),
        api_key=read_secret(entry, "api_key", files, "each gateway") if "api_key" in entry else None,
        timeout=duration(entry, "timeout", shortest=1) if "timeout" in entry else Upstream.timeout,
        aliases=tuple(owner.get("aliases", ())),
        kind=owner.get("kind"),
    )


def _url_problem(url: str) -> str | None:
    try:
        parts = urlsplit(url)
        is_url = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_url = False
    if not is_url or not url.isprintable() or " " in url:
        return "is no HTTP or HTTPS URL"
    if "@" in parts.netloc or "?" in url or "#" in url:
        return 'cannot have a login or a query; a secret belongs in "api_key"'
    return "must end before /chat/completions" if parts.path.rstrip("/").endswith("/completions") else None


def read_fallbacks(entries: Sequence[Entry], names: Mapping[str, str]) -> dict[str, tuple[str, ...]]:
    """`entries` are those that have a fallback. `names` has the entry that each name or alias stands for."""
    fallbacks = {}
    for entry in entries:
        for index, name in enumerate(entry["fallback"]):
            if name not in names:
                message = f'the catalog has no model or upstream named "{name[:60]}"'
                entry.refuse_reference(("fallback", index), message, did_you_mean(name, names))
        fallbacks[entry["name"]] = tuple(dict.fromkeys(names[name] for name in entry["fallback"] if name in names))
    try:
        TopologicalSorter(fallbacks).prepare()
    except CycleError as error:
        cycle = error.args[1][::-1]
        first = next(entry for entry in entries if entry["name"] == cycle[0])
        first.refuse("fallback", f"the fallbacks form a cycle: {' -> '.join(cycle)}", "take one of them out")
    return fallbacks
