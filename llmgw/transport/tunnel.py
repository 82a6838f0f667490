"""TCP connections through an SSH connection, as asyncio transports.

paramiko's channels block, and a thread for each would be too many. So one thread sends for all, and what paramiko's
own thread receives is handed straight to the event loop. That takes the place of a channel's buffer, and so also of
its telling sshd how much more it may send.
"""

import asyncio
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any

import paramiko
from paramiko.common import OPEN_FAILED_ADMINISTRATIVELY_PROHIBITED, cMSG_CHANNEL_WINDOW_ADJUST

WINDOW_BYTES = 2**17  # the most that can pile up here for one reader that is slow
_FAILURES = (paramiko.SSHException, OSError, EOFError)


class Tunnel:
    def __init__(self, transport: paramiko.Transport, timeout: float) -> None:
        self._transport, self._timeout = transport, timeout
        self._jobs: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._opening = asyncio.Semaphore(8)
        threading.Thread(target=self._work, daemon=True).start()

    def _work(self) -> None:
        while job := self._jobs.get():
            with suppress(*_FAILURES):  # the channel closes with its connection, and says so itself
                job()

    def close(self) -> None:
        self._jobs.put(None)

    async def connect(self, port: int, protocol: asyncio.Protocol) -> None:
        """To the node's loopback. Not by the loop's executor, which one node that hangs would fill."""
        loop = asyncio.get_running_loop()
        opened: asyncio.Future[None] = loop.create_future()

        def hand_over(channel: paramiko.Channel | Exception) -> None:
            if isinstance(channel, Exception):
                if not opened.done():
                    forbidden = getattr(channel, "code", 0) == OPEN_FAILED_ADMINISTRATIVELY_PROHIBITED
                    why = "its sshd forwards no ports (AllowTcpForwarding)" if forbidden else str(channel)
                    opened.set_exception(ConnectionError(why))
            elif opened.done():
                self._jobs.put(channel.close)
            else:
                _Channel(loop, channel, protocol, self._jobs.put)
                opened.set_result(None)

        def open_() -> None:
            ends = ("127.0.0.1", port), ("127.0.0.1", 0)
            try:
                found: Any = self._transport.open_channel("direct-tcpip", *ends, WINDOW_BYTES, timeout=self._timeout)
            except _FAILURES as error:
                found = error
            loop.call_soon_threadsafe(hand_over, found)

        async with self._opening:
            threading.Thread(target=open_, daemon=True).start()
            await opened


class _Inbox:
    """What paramiko's thread takes for the channel's buffer."""

    def __init__(self, feed: Callable[[bytes], object], close: Callable[[], object]) -> None:
        self.feed, self.close = feed, close

    def __len__(self) -> int:
        return 0


class _Channel(asyncio.Transport):
    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        channel: Any,
        protocol: asyncio.Protocol,
        send: Callable[[Callable[[], object]], None],
    ) -> None:
        super().__init__()
        self._channel, self._protocol, self._send = channel, protocol, send
        self._owed = 0
        self._paused = self._closed = False
        soon: Any = loop.call_soon_threadsafe
        channel.in_buffer = _Inbox(partial(soon, self._received), partial(soon, self.close))
        protocol.connection_made(self)
        if channel.closed or channel.eof_received:
            self.close()

    def _received(self, data: bytes) -> None:
        if not self._closed:
            self._owed += len(data)
            self._protocol.data_received(data)
            self._grant()

    def _grant(self) -> None:
        if self._owed >= WINDOW_BYTES // 2 and not self._paused and not self._closed:
            message = paramiko.Message()
            message.add_byte(cMSG_CHANNEL_WINDOW_ADJUST)
            message.add_int(self._channel.remote_chanid)
            message.add_int(self._owed)
            self._owed = 0
            self._send(partial(self._channel.transport._send_user_message, message))

    def pause_reading(self) -> None:
        self._paused = True

    def resume_reading(self) -> None:
        self._paused = False
        self._grant()

    def writelines(self, list_of_data: Iterable[bytes | bytearray | memoryview]) -> None:
        """One request at a time. One that must wait for its engine to read gets a thread, and holds up no other."""
        data = b"".join(list_of_data)
        if len(data) <= self._channel.out_window_size:
            self._send(partial(self._send_all, data))
        else:
            threading.Thread(target=self._send_all, args=(data,), daemon=True).start()

    def _send_all(self, data: bytes) -> None:
        sent, most = 0, self._channel.out_max_packet_size
        with suppress(*_FAILURES):
            while sent < len(data) and (taken := self._channel.send(data[sent : sent + most])):
                sent += taken

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._send(self._channel.close)
            self._protocol.connection_lost(None)

    abort = close
