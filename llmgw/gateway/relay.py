"""Proxies one request to a replica, and the response back. Only the top level of a request's JSON is parsed."""

import asyncio
import json
import re
from collections.abc import Sequence
from math import inf
from time import monotonic

import msgspec
from aiohttp import web

from llmgw.gateway.counters import Counters
from llmgw.gateway.errors import ApiError
from llmgw.gateway.exchange import Exchange
from llmgw.gateway.routes import Route
from llmgw.gateway.routing import AVOIDED_FOR, AllReplicasFailed, ModelPool, Router
from llmgw.gateway.upstream import Connection, Overdue

Fields = dict[str, msgspec.Raw]
MAX_TRIES = 3  # a request that crashes engines must not get to crash them all
MAX_RESPONSE_BYTES = 2**28
_TAIL_BYTES = 2**11
_STREAM_END = re.compile(rb"^data: ?\[DONE\]|^event: ?response\.(?:completed|incomplete|failed)", re.MULTILINE)
_STREAM_ERROR = re.compile(rb'^data: ?\{ ?"error".*"code": ?5\d\d|^event: ?response\.failed', re.MULTILINE)
_STREAMING = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


def conversation_hash(fields: Fields) -> int | None:
    """A hash that is the same for every turn: of the messages before the first answer, or of the prompt's start."""
    if (messages := fields.get("messages") or fields.get("input")) is not None:
        text = bytes(memoryview(messages)[: 2**14])
        answer = text.find(b'"assistant"')
        return hash(text[: text.rfind(b"}", 0, answer if answer >= 0 else None)])
    return hash(bytes(memoryview(fields["prompt"])[:256])) if "prompt" in fields else None


class Relay:
    def __init__(
        self, router: Router, request: web.BaseRequest, pool: ModelPool, adapter: str | None, counters: Counters
    ) -> None:
        self._router, self._request, self._pool, self._adapter, self._counters = (
            router,
            request,
            pool,
            adapter,
            counters,
        )
        self._began, self._name_in_engine = monotonic(), pool.model
        self._tries: list[Exchange] = []
        self._shunned: Sequence[Route] = ()
        self._broke_off = False

    async def run(
        self, fields: Fields, size: int, by_conversation: bool, shunned: Sequence[Route]
    ) -> web.StreamResponse:
        """Tries another replica after a failure, as long as the client has been sent nothing."""
        router, pool, self._shunned = self._router, self._pool, shunned
        conversation_id = conversation_hash(fields) if by_conversation and len(pool.routes) > 1 else None
        failure = ApiError(502, "replica_failed", f"no replica of {pool.model} answered")
        while self._may_try_again():
            tried, earlier = self._ruled_out(), len(self._tries)
            if failure.code == "engine_error" and not pool.pick(self._adapter, None, tried, inf):
                break
            try:
                route = await router.acquire(pool, self._adapter, conversation_id, tried, size, self._counters)
            except AllReplicasFailed:
                break
            self._tries.append(exchange := Exchange(route))
            try:
                with pool.soak.awaiting(route):
                    try:
                        await exchange.begin(self._request.path, fields, self._adapter)
                    except Overdue:
                        exchange = await self._hedge(exchange, fields)
                return await self._respond(exchange)
            except OSError as error:
                last = f"{route.id} on {route.session.name}: {error.strerror or error or 'it does not answer'}"
                failure = ApiError(
                    502, "replica_failed", f"no replica of {pool.model} answered; the last was {last}", 1
                )
                route.avoid(AVOIDED_FOR)
            except ApiError as error:
                if error.code != "engine_error" or error.status < 500:
                    raise
                failure, route.fault = error, f"it answers {error.status}"
            finally:
                for used in self._tries[earlier:]:
                    used.close()
                    router.release(pool, used.route)
        for exchange in self._tries:
            router.outliers.note_unserved(exchange.route)
        pool.soak.note([exchange.route for exchange in self._tries if not exchange.route.withdrawn], None)
        failure.final = sum(exchange.delivered for exchange in self._tries) > 1
        raise failure

    def _ruled_out(self) -> list[Route]:
        """Shunned replicas are still better than none, once another has failed."""
        return [exchange.route for exchange in self._tries] or list(self._shunned)

    def _may_try_again(self) -> bool:
        return sum(exchange.delivered for exchange in self._tries) < MAX_TRIES and len(self._tries) < 2 * MAX_TRIES

    async def _hedge(self, slow: Exchange, fields: Fields) -> Exchange:
        """Sends the request to a second replica too, since the first seems to hang. Returns the one that answers."""
        peer = self._pool.pick(self._adapter, None, self._ruled_out(), self._router.settings.max_per_replica)
        if not peer or not self._may_try_again():
            await slow.keep_waiting()
            return slow
        peer.in_flight += 1
        self._tries.append(second := Exchange(peer))
        own = asyncio.create_task(slow.keep_waiting())
        other = asyncio.create_task(second.begin(self._request.path, fields, self._adapter))
        try:
            await asyncio.wait([own, other], return_when=asyncio.FIRST_COMPLETED)
            if own.done() and own.exception():
                await asyncio.wait([other])
            if other.done() and not other.exception() and second.connection and second.connection.status == 200:
                slow.close()
                return second
            second.close()
            await own
            return slow
        finally:
            for task in own, other:
                task.cancel()
                task.add_done_callback(lambda task: task.cancelled() or task.exception())

    async def _respond(self, exchange: Exchange) -> web.StreamResponse:
        """Raises OSError only while the client has been sent nothing."""
        route, connection, self._name_in_engine = exchange.route, exchange.connection, exchange.name_in_engine
        assert connection
        if connection.status == 200 and connection.content_type.startswith(b"text/event-stream"):
            response = await self._stream(route, connection, exchange.first)
        else:
            response = await self._read_whole(connection, exchange.first)
        exchange.read_all = connection.complete
        route.strikes, route.ejections, route.unserved, route.failing = 0, 0, 0, ""
        failed = [each.route for each in self._tries[: self._tries.index(exchange)] if not each.route.withdrawn]
        for other in failed:
            self._router.outliers.note_failure(other, peer=route)
        if self._broke_off:
            route.fault = "it breaks off its streams"
            self._pool.soak.note([*failed, route], None)
        else:
            self._pool.soak.note(failed, route)
        return response

    async def _read_whole(self, connection: Connection, first: bytes) -> web.Response:
        parts, size = [first], len(first)
        while data := await connection.read():
            parts.append(data)
            if (size := size + len(data)) > MAX_RESPONSE_BYTES:
                raise ApiError(
                    502, "answer_too_large", f"the answer exceeds the limit of {MAX_RESPONSE_BYTES // 2**20} MiB"
                )
        body, status = b"".join(parts), connection.status
        if status in (401, 502, 503):
            raise ConnectionError(f"it answers {status}")
        if status != 200:
            raise _engine_error(status, body)
        self._count_tokens(body[-_TAIL_BYTES:])
        return web.Response(body=self._with_client_model_name(body), content_type="application/json")

    async def _stream(self, route: Route, connection: Connection, pending: bytes) -> web.StreamResponse:
        """Only whole events are passed on, so that an error event can follow wherever the stream breaks."""
        response, events, ended, last = web.StreamResponse(headers=_STREAMING), 0, False, (b"", b"")
        try:
            while True:
                end = len(pending) if pending.endswith(b"\n\n") else _events_end(pending)
                if end:
                    ready, pending = pending[:end], pending[end:]
                    if not events:
                        self._counters.first_token(monotonic() - self._began)
                    events += ready.count(b"\n\n") or 1
                    last = last[1], ready
                    if not await self._write(response, ready):
                        connection.close()
                        return response
                if not (data := await connection.read()) or len(pending) > MAX_RESPONSE_BYTES:
                    break
                pending += data
        except OSError:
            if not events:
                raise
        finally:
            tail = b"".join(last) + pending
            ended = bool(_STREAM_END.search(tail))
            if not self._count_tokens(tail):
                self._counters.completion_tokens += max(0, events - ended)
        if not events and not ended:
            raise ConnectionError("its stream ended before the first event")
        broken = ApiError(502, "stream_broken", f"{route.id} on {route.session.name} broke off its answer")
        if not ended:
            self._counters.errors[broken.code] += 1
        # An engine reports a failure in mid-stream as an event, and may then end the stream in good order.
        self._broke_off = not route.withdrawn and (not ended or bool(_STREAM_ERROR.search(tail)))
        if closing := (pending and pending + b"\n\n") if ended else broken.event():
            await self._write(response, closing)
        return response

    async def _write(self, response: web.StreamResponse, data: bytes) -> bool:
        """Says whether the client is still there."""
        try:
            if not response.prepared:
                await response.prepare(self._request)
            await response.write(self._with_client_model_name(data))
        except OSError:
            return False
        return True

    def _with_client_model_name(self, data: bytes) -> bytes:
        """Puts `MODEL:ADAPTER` in the model field. Generated text cannot match, since its quotes are escaped."""
        if not self._adapter:
            return data
        names = self._name_in_engine, f"{self._pool.model}:{self._adapter}"
        theirs, ours = (f'"model":"{name}"'.encode() for name in names)
        return data.replace(theirs, ours)

    def _count_tokens(self, tail: bytes) -> bool:
        """Reads the usage at a response's end. llama.cpp's streams have only timings, unless usage was requested."""
        at = tail.rfind(b'"prompt_tokens"')
        names = _USAGE if at >= 0 else _RESPONSES if b'"input_tokens"' in tail else _TIMINGS
        prompt, completion, cached = (_number(tail, name) for name in names)
        counters = self._counters
        counters.prompt_tokens += prompt + (cached if names is _TIMINGS else 0)
        counters.completion_tokens += completion
        counters.cached_tokens += cached
        return bool(prompt or completion)


_USAGE = b'"prompt_tokens":', b'"completion_tokens":', b'"cached_tokens":'
_RESPONSES = b'"input_tokens":', b'"output_tokens":', b'"cached_tokens":'
_TIMINGS = b'"prompt_n":', b'"predicted_n":', b'"cache_n":'
_DIGITS = re.compile(rb" ?(\d{1,12})")


def _number(text: bytes, name: bytes) -> int:
    at = text.rfind(name)
    found = _DIGITS.match(text, at + len(name)) if at >= 0 else None
    return int(found[1]) if found else 0


def _events_end(data: bytes) -> int:
    return max((at + len(gap) for gap in (b"\n\n", b"\r\n\r\n") if (at := data.rfind(gap)) >= 0), default=0)


def _engine_error(status: int, body: bytes) -> ApiError:
    """Passes on the engine's message. A missing route means that the engine was not started for such requests."""
    message = body[:2000].decode(errors="replace")
    try:
        detail = json.loads(body)
        detail = detail.get("error", detail)
        message = (
            str(detail.get("message") or detail.get("detail") or message) if isinstance(detail, dict) else str(detail)
        )
    except (ValueError, AttributeError, RecursionError):
        pass
    if status in (404, 405, 501):
        return ApiError(400, "not_supported", f"the model's engine does not serve this request: {message}")
    return ApiError(status if status >= 400 else 502, "engine_error", message)
