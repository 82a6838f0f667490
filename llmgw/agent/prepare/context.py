"""What the code for any kind of dependency works with."""

from __future__ import annotations

import os
import subprocess
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Callable

from llmgw.agent.account import Account
from llmgw.agent.folder import Folder
from llmgw.agent.messages import PreparerMessage
from llmgw.agent.prepare import cache, eviction
from llmgw.protocol.errors import ErrorKind, Refusal
from llmgw.protocol.launch import Arg


class Context:
    def __init__(
        self, folder: Folder, resolvers: Mapping[str, Callable[..., object]], tell: Callable[[PreparerMessage], None]
    ) -> None:
        self.folder, self.launch = folder, folder.require()
        self.account = Account(self.launch["run_as"], folder.home.workdir)
        self.engines = folder.home.workdir / "engines" / os.uname().machine
        self.weights = folder.home.weights(self.launch["weights"])
        self.doing = "preparing"
        self._resolvers, self._tell = resolvers, tell
        self._told_at = 0.0

    def resolve(self, word: Arg) -> str:
        """A word of a launch is text, a list of words to join, or `{"need": kind, ...}`. Text is never interpreted."""
        if isinstance(word, str):
            return word
        if isinstance(word, list):
            return "".join(self.resolve(part) for part in word)
        arguments = dict(word)
        return str(self._resolvers[arguments.pop("need")](self, **arguments))

    def announce(self, doing: str) -> None:
        self.doing = doing
        print(f"llmgw: {doing}", flush=True)
        self._tell({"message": doing, "progress": None})

    def progress(self, done: int, total: int) -> None:
        """In bytes."""
        if time.monotonic() - self._told_at > 0.25:
            self._told_at = time.monotonic()
            self._tell({"message": self.doing, "progress": [done, total]})

    def make_room(self, entry: Path, size: int) -> None:
        """For this many more bytes in an entry of the weights folder."""
        for name in eviction.evict(self.weights, self.launch["weights"], size):
            print(f"llmgw: evicted {name}, to stay within weights.budget_gb", flush=True)
        cache.require_disk(entry, size, self.doing)

    def run(self, argv: list[str], kind: ErrorKind, **options: Any) -> None:
        """Runs a program into the log. `kind` says whose fault its failure is."""
        try:
            status = subprocess.call(argv, **options)
        except OSError as error:
            raise Refusal(f"{self.doing}: {argv[0]} cannot be run: {error.strerror}") from None
        if status:
            raise Refusal(f"{self.doing} failed with exit code {status}", kind)
