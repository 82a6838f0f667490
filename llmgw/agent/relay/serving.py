"""Serves the node's weights to its peers, also while they are still arriving.

Both sides of a connection must show the certificate that the controller made, and gave only to the cluster's nodes.
"""

from __future__ import annotations

import os
import socket
import ssl
import threading
import time
from contextlib import suppress
from math import inf
from pathlib import Path
from typing import BinaryIO

from llmgw.agent import claims
from llmgw.agent.part import partial
from llmgw.agent.threads import background
from llmgw.protocol.downloads import BLOCK_HEADER, DISCARDED, MAX_BLOCK, MISSING, Growing, PeerRequest
from llmgw.protocol.framing import unframe

STALLED_AFTER = 60.0  # for a preparer that says nothing, and for a peer that reads nothing
_HANDSHAKE_TIMEOUT, _MAX_HANDSHAKES = 5.0, 64
_KEEPALIVE_EVERY = 0.5


def tls(credentials: str, *, server: bool) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
    with open(os.memfd_create("credentials"), "w") as file:  # ssl wants a path, and the key must reach no disk
        file.write(credentials)
        file.flush()
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
        context.load_verify_locations(f"/proc/self/fd/{file.fileno()}")
    return context


class PeerServer:
    def __init__(self, weights: Path, credentials: str) -> None:
        self._weights, self._tls = weights, tls(credentials, server=True)
        self._growing: dict[str, tuple[int, float]] = {}  # each file's prefix, and when that was last heard
        self._changed, self._handshakes = threading.Condition(), threading.Semaphore(_MAX_HANDSHAKES)
        self.port, self._claim = claims.free_port()
        both = socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both else socket.AF_INET
        background(self._accept, socket.create_server(("", self.port), family=family, dualstack_ipv6=both))

    def note(self, news: Growing) -> None:
        with self._changed:
            if news["prefix"] is None:
                self._growing.pop(news["file"], None)
            else:
                self._growing[news["file"]] = news["prefix"], time.monotonic()
            self._changed.notify_all()

    def _accept(self, listener: socket.socket) -> None:
        while self._handshakes.acquire():
            try:
                background(self._serve, listener.accept()[0])
            except OSError:
                self._handshakes.release()
                time.sleep(0.1)

    def _serve(self, connection: socket.socket) -> None:
        connection.settimeout(_HANDSHAKE_TIMEOUT)
        with connection, suppress(OSError, ValueError):
            try:
                peer = self._tls.wrap_socket(connection, server_side=True)
            finally:
                self._handshakes.release()
            with peer, peer.makefile("rb") as lines:
                request = unframe(lines.readline(2**14).strip(), PeerRequest)
                peer.settimeout(STALLED_AFTER)
                if request and (file := self._open(request["file"])):
                    with file:
                        self._send(peer, file, request)
                else:
                    peer.sendall(BLOCK_HEADER.pack(MISSING))

    def _open(self, name: str) -> BinaryIO | None:
        if any(part[:1] in ("", ".") for part in name.split("/")):
            return None
        path = self._weights / name
        for candidate in (partial(path), path) if name in self._growing else (path,):
            with suppress(OSError):
                return candidate.open("rb", buffering=0)
        return None

    def _send(self, peer: socket.socket, file: BinaryIO, request: PeerRequest) -> None:
        at, sent_at = request["start"], time.monotonic()
        while at < request["size"]:
            with self._changed:
                if (end := self._available(file, request)) is None:
                    return None
                if end == DISCARDED:
                    return peer.sendall(BLOCK_HEADER.pack(DISCARDED))
                if end <= at and time.monotonic() < sent_at + _KEEPALIVE_EVERY:
                    self._changed.wait(_KEEPALIVE_EVERY)
                    continue
            data = os.pread(file.fileno(), min(MAX_BLOCK, end - at), at) if end > at else b""
            if end > at and not data:
                return None
            peer.sendall(BLOCK_HEADER.pack(len(data)) + data)
            at, sent_at = at + len(data), time.monotonic()
        return None

    def _available(self, file: BinaryIO, request: PeerRequest) -> int | None:
        """None: no more will come. The last byte waits for the digest, so only a liar sends all of a wrong file."""
        path = self._weights / request["file"]
        if not _is_at(file, partial(path)):
            return request["size"] if _is_at(file, path) else DISCARDED
        prefix, heard_at = self._growing.get(request["file"], (0, -inf))
        return min(prefix, request["size"] - 1) if time.monotonic() < heard_at + STALLED_AFTER else None


def _is_at(file: BinaryIO, path: Path) -> bool:
    with suppress(OSError):
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    return False
