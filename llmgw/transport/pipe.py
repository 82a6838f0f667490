"""The minimal interface that a link needs of a connection, and a deadline for opening one."""

import random
import threading
import time
from collections.abc import Callable
from typing import Protocol, Self

from llmgw.model.errors import LlmgwError
from llmgw.protocol.errors import ErrorKind, KindedError

HANDSHAKE_TRIES = 8  # a busy sshd hangs up before its banner (MaxStartups)


class Unreachable(KindedError, LlmgwError):
    """The node cannot be talked to. The message says why, without the node's name."""

    def __init__(self, cause: str, kind: ErrorKind = ErrorKind.CONNECTION, fix: str = "") -> None:
        super().__init__(cause, kind, fix)


class Pipe(Protocol):
    def send(self, data: bytes) -> None: ...

    def receive(self) -> bytes:
        """Blocks. Empty once the other end has gone."""

    def stderr_tail(self) -> str:
        """The end of what the other side wrote to stderr."""

    def close(self) -> None: ...


class Deadline:
    """One time-out for a series of calls. When it passes, whatever `guard` was given is closed, which unblocks them."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.passed = False
        self._ends = time.monotonic() + seconds
        self._closers: list[Callable[[], None]] = []
        self._timer = threading.Timer(seconds, self._pass)
        self._timer.daemon = True

    def __enter__(self) -> Self:
        self._timer.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._timer.cancel()
        if error:
            self._close()
            if isinstance(error, Exception) and (self.passed or not self.left):
                raise Unreachable(f"no answer within {self.seconds:g}s (ssh.timeout)") from None

    @property
    def left(self) -> float:
        return max(0, self._ends - time.monotonic())

    def back_off(self, tries: int) -> None:
        time.sleep(min(random.uniform(0.05, 0.15 * tries), self.left))

    def guard(self, close: Callable[[], None]) -> None:
        """`close` is called if time runs out or the block raises."""
        self._closers.append(close)
        if self.passed:
            close()

    def _pass(self) -> None:
        self.passed = True
        self._close()

    def _close(self) -> None:
        for close in reversed(self._closers):
            close()
