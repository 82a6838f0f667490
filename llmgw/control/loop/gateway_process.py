"""The gateway that `llmgw run` keeps running beside it."""

import json
import subprocess
import sys
import time
from contextlib import suppress

from llmgw.control.loop.monitor import log
from llmgw.model.codec import encode
from llmgw.source.origin import Origin

MAX_BACKOFF = 60.0


class GatewayProcess:
    def __init__(self, origin: Origin, args: list[str]) -> None:
        self._origin, self._args = origin, args
        self._child: subprocess.Popen[bytes] | None = None
        self._started_at, self._backoff = -MAX_BACKOFF, 0.5

    def ensure_running(self) -> None:
        """Starts the gateway if it is not running, with a growing backoff if it keeps exiting. It never waits."""
        now = time.monotonic()
        if self._child and self._child.poll() is not None:
            log.warning("the gateway ended with code %s, and is started again", self._child.returncode)
            self._backoff = min(2 * self._backoff, MAX_BACKOFF) if now < self._started_at + MAX_BACKOFF else 0.5
            self.end()
        if not self._child and now >= self._started_at + self._backoff:
            command = [sys.executable, "-P", "-m", "llmgw", "gateway", "--attached", *self._args]
            self._child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, bufsize=0)
            self._started_at = now
            with suppress(BrokenPipeError):
                assert self._child.stdin
                self._child.stdin.write(json.dumps(encode(self._origin)).encode() + b"\n")

    def end(self) -> None:
        """Stops the gateway, which first finishes its open requests."""
        if self._child:
            self._child.communicate()
            self._child = None
