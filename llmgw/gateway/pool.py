"""One model's routes, and the requests that wait for one of them."""

import asyncio
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from math import inf
from time import monotonic

from llmgw.gateway.demand import Usage
from llmgw.gateway.errors import ApiError
from llmgw.gateway.routes import Route
from llmgw.gateway.soak import Soak

LOAD_BOUND = 1.25  # a conversation stays on its preferred replica only up to this multiple of the mean load
REFUSED_FOR = 5.0


class AllReplicasFailed(Exception):
    """Every replica that could take the request has failed it."""


@dataclass(eq=False, slots=True)
class Claim:
    """What one request needs of a replica."""

    team: str
    adapter: str | None
    conversation: int | None
    tried: Collection[Route]
    size: int
    outwaits_others: bool = False  # `gateway.wait` does not limit its wait for replicas that are only busy


@dataclass(eq=False)
class ModelPool:
    model: str
    usage: Usage = field(default_factory=Usage)
    routes: list[Route] = field(default_factory=list)
    # By team, the one that was served longest ago first. A team's own requests are in order of arrival.
    queues: dict[str, dict[Claim, asyncio.Future[Route]]] = field(default_factory=dict)
    queued: int = 0
    queued_bytes: int = 0
    working: Counter[str] = field(default_factory=Counter)  # the requests in flight, by team
    soak: Soak = field(default_factory=Soak)
    refusal: ApiError | None = None  # why waiting would not help, according to the latest plan
    refusal_expires: float = 0
    refused_at: float = -inf
    _round_robin: int = 0

    @property
    def awaits_verdict(self) -> bool:
        """Whether the planner should say why it has no replica. While requests keep coming, none then has to wait."""
        return not self.routes and (bool(self.queued) or monotonic() < self.refused_at + REFUSED_FOR)

    def able(self, claim: Claim) -> list[Route]:
        """The replicas that could take the request, if they had room."""
        return [r for r in self.routes if r not in claim.tried and (not claim.adapter or claim.adapter in r.adapters)]

    def take(self, claim: Claim) -> Route | None:
        """Chooses a replica that has room, and counts the request as in flight there."""
        if route := self._pick(claim):
            route.in_flight += 1
            self.working[claim.team] += 1
        return route

    def _pick(self, claim: Claim) -> Route | None:
        now, routes = monotonic(), self.able(claim)
        routes = [route for route in routes if route.avoided_until < now] or routes
        routes = [route for route in routes if route.in_flight < route.limit]
        if len(routes) < 2:
            return routes[0] if routes else None
        if claim.conversation is not None:
            # Rendezvous hashing: when a replica is added or removed, few conversations move. Unlike the hash of text,
            # that of numbers is the same in every process.
            bound = LOAD_BOUND * (sum(route.in_flight for route in routes) + 1) / len(routes)
            preferred = max(routes, key=lambda route: hash((claim.conversation, route.hash)))
            if preferred.in_flight < bound:
                return preferred
        self._round_robin = (self._round_robin + 1) % len(routes)
        return min(routes[self._round_robin :] + routes[: self._round_robin], key=lambda route: route.in_flight)

    def shunned(self, requested: str) -> list[Route]:
        """A replica from before a rename serves the new name only until a replica of that name is ready.

        An alias may also have passed to a model with other weights, whose own clients must not meet the old ones.
        """
        former = [route for route in self.routes if route.view["model"] not in (self.model, requested)]
        return former if former and any(route.view["model"] == self.model for route in self.routes) else []

    def why_unservable(self, claim: Claim) -> Exception | None:
        """Why waiting would not help."""
        if not self.routes:
            if self.refusal and monotonic() < self.refusal_expires:
                self.refused_at = monotonic()
                return ApiError(*self.refusal.args)
            return None
        if claim.adapter and not any(claim.adapter in route.adapters for route in self.routes):
            return ApiError(503, "adapter_unavailable", f"no replica of {self.model} has {claim.adapter} yet", 10)
        return AllReplicasFailed() if claim.tried and not self.able(claim) else None

    def enqueue(self, claim: Claim) -> asyncio.Future[Route]:
        future = self.queues.setdefault(claim.team, {})[claim] = asyncio.get_running_loop().create_future()
        self.queued, self.queued_bytes = self.queued + 1, self.queued_bytes + claim.size
        return future

    def dequeue(self, claim: Claim) -> asyncio.Future[Route] | None:
        """Returns its future, if its request still waits for that."""
        if not (future := self.queues.get(claim.team, {}).pop(claim, None)):
            return None
        self.queued, self.queued_bytes = self.queued - 1, self.queued_bytes - claim.size
        if not self.queues[claim.team]:
            del self.queues[claim.team]
        return None if future.done() else future

    def fail(self, claim: Claim, error: Exception) -> None:
        if future := self.dequeue(claim):
            future.set_exception(error)

    def last_of_longest_queue(self, team: str) -> Claim | None:
        """The request that gives way to one of this team when there is no room to wait."""
        longest = max(self.queues.values(), key=len, default={})
        return next(reversed(longest)) if len(longest) > len(self.queues.get(team, ())) + 1 else None

    def hand_out(self) -> None:
        """Gives the free room to waiting requests, always for the team that has the fewest in flight."""
        unplaced: set[object] = set()
        while any(route.in_flight < route.limit for route in self.routes) and self._hand_out_one(unplaced):
            pass

    def _hand_out_one(self, unplaced: set[object]) -> bool:
        for team in sorted(self.queues, key=self.working.__getitem__):
            for claim, future in self.queues[team].items():
                if future.done() or (need := (claim.adapter, *claim.tried)) in unplaced:
                    continue
                if route := self.take(claim):
                    self.queues[team] = self.queues.pop(team)
                    self.dequeue(claim)
                    future.set_result(route)
                    return True
                unplaced.add(need)
        return False

    def review(self) -> None:
        """Looks at the waiting requests again, after the routes or the refusal have changed."""
        for claim in [claim for queue in self.queues.values() for claim in queue]:
            if error := self.why_unservable(claim):
                self.fail(claim, error)
        self.hand_out()
