"""Calls between a gateway's processes, over a socket that only the two of them have."""

import asyncio
import pickle
import socket
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from itertools import count
from typing import Any, Self

Handlers = Mapping[str, Callable[..., Any]]


class Peer:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer, self._ids = reader, writer, count(1)
        self._calls: dict[int, asyncio.Future[Any]] = {}
        self._answering: set[asyncio.Task[None]] = set()

    @classmethod
    async def over(cls, sock: socket.socket) -> Self:
        return cls(*await asyncio.open_unix_connection(sock=sock))

    def tell(self, name: str, *args: object) -> None:
        self._send(0, name, args)

    async def call(self, name: str, *args: object) -> Any:
        """Raises what the other's handler raised, or ConnectionError if the other has gone."""
        if self._writer.is_closing():
            raise ConnectionError("the other process has gone")
        id = next(self._ids)
        self._calls[id] = future = asyncio.get_running_loop().create_future()
        self._send(id, name, args)
        try:
            return await future
        finally:
            del self._calls[id]

    async def serve(self, handlers: Handlers) -> None:
        """Returns when the other has gone. Handlers begin in the order of their calls."""
        with suppress(asyncio.IncompleteReadError, OSError):
            while True:
                size = int.from_bytes(await self._reader.readexactly(4))
                id, name, value = pickle.loads(await self._reader.readexactly(size))
                if name:
                    self._answering.add(task := asyncio.create_task(self._answer(id, handlers[name], value)))
                    task.add_done_callback(self._answering.discard)
                else:
                    self._resolve(id, value)
        self._writer.close()
        for id in self._calls:
            self._resolve(id, ConnectionError("the other process has gone"))
        await asyncio.sleep(0)  # so that every handler has begun

    async def _answer(self, id: int, handler: Callable[..., Any], args: tuple[object, ...]) -> None:
        try:
            result = handler(*args)
            result = await result if isinstance(result, Awaitable) else result
        except Exception as error:
            result = error
        if id:
            self._send(id, "", result)

    def _resolve(self, id: int, value: object) -> None:
        if (future := self._calls.get(id)) and not future.done():
            future.set_exception(value) if isinstance(value, Exception) else future.set_result(value)

    def _send(self, id: int, name: str, value: object) -> None:
        if not self._writer.is_closing():
            data = pickle.dumps((id, name, value))
            self._writer.write(len(data).to_bytes(4) + data)

    async def close(self) -> None:
        """Sends what is still buffered."""
        self._writer.close()
        with suppress(OSError):
            await self._writer.wait_closed()
