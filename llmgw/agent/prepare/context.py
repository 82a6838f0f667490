"""The context that is passed to every dependency's resolver."""

from __future__ import annotations

import os
import subprocess
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Callable, TypeVar

from llmgw.agent import cache
from llmgw.agent.account import Account
from llmgw.agent.folder import Folder
from llmgw.agent.messages import PreparerMessage
from llmgw.agent.prepare import eviction
from llmgw.agent.prepare.fetching import Fetcher
from llmgw.agent.records import Json
from llmgw.agent.relay.client import Relay
from llmgw.protocol.errors import ErrorKind, Refusal
from llmgw.protocol.launch import Arg

T = TypeVar("T")


class Context:
    def __init__(
        self, folder: Folder, resolvers: Mapping[str, Callable[..., object]], send: Callable[[PreparerMessage], None]
    ) -> None:
        self.folder, self.launch = folder, folder.require()
        self.account = Account(self.launch["run_as"], folder.home.workdir)
        self.engines = folder.home.engines
        self.weights = folder.home.weights(self.launch["weights"]["path"])
        self._fetcher = Fetcher(folder.home, self.launch.get("downloads"), self.remark)
        self.doing = "preparing"
        self.resolved: list[tuple[str, str]] = []  # each dependency's kind, and what it came to
        self.left_as_they_are: set[Path] = set()  # weights that could not be completed just now
        self._resolvers, self._send = resolvers, send
        self._sent_at, self._done = 0.0, 0

    def resolve(self, arg: Arg) -> str:
        """An argument is text, a list of parts to join, or a dependency `{"need": kind, ...}`. Text stays as it is."""
        if isinstance(arg, str):
            return arg
        if isinstance(arg, list):
            return "".join(self.resolve(part) for part in arg)
        arguments = dict(arg)
        kind = arguments.pop("need")
        self.resolved.append((kind, text := str(self._resolvers[kind](self, **arguments))))
        return text

    def arguments(self, argv: Iterable[Arg]) -> Iterator[str]:
        """An `option` is its flag and then its value, or nothing at all if the value comes to nothing."""
        for arg in argv:
            if not (isinstance(arg, dict) and arg["need"] == "option"):
                yield self.resolve(arg)
            elif value := self.resolve(arg["value"]):
                yield from (arg["flag"], value)

    def fetch(self, work: Callable[[Relay | None], T], *, with_peers: bool = False) -> T:
        """Whatever reaches the network is such work."""
        return self._fetcher.fetch(work, with_peers=with_peers)

    def install(self, entry: Path, build: Callable[[], Json]) -> Path:
        """Builds an entry of the engines' cache, unless it is complete."""
        if not cache.is_complete(entry):
            self.fetch(lambda _: cache.get_or_build(entry, build, self.announce))
        with suppress(OSError):
            os.utime(entry / cache.MANIFEST)  # the longest unused engine is the first to be deleted
        return entry

    def remark(self, text: str) -> None:
        """Says for a moment why nothing moves."""
        print(f"llmgw: {text}", flush=True)
        self._send({"message": f"{self.doing}: {text}", "progress": None})

    def announce(self, doing: str) -> None:
        self.doing = doing
        print(f"llmgw: {doing}", flush=True)
        self._send({"message": doing, "progress": None})

    def progress(self, done: int, total: int) -> None:
        """In bytes."""
        if done != self._done and time.monotonic() - self._sent_at > 0.25:
            self._sent_at, self._done = time.monotonic(), done
            self._send({"message": self.doing, "progress": [done, total]})

    def make_room(self, entry: Path, size: int) -> None:
        """Evicts unused weights to make room for `size` more bytes in the entry. Raises if the disk lacks the space."""
        for name in eviction.evict(self.weights, self.launch["weights"], size):
            print(f"llmgw: evicted {name}, to stay within weights.budget_gb", flush=True)
        cache.require_disk(entry, size, self.doing)

    def run(self, argv: list[str], kind: ErrorKind, **options: Any) -> None:
        """Runs a program, whose output goes to the log. `kind` is the kind of error to raise if it fails."""
        try:
            status = subprocess.call(argv, **options)
        except OSError as error:
            raise Refusal(f"{self.doing}: {argv[0]} cannot be run: {error.strerror}") from None
        if status:
            raise Refusal(f"{self.doing} failed with exit code {status}", kind)
