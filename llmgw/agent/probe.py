"""Talking to an engine on its loopback port."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException, HTTPResponse
from pathlib import Path

from llmgw.protocol.launch import JobQueue, StoredReplica

_ESTABLISHED, _LISTENING = "01", "0A"
_MAPPED = "0000000000000000FFFF0000"  # before an IPv4 address, on an IPv6 socket
_LOOPBACK = ("0100007F", f"{_MAPPED}0100007F", "00000000000000000000000001000000")


def auth_header(launch: StoredReplica) -> dict[str, str]:
    return {"Authorization": f"Bearer {launch['key']}"} if launch.get("key") else {}


@contextmanager
def request(
    port: int,
    path: str,
    timeout: float,
    method: str = "GET",
    body: bytes | None = None,
    headers: Mapping[str, str] | None = None,
) -> Iterator[HTTPResponse]:
    with closing(HTTPConnection("127.0.0.1", port, timeout=timeout)) as connection:
        connection.request(method, path, body, headers or {})
        yield connection.getresponse()


def health_problem(port: int, path: str, timeout: float) -> str | None:
    """What is wrong with the engine's health, or None."""
    try:
        with request(port, path, timeout) as response:
            response.read()
            return None if response.status == 200 else f"{path} answers {response.status}"
    except (OSError, HTTPException) as error:
        return f"{path} does not answer ({getattr(error, 'strerror', None) or error})"


def _sockets(state: str) -> Iterator[tuple[str, str]]:
    """The local and the remote end of each, as the kernel writes them."""
    for table in ("tcp", "tcp6"):
        with suppress(FileNotFoundError):
            rows = (line.split() for line in Path("/proc/net", table).read_text().splitlines()[1:])
            yield from ((row[1], row[2]) for row in rows if row[3] == state)


def connections(port: int) -> set[str]:
    """The addresses of the clients that are connected to the port. Of a published port, only their end may show."""
    suffix, found = f":{port:04X}", set()
    for local, remote in _sockets(_ESTABLISHED):
        if local.endswith(suffix):
            found.add(remote)
        elif remote == _LOOPBACK[0] + suffix:
            found.add(local)
    return {address.removeprefix(_MAPPED) for address in found}


def is_open_to_the_network(port: int) -> bool:
    addresses = (local.partition(":") for local, _ in _sockets(_LISTENING))
    return any(int(at, 16) == port and host not in _LOOPBACK for host, _, at in addresses)


def open_requests(port: int, queue: JobQueue | None) -> int:
    """Connections to the engine, plus the jobs in its queue if it has one.

    An idle kept-alive connection counts too, until the engine closes it: llama.cpp and vLLM do after 5 s.
    """
    return len(connections(port)) + queued_jobs(port, queue)


def queued_jobs(port: int, queue: JobQueue | None) -> int:
    if queue:
        with suppress(OSError, HTTPException, ValueError, KeyError), request(port, queue["path"], 2) as response:
            state = json.load(response)
            return sum(len(state[key]) for key in queue["lists"])
    return 0
