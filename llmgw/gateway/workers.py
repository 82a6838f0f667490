"""The further processes of a gateway with `workers` above 1.

They accept connections on the first process's listening sockets. Each follows the config and the nodes by itself, as
another gateway would, but the limits, the usage and the metrics are the first process's (`accounts`).
"""

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic
from typing import NamedTuple

from llmgw.gateway.accounts import Accounts
from llmgw.gateway.ledger import Used
from llmgw.gateway.metrics import Reading
from llmgw.gateway.peer import Peer
from llmgw.model.desired import Desired
from llmgw.model.gateway import ApiKey, Team

ANSWER_TIMEOUT, RESTART_AFTER = 5.0, 2.0
Spawn = Callable[[int, Sequence[int]], Awaitable[asyncio.subprocess.Process]]  # given its socket, and what it inherits

log = logging.getLogger("llmgw")


class Listening(NamedTuple):
    """How the first process listens."""

    address: tuple[str, int]  # as the config has it
    descriptors: tuple[int, ...]
    tls: tuple[str, ...]  # the files of the certificate and its key, if any


class Orders(NamedTuple):
    number: int
    listening: Listening
    desired: Desired  # to begin with, since the source may be invalid or down by now


@dataclass(eq=False)
class _Worker:
    process: asyncio.subprocess.Process
    peer: Peer
    reading: Reading = field(default_factory=Reading)  # the latest
    tickets: set[str] = field(default_factory=set)


class Workers:
    def __init__(self, spawn: Spawn, config: Callable[[], Desired]) -> None:
        self._spawn, self._config = spawn, config
        self._accepting: dict[int, _Worker] = {}  # by number, from 1
        self._running: dict[_Worker, asyncio.Task[None]] = {}  # also those that only finish their open requests
        self._listening: Listening | None = None
        self._ended, self._restart_at = Reading(), 0.0

    async def follow(self, workers: int, listening: Listening, accounts: Accounts) -> None:
        """Call it every second or so. Starts and retires workers, and replaces those that have died."""
        await self.retire(keep=workers - 1 if listening is self._listening else 0)
        self._listening = listening
        for number in range(1, workers):
            if number not in self._accepting and monotonic() >= self._restart_at:
                ours, theirs = socket.socketpair()
                with theirs:
                    process = await self._spawn(theirs.fileno(), listening.descriptors)
                worker = self._accepting[number] = _Worker(process, await Peer.over(ours))
                self._running[worker] = asyncio.create_task(self._serve(worker, number, listening, accounts))

    async def retire(self, keep: int = 0) -> None:
        """Returns once they have closed their listening sockets. Their open requests go on for as long as they take."""
        for worker in [self._accepting.pop(number) for number in list(self._accepting) if number > keep]:
            try:
                await asyncio.wait_for(worker.peer.call("retire"), 6 * ANSWER_TIMEOUT)
            except OSError:
                with suppress(ProcessLookupError):
                    worker.process.kill()

    async def stop(self, within: float) -> None:
        self._accepting.clear()
        for worker in self._running:
            worker.peer.tell("stop")
        if self._running:
            await asyncio.wait(self._running.values(), timeout=within + ANSWER_TIMEOUT)

    async def reading(self) -> Reading:
        """Of a worker that does not answer, the latest reading counts."""

        async def refresh(worker: _Worker) -> None:
            with suppress(OSError):
                worker.reading = await asyncio.wait_for(worker.peer.call("reading"), ANSWER_TIMEOUT / 2)

        await asyncio.gather(*map(refresh, self._running))
        return sum((worker.reading for worker in self._running), self._ended)

    async def _serve(self, worker: _Worker, number: int, listening: Listening, accounts: Accounts) -> None:
        def admit(ticket: str, key: ApiKey, team: Team | None) -> Awaitable[None]:
            worker.tickets.add(ticket)
            return accounts.admit(ticket, key, team)

        def finish(ticket: str, used: Used | None) -> None:
            worker.tickets.discard(ticket)
            accounts.finish(ticket, used)

        def last_reading(reading: Reading) -> None:
            worker.reading = reading

        await worker.peer.serve(
            {
                "orders": lambda: Orders(number, listening, self._config()),
                "admit": admit,
                "finish": finish,
                "usage": accounts.usage,
                "reading": accounts.reading,
                "last_reading": last_reading,
            }
        )
        for ticket in worker.tickets:
            accounts.finish(ticket, None)
        code = await worker.process.wait()
        del self._running[worker]
        self._ended += worker.reading.ended()
        if self._accepting.get(number) is worker:
            del self._accepting[number]
            self._restart_at, fields = monotonic() + RESTART_AFTER, {"event": "worker_ended"}
            log.warning("worker %s ended with code %s, and is started again", number, code, extra={"fields": fields})
