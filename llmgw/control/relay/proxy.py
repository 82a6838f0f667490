"""The HTTP proxy through which one node reaches the hub, the package indexes and the tracker."""

import hmac
import ipaddress
import re
import socket
import threading
from collections.abc import Mapping
from contextlib import suppress
from http.client import HTTPConnection, HTTPResponse
from http.server import BaseHTTPRequestHandler
from shutil import copyfileobj
from typing import Protocol
from urllib.error import HTTPError
from urllib.parse import SplitResult, urlsplit

from llmgw.agent.prepare.hub import Hub
from llmgw.agent.web import NETWORK_ERRORS, TIMEOUT, basic, proxy_for
from llmgw.model.errors import LlmgwError
from llmgw.protocol.downloads import RELAYED_HUB, TRACKER, Inquiry, Referral
from llmgw.protocol.errors import Refusal
from llmgw.protocol.framing import frame, unframe

_NAME = r"\w[\w.+=-]*"
# Only what downloads ask. The token may be good for much more.
_HUB_PATH = re.compile(
    rf"/api/(?:models/|(?=datasets/))(?P<listed>(?:datasets/)?{_NAME}/{_NAME})/(?:revision|tree)/\w[\w.%+=-]*(?:\?.*)?"
    rf"|/(?!api/)(?P<read>(?:datasets/)?{_NAME}/{_NAME})/resolve/[0-9a-f]{{40}}(?:/(?!\.|%2[eE])[^/?]+)+"
)
_PASSED_ON = ("Content-Length", "Content-Range", "Link", "Retry-After", "RateLimit", "Date")
_BLOCK = 2**17


class Site(Protocol):
    """What the proxy needs to know about its node."""

    @property
    def password(self) -> str: ...
    @property
    def may_fetch(self) -> bool: ...
    def hub(self, repo: str) -> Hub: ...
    def env(self) -> Mapping[str, str]: ...
    def names(self, host: str, port: int) -> bool:
        """Whether the config has this address, such as for a mirror."""

    def refer(self, inquiry: Inquiry) -> Referral: ...


def serve(site: Site, connection: socket.socket) -> None:
    """Answers one request."""
    with connection, suppress(*NETWORK_ERRORS):
        _Handler(connection, ("", 0), site)  # type: ignore[arg-type]


class _Handler(BaseHTTPRequestHandler):
    server: Site  # type: ignore[assignment]
    rbufsize = 0  # what follows the head is read from the socket itself
    timeout = 10 * TIMEOUT
    _has_answered = False

    def log_message(self, *_: object) -> None:
        pass

    def _handle(self) -> None:
        given, expected = self.headers.get("Proxy-Authorization", ""), basic(f"llmgw:{self.server.password}")
        if not hmac.compare_digest(given.encode(), expected.encode()):
            return self._answer(407, "Proxy Authentication Required", {"Proxy-Authenticate": 'Basic realm="llmgw"'})
        try:
            if self.path == TRACKER:
                self._track()
            elif not self.server.may_fetch:
                self._answer(403, "this node's weights.fetch is not controller")
            elif self.path.startswith(f"{RELAYED_HUB}/"):
                self._ask_hub(self.path.removeprefix(RELAYED_HUB))
            else:
                self._pass_on(urlsplit(f"https://{self.path}" if self.command == "CONNECT" else self.path))
        except (*NETWORK_ERRORS, ValueError, LlmgwError, Refusal) as error:
            self._answer(502, f"on the controller: {getattr(error, 'reason', error)}")
        return None

    do_GET = do_HEAD = do_POST = do_CONNECT = _handle

    def _answer(self, status: int, reason: str, headers: Mapping[str, str] | None = None) -> None:
        if not self._has_answered:
            self._has_answered = True
            self.send_response_only(status, " ".join(reason.split()).encode("ascii", "replace").decode())
            for name, value in (headers or {}).items():
                self.send_header(name, value)
            self.end_headers()

    def _track(self) -> None:
        length = min(int(self.headers.get("Content-Length", 0)), 2**14)
        if not (inquiry := unframe(self.connection.makefile("rb").read(length).strip(), Inquiry)):
            raise ValueError("that is no inquiry")
        referral = self.server.refer(inquiry)
        self._answer(200, "OK")
        self.wfile.write(frame(referral))

    def _ask_hub(self, path: str) -> None:
        if self.command != "GET" or not (match := _HUB_PATH.fullmatch(path)):
            return self._answer(403, "the controller passes on only downloads")
        hub = self.server.hub(match["listed"] or match["read"])
        span = {"Range": self.headers["Range"]} if "Range" in self.headers else {}
        response: HTTPResponse | HTTPError
        try:
            response = hub.web.request(hub.endpoint + path, {**hub.headers, **span})
        except HTTPError as error:
            response = error
        with response:
            headers = {name: response.headers[name] for name in _PASSED_ON if name in response.headers}
            self._answer(response.status or 502, response.reason, headers)
            copyfileobj(response, self.wfile, _BLOCK)
        return None

    def _pass_on(self, url: SplitResult) -> None:
        """TLS is between the node and the server, so the node checks the certificate."""
        host, port, is_tunnel = url.hostname or "", url.port or 80, self.command == "CONNECT"
        proxy = proxy_for(self.server.env(), url.scheme, url.netloc)
        if not (address := self._address(host, port, bool(proxy))):
            return self._answer(403, f"the controller does not pass on requests for its own address {host}")
        via = urlsplit(proxy if "://" in proxy else f"http://{proxy}") if proxy else None
        login = {"Proxy-Authorization": basic(via.netloc.rpartition("@")[0])} if via and via.username else {}
        upstream = HTTPConnection(*((via.hostname or "", via.port or 80) if via else (address, port)), timeout=TIMEOUT)
        if via and is_tunnel:
            upstream.set_tunnel(host, port, login)
        upstream.connect()
        with upstream.sock as remote:
            if is_tunnel:
                self._answer(200, "Connection established")
            else:
                target = self.path if via else url._replace(scheme="", netloc="").geturl() or "/"
                dropped = ("proxy-authorization", "proxy-connection", "connection")
                kept = [(name, value) for name, value in self.headers.items() if name.lower() not in dropped]
                lines = [f"{name}: {value}" for name, value in (*kept, *login.items(), ("Connection", "close"))]
                remote.sendall("\r\n".join([f"{self.command} {target} HTTP/1.1", *lines, "", ""]).encode("latin-1"))
                self._has_answered = True
            remote.settimeout(self.timeout)
            threading.Thread(target=_pour, args=(self.connection, remote), daemon=True).start()
            _pour(remote, self.connection)
        return None

    def _address(self, host: str, port: int, is_proxied: bool) -> str | None:
        """An install runs others' code, which must not reach what trusts this machine, such as cloud metadata."""
        if self.server.names(host, port):
            return host
        try:
            found = [str(each[4][0]) for each in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)]
        except OSError:
            if is_proxied:  # often only the proxy can resolve names
                return host
            raise
        return None if any(map(is_local, found)) else min(found, key=lambda address: ":" in address)


def is_local(text: str) -> bool:
    address = ipaddress.ip_address(text)
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_link_local or address.is_unspecified


def _pour(source: socket.socket, sink: socket.socket) -> None:
    with suppress(OSError):
        while data := source.recv(_BLOCK):
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)
