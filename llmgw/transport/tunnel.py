"""TCP connections to a node's loopback, as asyncio transports. They all share one pipe to `agent/tunnel.py`.

A pipe blocks, so one thread reads it and another writes it. All else happens in the event loop.
"""

import asyncio
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import count
from queue import SimpleQueue

from llmgw.protocol.tunnel import ANSWER_WINDOW, CLOSE, CREDIT, DATA, HEADER, OPEN, PING, REQUEST_WINDOW, pack, unpack
from llmgw.transport.pipe import Pipe, Unreachable

PING_EVERY, PINGS_MISSED = 10.0, 3
_FRAME_BYTES = 2**16


class Tunnel:
    def __init__(self, dial: Callable[[], Pipe]) -> None:
        """It dials in the background. Connections that are asked for meanwhile wait for that."""
        self.closed = ""  # why it closed; empty while it is open
        self._loop = asyncio.get_running_loop()
        self._outbox: SimpleQueue[bytes | None] = SimpleQueue()
        self._channels: dict[int, _Channel] = {}
        self._ids, self._input, self._unanswered = count(1), b"", 0
        threading.Thread(target=self._run, args=(dial,), daemon=True).start()

    async def connect(self, port: int, protocol: asyncio.Protocol) -> None:
        """It has no time-out, since a node that is out of file descriptors lets a connection wait."""
        if self.closed:
            raise ConnectionError(self.closed)
        id = next(self._ids) % 2**32
        channel = self._channels[id] = _Channel(id, protocol, self._outbox.put, self._channels)
        self._outbox.put(HEADER.pack(OPEN, id, port))
        try:
            await channel.opened
        except asyncio.CancelledError:
            channel.close()
            raise

    def close(self, why: str = "the tunnel was closed") -> None:
        if not self.closed:
            self.closed = why
            self._outbox.put(None)
            for channel in list(self._channels.values()):
                channel.lost(ConnectionError(why))

    def _run(self, dial: Callable[[], Pipe]) -> None:
        try:
            pipe = dial()
        except Unreachable as error:
            return self._in_loop(self.close, f"no tunnel to it: {error}")
        threading.Thread(target=self._write, args=(pipe,), daemon=True).start()
        self._in_loop(self._ping)
        with suppress(OSError):
            while data := pipe.receive():
                self._in_loop(self._received, data)
        return self._in_loop(self.close, "the tunnel to it was lost")

    def _write(self, pipe: Pipe) -> None:
        with suppress(OSError):
            while not self.closed:
                frames = [self._outbox.get()]
                frames += [self._outbox.get() for _ in range(self._outbox.qsize())]
                pipe.send(b"".join(filter(None, frames)))
        pipe.close()

    def _in_loop(self, function: Callable[..., None], *args: object) -> None:
        with suppress(RuntimeError):  # the event loop has ended
            self._loop.call_soon_threadsafe(function, *args)

    def _ping(self) -> None:
        """It counts pings and not seconds, so that a pause of this process is not taken for the node's."""
        if self._unanswered >= PINGS_MISSED:
            self.close("the tunnel to it does not answer")
        elif not self.closed:
            self._unanswered += 1
            self._outbox.put(HEADER.pack(PING, 0, 0))
            self._loop.call_later(PING_EVERY, self._ping)

    def _received(self, data: bytes) -> None:
        frames, self._input = unpack(self._input + data)
        self._unanswered = 0
        for kind, id, value, payload in frames:
            if not (channel := self._channels.get(id)):
                continue
            if kind == DATA:
                channel.received(payload)
            elif kind == CREDIT:
                channel.send_more(value)
            elif kind == OPEN:
                channel.made()
            else:
                channel.lost(ConnectionError(payload.decode(errors="replace")) if payload else None)


class _Channel(asyncio.Transport):
    def __init__(
        self, id: int, protocol: asyncio.Protocol, send: Callable[[bytes], None], channels: "dict[int, _Channel]"
    ) -> None:
        super().__init__()
        self._id, self._protocol, self._send, self._channels = id, protocol, send, channels
        self.opened: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._credit, self._unsent = REQUEST_WINDOW, memoryview(b"")
        self._uncredited, self._paused = 0, False

    def made(self) -> None:
        if not self.opened.done():
            self._protocol.connection_made(self)
            self.opened.set_result(None)

    def received(self, data: bytes) -> None:
        self._protocol.data_received(data)
        self._uncredited += len(data)
        if self._uncredited >= ANSWER_WINDOW // 2:
            self._give_credit()

    def _give_credit(self) -> None:
        if self._uncredited and not self._paused:
            self._send(HEADER.pack(CREDIT, self._id, self._uncredited))
            self._uncredited = 0

    def pause_reading(self) -> None:
        """Up to one window may still arrive."""
        self._paused = True

    def resume_reading(self) -> None:
        self._paused = False
        self._give_credit()

    def writelines(self, list_of_data: Iterable[bytes | bytearray | memoryview]) -> None:
        self._unsent = memoryview(b"".join([self._unsent, *list_of_data]))
        self.send_more(0)

    def send_more(self, credit: int) -> None:
        self._credit += credit
        while data := bytes(self._unsent[: min(self._credit, _FRAME_BYTES)]):
            self._credit -= len(data)
            self._unsent = self._unsent[len(data) :] or memoryview(b"")  # an empty slice would keep the whole request
            self._send(pack(DATA, self._id, data))

    def lost(self, error: Exception | None) -> None:
        if self._channels.pop(self._id, None):
            if self.opened.done():
                self._protocol.connection_lost(error)
            else:
                self.opened.set_exception(error or ConnectionError("it was closed"))

    def close(self) -> None:
        if self._id in self._channels:
            self._send(pack(CLOSE, self._id, b""))
            self.lost(None)

    abort = close
