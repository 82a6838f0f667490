"""The controller's end of the protocol: calls to one agent, from any thread."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from itertools import count
from queue import Empty, SimpleQueue
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, cast

from llmgw.model.errors import LlmgwError
from llmgw.protocol.agent import Agent, answer_check
from llmgw.protocol.check import Malformed
from llmgw.protocol.downloads import RelayOffer
from llmgw.protocol.errors import ErrorKind, KindedError
from llmgw.protocol.framing import MAX_FRAME_BYTES, Boot, Message, Request, frame, unframe
from llmgw.protocol.report import Report
from llmgw.transport import bundle
from llmgw.transport.pipe import Pipe, Unreachable

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")
Operation = Callable[Concatenate[Agent, P], R]  # a method of Agent


_SENT_AT_ONCE_BYTES = 2**13


class Refused(KindedError, LlmgwError):
    """The agent was reached, and refused the request."""


class Call(Generic[R]):
    """A request on its way. Its time-out runs from when it was sent, so many calls can be awaited for one time-out."""

    def __init__(self, link: "Link", operation: str) -> None:
        self.on_reply: Callable[[], object] = lambda: None
        self._replies: SimpleQueue[Message | None] = SimpleQueue()
        self._link, self._operation, self._answered = link, operation, threading.Event()
        self._due_at = time.monotonic() + link.timeout

    def put(self, reply: Message | None) -> None:
        """None says that the link has closed."""
        self._replies.put(reply)
        self._answered.set()
        self.on_reply()

    @property
    def answered(self) -> bool:
        return self._answered.is_set()

    @property
    def done(self) -> bool:
        """Whether `result` would return, or raise, at once."""
        return self.answered or time.monotonic() >= self._due_at

    def wait(self, seconds: float) -> bool:
        """Waits no longer than this for the call to be `done`, and says whether it is."""
        return self._answered.wait(max(0, min(seconds, self._due_at - time.monotonic()))) or self.done

    def result(self) -> R:
        try:
            reply = self._next(max(0, self._due_at - time.monotonic()))
        except Empty:
            self._link.close(f"no answer within {self._link.timeout:g}s (ssh.timeout)")
            raise Unreachable(self._link.closed) from None
        return cast(R, self._checked(reply.get("result")))

    def chunks(self: "Call[Iterator[T]]") -> Iterator[T]:
        """Has no time-out. It ends when the connection does, and pings detect a dead connection."""
        while "chunk" in (reply := self._next(None)):
            yield cast(T, self._checked(reply["chunk"]))

    def poll(self: "Call[Iterator[T]]") -> Iterator[T | None]:
        """Like `chunks`, but where that would wait, this yields None."""
        while True:
            if self._replies.empty():
                yield None
            elif "chunk" in (reply := self._next(None)):
                yield cast(T, self._checked(reply["chunk"]))
            else:
                return

    def _next(self, timeout: float | None) -> Message:
        reply = self._replies.get(timeout=timeout)
        if reply is None:
            raise Unreachable(self._link.closed)
        if "failure" in reply:
            raise Refused(**reply["failure"])
        return reply

    def _checked(self, answer: object) -> object:
        """A node whose answer is malformed is treated as unreachable."""
        try:
            answer_check(self._operation)(answer)
        except Malformed as error:
            self._link.close(why := f"its answer to `{self._operation}` is malformed: {error}")
            raise Unreachable(why) from None
        return answer


class Link:
    def __init__(self, pipe: Pipe, timeout: float) -> None:
        self.pipe, self.timeout = pipe, timeout
        self.identity = ""  # the same for two links only if they lead to the same records on the same machine
        self.address: str | None = None  # its host as ssh resolves it
        self.peer_port: int | None = None  # of a relay that serves peers
        self.closed = ""  # why it closed; empty while it is open
        self.on_report: Callable[[Report], None] = lambda _: None
        self.on_close: Callable[[], None] = lambda: None
        self._calls: dict[int, Call[Any]] = {}
        self._ids = count(1)
        self._sending, self._outbox = threading.Lock(), deque[bytes]()
        self._lines = self._read_lines()

    def boot(
        self, workdir: str, cluster: str, node: str, program: str = bundle.AGENT, offer: RelayOffer | None = None
    ) -> None:
        """Returns once the program at the other end is ready."""
        try:
            self.pipe.send(bundle.greeting(workdir, cluster, node, program, offer))
            for message in self._messages(Boot):
                if message["boot"] == "send":
                    self.pipe.send(bundle.archive())
                elif message["boot"] == "refused":
                    raise Unreachable(message["message"], ErrorKind.WORKDIR)
                else:
                    self.identity, self.peer_port = message["identity"], message.get("port")
                    return
        except (OSError, ValueError):
            pass
        raise Unreachable(
            f"the agent did not start: {self.pipe.stderr_tail() or 'the connection closed'}", ErrorKind.PYTHON
        )

    def listen(self) -> None:
        threading.Thread(target=self._dispatch, daemon=True).start()

    def submit(self, op: Operation[P, R], /, *_: P.args, **args: P.kwargs) -> Call[R]:
        call, id = Call[R](self, op.__name__), next(self._ids)
        self._calls[id] = call
        self._send(frame(Request(id=id, op=op.__name__, args=args)))
        if self.closed:
            call.put(None)
        return call

    def _send(self, data: bytes) -> None:
        """Never waits for the agent to read. A frame that might not fit in the buffers is sent by a thread."""
        with self._sending:
            self._outbox.append(data)
            if len(self._outbox) > 1:
                return  # whoever sends the first frame sends this one too
        self._flush(only_small=True)

    def _flush(self, only_small: bool = False) -> None:
        while True:
            if only_small and len(self._outbox[0]) > _SENT_AT_ONCE_BYTES:
                return threading.Thread(target=self._flush, daemon=True).start()
            try:
                self.pipe.send(self._outbox[0])
            except OSError:
                self.close("the connection was lost")
            with self._sending:
                self._outbox.popleft()
                if not self._outbox:
                    return None

    def call(self, op: Operation[P, R], /, *_: P.args, **args: P.kwargs) -> R:
        return self.submit(op, *_, **args).result()

    def close(self, why: str = "the connection was closed") -> None:
        if not self.closed:
            self.closed = why
            self.pipe.close()
            for call in list(self._calls.values()):
                call.put(None)
            self.on_close()

    def _messages(self, kind: type[T]) -> Iterator[T]:
        return filter(None, (unframe(line, kind) for line in self._lines))

    def _read_lines(self) -> Iterator[bytes]:
        pending = bytearray()
        while data := self.pipe.receive():
            pending += data
            if b"\n" in data:
                *lines, pending = pending.split(b"\n")
                yield from map(bytes, lines)
            if len(pending) > MAX_FRAME_BYTES:
                raise ValueError("a frame exceeds the size limit")

    def _dispatch(self) -> None:
        why = "the connection was lost"
        try:
            for message in self._messages(Message):
                if "report" in message:
                    self.on_report(message["report"])
                elif call := (self._calls.get if "chunk" in message else self._calls.pop)(message.get("id", 0), None):
                    call.put(message)
            why += f": {stderr}" if not self.closed and (stderr := self.pipe.stderr_tail()) else ""
        except Malformed as error:
            why = f"its agent sent a malformed message: {error}"
        except (OSError, ValueError) as error:
            why += f": {error}"
        finally:
            self.close(why)
