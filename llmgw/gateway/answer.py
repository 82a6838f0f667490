"""Passes the answer of a replica or an upstream on to the client, and counts its tokens."""

import re
from collections.abc import Callable
from functools import lru_cache
from time import monotonic
from typing import Protocol

from aiohttp import web

from llmgw.engines.api import UNCOUNTED_ROUTES
from llmgw.gateway.call import SERVED_BY, Call
from llmgw.gateway.errors import ApiError, engine_error
from llmgw.gateway.payload import BYTES_PER_TOKEN

MAX_RESPONSE_BYTES = 2**28
_STREAM_END = re.compile(
    rb"^data: ?\[DONE\]|^event: ?(?:message_stop|response\.(?:completed|incomplete|failed))", re.MULTILINE
)
_FINISHED = re.compile(rb'"finish_reason": ?"|"stop": ?true|"type": ?"response\.(?:completed|incomplete|failed)"')
_STREAM_ERROR = re.compile(rb'^data: ?\{ ?"error".*"code": ?5\d\d|^event: ?response\.failed', re.MULTILINE)
_EVENT = re.compile(rb".*?\r?\n\r?\n", re.DOTALL)
_STREAMING = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_NOT_JSON = (b"audio/", b"image/", b"video/", b"application/octet-stream", b"text/vtt")

Shortcut = Callable[[bytes], bool]


class Source(Protocol):
    """An HTTP response whose head has come."""

    status: int
    content_type: bytes
    complete: bool

    async def read(self, shortcut: Shortcut | None = None) -> bytes:
        """Empty at the end of the body. Raises OSError.

        While it waits, it may offer what arrives to `shortcut`. What that accepts is not returned.
        """

    def close(self) -> None: ...


class Answer:
    def __init__(self, call: Call, served_by: str, known_as: str | None, hides_usage: bool) -> None:
        """`served_by` is the name of a catalog entry, with the adapter if there is one.

        If the sender has another name for the model, `known_as` is how that name begins.
        """
        self._call, self._served_by, self._hides_usage = call, served_by, hides_usage
        self._their_name = None if known_as is None else _model_field(known_as)
        self._tokens, self._transport = call.record.tokens, call.request.transport
        self._events, self._previous, self._last = 0, b"", b""
        self.broke_off = False  # a stream that had begun did not end well

    async def relay(self, source: Source, first: bytes, sender: str) -> web.StreamResponse:
        """Raises OSError only while the client has been sent nothing."""
        if source.status == 200 and source.content_type.startswith(b"text/event-stream"):
            return await self._stream(source, first, sender)
        body = await read_whole(source, first)
        if source.status in (401, 502, 503):
            raise ConnectionError(f"it answers {source.status}")
        if source.status != 200:
            raise engine_error(source.status, body)
        self._call.record.served_by, kind = self._served_by, source.content_type
        # Some servers label their JSON as plain text. A transcript really is that.
        if kind.startswith(_NOT_JSON) or (kind.startswith(b"text/plain") and not body.startswith((b"{", b"[{"))):
            content_type = kind.decode("ascii", "replace")
        else:
            self._tokens.read_answer(body)
            if not self._tokens.counted and (generates := UNCOUNTED_ROUTES.get(self._call.request.path)) is not None:
                self._tokens.estimate(self._call.payload.estimated_tokens(), generates * len(body) // BYTES_PER_TOKEN)
            body, content_type = self._renamed(body), "application/json"
        return web.Response(body=body, headers={"Content-Type": content_type, SERVED_BY: self._served_by})

    async def _stream(self, source: Source, pending: bytes, sender: str) -> web.StreamResponse:
        """Only whole events are passed on, so that an error event can follow wherever the stream breaks."""
        record, request = self._call.record, self._call.request
        response = web.StreamResponse(headers={**_STREAMING, **record.headers, SERVED_BY: self._served_by})
        is_chunked, ended = request.version >= (1, 1), False
        try:
            while True:
                if end := len(pending) if pending.endswith(b"\n\n") else _events_end(pending):
                    ready, pending = pending[:end], pending[end:]
                    if not await self._write(response, self._take(ready)):
                        source.close()
                        return response
                shortcut = self._write_now if record.stream is not None and is_chunked and not pending else None
                if not (data := await source.read(shortcut)) or len(pending) > MAX_RESPONSE_BYTES:
                    break
                pending += data
        except OSError:
            if not self._events:
                raise
        finally:
            tail = self._previous + self._last + pending
            # Some servers send no event to end a stream. They close it in good order, after the reason for finishing.
            ended = bool(_STREAM_END.search(tail) or (source.complete and not pending and _FINISHED.search(tail)))
            if self._events and not self._tokens.counted:
                self._tokens.estimate(self._call.payload.estimated_tokens(), self._events - ended)
        if not self._events and not ended:
            raise ConnectionError("its stream ended before the first event")
        # An engine reports a failure in mid-stream as an event, and may then end the stream in good order.
        self.broke_off = not ended or bool(_STREAM_ERROR.search(tail))
        if not ended:
            broken = ApiError(502, "stream_broken", f"{sender} broke off its answer")
            record.code = broken.code
            await self._write(response, broken.event(request.path))
        elif pending:
            await self._write(response, self._renamed(pending + b"\n\n"))
        return response

    def _take(self, events: bytes) -> bytes:
        """Counts whole events, and returns them as the client is to get them."""
        self._events += events.count(b"\n\n") or 1
        self._previous, self._last = self._last, events
        # Generated text cannot match, since its quotes are escaped.
        if b'_tokens"' in events or b'"timings"' in events:
            events = b"".join(
                event for event in _EVENT.findall(events) if not (self._tokens.read_event(event) and self._hides_usage)
            )
        return self._renamed(events) if self._their_name else events

    def _write_now(self, data: bytes) -> bool:
        """The way of nearly every token: straight to the socket, without waking this request's task."""
        transport = self._transport
        if (
            not (transport and data.endswith(b"\n\n"))
            or transport.is_closing()
            or transport.get_write_buffer_size() > 2**15
        ):
            return False
        if data := self._take(data):
            transport.write(b"%x\r\n%b\r\n" % (len(data), data))
        return True

    async def _write(self, response: web.StreamResponse, data: bytes) -> bool:
        """Says whether the client is still there."""
        record = self._call.record
        try:
            if data and record.stream is None:
                record.served_by, record.status = self._served_by, 200
                record.first_token_after = monotonic() - record.began
                await response.prepare(self._call.request)
                record.stream = response
            if data:
                await response.write(data)
        except OSError:
            return False
        return True

    def _renamed(self, data: bytes) -> bytes:
        return self._their_name.sub(f'"model":"{self._served_by}"'.encode(), data) if self._their_name else data


@lru_cache(maxsize=1024)
def _model_field(name: str) -> re.Pattern[bytes]:
    """Generated text cannot match, since its quotes are escaped. Servers differ in what else they escape."""
    plain = re.split(r"[^A-Za-z0-9._:/-]", name)[0]
    return re.compile(rb'"model": ?"%b(?:[^"\\]|\\.)*"' % re.escape(plain).encode())


async def read_whole(source: Source, first: bytes) -> bytes:
    parts, size = [first], len(first)
    while data := await source.read():
        parts.append(data)
        if (size := size + len(data)) > MAX_RESPONSE_BYTES:
            limit = MAX_RESPONSE_BYTES // 2**20
            raise ApiError(502, "answer_too_large", f"the answer exceeds the limit of {limit} MiB")
    return b"".join(parts)


def _events_end(data: bytes) -> int:
    return max((at + len(gap) for gap in (b"\n\n", b"\r\n\r\n") if (at := data.rfind(gap)) >= 0), default=0)
