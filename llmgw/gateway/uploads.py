"""Reads requests' bodies, within bounds on their size, their time, and the memory that all of them take together."""

import asyncio
from time import monotonic

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from llmgw.gateway.errors import ApiError

MAX_UPLOADING_BYTES = 2**28  # or two bodies of the largest size, if that is more
STALLED_AFTER, LONGEST_UPLOAD = 20.0, 300.0


class Uploads:
    def __init__(self) -> None:
        # What has arrived of each body that is not whole yet. The one that has been quiet for longest comes first.
        self._partial: dict[asyncio.Timeout, list[bytes]] = {}
        self._bytes = 0

    async def read(self, request: web.BaseRequest, limit: int) -> bytes:
        if (request.content_length or 0) > limit:
            raise _too_large(limit)
        if request.headers.get("Expect", "").lower() == "100-continue":
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            request.writer.output_size = 0
        try:
            body = request.content.read_nowait() if request.content.is_eof() else await self._gather(request, limit)
        except TimeoutError:
            raise ApiError(408, "upload_timeout", "the body came too slowly, or stopped coming", 1) from None
        except (web.RequestPayloadError, HttpProcessingError, ConnectionError):
            raise ApiError(400, "invalid_request", "the body cannot be read") from None
        if len(body) > limit:
            raise _too_large(limit)
        return body

    async def _gather(self, request: web.BaseRequest, limit: int) -> bytes:
        ends_at, size, loop = monotonic() + LONGEST_UPLOAD, 0, asyncio.get_running_loop()
        async with asyncio.timeout(STALLED_AFTER) as timeout:
            self._partial[timeout] = []
            try:
                while (part := await request.content.readany()) and timeout in self._partial:
                    if (size := size + len(part)) > limit:
                        raise _too_large(limit)
                    self._partial[timeout] = parts = self._partial.pop(timeout)
                    parts.append(part)
                    self._bytes += len(part)
                    timeout.reschedule(loop.time() + min(STALLED_AFTER, ends_at - monotonic()))
                    self._make_room(max(MAX_UPLOADING_BYTES, 2 * limit))
                if timeout not in self._partial:
                    raise TimeoutError
                return b"".join(self._partial[timeout])
            finally:
                self._drop(timeout)

    def _make_room(self, most: int) -> None:
        while self._bytes > most:
            quietest = next(timeout for timeout, parts in self._partial.items() if parts)
            self._drop(quietest)
            if not quietest.expired():
                quietest.reschedule(0)

    def _drop(self, timeout: asyncio.Timeout) -> None:
        parts = self._partial.pop(timeout, [])
        self._bytes -= sum(map(len, parts))
        parts.clear()


def _too_large(limit: int) -> ApiError:
    return ApiError(413, "request_too_large", f"the body exceeds the limit of {limit // 2**20} MiB")
