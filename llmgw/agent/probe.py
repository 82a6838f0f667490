"""Talking to an engine on its loopback port."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException, HTTPResponse
from pathlib import Path

from llmgw.protocol.launch import JobQueue, StoredReplica

_ESTABLISHED = "01"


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


def connections(port: int) -> set[str]:
    """The addresses of the clients that are connected to the port."""
    found: set[str] = set()
    for table in ("tcp", "tcp6"):
        with suppress(FileNotFoundError):
            rows = (line.split() for line in Path("/proc/net", table).read_text().splitlines()[1:])
            found.update(row[2] for row in rows if row[1].endswith(f":{port:04X}") and row[3] == _ESTABLISHED)
    return found


def open_requests(port: int, queue: JobQueue | None) -> int:
    """Connections to the engine, plus the jobs in its queue if it has one.

    An idle kept-alive connection counts too, until the engine closes it: llama.cpp and vLLM do after 5 s.
    """
    count = len(connections(port))
    if queue:
        with suppress(OSError, HTTPException, ValueError, KeyError), request(port, queue["path"], 2) as response:
            state = json.load(response)
            count += sum(len(state[key]) for key in queue["lists"])
    return count
