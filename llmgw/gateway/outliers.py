"""Ejects a replica that fails or hangs where its peers succeed, and has its node try it with a small request.

An ejected replica gets requests only when no other can take them, so the last replica of a model is never lost this
way. Only the node ends an engine, and only one that fails llmgw's own request (agent/verify.py).
"""

import asyncio
import logging
from collections.abc import Coroutine, Mapping, Sequence
from contextlib import suppress
from time import monotonic
from typing import Any

from llmgw.engines.kinds import trial_request
from llmgw.gateway.routes import Route
from llmgw.model.desired import Policy
from llmgw.model.errors import LlmgwError
from llmgw.protocol.agent import Agent
from llmgw.protocol.check_body import encoded
from llmgw.protocol.launch import addressed
from llmgw.protocol.readiness import EngineCheck

STRIKES = 3
FIRST_EJECTION, LONGEST_EJECTION = 10.0, 300.0
SUSPECT_AFTER = 1 / 12  # of policy.hung_after: how long an engine is silent before it is tried, and then ejected
PEER_TIMEOUT = 5.0

log = logging.getLogger("llmgw")


class Outliers:
    def __init__(self) -> None:
        self.hung_after = Policy.hung_after
        self._examining: dict[Route, asyncio.Task[None]] = {}

    def note_failure(self, route: Route, peer: Route) -> None:
        """The route has failed a request that the peer then served."""
        route.strikes += 1
        if route.strikes >= STRIKES and route not in self._examining:
            self._eject(route, f"it failed {route.strikes} requests in a row that other replicas served")
            self._examine(route, self._examine_failing(route, peer, _trial_of(peer)))

    def note_unserved(self, route: Route) -> None:
        """The route has failed a request that no replica then served, so the request itself may be at fault."""
        route.unserved += 1
        if route.unserved >= STRIKES and route not in self._examining and (trial := _trial_of(route)):
            self._examine(route, self._examine_last_resort(route, trial))

    def look_at(self, route: Route, routes: Sequence[Route]) -> None:
        """Call it every second or so, with all the routes of the model."""
        silence = route.connections.silence
        if not silence.since:
            silence.since = monotonic() if route.in_flight else 0
        elif monotonic() > silence.since + self.suspect_after and route not in self._examining:
            if trial := _trial_of(route):
                self._examine(route, self._examine_silent(route, routes, trial))
            elif monotonic() > silence.since + self.hung_after and len(routes) > 1:
                self._avoid_silent(route)

    @property
    def suspect_after(self) -> float:
        return max(1, SUSPECT_AFTER * self.hung_after)

    def _examine(self, route: Route, work: Coroutine[None, None, None]) -> None:
        self._examining[route] = asyncio.create_task(work)
        self._examining[route].add_done_callback(lambda _: self._examining.pop(route))

    def _eject(self, route: Route, why: str) -> None:
        seconds = min(FIRST_EJECTION * 2 ** min(route.ejections, 10), LONGEST_EJECTION)
        route.ejections += 1
        route.avoid(seconds)
        fields = {"event": "replica_ejected", "replica": route.id}
        log.warning(
            "%s on %s is ejected for %gs: %s", route.id, route.session.name, seconds, why, extra={"fields": fields}
        )

    def _avoid_silent(self, route: Route) -> None:
        """With no small request, a hang cannot be told from a long request. So the replica is only ejected."""
        if route.in_flight and route.avoided_until < monotonic():
            self._eject(route, f"it has sent nothing for {monotonic() - route.connections.silence.since:.0f}s")

    async def _examine_failing(self, route: Route, peer: Route, trial: EngineCheck | None) -> None:
        if trial and await _passes(peer, trial):
            await _verify(route, trial, peer_passed=True)
        await asyncio.sleep(route.avoided_until - monotonic())

    async def _examine_last_resort(self, route: Route, trial: EngineCheck) -> None:
        """With no peer to compare it with, the replica is only reported. It goes on getting requests."""
        status, path = await _status_of(route, trial), trial["path"]
        if route.unserved >= STRIKES and status and status >= 500:
            route.failing = (
                f"it failed {route.unserved} requests in a row, and then llmgw's own: {path} answers {status}"
            )
        route.unserved = 0

    async def _examine_silent(self, route: Route, routes: Sequence[Route], trial: EngineCheck) -> None:
        """Silence may only mean a long request. Ejecting costs that nothing, and neither does asking a peer as well."""
        silence, verdict = route.connections.silence, asyncio.create_task(_verify(route, trial, peer_passed=False))
        began, ejected_until = silence.since, 0.0
        while not (await asyncio.wait([verdict], timeout=self.suspect_after))[0]:
            peers = [peer for peer in routes if peer is not route and peer not in self._examining]
            if silence.since != began:
                continue
            peer_answers = bool(peers) and await _passes(min(peers, key=_load), trial)
            if peer_answers and route.avoided_until < monotonic() + 2 * self.suspect_after:
                self._eject(route, f"it has sent nothing for {monotonic() - began:.0f}s, and another replica answers")
                ejected_until = route.avoided_until
            # The verdict may be late only because the node's agent is stalled.
            if monotonic() > began + self.hung_after and not await _passes(route, trial):
                if peer_answers:
                    route.connections.give_up_waiting()
                else:
                    route.silent = f"it has sent nothing for over {self.hung_after:g}s, not even to llmgw's own request"
        silence.since, route.silent = 0, ""
        if verdict.result() and route.avoided_until == ejected_until:
            route.avoided_until = 0


def _load(route: Route) -> int:
    return route.in_flight


def _trial_of(route: Route) -> EngineCheck | None:
    proof = route.view["proof"]
    return trial_request(route.path, proof["kind"] if proof else None)


def _addressing(route: Route) -> Mapping[str, Any]:
    return addressed(route.api, route.view["model"], None, route.adapters)


async def _passes(route: Route, trial: EngineCheck) -> bool:
    """Whether the replica serves it promptly."""
    return await _status_of(route, trial) == 200


async def _status_of(route: Route, trial: EngineCheck) -> int | None:
    body, content_type = encoded(trial, _addressing(route))
    head = route.head(trial["path"], content_type.encode(), len(body))
    answer = await route.connections.ask(head, body, PEER_TIMEOUT, whole=False)
    return answer[0] if answer else None


async def _verify(route: Route, trial: EngineCheck, peer_passed: bool) -> bool:
    loop, replied = asyncio.get_running_loop(), asyncio.Event()
    with suppress(LlmgwError):
        link, addressing = route.session.require_link(), _addressing(route)
        call = await asyncio.to_thread(
            link.submit, Agent.verify, id=route.id, request=trial, addressing=addressing, peer_passed=peer_passed
        )
        call.on_reply = lambda: loop.call_soon_threadsafe(replied.set)
        if not call.wait(0):
            await replied.wait()
        return next(call.chunks())
    return False
