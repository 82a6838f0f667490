"""A route: the way from this gateway to one ready replica."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import compress
from operator import not_
from time import monotonic
from zlib import crc32

from llmgw.control.fleet.session import NodeSession
from llmgw.engines import api_of
from llmgw.gateway.connections import Connection, ConnectionPool
from llmgw.model.desired import Node
from llmgw.protocol.report import ReplicaView
from llmgw.transport.link import Link
from llmgw.transport.pipe import Pipe
from llmgw.transport.tunnel import Tunnel

MAX_REACH_TIMEOUT = 5.0


@dataclass(eq=False)
class Route:
    id: str
    session: NodeSession
    view: ReplicaView
    connections: ConnectionPool
    limit: int = 0  # of its requests in flight
    in_flight: int = 0
    context_length: int | None = None  # as its engine says. 0: it does not say. None: it has not been asked
    avoided_until: float = 0  # without this, a replica that fails at once would always have the fewest in flight
    withdrawn: bool = False
    path: str = ""  # of the latest request
    strikes: int = 0  # the requests in a row that it failed and another replica served
    ejections: int = 0  # in a row
    unserved: int = 0  # the requests in a row that it failed and no other replica served
    fault: str = "it gives no answer"  # how it last failed a request. No engine's words, which may quote a prompt
    failing: str | None = None  # news for the cluster state: how it fails, or "" once it has served a request
    silent: str | None = None  # likewise, that it answers nothing while no other replica does either

    def __post_init__(self) -> None:
        self.api = api_of(self.view)
        # A report may be some seconds old, so this can be late. The node knows better, and has the last word.
        ready_for = self.session.report["now"] - (self.view["ready_at"] or 0)
        self._soaks_until = monotonic() + self.view["soak"] - ready_for if self.view["soak"] else 0
        key = f"Authorization: Bearer {self.view['key']}\r\n" if self.view["key"] else ""
        self.headers = f"Host: 127.0.0.1:{self.view['port']}\r\n{key}".encode()
        self.hash = crc32(self.id.encode())

    def head(self, path: str, content_type: bytes, length: int) -> bytes:
        form = b"POST %b HTTP/1.1\r\n%bContent-Type: %b\r\nContent-Length: %d\r\n\r\n"
        return form % (path.encode(), self.headers, content_type, length)

    def avoid(self, seconds: float) -> None:
        self.avoided_until = max(self.avoided_until, monotonic() + seconds)

    @property
    def soaks(self) -> bool:
        """Whether it is the first of its version, and has not served for `rollout.soak` yet."""
        return monotonic() < self._soaks_until

    @property
    def adapters(self) -> Mapping[str, str]:
        return self.view["adapters"]


class NodeRoutes:
    """The routes to one node's replicas, for as long as one link to its agent lasts."""

    def __init__(self, session: NodeSession, link: Link, dial_tunnel: Callable[[Node], Pipe]) -> None:
        self.link, self.held = link, list[str]()
        self.routes: dict[tuple[str, int | None], Route] = {}
        self._session, self._dial_tunnel = session, dial_tunnel
        self._tunnel: Tunnel | None = None

    def connector(self, view: ReplicaView) -> Callable[[Connection], Awaitable[None]]:
        node, port = self._session.node, view["ports"]["http"]

        async def directly(connection: Connection) -> None:
            host = "127.0.0.1" if node.local else node.address or self.link.address or node.host
            async with asyncio.timeout(node.ssh.timeout):
                await asyncio.get_running_loop().create_connection(lambda: connection, host, port)

        if node.local or view["key"]:
            return directly
        self._open_tunnel()  # now, so that the first request does not wait for it
        return lambda connection: self._open_tunnel().connect(port, connection)

    def _open_tunnel(self) -> Tunnel:
        if not self._tunnel or (self._tunnel.closed and not self.link.closed):
            self._tunnel = Tunnel(partial(self._dial_tunnel, self._session.node))
        return self._tunnel

    async def close(self) -> None:
        """Open requests outlive the link, since a stalled agent is no dead engine. They end if the node is gone."""
        timeout = min(self._session.node.ssh.timeout, MAX_REACH_TIMEOUT)
        while busy := [route for route in self.routes.values() if route.in_flight]:
            reachable = await asyncio.gather(*(route.connections.is_reachable(timeout) for route in busy))
            for route in compress(busy, map(not_, reachable)):
                route.connections.abort()
            if self._tunnel and not any(reachable):
                self._tunnel.close("the node does not answer")  # which also ends the requests that wait to connect
            await asyncio.sleep(1)
        if self._tunnel:
            self._tunnel.close()
