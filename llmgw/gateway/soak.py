"""Withdraws a replica in its soak that fails clearly more requests than the model's other replicas.

Each gateway judges by the requests that it has seen itself, and asks the replica's node. That needs no controller.
"""

import logging
from asyncio import CancelledError
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from math import exp, inf, lgamma
from threading import Thread
from time import monotonic

from llmgw.gateway.routes import Route
from llmgw.model.desired import Policy
from llmgw.model.errors import LlmgwError
from llmgw.protocol.agent import Agent

LEAST_FAILURES, LEAST_RATE, LEAST_RATIO = 3, 0.01, 2
BY_CHANCE = 0.001
PRESUMED_SERVED = 20  # by the old version, so that there is something to compare with if it had no traffic here
SLOWER = 4  # times the others' longest wait for an answer to begin, after which a request counts as unanswered
REMEMBERED = 10_000  # requests, after which the older half of the others' are forgotten
_UNANSWERED = "it leaves requests unanswered"

log = logging.getLogger("llmgw")


@dataclass
class Tally:
    requests: int = 0
    failed: int = 0

    def with_failures(self, more: int) -> "Tally":
        return Tally(self.requests + more, self.failed + more)


def clearly_worse(new: Tally, old: Tally) -> bool:
    """By size, and by Fisher's exact test: how likely so many of all the failures are to fall to `new` by chance."""
    old_requests, failed = old.requests + PRESUMED_SERVED, new.failed + old.failed
    if new.failed < max(LEAST_FAILURES, new.requests * max(LEAST_RATE, LEAST_RATIO * old.failed / old_requests)):
        return False
    ways = _log_choose(new.requests + old_requests, failed)
    shares = range(new.failed, min(failed, new.requests) + 1)
    chances = (exp(_log_choose(new.requests, own) + _log_choose(old_requests, failed - own) - ways) for own in shares)
    return sum(chances) < BY_CHANCE


def _log_choose(items: int, chosen: int) -> float:
    return lgamma(items + 1) - lgamma(chosen + 1) - lgamma(items - chosen + 1)


class Soak:
    """The outcomes of one model's requests."""

    def __init__(self) -> None:
        self._others = Tally()
        self._soaking: dict[Route, Tally] = {}
        self._asked: dict[Route, Thread] = {}
        self._waiting: dict[object, tuple[Route, float]] = {}  # the requests whose answer has not begun, and since when
        self._least_patience, self._longest_wait = inf, 0.0

    @contextmanager
    def awaiting(self, route: Route) -> Iterator[None]:
        """Around the wait for an answer to begin. A replica that hangs gives no error: its clients wait, or leave."""
        request, began = object(), monotonic()
        self._waiting[request] = route, began
        try:
            yield
        except CancelledError:
            if self._is_overdue(began):
                route.fault = _UNANSWERED
                self.note([route], None)
            raise
        else:
            if not route.soaks:
                self._longest_wait = max(self._longest_wait, monotonic() - began)
        finally:
            del self._waiting[request]

    def _is_overdue(self, began: float) -> bool:
        return monotonic() - began > max(self._least_patience, SLOWER * self._longest_wait)

    def note(self, failed: Sequence[Route], served: Route | None) -> None:
        """One request: the replicas that failed it, and the one that served it. A refusal of its form is neither."""
        if not served and len({route.soaks for route in failed}) > 1:
            return  # both versions fail it, so the request is at fault
        for route in *failed, served:
            if route:
                tally = self._soaking.setdefault(route, Tally()) if route.soaks else self._others
                tally.requests += 1
                tally.failed += route is not served
        if self._others.requests > REMEMBERED:
            self._others = Tally(self._others.requests // 2, self._others.failed // 2)
            self._longest_wait /= 2

    def judge(self, policy: Policy, least_patience: float) -> None:
        """Call it every second or so. It asks again until the route is gone, since a node may not get the request."""
        self._least_patience = least_patience
        overdue = Counter(route for route, began in self._waiting.values() if self._is_overdue(began))
        tallies = {route: Tally() for route in overdue} | self._soaking
        self._soaking = {route: tally for route, tally in tallies.items() if route.soaks and not route.withdrawn}
        self._asked = {route: thread for route, thread in self._asked.items() if thread.is_alive()}
        others = self._others.with_failures(sum(number for route, number in overdue.items() if not route.soaks))
        for route, tally in self._soaking.items():
            new = tally.with_failures(overdue[route])
            if route not in self._asked and clearly_worse(new, others):
                why = (
                    f"it was withdrawn in its soak: it failed {new.failed} of {new.requests} requests, and the other "
                    f"replicas {others.failed} of {others.requests}; {_UNANSWERED if overdue[route] else route.fault}"
                )
                self._asked[route] = Thread(target=_withdraw, args=(route, why, policy.request_grace), daemon=True)
                self._asked[route].start()


def _withdraw(route: Route, why: str, grace: float) -> None:
    fields = {"event": "replica_withdrawn", "replica": route.id}
    log.warning("%s on %s: %s", route.id, route.session.name, why, extra={"fields": fields})
    with suppress(LlmgwError):
        route.session.require_link().call(Agent.withdraw, id=route.id, pid=route.view["pid"], why=why, grace=grace)
