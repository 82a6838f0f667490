"""Connections to an engine. Each carries one request at a time, over a socket or through a tunnel alike."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic
from typing import Any

import httptools

BUFFER_BYTES = 2**16  # past this, the engine is not read until the client has caught up
IDLE_SECONDS = 3.0  # llama.cpp and vLLM close an idle connection after 5


class Overdue(Exception):
    """The engine seems to hang. The connection is intact, and can still be read."""


@dataclass
class Silence:
    """Of one engine, over all the connections to it."""

    since: float = 0  # from when it has owed an answer and sent nothing. 0: it has been heard from


class Connection(asyncio.Protocol):
    def __init__(self, silence: Silence | None = None) -> None:
        self._silence = silence or Silence()
        self.answering = False  # a part of the body has come
        self.status, self.content_type = 0, b""
        self.complete = self.reusable = self.closed = self.reused = False
        self.idle_since = 0.0
        self._loop = asyncio.get_running_loop()
        self._parser = httptools.HttpResponseParser(self)
        self._parts: list[bytes] = []
        self._buffered = 0
        self._framed = False
        self._waiter: asyncio.Future[None] | None = None
        self._shortcut: Callable[[bytes], bool] | None = None

    def connection_made(self, transport: Any) -> None:
        self._transport = transport

    def send(self, head: bytes, body: bytes) -> None:
        self.status, self.content_type, self.complete, self.reusable, self._framed = 0, b"", False, False, False
        self.answering, self._silence.since = False, self._silence.since or monotonic()
        self._transport.writelines((head, body))

    async def read(self, shortcut: Callable[[bytes], bool] | None = None) -> bytes:
        """The part of the body that has arrived since the last call, as `answer.Source` says."""
        while not self._parts:
            if self.complete:
                return b""
            if self.closed:
                raise ConnectionError("the connection to it ended")
            self._waiter, self._shortcut = self._loop.create_future(), shortcut
            try:
                await self._waiter
            finally:
                self._shortcut = None
        data, self._parts = b"".join(self._parts), []
        if self._buffered > BUFFER_BYTES and not self.closed:
            self._transport.resume_reading()
        self._buffered = 0
        return data

    def close(self) -> None:
        """Closing also tells the engine to stop generating."""
        self.reusable, self._framed = False, True  # so that the end of the connection is not the end of the answer
        self._transport.abort()

    def give_up_waiting(self) -> None:
        """Breaks off an answer that has stopped. A reader that has got nothing yet raises Overdue."""
        if self._waiter and not self._waiter.done():
            self.close() if self.answering else self._waiter.set_exception(Overdue())

    def data_received(self, data: bytes) -> None:
        self._silence.since = 0
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.close()
        if self._parts or self.complete:
            self._notify_reader()

    def connection_lost(self, exc: Exception | None) -> None:
        self.complete = self.complete or (bool(self.status) and not self._framed and exc is None)
        self.closed, self.reusable = True, False
        self._notify_reader()

    def _notify_reader(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        if name == b"content-type":
            self.content_type = value
        elif name in (b"content-length", b"transfer-encoding"):
            self._framed = True

    def on_headers_complete(self) -> None:
        self.status = self._parser.get_status_code()

    def on_body(self, data: bytes) -> None:
        if self._shortcut and not self._parts and self._shortcut(data):
            return
        self._parts.append(data)
        self.answering = True
        if self._buffered <= BUFFER_BYTES < self._buffered + len(data):
            self._transport.pause_reading()
        self._buffered += len(data)

    def on_message_complete(self) -> None:
        self.complete, self.reusable = True, self._parser.should_keep_alive()


class ConnectionPool:
    def __init__(self, connect: Callable[[Connection], Awaitable[object]]) -> None:
        self._connect, self.silence = connect, Silence()
        self._idle: list[Connection] = []
        self._busy: set[Connection] = set()
        self.keep_alive = True  # false once the replica is stopping, since the stop also waits for idle connections

    async def take(self, fresh: bool = False) -> Connection:
        while self._idle and not fresh:
            connection = self._idle.pop()
            if connection.reusable:
                connection.reused = True
                break
        else:
            connection = Connection(self.silence)
            await self._connect(connection)
        self._busy.add(connection)
        return connection

    def release(self, connection: Connection, read_all: bool) -> None:
        self._busy.discard(connection)
        if read_all and connection.reusable and self.keep_alive:
            connection.idle_since = monotonic()
            self._idle.append(connection)
        else:
            connection.close()

    def clean_up(self) -> None:
        oldest = monotonic() - IDLE_SECONDS
        while self._idle and (not self.keep_alive or self._idle[0].idle_since < oldest):
            self._idle.pop(0).close()

    async def is_reachable(self, timeout: float) -> bool:
        """Whether a new connection can be made. The kernel accepts one even for an engine that is busy."""
        try:
            async with asyncio.timeout(timeout):
                await self._connect(connection := Connection())
        except OSError:
            return False
        connection.close()
        return True

    async def ask(self, head: bytes, body: bytes, timeout: float, *, whole: bool) -> tuple[int, bytes] | None:
        """A small request of the gateway's own: its status and its body, or the body's start. None: no answer."""
        with suppress(OSError, Overdue):
            async with asyncio.timeout(timeout):
                connection = await self.take(fresh=True)
                try:
                    connection.send(head, body)
                    answer = await connection.read()
                    while whole and len(answer) < 2**20 and (more := await connection.read()):
                        answer += more
                    return connection.status, answer
                finally:
                    self.release(connection, read_all=False)
        return None

    def give_up_waiting(self) -> None:
        for connection in list(self._busy):
            connection.give_up_waiting()

    def abort(self) -> None:
        for connection in list(self._busy):
            connection.close()
