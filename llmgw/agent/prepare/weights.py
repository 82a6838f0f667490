"""A model's weights on this node."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import closing
from functools import partial
from pathlib import Path

from llmgw.agent import cache, records
from llmgw.agent.formats import WeightsManifest
from llmgw.agent.part import Part, bytes_on_disk
from llmgw.agent.prepare import eviction
from llmgw.agent.prepare.context import Context
from llmgw.agent.prepare.download import download
from llmgw.agent.prepare.hub import Hub, HubFile
from llmgw.agent.prepare.peers import Peers
from llmgw.agent.prepare.selection import choose
from llmgw.agent.relay.client import Relay
from llmgw.agent.web import Denied, Web
from llmgw.protocol.downloads import WEIGHTS
from llmgw.protocol.errors import ErrorKind, Refusal

_FILES_AT_ONCE = 8


def on_node(context: Context, path: str) -> Path:
    found = Path(path).expanduser()
    if not found.exists():
        raise Refusal(f"{path} does not exist on this node")
    return found


def from_hub(
    context: Context, source: str, repo: str, file: str | None, revision: str | None, parts: Sequence[str] = (WEIGHTS,)
) -> Path:
    """A node keeps the revision that it first got for a source: a restart needs no network, and changes no weights."""
    usable: Path | None = None
    for entry, manifest in cache.downloads(context.weights):
        if source in manifest["sources"]:
            eviction.note_use(entry, context.folder)
            if (entry / cache.MANIFEST).exists():  # else it was evicted just now
                path, revision = entry / manifest["path"], manifest["commit"]
                if set(parts) <= _complete_parts(entry, manifest) or entry in context.left_as_they_are:
                    return path
                usable = None if "parts" in manifest else path
                break
    context.announce(f"looking for files of {source} that this node lacks" if usable else f"downloading {source}")
    try:
        fetch = partial(_fetch, context, source, repo, file, revision, parts, not usable)
        return context.fetch(fetch, with_peers=True)
    except (Refusal, OSError) as error:
        if usable:  # an earlier release downloaded it, and what has served then still does
            print(f"llmgw: it goes on with the files that it has: {error}", flush=True)
            context.left_as_they_are.add(entry)
            return usable
        if isinstance(error, Refusal) and error.kind is ErrorKind.DOWNLOAD:
            raise Refusal(error.cause, ErrorKind.WEIGHTS, error.fix) from None
        raise


def _complete_parts(entry: Path, manifest: WeightsManifest) -> set[str]:
    sizes = manifest.get("sizes", {})
    is_whole = all(cache.has_file(entry / name, sizes.get(name)) for name in manifest.get("files", ()))
    return set(manifest.get("parts", ()) if is_whole else ())


def _fetch(
    context: Context,
    source: str,
    repo: str,
    file: str | None,
    revision: str | None,
    parts: Sequence[str],
    is_needed: bool,
    relay: Relay | None,
) -> Path:
    hub = Hub(os.environ, Web(os.environ, context.remark, patient=is_needed))
    commit = hub.commit(repo, revision)
    entry = context.weights / cache.entry_name(repo, repo, file, commit)
    eviction.note_use(entry, context.folder)
    with cache.building(entry, context.announce):
        manifest: WeightsManifest | None = records.read(entry / cache.MANIFEST, WeightsManifest)
        manifest = manifest or {"sources": [], "commit": commit, "path": ""}
        if not set(parts) <= (had := _complete_parts(entry, manifest)):
            files, path = choose(hub.files(repo, commit), repo, file, partial(hub.read, repo, commit), parts)
            hub.web.patient = True
            _Download(context, hub, relay, source, entry).run(repo, commit, files)
            names = {*(manifest.get("files", ()) if had else ()), *(item.path for item in files)}
            sizes = {**manifest.get("sizes", {}), **{item.path: item.size for item in files}}
            manifest = {
                **manifest,
                "path": path,
                "parts": sorted({*had, *parts}),
                "files": sorted(names),
                "sizes": sizes,
            }
        sources = sorted({*manifest["sources"], source})
        records.write(entry / cache.MANIFEST, {**manifest, "repo": repo, "sources": sources})
    return entry / manifest["path"]


class _Abandoned(Exception):
    """Another file of the same download has failed."""


class _Download:
    """Several files at once. Each comes from a peer if there is one, and else from the hub."""

    def __init__(self, context: Context, hub: Hub, relay: Relay | None, source: str, entry: Path) -> None:
        self._context, self._hub, self._relay, self._source, self._entry = context, hub, relay, source, entry
        self._peers = Peers(relay, relay.peer_tls, source) if relay and relay.peer_tls else None
        self._failed = threading.Event()

    def run(self, repo: str, commit: str, files: Sequence[HubFile]) -> None:
        files = [file for file in files if not cache.has_file(self._entry / file.path, file.size)]
        if not files:
            return
        for file in files:
            (self._entry / file.path).unlink(missing_ok=True)  # or it would be served to peers meanwhile
        self._received = {file: bytes_on_disk(self._entry / file.path) for file in files}
        self._total = sum(file.size for file in files)
        self._context.announce(f"downloading {self._source}")
        self._context.make_room(self._entry, max(0, self._total - sum(self._received.values())))
        with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
            futures = [pool.submit(self._fetch, file, self._hub.url(repo, commit, file.path)) for file in files]
            ended = wait(futures, return_when=FIRST_EXCEPTION).done
            self._failed.set()
        try:
            for future in ended:
                future.result()
        except Denied as denied:
            raise self._hub.denial(repo, denied) from None

    def _fetch(self, file: HubFile, url: str) -> None:
        if self._failed.is_set():
            raise _Abandoned
        name = f"{self._entry.name}/{file.path}"
        with closing(Part(self._entry / file.path, file.size, file.digest, partial(self._watch, file, name))) as part:
            try:
                self._offer(name, part.prefix)
                if not (self._peers and self._peers.copy(name, part)):
                    download(self._hub.web, url, self._hub.headers, part)
            finally:
                self._offer(name, None)
        if self._peers:
            self._peers.tell_done(name)

    def _watch(self, file: HubFile, name: str, part: Part) -> None:
        if self._failed.is_set():
            raise _Abandoned
        self._offer(name, part.prefix)
        self._received[file] = part.received
        self._context.progress(sum(self._received.values()), self._total)

    def _offer(self, name: str, prefix: int | None) -> None:
        if self._relay and self._peers:
            self._relay.note({"file": name, "prefix": prefix})
