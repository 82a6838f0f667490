"""The gateway that `llmgw run` keeps running beside it."""

import json
import subprocess
import sys
import time
from contextlib import suppress

from llmgw.control.loop.monitor import log
from llmgw.model.codec import encode
from llmgw.source.origin import Origin

LONGEST_PAUSE = 60.0


class GatewayProcess:
    def __init__(self, origin: Origin, words: list[str]) -> None:
        self._origin, self._words = origin, words
        self._child: subprocess.Popen[bytes] | None = None
        self._started_at, self._pause = -LONGEST_PAUSE, 0.5

    def tend(self) -> None:
        """Never waits. One that keeps ending is started ever less often."""
        now = time.monotonic()
        if self._child and self._child.poll() is not None:
            log.warning("the gateway ended with code %s, and is started again", self._child.returncode)
            self._pause = min(2 * self._pause, LONGEST_PAUSE) if now < self._started_at + LONGEST_PAUSE else 0.5
            self.end()
        if not self._child and now >= self._started_at + self._pause:
            command = [sys.executable, "-P", "-m", "llmgw", "gateway", "--attached", *self._words]
            self._child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, bufsize=0)
            self._started_at = now
            with suppress(BrokenPipeError):
                assert self._child.stdin
                self._child.stdin.write(json.dumps(encode(self._origin)).encode() + b"\n")

    def end(self) -> None:
        """It lets its open requests end first."""
        if self._child:
            self._child.communicate()
            self._child = None
