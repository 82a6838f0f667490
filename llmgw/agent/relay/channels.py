"""Carries many connections over one pipe, in the frames of a tunnel. Both ends of a relay run this."""

from __future__ import annotations

import socket
import threading
import time
from contextlib import suppress
from itertools import count
from queue import SimpleQueue
from typing import Callable

from llmgw.agent.threads import background
from llmgw.protocol.tunnel import CLOSE, CREDIT, DATA, HEADER, OPEN, PING, pack, unpack

PING_EVERY, SILENCE_LIMIT = 5.0, 60.0
_BLOCK, _BLOCKS_UNDER_WAY = 2**17, 8  # on each channel. Credit is counted in blocks


class _Channel:
    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self.credit = threading.Semaphore(_BLOCKS_UNDER_WAY)
        self.inbox: SimpleQueue[bytes] = SimpleQueue()  # an empty block ends the channel


class Channels:
    """The thread that reads the pipe never waits for anything else, so one slow connection holds up no other."""

    def __init__(self, send: Callable[[bytes], object], receive: Callable[[], bytes]) -> None:
        self._send_raw, self._receive = send, receive
        self._sending, self._ids = threading.Lock(), count(1)
        self._channels: dict[int, _Channel] = {}
        self.ended = threading.Event()
        self._heard_at = time.monotonic()

    @property
    def is_alive(self) -> bool:
        return not self.ended.is_set() and time.monotonic() < self._heard_at + SILENCE_LIMIT

    def open(self, connection: socket.socket) -> None:
        id = next(self._ids)
        channel = self._channels[id] = _Channel(connection)
        self._send(HEADER.pack(OPEN, id, 0))
        background(self._carry, id, channel)

    def run(self, accept: Callable[[], socket.socket] | None = None) -> None:
        """Until the pipe ends. `accept` gives the connection for a channel that the other end opens."""
        background(self._ping)
        pending = b""
        try:
            while len(pending) <= _BLOCK + HEADER.size and (data := self._receive()):
                self._heard_at = time.monotonic()
                frames, pending = unpack(pending + data)
                for kind, id, _, payload in frames:
                    if kind == OPEN and accept:
                        self._channels[id] = _Channel(accept())
                        background(self._carry, id, self._channels[id])
                    elif channel := self._channels.get(id):
                        channel.credit.release() if kind == CREDIT else channel.inbox.put(payload)
        except OSError:
            pass
        finally:
            self.ended.set()
            for channel in list(self._channels.values()):
                channel.inbox.put(b"")

    def _ping(self) -> None:
        self._send(HEADER.pack(PING, 0, 0))
        while not self.ended.wait(PING_EVERY):
            self._send(HEADER.pack(PING, 0, 0))

    def _send(self, frame: bytes) -> None:
        with self._sending, suppress(OSError):  # the reading thread sees the pipe end
            self._send_raw(frame)

    def _carry(self, id: int, channel: _Channel) -> None:
        outward = threading.Thread(target=self._carry_out, args=(id, channel), daemon=True)
        outward.start()
        while data := channel.inbox.get():
            with suppress(OSError):  # what the connection has sent before it closed is still carried out
                channel.connection.sendall(data)
            self._send(HEADER.pack(CREDIT, id, 1))
        with suppress(OSError):
            channel.connection.shutdown(socket.SHUT_RDWR)
        self._channels.pop(id, None)
        channel.credit.release()
        outward.join()
        channel.connection.close()

    def _carry_out(self, id: int, channel: _Channel) -> None:
        with suppress(OSError):
            while channel.credit.acquire() and id in self._channels and (data := channel.connection.recv(_BLOCK)):
                self._send(pack(DATA, id, data))
        self._send(pack(CLOSE, id, b""))
        channel.inbox.put(b"")
