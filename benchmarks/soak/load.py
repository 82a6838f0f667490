"""Steady streams through the gateways, and a record of each one that fails."""

import asyncio
import random
import threading
import time
from dataclasses import dataclass

import aiohttp

from tests.support.client import talk

CLIENTS = 16
TIMEOUT = 90


@dataclass(frozen=True)
class Failure:
    began: float
    ended: float
    gateway: str
    error: str


class Load:
    """Like a load balancer, it goes to the other gateway when one refuses the connection. It repeats nothing else."""

    def __init__(self, urls, key):
        self.served, self.slowest, self.failures = 0, 0.0, []
        self._urls, self._key, self._ending = urls, key, threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._run()))

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._ending.set()
        self._thread.join()

    async def _run(self):
        # A connection for each request, so that a request is on a gateway from the moment that it connects.
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(force_close=True),
            timeout=aiohttp.ClientTimeout(TIMEOUT),
            headers={"Authorization": f"Bearer {self._key}"},
        ) as session:
            clients = [self._client(session, number, "m", 0) for number in range(CLIENTS)]
            await asyncio.gather(*clients, self._client(session, CLIENTS, "sleepy", 30))

    async def _client(self, session, seed, model, rest):
        rng = random.Random(seed)
        while not self._ending.is_set():
            body = talk(f"{rng.random()}{' pause' * rng.choice([5, 20, 100])}", model, stream=True)
            for gateway in rng.sample(sorted(self._urls), len(self._urls)):
                if await self._ask(session, gateway, body):
                    break
            else:
                self.failures.append(Failure(time.monotonic(), time.monotonic(), "", "no gateway listens"))
            await asyncio.to_thread(self._ending.wait, rest) if rest else await asyncio.sleep(0.1)

    async def _ask(self, session, gateway, body):
        """Says whether the gateway took the connection."""
        began = time.monotonic()
        try:
            async with session.post(f"{self._urls[gateway]}/v1/chat/completions", json=body) as response:
                text = await response.text()
        except aiohttp.ClientConnectorError:
            return False
        except (aiohttp.ClientError, TimeoutError) as error:
            text = repr(error)
        if text.endswith("data: [DONE]\n\n"):
            self.served, self.slowest = self.served + 1, max(self.slowest, time.monotonic() - began)
        else:
            self.failures.append(Failure(began, time.monotonic(), gateway, text.strip().rpartition("\n")[2]))
        return True
