"""How much a model is asked for, as the cluster state has it."""

import time
from collections import deque
from math import ceil

from llmgw.model.desired import Model
from llmgw.model.gateway import HEARTBEAT, Demand

QUIET = 5.0  # without a request, after which a model may be made to give way
SAMPLE_EVERY, SUSTAINED_FOR = 0.5, 4  # seconds, and samples


class Usage:
    def __init__(self) -> None:
        self.load = 0  # requests in flight or waiting
        self.used_at = 0.0  # when the last of them ended
        self._high, self._sampled_at = 0, 0.0
        self._samples = deque([0] * SUSTAINED_FOR, SUSTAINED_FOR)
        self._peaks: deque[tuple[float, int]] = deque()  # falling, each with when it was last seen
        self._starved_since: float | None = None
        self._seeded = False

    def begin(self) -> None:
        self.load += 1
        self._high = max(self._high, self.load)

    def end(self) -> None:
        self.load -= 1
        self.used_at = time.time()

    def seed(self, model: Model, before: Demand | None, replicas: int) -> None:
        """A gateway that has just begun knows of no idleness: what runs is taken to have been needed until now."""
        if not self._seeded:
            self._seeded = True
            peak = before.peak if before else replicas * model.requests_per_replica
            self._peaks.append((before.at if before else time.time(), peak))
            self.used_at = self.used_at or (before and before.used_at) or 0

    def demand(self, model: Model, served: bool) -> Demand:
        now = round(time.time(), 3)
        if now >= self._sampled_at + SAMPLE_EVERY:
            self._samples.append(self._high if served else 0)
            self._sampled_at, self._high = now, self.load
        # Neither a burst nor the crowd that waits for a wake is reason for a second replica.
        high = min(self._samples)
        while self._peaks and self._peaks[-1][1] <= high:
            self._peaks.pop()
        self._peaks.append((now, high))
        while self._peaks[0][0] < now - model.idle_after:
            self._peaks.popleft()
        peak = max(self._peaks[0][1], int(bool(self.load) or now < self.used_at + model.idle_after))
        self._starved_since = (self._starved_since or now) if self.load and not served else None
        busy = bool(self.load) or now < self.used_at + min(QUIET, model.idle_after)
        return Demand(now, peak, busy, round(self.used_at, 3) or None, self._starved_since)


def is_news(model: Model, demand: Demand, before: Demand | None) -> bool:
    """Every write makes the loop plan again, so there is one only when the plan could differ."""

    def gist(one: Demand) -> object:
        return min(ceil(one.peak / model.requests_per_replica), model.max_replicas), one.busy, one.starved_since

    return not before or gist(demand) != gist(before) or (bool(demand.peak) and demand.at > before.at + HEARTBEAT)
