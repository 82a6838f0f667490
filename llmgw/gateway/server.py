"""A gateway's first process, and each of its further workers."""

import asyncio
import logging
import signal
import socket
from dataclasses import replace

from llmgw.control.loop.poller import ConfigPoller
from llmgw.gateway.accounts import AskedAccounts, OwnAccounts
from llmgw.gateway.demand import gateway_name
from llmgw.gateway.ledger import Ledger
from llmgw.gateway.listener import BACKLOG, Listener, refuse_if_open, tls_context
from llmgw.gateway.metrics import Reading
from llmgw.gateway.peer import Peer
from llmgw.gateway.service import LAST_WRITES_TAKE, Service
from llmgw.gateway.usage_sync import UsageSync
from llmgw.gateway.workers import Orders, Spawn, Workers
from llmgw.model.desired import Desired
from llmgw.model.errors import LlmgwError
from llmgw.model.gateway import ApiKey, Gateway, Team

log = logging.getLogger("llmgw")


def _set_on_signals(stopping: asyncio.Event) -> None:
    for number in signal.SIGTERM, signal.SIGINT:
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)


class Server:
    def __init__(self, poller: ConfigPoller, desired: Desired, listen: tuple[str, int] | None, spawn: Spawn) -> None:
        self._listen_override, self._workers, ledger = listen, Workers(spawn, lambda: self._service.desired), Ledger()
        self._accounts = OwnAccounts(ledger, self._reading)
        self._service: Service = Service(
            poller, desired, self._accounts, gateway_name(listen or desired.gateway.listen)
        )
        self._listener = Listener(self._service.http, self._workers.retire)
        self._usage, self._complaint = UsageSync(self._service.fleet, ledger), ""

    @property
    def _settings(self) -> Gateway:
        settings = self._service.desired.gateway
        return replace(settings, listen=self._listen_override) if self._listen_override else settings

    async def _reading(self) -> Reading:
        others = await self._workers.reading()
        return self._service.metrics.reading() + others

    def stop_on_eof(self, descriptor: int) -> None:
        def ended() -> None:
            asyncio.get_running_loop().remove_reader(descriptor)
            self._service.stopping.set()

        asyncio.get_running_loop().add_reader(descriptor, ended)

    async def serve(self) -> None:
        service = self._service
        _set_on_signals(service.stopping)
        refuse_if_open(self._settings)
        await service.start()
        await self._usage.read()  # before the first request, so that a restart gives nobody new tokens
        await self._listen()
        async with asyncio.TaskGroup() as group:
            background = [group.create_task(work) for work in (self._usage.run(), self._usage.replicate())]
            await service.run(self._follow_settings)
            self._listener.close()
            longest = service.desired.policy.request_grace + LAST_WRITES_TAKE
            await asyncio.gather(service.close(), self._workers.stop(longest))
            await self._usage.write()
            for task in background:
                task.cancel()

    async def _listen(self) -> None:
        await self._listener.follow(self._settings)
        assert self._listener.listening
        self._service.listens_on(self._listener.listening.address[0])

    async def _follow_settings(self) -> None:
        settings = self._settings
        holders: tuple[ApiKey | Team, ...] = (*(settings.keys or ()), *settings.teams)
        self._usage.has_limits = any(each.tokens_per_day or each.max_concurrent for each in holders)
        try:
            await self._listen()
        except LlmgwError as error:
            self._complain(f"the gateway keeps its previous address and certificate: {error}")
        assert self._listener.listening
        try:
            await self._workers.follow(settings.workers, self._listener.listening, self._accounts)
        except OSError as error:
            self._complain(f"the gateway cannot start a worker: {error.strerror}")

    def _complain(self, complaint: str) -> None:
        if complaint != self._complaint:
            self._complaint = complaint
            log.warning("%s", complaint)


class Worker:
    """It ends when the first process tells it to, or has gone."""

    def __init__(self, poller: ConfigPoller) -> None:
        self._poller = poller
        self._retired, self._stopping = False, asyncio.Event()
        self._sockets: list[socket.socket] = []
        self._servers: list[asyncio.Server] = []
        self._service: Service | None = None
        self._has_orders = asyncio.Event()

    async def serve(self, sock: socket.socket) -> None:
        _set_on_signals(self._stopping)  # systemd and Ctrl-C signal every process
        first = await Peer.over(sock)
        handlers = {"retire": self._retire, "stop": self._stopping.set, "reading": self._reading}
        asked = asyncio.create_task(first.serve(handlers))
        asked.add_done_callback(lambda _: self._stopping.set())
        orders: Orders = await first.call("orders")
        number, listening, desired = orders
        self._sockets = [socket.socket(fileno=descriptor) for descriptor in listening.descriptors]
        self._has_orders.set()
        name = gateway_name([listening.address, number])
        service = self._service = Service(self._poller, desired, AskedAccounts(first), name)
        service.stopping = self._stopping
        service.listens_on(listening.address[0])
        context = tls_context(listening.tls)
        await service.start()
        for each in self._sockets:
            server = await asyncio.get_running_loop().create_server(
                service.http, sock=each, ssl=context, backlog=BACKLOG
            )
            self._servers.append(server)
        log.info("worker %s takes requests", number, extra={"fields": {"event": "worker_started"}})
        await service.run(self._end_if_retired)
        self._stop_accepting()
        await service.close()
        first.tell("last_reading", self._reading())
        await first.close()

    def _reading(self) -> Reading:
        return self._service.metrics.reading() if self._service else Reading()

    async def _retire(self) -> None:
        await self._has_orders.wait()
        self._retired = True
        self._stop_accepting()

    def _stop_accepting(self) -> None:
        for server in self._servers:
            server.close()
        for each in self._sockets[len(self._servers) :]:
            each.close()
        self._sockets.clear()

    async def _end_if_retired(self) -> None:
        if self._retired and self._service:
            self._service.watcher.publishes_demand = False  # its successor has the same name
            if not self._service.close_idle_connections():
                self._stopping.set()
