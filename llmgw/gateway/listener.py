"""The gateway's listening sockets. They follow changes to its address and certificate without a restart."""

import asyncio
import logging
import os
import ssl
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from aiohttp import web

from llmgw.gateway.workers import Listening
from llmgw.model.errors import LlmgwError
from llmgw.model.gateway import Gateway, is_loopback

BACKLOG = 4096

log = logging.getLogger("llmgw")


def refuse_if_open(settings: Gateway) -> None:
    if settings.keys is None and not is_loopback(host := settings.listen[0]):
        raise LlmgwError(f"with no gateway.keys the gateway listens on loopback only, and not on {host}")


class Listener:
    def __init__(self, http: web.Server, close_copies: Callable[[], Awaitable[None]]) -> None:
        """`close_copies` makes the other processes that have its sockets close them."""
        self._bind = partial(asyncio.get_running_loop().create_server, http, backlog=BACKLOG)
        self._close_copies = close_copies
        self._server: asyncio.Server | None = None
        self._context: ssl.SSLContext | None = None
        self._wanted: object = None
        self.listening: Listening | None = None

    def close(self) -> None:
        if self._server:
            self._server.close()

    async def follow(self, settings: Gateway) -> None:
        """Listens again if the address or the certificate has changed. Open requests continue."""
        paths = tuple(os.path.expanduser(path) for path in settings.tls or ())
        wanted = settings.listen, [os.path.exists(path) and os.stat(path).st_mtime_ns for path in paths]
        if wanted == self._wanted:
            return
        self._wanted = wanted
        refuse_if_open(settings)
        context, (host, port) = tls_context(paths), settings.listen
        try:
            await self._move(settings.listen, paths, context)
        except OSError as error:
            self._wanted = None
            why = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            raise LlmgwError(f"it cannot listen on {host}:{port}: {why}; set gateway.listen") from None
        url = f"http{'s' * bool(context)}://{f'[{host}]' if ':' in host else host}:{self._port}"
        log.info("the gateway listens on %s", url, extra={"fields": {"event": "gateway_listening", "url": url}})

    @property
    def _port(self) -> int | None:
        return self._server.sockets[0].getsockname()[1] if self._server and self._server.sockets else None

    async def _move(self, address: tuple[str, int], tls: tuple[str, ...], context: ssl.SSLContext | None) -> None:
        """If the new address cannot be bound, the gateway goes on listening where it did."""
        old, before, (host, port) = self._server, self.listening, address
        if old and before and self._port == port:
            # The old sockets may be all that is in the way. Whether the host is this machine's can be tried first.
            (await self._bind(host, 0, start_serving=False)).close()
            await self._close_copies()
            old.close()
            try:
                await self._listen(address, port, tls, context)
            except OSError:
                await self._listen(before.address, port, before.tls, self._context)
                raise
        else:
            await self._listen(address, port, tls, context)
            if old:
                old.close()

    async def _listen(
        self, address: tuple[str, int], port: int, tls: tuple[str, ...], context: ssl.SSLContext | None
    ) -> None:
        self._server, self._context = await self._bind(address[0], port, ssl=context), context
        self.listening = Listening(address, tuple(sock.fileno() for sock in self._server.sockets), tls)


def tls_context(paths: Sequence[str]) -> ssl.SSLContext | None:
    if not paths:
        return None
    context, (certificate, key) = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH), paths
    try:
        context.load_cert_chain(certificate, key, password=b"")
    except OSError as error:
        why = "they are no certificate and its unencrypted key" if isinstance(error, ssl.SSLError) else error.strerror
        raise LlmgwError(f"gateway.tls cannot use {certificate} and {key}: {why}") from None
    return context
