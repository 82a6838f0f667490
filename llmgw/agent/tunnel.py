"""The node's end of a tunnel. It is a process apart from the agent, so that requests go on if the agent stalls."""

from __future__ import annotations

import errno
import os
import resource
import select
import socket
import sys
import time
from contextlib import suppress

from llmgw.protocol.framing import Boot, frame
from llmgw.protocol.tunnel import ANSWER_WINDOW, CLOSE, CREDIT, DATA, HEADER, OPEN, PING, pack, unpack

IDLE_LIMIT = 600.0  # the gateway pings far more often; after this its connection is taken to be half open
# With many connections, what their engines send is gathered for a moment. An SSH packet for each token would cost the
# gateway more than all else that it does.
GATHER_FROM, GATHER_FOR = 8, 0.004
BULK_BYTES = 2**15  # so much at once fills a packet, and more is likely to follow


class _Channel:
    def __init__(self, id: int, sock: socket.socket) -> None:
        self.id, self.sock = id, sock
        self.connected, self.watched = False, 0
        self.credit, self.unsent = ANSWER_WINDOW, bytearray()


class Tunnel:
    def __init__(self) -> None:
        self._poll = select.epoll()
        self._channels: dict[int, _Channel] = {}
        self._by_descriptor: dict[int, _Channel] = {}
        self._unopened: dict[int, int] = {}  # the ports of the channels that wait for a free descriptor
        self._output: list[bytes] = [frame(Boot(boot="ready", identity=""))]
        self._input = b""

    def run(self) -> None:
        self._poll.register(0, select.EPOLLIN)
        received = 0
        while True:
            sent = sys.stdout.buffer.write(b"".join(self._output))
            sys.stdout.buffer.flush()
            if 0 < sent < BULK_BYTES and received < BULK_BYTES and len(self._channels) >= GATHER_FROM:
                time.sleep(GATHER_FOR)
            self._output.clear()
            if not (events := dict(self._poll.poll(IDLE_LIMIT))):
                return
            from_gateway = events.pop(0, 0)
            for descriptor, event in events.items():
                self._serve(self._by_descriptor[descriptor], event)
            received = self._read_frames() if from_gateway else 0
            if from_gateway and not received:
                return
            self._open_channels()

    def _read_frames(self) -> int:
        """Returns how many bytes came. None come once the gateway has gone."""
        data = os.read(0, 2**16)
        frames, self._input = unpack(self._input + data)
        for kind, id, value, payload in frames:
            channel = self._channels.get(id)
            if kind == PING:
                self._output.append(HEADER.pack(PING, 0, 0))
            elif kind == OPEN:
                self._unopened[id] = value
            elif not channel:
                self._unopened.pop(id, None)
            elif kind == CLOSE:
                self._close(channel)
            else:
                channel.credit += value if kind == CREDIT else 0
                channel.unsent += payload
                self._send(channel)
        return len(data)

    def _open_channels(self) -> None:
        for id, port in list(self._unopened.items()):
            try:
                sock = socket.socket()
            except OSError:
                return
            del self._unopened[id]
            sock.setblocking(False)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            channel = self._channels[id] = self._by_descriptor[sock.fileno()] = _Channel(id, sock)
            if (code := sock.connect_ex(("127.0.0.1", port))) in (0, errno.EINPROGRESS):
                self._watch(channel)
            else:
                self._end(channel, os.strerror(code))

    def _serve(self, channel: _Channel, event: int) -> None:
        if not channel.connected:
            if code := channel.sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                return self._end(channel, os.strerror(code))
            channel.connected = True
            self._output.append(HEADER.pack(OPEN, channel.id, 0))
        elif channel.credit and event != select.EPOLLOUT:
            try:
                data = channel.sock.recv(channel.credit)
            except OSError as error:
                return self._end(channel, error.strerror or "it failed")
            if not data:
                return self._end(channel, "")
            channel.credit -= len(data)
            self._output.append(pack(DATA, channel.id, data))
        return self._send(channel)

    def _send(self, channel: _Channel) -> None:
        if channel.unsent:
            try:
                sent = channel.sock.send(channel.unsent)
            except BlockingIOError:
                sent = 0
            except OSError:  # the engine may have answered before it read everything, and that answer can still be read
                sent = len(channel.unsent)
            del channel.unsent[:sent]
            self._output.append(HEADER.pack(CREDIT, channel.id, sent))
        self._watch(channel)

    def _watch(self, channel: _Channel) -> None:
        """A socket that needs nothing is not watched at all, since epoll would report its end again and again."""
        wanted = select.EPOLLIN if channel.connected and channel.credit else 0
        wanted |= select.EPOLLOUT if channel.unsent or not channel.connected else 0
        if wanted != channel.watched:
            if channel.watched:
                self._poll.unregister(channel.sock)
            if wanted:
                self._poll.register(channel.sock, wanted)
            channel.watched = wanted

    def _end(self, channel: _Channel, why: str) -> None:
        self._output.append(pack(CLOSE, channel.id, why.encode()))
        self._close(channel)

    def _close(self, channel: _Channel) -> None:
        del self._channels[channel.id], self._by_descriptor[channel.sock.fileno()]
        channel.sock.close()


def serve() -> None:
    os.chdir("/")
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with suppress(BrokenPipeError):
        Tunnel().run()
