"""Sends a request to a server outside the fleet. Nothing of the client's goes with it but the body."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from time import monotonic
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
from aiohttp import web

from llmgw.agent.logs import Redactor
from llmgw.control.secrets import MissingSecret, reveal
from llmgw.gateway.answer import Answer, Shortcut, read_whole
from llmgw.gateway.call import Call
from llmgw.gateway.connections import IDLE_SECONDS
from llmgw.gateway.counters import Counters
from llmgw.gateway.errors import ApiError, engine_error
from llmgw.model.desired import Desired
from llmgw.model.upstream import Upstream

CONNECT_TIMEOUT = 10.0
FAILED = "upstream_failed"
_WARN_EVERY = 60.0

log = logging.getLogger("llmgw")


class _Reply:
    def __init__(self, response: aiohttp.ClientResponse, redactor: Redactor) -> None:
        self._response, self._redactor = response, redactor
        self.status, self.complete = response.status, False
        self.content_type = response.headers.get("Content-Type", "").encode(errors="replace")

    async def read(self, shortcut: Shortcut | None = None) -> bytes:
        with _as_connection_error():
            data = await self._response.content.readany()
        self.complete = not data
        # An error in mid-stream may repeat the API key. An answer is left alone, since a key may be a common word.
        return self._redactor.clean(data) if b'"error"' in data else data

    def close(self) -> None:
        self._response.close()


class Upstreams:
    def __init__(self) -> None:
        self._root = ""  # of the config, for a key that is in a file
        self._session: aiohttp.ClientSession | None = None
        self._warned_at: dict[str, float] = {}

    def configure(self, desired: Desired) -> None:
        """Warns of a missing API key now, and not only on the night when it is first needed."""
        self._root = desired.root
        for upstream in desired.upstreams:
            try:
                self._key(upstream)
            except MissingSecret as error:
                self._failure(upstream.name, error)

    def _key(self, upstream: Upstream) -> str:
        what = f"the API key of {upstream.name}"
        key = reveal(what, upstream.api_key, self._root).strip() if upstream.api_key else ""
        if not (key.isascii() and key.isprintable()):
            raise MissingSecret(f"{what} must be one line of ASCII")
        return key

    async def ask(self, upstream: Upstream, call: Call, counters: Counters) -> web.StreamResponse:
        name, outcome = upstream.name, "answered"
        try:
            key = self._key(upstream)
            async with await self._post(upstream, call, key) as response:
                reply = _Reply(response, redactor := Redactor([key]))
                if reply.status != 200:
                    raise _error(name, response, redactor.clean(await read_whole(reply, b"")))
                if reply.content_type.startswith(b"text/html"):
                    raise ConnectionError("it answers with a web page; check its url and any proxy")
                return await Answer(call, name, "", call.asks_for_usage).relay(reply, b"", f"the upstream {name}")
        except ApiError:
            outcome = "refused"
            raise
        except (MissingSecret, OSError) as error:
            outcome = "failed"
            raise self._failure(name, error) from None
        finally:
            counters.upstream_outcomes[outcome] += 1

    async def _post(self, upstream: Upstream, call: Call, key: str) -> aiohttp.ClientResponse:
        self._session = session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=IDLE_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),  # or one client's cookie would go out with another's request
            headers={"User-Agent": "llmgw"},
        )
        parts, headers = urlsplit(upstream.url), {"Content-Type": call.payload.content_type.decode()}
        with _as_connection_error():
            return await session.post(
                upstream.url + call.request.path.removeprefix("/v1"),
                data=BytesIO(call.payload.encoded({"model": upstream.model}, call.asks_for_usage)),
                headers=headers | ({"Authorization": f"Bearer {key}"} if key else {}),
                allow_redirects=False,
                proxy=None if proxy_bypass(parts.netloc) else getproxies().get(parts.scheme),
                timeout=aiohttp.ClientTimeout(connect=CONNECT_TIMEOUT, sock_read=upstream.timeout),
            )

    def _failure(self, name: str, error: Exception) -> ApiError:
        if monotonic() > self._warned_at.get(name, -_WARN_EVERY) + _WARN_EVERY:
            self._warned_at[name] = monotonic()
            fields = {"event": FAILED, "upstream": name}
            log.warning("the upstream %s failed: %s", name, error, extra={"fields": fields})
        cause = "the gateway cannot read its API key" if isinstance(error, MissingSecret) else error
        return ApiError(502, FAILED, f"the upstream {name} failed: {cause}", 1)

    async def close(self) -> None:
        if self._session:
            await self._session.close()


def _error(name: str, response: aiohttp.ClientResponse, body: bytes) -> Exception:
    """The client is told why its own request was refused. Other answers may quote a part of the site's API key."""
    status = response.status
    if status == 429:
        retry_after = response.headers.get("Retry-After", "")[:6]
        seconds = int(retry_after) if retry_after.isdecimal() else 1
        return ApiError(429, "upstream_busy", f"the upstream {name} answers 429: too many requests", seconds)
    if status in (401, 403):
        return ConnectionError(f"it refuses the gateway's API key, with {status}")
    if 300 <= status < 400:
        return ConnectionError(f"it answers {status}, and the gateway follows no redirect; correct its url")
    if status in (404, 405):
        return ConnectionError(f"it answers {status}; check its url and its model, and that it has this route")
    if not 400 <= status < 500 or status in (402, 407, 408):
        return ConnectionError(f"it answers {status}")
    return engine_error(status, body)


@contextmanager
def _as_connection_error() -> Iterator[None]:
    """aiohttp's own messages are not passed on, since they may hold a request's headers or a proxy's login."""
    try:
        yield
    except aiohttp.ClientConnectorCertificateError as error:
        why = getattr(error.certificate_error, "verify_message", "it cannot be verified")
        raise ConnectionError(f"its certificate is not trusted ({why}); see SSL_CERT_FILE") from None
    except aiohttp.ClientHttpProxyError as error:
        raise ConnectionError(f"the proxy answers {error.status}") from None
    except aiohttp.ClientConnectorError as error:
        whom = "the proxy" if isinstance(error, aiohttp.ClientProxyConnectionError) else "it"
        raise ConnectionError(f"{whom} cannot be reached ({error.os_error.strerror or 'TLS failed'})") from None
    except TimeoutError:
        raise ConnectionError("it does not answer in time") from None
    except (aiohttp.ClientError, ValueError) as error:
        raise ConnectionError(f"the connection to it failed ({type(error).__name__})") from None
