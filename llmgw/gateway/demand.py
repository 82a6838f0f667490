"""Measures each model's load, for autoscaling and scale to zero.

The gateway starts no replica itself. A request for a model that is scaled to zero waits in `Router.acquire`, which
signals the watcher. `FleetWatcher._publish_demand` writes the model's `Demand` to the cluster state. The controller
then wakes the model: `planner/state/autoscaling.py` turns the demand into a number of replicas.
"""

import os
import time
from collections import deque
from math import ceil, inf

from llmgw.agent.procs import boot_id
from llmgw.model.codec import shifted
from llmgw.model.desired import Model
from llmgw.model.digest import digest
from llmgw.model.gateway import HEARTBEAT, Demand

BUSY_FOR = 5.0  # seconds after its last request during which a model is busy, and is not preempted as idle
SAMPLE_EVERY, SUSTAINED_FOR = 0.5, 4  # seconds, and samples


def gateway_name(listen: object) -> str:
    """Tells this gateway's demand from another's, and is the same after its process restarts.

    A host name would not do, since containers and cloned machines often share one.
    """
    return digest([boot_id(), os.stat("/proc/self/ns/net").st_ino, listen])


class Usage:
    """Its times are by the monotonic clock."""

    def __init__(self) -> None:
        self.load = 0  # requests in flight or waiting
        self.used_at = -inf  # when the last of them ended
        self._high, self._sampled_at = 0, -inf
        self._samples = deque([0] * SUSTAINED_FOR, SUSTAINED_FOR)
        self._peaks: deque[tuple[float, int]] = deque()  # (when last seen, load), in order of falling load
        self._starved_since: float | None = None
        self._seeded = False

    def begin(self) -> None:
        self.load += 1
        self._high = max(self._high, self.load)

    def end(self) -> None:
        self.load -= 1
        self.used_at = time.monotonic()

    def seed(self, model: Model, previous: Demand | None, replicas: int) -> None:
        """A new gateway assumes that the running replicas that no demand accounts for were needed until now."""
        if not self._seeded:
            self._seeded = True
            # The least load that needs them all, since other gateways' load is added to it.
            peak = previous.peak if previous else max(0, (replicas - 1) * model.requests_per_replica + 1)
            wall_clock = time.time() - time.monotonic()
            self._peaks.append((previous.at - wall_clock if previous else time.monotonic(), peak))
            if previous and previous.used_at:
                self.used_at = max(self.used_at, previous.used_at - wall_clock)

    def demand(self, model: Model, served: bool) -> Demand:
        now = time.monotonic()
        if now >= self._sampled_at + SAMPLE_EVERY:
            self._samples.append(self._high if served else 0)
            self._sampled_at, self._high = now, self.load
        # Only sustained load scales up. A short burst does not, nor do requests that wait for the first replica.
        high = min(self._samples)
        while self._peaks and self._peaks[-1][1] <= high:
            self._peaks.pop()
        self._peaks.append((now, high))
        while self._peaks[0][0] < now - model.idle_after:
            self._peaks.popleft()
        peak = max(self._peaks[0][1], int(bool(self.load) or now < self.used_at + model.idle_after))
        self._starved_since = (self._starved_since or now) if self.load and not served else None
        busy = bool(self.load) or now < self.used_at + min(BUSY_FOR, model.idle_after)
        used_at = self.used_at if self.used_at > -inf else None
        return shifted(Demand(now, peak, busy, used_at, self._starved_since), time.time() - now)


def should_publish(model: Model, demand: Demand, previous: Demand | None) -> bool:
    """Every write makes the controller plan again, so write only when the plan could change, or as a heartbeat."""

    def planner_input(value: Demand) -> object:
        return (
            min(ceil(value.peak / model.requests_per_replica), model.max_replicas),
            value.busy,
            bool(value.starved_since),
        )

    return (
        not previous
        or planner_input(demand) != planner_input(previous)
        or (bool(demand.peak) and demand.at > previous.at + HEARTBEAT)
    )
