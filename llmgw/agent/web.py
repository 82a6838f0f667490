"""HTTP requests, with the proxy, the login and the patience that downloads need."""

from __future__ import annotations

import os
import re
import ssl
import threading
import time
from base64 import b64encode
from collections.abc import Mapping
from contextlib import suppress
from email.message import Message
from email.utils import parsedate_to_datetime
from functools import cached_property
from http.client import HTTPException, HTTPResponse
from typing import Any, Callable
from urllib import request as urllib
from urllib.error import HTTPError
from urllib.parse import unquote, urlsplit

from llmgw.protocol.downloads import RELAYED_HUB
from llmgw.protocol.errors import ErrorKind, Refusal

CONNECTIONS = 16
TRIES = 4  # consecutive attempts that bring no new byte
TRIES_WHEN_BUSY = 7  # after a 429 that names no time. The pauses between them add up to a minute
MAX_WAIT = 900.0  # in all, for a server that names a time. The hub counts requests in windows of five minutes
TIMEOUT = 120.0
NETWORK_ERRORS = (OSError, HTTPException)


class Denied(Refusal):
    """A permanent HTTP error, which a retry would not change."""

    def __init__(self, url: str, status: int, challenge: str = "") -> None:
        super().__init__(f"{shown(url)} answers {status}", ErrorKind.DOWNLOAD)
        self.status, self.challenge = status, challenge


def shown(url: str) -> str:
    parts = urlsplit(url)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2], query="", fragment="").geturl()


def basic(login: str) -> str:
    """The header's value for a login as it stands in a URL."""
    return "Basic " + b64encode(unquote(login).encode()).decode()


def proxy_for(env: Mapping[str, str], scheme: str, host: str) -> str | None:
    def setting(name: str) -> str:
        return env.get(name, env.get(name.upper(), ""))

    is_exempt = urllib.proxy_bypass_environment(host, {"no": setting("no_proxy")})  # type: ignore[attr-defined]
    return None if is_exempt else setting(f"{scheme}_proxy") or None


class _Proxies(urllib.ProxyHandler):
    def __init__(self, env: Mapping[str, str]) -> None:
        super().__init__(dict.fromkeys(("http", "https"), ""))
        self._env = env

    def proxy_open(self, req: urllib.Request, _: str, scheme: str) -> Any:
        proxy = proxy_for(self._env, scheme, req.host)
        return proxy and super().proxy_open(req, proxy, scheme)


class _Redirects(urllib.HTTPRedirectHandler):
    def redirect_request(self, req: urllib.Request, *args: Any, **kwargs: Any) -> urllib.Request | None:
        """Drops the token on a redirect to another server."""
        following = super().redirect_request(req, *args, **kwargs)
        if following:
            following.remove_header("Proxy-authorization")  # it is added again if that server is behind the proxy too
            if not is_same_server(following.full_url, req.full_url):
                following.remove_header("Authorization")
        return following


def is_same_server(one: str, other: str) -> bool:
    return urlsplit(shown(one))[:2] == urlsplit(shown(other))[:2]


class Web:
    """The requests of one task. They share a number of connections, and all pause when the server asks for that."""

    def __init__(
        self, env: Mapping[str, str] = os.environ, notify: Callable[[str], None] = lambda _: None, patient: bool = True
    ) -> None:
        """Unless it is `patient`, it tries only once, and briefly."""
        self.connections = threading.BoundedSemaphore(CONNECTIONS)
        self.notify, self.patient, self.paused_until = notify, patient, 0.0
        self.received = 0  # bytes of files. While this rises, the server is there
        self._env = dict(env)

    @cached_property
    def _opener(self) -> urllib.OpenerDirector:
        context = ssl.create_default_context()  # once, since it reads every authority's certificate
        if (file := self._env.get("SSL_CERT_FILE")) and file != os.environ.get("SSL_CERT_FILE"):
            with suppress(OSError):
                context.load_verify_locations(file)
        return urllib.build_opener(_Redirects, _Proxies(self._env), urllib.HTTPSHandler(context=context))

    def proxy_for(self, url: str) -> str | None:
        return proxy_for(self._env, *urlsplit(shown(url))[:2])

    def request(self, url: str, headers: Mapping[str, str]) -> HTTPResponse:
        """One attempt. Raises urllib's own errors."""
        parts = urlsplit(url)
        login, _, host = parts.netloc.rpartition("@")
        headers = {"User-Agent": "llmgw", **headers, **({"Authorization": basic(login)} if login else {})}
        request = urllib.Request(parts._replace(netloc=host).geturl(), headers=headers)
        response: HTTPResponse = self._opener.open(request, timeout=TIMEOUT if self.patient else 10)
        return response

    def open(self, url: str, headers: Mapping[str, str]) -> HTTPResponse:
        """One attempt, after any pause. Raises Denied, or one of NETWORK_ERRORS if another attempt may work."""
        while (left := self.paused_until - time.monotonic()) > 0:
            time.sleep(left)
        try:
            return self.request(url, headers)
        except HTTPError as error:
            error.close()
            if error.code < 500 and error.code not in (408, 429):
                raise Denied(url, error.code, error.headers.get("WWW-Authenticate", "")) from None
            raise

    def get(self, url: str, headers: Mapping[str, str], limit: int = 64 * 2**20) -> tuple[bytes, HTTPResponse]:
        retries = Retries(self, url)
        while True:
            try:
                with self.open(url, headers) as response:
                    return response.read(limit), response
            except NETWORK_ERRORS as error:
                time.sleep(retries.pause_after(error))


def get(url: str, headers: Mapping[str, str], limit: int = 64 * 2**20) -> tuple[bytes, HTTPResponse]:
    return Web().get(url, headers, limit)


class Retries:
    """Counts consecutive failures."""

    def __init__(self, web: Web, url: str) -> None:
        self._web, self._url, self._tries, self._waited = web, url, 0, 0.0

    def pause_after(self, error: Exception) -> float:
        """How long to pause before the next attempt. Raises Refusal if there should be none."""
        cause = str(getattr(error, "reason", error))
        is_busy = isinstance(error, HTTPError) and error.code == 429
        asked = _seconds_asked(error.headers, is_busy) if isinstance(error, HTTPError) else None
        if asked is not None:
            self._waited += asked
            if self._web.patient and self._waited <= MAX_WAIT:
                self._web.paused_until = max(self._web.paused_until, time.monotonic() + asked)
                self._web.notify(f"waiting {asked:.0f}s, as the server asks")
                return asked
            cause += f", and it asks to wait another {asked:.0f}s"
        else:
            self._tries += 1
            if self._web.patient and self._tries < (TRIES_WHEN_BUSY if is_busy else TRIES):
                return (0.5 if is_busy else 0.25) * 2.0**self._tries
        proxy = None if self._url.startswith(RELAYED_HUB) else self._web.proxy_for(self._url)
        through = f" through the proxy {proxy.rpartition('@')[2]}" if proxy else ""
        raise Refusal(f"{shown(self._url)} cannot be fetched{through}: {cause}", ErrorKind.DOWNLOAD) from None


def _seconds_asked(headers: Message, is_busy: bool) -> float | None:
    """Retry-After holds seconds or a date. The hub also says in RateLimit when its window ends."""
    after, window = headers.get("Retry-After", "").strip(), re.search(r"\bt=(\d{1,9})", headers.get("RateLimit", ""))
    if re.fullmatch(r"\d{1,9}(\.\d+)?", after):
        return max(1, float(after))
    with suppress(TypeError, ValueError):  # against the server's own clock, which may differ from this one
        now = parsedate_to_datetime(headers["Date"]).timestamp() if headers["Date"] else time.time()
        return max(1, parsedate_to_datetime(after).timestamp() - now)
    return int(window[1]) + 1 if window and is_busy else None
