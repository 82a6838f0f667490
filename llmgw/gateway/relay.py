"""Proxies one request to a replica, and to another if that one fails."""

import asyncio

from aiohttp import web

from llmgw.gateway.answer import Answer
from llmgw.gateway.call import Call
from llmgw.gateway.connections import Overdue
from llmgw.gateway.counters import Counters
from llmgw.gateway.errors import ApiError
from llmgw.gateway.exchange import Exchange
from llmgw.gateway.pool import AllReplicasFailed, Claim, ModelPool
from llmgw.gateway.routing import AVOIDED_FOR, Router

MAX_TRIES = 3  # a request that crashes engines must not get to crash them all


class Relay:
    def __init__(self, router: Router, call: Call, pool: ModelPool, counters: Counters) -> None:
        self._router, self._call, self._pool, self._counters = router, call, pool, counters
        self._tries: list[Exchange] = []
        self._conversation = call.payload.conversation() if router.settings.affinity and len(pool.routes) > 1 else None

    async def run(self) -> web.StreamResponse:
        """Tries another replica after a failure, as long as the client has been sent nothing."""
        router, pool, call = self._router, self._pool, self._call
        failure: ApiError | None = None
        while self._may_try_again():
            claim, earlier = self._claim(), len(self._tries)
            if failure and failure.code == "engine_error" and not pool.able(claim):
                break
            try:
                route = await router.acquire(pool, claim, self._counters, call.record)
            except AllReplicasFailed:
                break
            self._tries.append(exchange := Exchange(route))
            try:
                with pool.soak.awaiting(route):
                    try:
                        await exchange.begin(call)
                    except Overdue:
                        exchange = await self._hedge(exchange)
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
                    router.release(pool, used.route, claim.team)
        for exchange in self._tries:
            router.outliers.note_unserved(exchange.route)
        pool.soak.note([exchange.route for exchange in self._tries if not exchange.route.withdrawn], None)
        failure = failure or ApiError(502, "replica_failed", f"no replica of {pool.model} answered")
        failure.final = sum(exchange.delivered for exchange in self._tries) > 1
        raise failure

    def _claim(self) -> Claim:
        """Shunned replicas are still better than none, once another has failed."""
        call = self._call
        ruled_out = [exchange.route for exchange in self._tries] or self._pool.shunned(call.requested)
        return Claim(call.team, call.adapter, self._conversation, ruled_out, len(call.payload.body))

    def _may_try_again(self) -> bool:
        return sum(exchange.delivered for exchange in self._tries) < MAX_TRIES and len(self._tries) < 2 * MAX_TRIES

    async def _hedge(self, slow: Exchange) -> Exchange:
        """Sends the request to a second replica too, since the first seems to hang. Returns the one that answers."""
        if not (peer := self._pool.take(self._claim()) if self._may_try_again() else None):
            await slow.keep_waiting()
            return slow
        self._tries.append(second := Exchange(peer))
        own = asyncio.create_task(slow.keep_waiting())
        other = asyncio.create_task(second.begin(self._call))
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
        route, connection = exchange.route, exchange.connection
        assert connection
        call, model = self._call, self._pool.model
        known_as = exchange.name_in_engine if call.adapter or "served_name" in route.api else None
        answer = Answer(call, f"{model}:{call.adapter}" if call.adapter else model, known_as, exchange.asks_for_usage)
        call.record.replica = route.id
        response = await answer.relay(connection, exchange.first, f"{route.id} on {route.session.name}")
        exchange.read_all = connection.complete
        route.strikes, route.ejections, route.unserved, route.failing, route.silent = 0, 0, 0, "", ""
        failed = [each.route for each in self._tries[: self._tries.index(exchange)] if not each.route.withdrawn]
        for other in failed:
            self._router.outliers.note_failure(other, peer=route)
        if answer.broke_off and not route.withdrawn:
            route.fault = "it breaks off its streams"
            self._pool.soak.note([*failed, route], None)
        else:
            self._pool.soak.note(failed, route)
        return response
