"""The agent's end of a connection: a thread per request, until the controller disconnects."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Callable, NoReturn

from llmgw.agent import procs
from llmgw.agent.home import Home, short_hash
from llmgw.agent.operations import Operations
from llmgw.agent.reporter import Reporter
from llmgw.agent.threads import background
from llmgw.protocol.agent import arguments_check
from llmgw.protocol.check import Malformed
from llmgw.protocol.errors import ErrorKind, Refusal
from llmgw.protocol.framing import MAX_FRAME_BYTES, Boot, Message, Request, frame, unframe

IDLE_LIMIT = 600.0  # a controller pings far more often; after this its connection is taken to be half open


class Server:
    def __init__(self, home: Home, node: str, output: int) -> None:
        self._home = home
        self._output = open(output, "wb")  # noqa: SIM115 - open for the life of the process
        self._sending = threading.Lock()
        self._reporter = Reporter(home, node)
        self._operations = Operations(home, node, self._reporter, self._start_watching)
        self._heard_at = time.monotonic()

    def run(self) -> NoReturn:
        self._send(Boot(boot="ready", identity=short_hash(procs.boot_id(), self._home.folder)))
        background(self._exit_when_idle)
        while line := sys.stdin.buffer.readline(MAX_FRAME_BYTES):
            self._heard_at = time.monotonic()
            if request := unframe(line, Request):
                background(self._answer, request)
        self._exit()

    def _answer(self, request: Request) -> None:
        id, operation = request["id"], request["op"]
        try:
            _check(request)
            result = getattr(self._operations, operation)(**request["args"])
            if isinstance(result, Iterator):
                for chunk in result:
                    self._send({"id": id, "chunk": chunk})
                result = None
            self._send({"id": id, "result": result})
        except Refusal as refusal:
            self._send({"id": id, "failure": refusal.failure()})
        except OSError as error:
            self._send({"id": id, "failure": Refusal(_os_error(error)).failure()})
        except Exception:
            import traceback

            self._send(
                {"id": id, "failure": Refusal(f"the agent failed:\n{traceback.format_exc()}", ErrorKind.BUG).failure()}
            )

    def _start_watching(self) -> None:
        background(self._watch, self._reporter.slurm.watch)
        background(self._watch, lambda: self._reporter.watch(lambda report: self._send({"report": report})))

    def _watch(self, watch: Callable[[], object]) -> NoReturn:
        """If watching fails, the agent exits, so that the controller reconnects instead of missing changes."""
        try:
            watch()
        except Exception as error:
            print(f"the agent cannot watch: {error}", file=sys.stderr, flush=True)
        self._exit()

    def _exit_when_idle(self) -> None:
        while time.monotonic() - self._heard_at < IDLE_LIMIT:
            time.sleep(IDLE_LIMIT / 10)
        self._exit()

    def _send(self, message: Boot | Message) -> None:
        with self._sending, suppress(OSError):  # the reading thread sees the connection end
            self._output.write(frame(message))
            self._output.flush()

    def _exit(self) -> NoReturn:
        """Takes the node's lock before it exits, so that a change in progress finishes first."""
        threading.Timer(30, os._exit, [1]).start()
        with suppress(OSError, Refusal):
            self._operations.release_lease()  # the lease would expire anyway; this tells a standby at once
        with suppress(OSError), self._home.lock():
            os._exit(0)
        os._exit(0)


def _check(request: Request) -> None:
    try:
        arguments_check(request["op"])(request["args"])
    except Malformed as error:
        raise Refusal(f"the request `{request['op']}` is malformed: {error}", ErrorKind.BUG) from None


def _os_error(error: OSError) -> str:
    return f"{error.filename}: {error.strerror}" if error.filename else error.strerror or str(error)


def serve(workdir: str, cluster: str, node: str) -> None:
    # From here a stray print goes to stderr, and not into the protocol.
    output = os.dup(1)
    os.dup2(2, 1)
    os.chdir("/")
    try:
        home = Home.open(workdir, cluster)
    except OSError as error:
        os.write(output, frame({"boot": "refused", "message": f"the workdir cannot be written: {_os_error(error)}"}))
        return
    Server(home, node, output).run()
