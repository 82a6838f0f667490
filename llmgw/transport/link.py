"""The controller's end of the protocol: calls to one agent, from any thread."""

import threading
import time
from collections.abc import Callable, Iterator
from itertools import count
from queue import Empty, SimpleQueue
from typing import Any

from llmgw.agent.wire import MAX_FRAME_BYTES, Json, frame, unframe
from llmgw.model.errors import LlmgwError
from llmgw.protocol.errors import ErrorKind, KindedError
from llmgw.transport import bundle
from llmgw.transport.pipe import Pipe, Unreachable


class Refused(KindedError, LlmgwError):
    """The agent was reached, and said no."""


class Call:
    """A request on its way. Its time-out runs from when it was sent, so many calls can be awaited for one time-out."""

    def __init__(self, link: "Link") -> None:
        self._replies: SimpleQueue[Json] = SimpleQueue()
        self.on_reply: Callable[[], None] = lambda: None
        self._link, self._answered = link, False
        self._due_at = time.monotonic() + link.timeout

    def put(self, reply: Json) -> None:
        self._replies.put(reply)
        self._answered = True
        self.on_reply()

    @property
    def done(self) -> bool:
        """Whether `result` would return, or raise, at once."""
        return self._answered or time.monotonic() >= self._due_at

    def result(self) -> Any:
        try:
            return self._checked(self._replies.get(timeout=max(0, self._due_at - time.monotonic())))["result"]
        except Empty:
            self._link.close(f"no answer within {self._link.timeout:g}s (ssh.timeout)")
            raise Unreachable(self._link.closed) from None

    def chunks(self) -> Iterator[Any]:
        """Has no time-out: it ends with the connection, which pings watch over."""
        while "chunk" in (reply := self._checked(self._replies.get())):
            yield reply["chunk"]

    def _checked(self, reply: Json) -> Json:
        if "closed" in reply:
            raise Unreachable(reply["closed"])
        if "failure" in reply:
            raise Refused(**reply["failure"])
        return reply


class Link:
    def __init__(self, pipe: Pipe, timeout: float) -> None:
        self.pipe, self.timeout = pipe, timeout
        self.identity = ""  # the same for two links only if they lead to the same records on the same machine
        self.address: str | None = None  # its host as ssh resolves it
        self.closed = ""  # why
        self.on_report: Callable[[Json], None] = lambda _: None
        self.on_close: Callable[[], None] = lambda: None
        self._calls: dict[int, Call] = {}
        self._ids = count(1)
        self._sending = threading.Lock()
        self._messages = self._read()

    def boot(self, workdir: str, cluster: str, node: str) -> None:
        try:
            self.pipe.send(bundle.greeting(workdir, cluster, node))
            for message in self._messages:
                if message["boot"] == "send":
                    self.pipe.send(bundle.archive())
                elif message["boot"] == "refused":
                    raise Unreachable(message["message"], ErrorKind.WORKDIR)
                else:
                    self.identity = message["identity"]
                    threading.Thread(target=self._dispatch, daemon=True).start()
                    return
        except OSError:
            pass
        raise Unreachable(
            f"the agent did not start: {self.pipe.stderr_tail() or 'the connection closed'}", ErrorKind.PYTHON
        )

    def submit(self, op: str, **args: Any) -> Call:
        call, id = Call(self), next(self._ids)
        self._calls[id] = call
        try:
            with self._sending:
                self.pipe.send(frame({"id": id, "op": op, "args": args}))
        except OSError:
            self.close("the connection was lost")
        if self.closed:
            call.put({"closed": self.closed})
        return call

    def call(self, op: str, **args: Any) -> Any:
        return self.submit(op, **args).result()

    def close(self, why: str = "the connection was closed") -> None:
        if not self.closed:
            self.closed = why
            self.pipe.close()
            for call in list(self._calls.values()):
                call.put({"closed": why})
            self.on_close()

    def _read(self) -> Iterator[Json]:
        pending = bytearray()
        while data := self.pipe.receive():
            pending += data
            if b"\n" in data:
                *lines, pending = pending.split(b"\n")
                yield from filter(None, (unframe(bytes(line)) for line in lines))
            if len(pending) > MAX_FRAME_BYTES:
                raise ValueError("a frame is past the limit of size")

    def _dispatch(self) -> None:
        why = "the connection was lost"
        try:
            for message in self._messages:
                if "report" in message:
                    self.on_report(message["report"])
                elif call := (self._calls.get if "chunk" in message else self._calls.pop)(message["id"], None):
                    call.put(message)
            why += f": {words}" if not self.closed and (words := self.pipe.stderr_tail()) else ""
        except (OSError, ValueError) as error:
            why += f": {error}"
        finally:
            self.close(why)
