"""A preparer's connection to the node's relay."""

from __future__ import annotations

import select
import socket
import threading
import time
from contextlib import suppress
from functools import cached_property
from http.client import HTTPConnection, HTTPException
from ssl import SSLContext

from llmgw.agent import claims, sockets
from llmgw.agent.home import Home
from llmgw.agent.relay.serving import tls
from llmgw.agent.web import basic
from llmgw.protocol.downloads import RELAYED_HUB, TRACKER, Growing, Inquiry, Referral, RelayGreeting
from llmgw.protocol.errors import ErrorKind, Refusal
from llmgw.protocol.framing import frame, unframe

_TRACKER_TIMEOUT = 120.0  # it may first have to start a relay on the peer


class Relay:
    def __init__(self, connection: socket.socket, greeting: RelayGreeting) -> None:
        self._connection, self._greeting, self._sending = connection, greeting, threading.Lock()
        self._login = f"llmgw:{greeting['password']}"

    @classmethod
    def find(cls, home: Home, owner: str, patience: float) -> Relay | None:
        deadline = time.monotonic() + patience
        while True:
            connection = socket.socket(socket.AF_UNIX)
            with suppress(OSError, ValueError):
                connection.settimeout(10)
                connection.connect(claims.relay_address(home, owner))
                with connection.makefile("rb") as lines:
                    for line in lines if sockets.is_own(connection) else ():
                        if greeting := unframe(line.strip(), RelayGreeting):
                            return cls(connection, greeting)
            connection.close()
            if time.monotonic() >= deadline:
                return None
            time.sleep(0.05)

    def close(self) -> None:
        self._connection.close()

    def has_ended(self) -> bool:
        """It waits a moment, since a failure that the relay's end has caused may be noticed before that end."""
        return bool(select.select([self._connection], [], [], 0.2)[0])

    @property
    def password(self) -> str:
        return self._greeting["password"]

    @property
    def proxy_env(self) -> dict[str, str]:
        url = f"http://{self._login}@127.0.0.1:{self._greeting['port']}"
        return {"HTTP_PROXY": url, "HTTPS_PROXY": url, "HF_ENDPOINT": RELAYED_HUB, "HF_TOKEN": ""}

    @cached_property
    def peer_tls(self) -> SSLContext | None:
        return tls(credentials, server=False) if (credentials := self._greeting["credentials"]) else None

    def note(self, news: Growing) -> None:
        with self._sending, suppress(OSError):
            self._connection.sendall(frame(news))

    def ask(self, inquiry: Inquiry) -> Referral:
        connection = HTTPConnection("127.0.0.1", self._greeting["port"], timeout=_TRACKER_TIMEOUT)
        try:
            connection.request("POST", TRACKER, frame(inquiry), {"Proxy-Authorization": basic(self._login)})
            return unframe(connection.getresponse().read().strip(), Referral) or {}
        except (OSError, HTTPException) as error:
            raise Refusal(f"the controller does not say which peer to ask: {error}", ErrorKind.DOWNLOAD) from None
        finally:
            connection.close()
