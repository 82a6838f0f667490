"""TCP connections through an SSH connection, as asyncio transports.

paramiko's channels block, and a thread for each would be too many. So one thread for each SSH connection sends and
receives for all of its channels, and hands what it receives to the event loop.
"""

import asyncio
import selectors
import socket
import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import paramiko
from paramiko.common import OPEN_FAILED_ADMINISTRATIVELY_PROHIBITED

WINDOW_BYTES = 2**17  # the most that is buffered here for one slow reader
_FAILURES = (paramiko.SSHException, OSError, EOFError)


class _Pump:
    """The thread that works on the channels. Other threads give it jobs, which it runs in order."""

    def __init__(self) -> None:
        self.selector = selectors.DefaultSelector()  # only for jobs to use; each key's data is the function to call
        self._jobs: deque[Callable[[], object]] = deque()
        self._wake, self._woken = socket.socketpair()
        self._wake.setblocking(False)
        self._running = True
        self.selector.register(self._woken, selectors.EVENT_READ, self._run_jobs)
        threading.Thread(target=self._work, daemon=True).start()

    def submit(self, job: Callable[[], object]) -> None:
        self._jobs.append(job)
        with suppress(OSError):  # the socket is full of wake-ups already, or the pump has stopped
            self._wake.send(b"!")

    def stop(self) -> None:
        self.submit(partial(setattr, self, "_running", False))

    def _work(self) -> None:
        with self.selector, self._wake, self._woken:
            while self._running:
                for key, _ in self.selector.select():
                    key.data()

    def _run_jobs(self) -> None:
        self._woken.recv(4096)
        while self._jobs:
            with suppress(*_FAILURES):  # the channel closes with its connection, and its reader then sees the end
                self._jobs.popleft()()


class Tunnel:
    def __init__(self, transport: paramiko.Transport, timeout: float, on_close: Callable[[], None]) -> None:
        self._transport, self._timeout, self._on_close = transport, timeout, on_close
        self._pump = _Pump()
        self._opening = asyncio.Semaphore(8)

    def close(self) -> None:
        self._pump.stop()
        threading.Thread(target=self._on_close, daemon=True).start()

    async def connect(self, port: int, protocol: asyncio.Protocol) -> None:
        """Connects to the node's loopback. Not in the event loop's executor, which one hanging node would fill."""
        loop = asyncio.get_running_loop()
        opened: asyncio.Future[None] = loop.create_future()

        def hand_over(channel: paramiko.Channel | Exception) -> None:
            if isinstance(channel, Exception):
                if not opened.done():
                    forbidden = getattr(channel, "code", 0) == OPEN_FAILED_ADMINISTRATIVELY_PROHIBITED
                    why = "its sshd forwards no ports (AllowTcpForwarding)" if forbidden else str(channel)
                    opened.set_exception(ConnectionError(why))
            elif opened.done():
                self._pump.submit(channel.close)
            else:
                _Channel(loop, channel, protocol, self._pump)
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


class _Channel(asyncio.Transport):
    def __init__(
        self, loop: asyncio.AbstractEventLoop, channel: paramiko.Channel, protocol: asyncio.Protocol, pump: _Pump
    ) -> None:
        super().__init__()
        self._loop, self._channel, self._protocol, self._pump = loop, channel, protocol, pump
        self._closed = False
        self._watched = False  # belongs to the pump's thread
        protocol.connection_made(self)
        self.resume_reading()

    def _watch(self, on: bool) -> None:
        """On the pump's thread. While nobody reads a channel, sshd sends it no more than one window."""
        if on and not self._watched and not self._closed:
            self._pump.selector.register(self._channel, selectors.EVENT_READ, self._read)
            self._watched = True
        elif self._watched and not on:
            self._pump.selector.unregister(self._channel)
            self._watched = False

    def _read(self) -> None:
        """On the pump's thread, since reading may have to tell sshd that it can send more, and that can block."""
        channel, data = self._channel, b""
        if self._watched and (channel.recv_ready() or channel.eof_received or channel.closed):
            with suppress(*_FAILURES):
                data = channel.recv(WINDOW_BYTES)
            if not data:
                self._watch(False)
            with suppress(RuntimeError):  # the event loop has ended
                self._loop.call_soon_threadsafe(self._received, data)

    def _received(self, data: bytes) -> None:
        if not data:
            self.close()
        elif not self._closed:
            self._protocol.data_received(data)

    def pause_reading(self) -> None:
        self._pump.submit(partial(self._watch, False))

    def resume_reading(self) -> None:
        self._pump.submit(partial(self._watch, True))

    def writelines(self, list_of_data: Iterable[bytes | bytearray | memoryview]) -> None:
        """Sends one request.

        If it must wait for the engine to read, it gets its own thread, so as to block no other.
        """
        data = b"".join(list_of_data)
        if len(data) <= self._channel.out_window_size:
            self._pump.submit(partial(self._send_all, data))
        else:
            threading.Thread(target=self._send_all, args=(data,), daemon=True).start()

    def _send_all(self, data: bytes) -> None:
        sent, packet_size = 0, self._channel.out_max_packet_size
        with suppress(*_FAILURES):
            while sent < len(data) and (taken := self._channel.send(data[sent : sent + packet_size])):
                sent += taken

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self.pause_reading()
            self._pump.submit(self._channel.close)
            self._protocol.connection_lost(None)

    abort = close
