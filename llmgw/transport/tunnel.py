"""TCP connections through an SSH connection, as asyncio transports.

paramiko's channels block, and a thread for each would be too many. So one thread for each SSH connection does whatever
may block, for all of its channels. The event loop itself takes what has arrived, if that cannot block.
"""

import asyncio
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any

import paramiko
from paramiko.common import OPEN_FAILED_ADMINISTRATIVELY_PROHIBITED

WINDOW_BYTES = 2**17  # the most that is buffered here for one slow reader
_FAILURES = (paramiko.SSHException, OSError, EOFError)


class _Pump:
    """The thread that sends. Other threads give it jobs, which it runs in order."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self.submit = self._jobs.put
        threading.Thread(target=self._work, daemon=True).start()

    def stop(self) -> None:
        self._jobs.put(None)

    def _work(self) -> None:
        while job := self._jobs.get():
            with suppress(*_FAILURES):  # the channel closes with its connection, and its reader then sees the end
                job()


class _Arrival(threading.Event):
    """For `BufferedPipe.set_event`. paramiko's thread sets it whenever data arrives, and when the channel ends."""

    def __init__(self, loop: asyncio.AbstractEventLoop, callback: Callable[[], None]) -> None:
        self._loop, self._callback = loop, callback

    def set(self) -> None:
        with suppress(RuntimeError):  # the event loop has ended
            self._loop.call_soon_threadsafe(self._callback)

    def clear(self) -> None:
        pass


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
        self._closed = self._paused = self._pump_reads = False
        protocol.connection_made(self)
        channel.in_buffer.set_event(_Arrival(loop, self._read))

    def _read(self) -> None:
        """While nobody reads a channel, sshd sends it no more than one window."""
        channel = self._channel
        while not (self._closed or self._paused or self._pump_reads):
            ended = channel.eof_received or channel.closed  # first, since no data comes after the end
            size = len(channel.in_buffer)
            if not size:
                if ended:
                    self.close()
                return
            if channel.in_window_sofar + size <= channel.in_window_threshold:
                self._protocol.data_received(channel.recv(size))
            else:  # this read tells sshd that it can send more, which can block
                self._pump_reads = True
                self._pump.submit(self._read_on_pump)

    def _read_on_pump(self) -> None:
        data = b""
        with suppress(*_FAILURES):
            data = self._channel.recv(WINDOW_BYTES)
        with suppress(RuntimeError):  # the event loop has ended
            self._loop.call_soon_threadsafe(self._received_from_pump, data)

    def _received_from_pump(self, data: bytes) -> None:
        self._pump_reads = False
        if not data:
            self.close()
        elif not self._closed:
            self._protocol.data_received(data)
            self._read()

    def pause_reading(self) -> None:
        self._paused = True

    def resume_reading(self) -> None:
        self._paused = False
        self._loop.call_soon(self._read)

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
            self._pump.submit(self._channel.close)
            self._protocol.connection_lost(None)

    abort = close
