"""What llmgw needs of a container runtime."""

from __future__ import annotations

import csv
import io
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Callable, NamedTuple, Protocol

from llmgw.agent import procs
from llmgw.agent.account import Account
from llmgw.agent.folder import Folder
from llmgw.agent.messages import PreparedCommand
from llmgw.protocol.containers import Container
from llmgw.protocol.errors import ErrorKind, Refusal
from llmgw.protocol.launch import StoredLaunch

TIMEOUT = 60.0


class Context(Protocol):
    """The preparer's."""

    launch: StoredLaunch
    folder: Folder
    account: Account
    engines: Path

    def announce(self, doing: str) -> None: ...
    def progress(self, done: int, total: int) -> None: ...
    def fetch(self, work: Callable[[Any], None]) -> None: ...


class Image(NamedTuple):
    """An image that the node has."""

    name: str  # to give to the runtime
    entrypoint: Sequence[str]
    arguments: Sequence[str]  # those that its entrypoint gets by default
    workdir: str


class Mount(NamedTuple):
    source: str
    destination: str
    writable: bool = False

    def __str__(self) -> str:
        """As every runtime's `--mount` takes it, which is a row of CSV."""
        row = io.StringIO()
        fields = ["type=bind", f"source={self.source}", f"destination={self.destination}"]
        csv.writer(row, lineterminator="").writerow(fields if self.writable else [*fields, "readonly"])
        return row.getvalue()


class Runtime(ABC):
    name: str
    hides_other_gpus = True  # otherwise only CUDA_VISIBLE_DEVICES keeps an engine to its own

    def __init__(self, env: Mapping[str, str]) -> None:
        # Podman leaves a process behind that all of the user's containers share, which must not pass for a replica's.
        self.env = {name: value for name, value in env.items() if name != procs.MARK_VARIABLE}

    @abstractmethod
    def fetch(self, context: Context, container: Container) -> Image:
        """Pulls the image, unless the node has it."""

    @abstractmethod
    def wrap(self, context: Context, image: Image, inside: PreparedCommand, mounts: Sequence[Mount]) -> PreparedCommand:
        """The command that runs `inside` in a container, until that ends."""

    @abstractmethod
    def version(self) -> str:
        """Raises Refusal if the runtime does not work."""

    @abstractmethod
    def is_rootless(self) -> bool: ...

    @abstractmethod
    def problems(self, gpus: Sequence[str]) -> Iterator[tuple[str, str]]:
        """What would keep a container from running or from using these GPUs, each with its fix."""

    def publishes(self, container: Container) -> bool:
        """Whether the container has a network of its own, from which its port is published."""
        return False

    def ask(self, *arguments: str, timeout: float = TIMEOUT) -> str:
        """What a short command of the runtime prints."""
        try:
            done = subprocess.run(
                [self.name, *arguments],
                env=self.env,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=timeout,
                check=False,
            )
        except subprocess.TimeoutExpired:
            raise Refusal(f"`{self.name} {arguments[0]}` took more than {timeout:.0f}s", ErrorKind.NODE) from None
        except OSError as error:
            raise Refusal(f"{self.name} cannot be run: {error.strerror}", ErrorKind.NODE) from None
        if done.returncode:
            said = done.stderr.strip().rpartition("\n")[2][:400]
            raise Refusal(f"`{self.name} {arguments[0]}` failed: {said}", ErrorKind.NODE)
        return done.stdout.strip()
