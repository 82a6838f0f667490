"""Copies a file from another node of the cluster. The controller's tracker says from which."""

from __future__ import annotations

import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from ssl import SSLContext

from llmgw.agent.part import Part
from llmgw.agent.relay.client import Relay
from llmgw.protocol.downloads import BLOCK_HEADER, DISCARDED, MAX_BLOCK, MISSING, Outcome, PeerRequest, Referral
from llmgw.protocol.errors import Refusal
from llmgw.protocol.framing import frame

MAX_FAILURES = 5  # for one file. Then the hub is asked
MAX_UNREACHED = 5  # in a row, as behind a firewall. Then the hub is asked for all further files
SILENCE_LIMIT = 10.0  # a peer that waits for data itself says so twice a second
MAX_IDLE = 1000.0  # which is longer than the first node may have to wait for the hub


class _Missing(Exception):
    pass


class _Discarded(Exception):
    pass


class Peers:
    def __init__(self, relay: Relay, tls: SSLContext, source: str) -> None:
        self._relay, self._tls, self._source, self._unreached = relay, tls, source, 0

    def copy(self, file: str, part: Part) -> bool:
        """Says whether the file has its name now. If not, this node is to ask the hub for the rest."""
        outcome: Outcome = ""
        failures = 0
        while peer := self._ask(file, outcome):
            outcome = self._attempt(peer, file, part)
            if outcome == "done":
                return True
            failures += outcome != "missing"
            if failures >= MAX_FAILURES:
                self._ask(file, "alone")
                break
        return False

    def tell_done(self, file: str) -> None:
        with suppress(Refusal):
            self._ask(file, "done")

    def _ask(self, file: str, outcome: Outcome) -> Referral:
        outcome = "alone" if self._unreached >= MAX_UNREACHED and outcome != "done" else outcome
        return self._relay.ask({"source": self._source, "file": file, "outcome": outcome})

    def _attempt(self, peer: Referral, file: str, part: Part) -> Outcome:
        start, name = part.prefix, f"{part.path.name} from {peer['node']}"
        blocks = self._blocks(peer, {"file": file, "start": start, "size": part.size or 0})
        while True:
            try:
                data = next(blocks, None)
            except _Missing:
                return "missing"
            except _Discarded:
                part.restart()
                return ""
            except OSError as error:
                print(f"llmgw: {name} cannot be copied: {error}", flush=True)
                return "lost"
            if data is None:
                break
            if data:
                part.write(part.prefix, data)
            part.follow()
        if part.finish():
            print(f"llmgw: copied {name}", flush=True)
            return "done"
        print(f"llmgw: {name} does not have the hub's digest, and is fetched again", flush=True)
        part.restart()
        return "" if start else "wrong"

    def _blocks(self, peer: Referral, request: PeerRequest) -> Iterator[bytes]:
        self._unreached += 1
        connection = socket.create_connection((peer["address"], peer["port"]), SILENCE_LIMIT)
        with connection, self._tls.wrap_socket(connection) as secured, secured.makefile("rb") as stream:
            self._unreached = 0
            secured.sendall(frame(request).lstrip())
            left, grew_at = request["size"] - request["start"], time.monotonic()
            while left > 0:
                if len(header := stream.read(BLOCK_HEADER.size)) < BLOCK_HEADER.size:
                    raise ConnectionError("it broke off")
                if (length := BLOCK_HEADER.unpack(header)[0]) in (MISSING, DISCARDED):
                    raise _Missing if length == MISSING else _Discarded
                if not 0 <= length <= min(left, MAX_BLOCK) or time.monotonic() > grew_at + MAX_IDLE:
                    raise ConnectionError("it does not send the file")
                yield (data := stream.read(length))
                left, grew_at = left - len(data), time.monotonic() if data else grew_at
