"""The relay's program. It ends with its connection to the controller."""

from __future__ import annotations

import os
import socket
import sys
from contextlib import suppress
from functools import partial
from io import BufferedReader
from typing import cast

from llmgw.agent import claims, sockets
from llmgw.agent.home import Home
from llmgw.agent.relay.channels import PING_EVERY, Channels
from llmgw.agent.relay.serving import PeerServer
from llmgw.agent.threads import background
from llmgw.protocol.downloads import Growing, RelayGreeting, RelayOffer
from llmgw.protocol.errors import Refusal
from llmgw.protocol.framing import Boot, frame, unframe


def serve(workdir: str, cluster: str, offer: RelayOffer) -> None:
    os.chdir("/")
    try:
        home, door = Home.open(workdir, cluster), socket.socket(socket.AF_UNIX)
        door.bind(claims.relay_address(home, offer["owner"]))
        proxy = socket.create_server(("127.0.0.1", 0), backlog=256)
        peers = PeerServer(home.weights(offer["weights"]), offer["credentials"]) if offer["credentials"] else None
    except (OSError, Refusal) as error:
        return _write(frame(Boot(boot="refused", message=f"its relay cannot listen, or runs already: {error}")))
    _write(frame(Boot(boot="ready", identity="", port=peers.port if peers else None)))
    # Nothing more is sent until the controller has spoken, and so has stopped reading lines.
    if (stdin := cast(BufferedReader, sys.stdin.buffer)).peek(1):
        channels = Channels(_write, partial(stdin.read1, 2**18))
        door.listen(256)
        background(channels.run)
        background(_forward, proxy, channels)
        background(_greet, door, {**offer, "port": proxy.getsockname()[1]}, peers)
        while channels.is_alive:
            channels.ended.wait(PING_EVERY)
    os._exit(0)


def _write(data: bytes) -> None:
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


def _forward(proxy: socket.socket, channels: Channels) -> None:
    try:
        while True:
            connection = proxy.accept()[0]
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            channels.open(connection)
    finally:
        channels.ended.set()


def _greet(door: socket.socket, greeting: RelayGreeting, peers: PeerServer | None) -> None:
    while True:
        background(_listen_to, door.accept()[0], greeting, peers)


def _listen_to(preparer: socket.socket, greeting: RelayGreeting, peers: PeerServer | None) -> None:
    files = set()
    with preparer, preparer.makefile("rb") as lines, suppress(OSError, ValueError):
        if sockets.is_own(preparer):
            preparer.sendall(frame(greeting))
            for line in lines:
                if peers and (news := unframe(line.strip(), Growing)):
                    files.add(news["file"])
                    peers.note(news)
    for file in files:
        assert peers
        peers.note({"file": file, "prefix": None})
