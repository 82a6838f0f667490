"""Counts what each GPU is used for, while this controller is the active one."""

import time
import uuid
from collections import defaultdict

from llmgw.control.fleet.usage import UsageStore
from llmgw.model.desired import Desired
from llmgw.model.gpu_owners import users
from llmgw.model.plan import Plan
from llmgw.model.snapshot import Snapshot
from llmgw.model.usage import day_at
from llmgw.protocol.usage import GpuRow, Sheet

WRITE_EVERY = 60.0
LONGEST_GAP = 180.0  # a controller plans every minute. After a longer silence it was frozen, and another may have led
Key = tuple[str, str, str]  # the node, the use, and the model or job


class GpuHours:
    def __init__(self) -> None:
        self._writer, self._sequence = uuid.uuid4().hex[:12], 0
        self._seconds: dict[str, dict[Key, float]] = defaultdict(lambda: defaultdict(float))  # by day
        self._gpus: dict[Key, float] = {}  # as of `_counted_at`
        self._counted_at = self._written_at = time.monotonic()
        self._has_news = False

    def observe(self, desired: Desired, snapshot: Snapshot, plan: Plan) -> None:
        """Workloads that share a GPU get equal parts of it. Unreachable nodes and excluded GPUs are left out."""
        self.pause()
        gpus: dict[Key, float] = defaultdict(float)
        for seen in snapshot.nodes:
            node, loan = desired.node_named.get(seen.name), plan.slurm.nodes.get(seen.name)
            for gpu in seen.gpus:
                if node and seen.reachable and not node.excludes(gpu.index, gpu.uuid):
                    for use, name in (sharers := users(seen, gpu, loan)):
                        gpus[seen.name, use, name] += 1 / len(sharers)
        self._gpus = gpus

    def pause(self) -> None:
        """Counts up to now, and no further until the next `observe`."""
        now = time.monotonic()
        if self._gpus and now - self._counted_at < LONGEST_GAP:
            today, self._has_news = self._seconds[day_at(time.time())], True
            for key, gpus in self._gpus.items():
                today[key] += gpus * (now - self._counted_at)
        self._gpus, self._counted_at = {}, now

    def write(self, store: UsageStore, *, now: bool = False) -> None:
        if not self._has_news or not (now or time.monotonic() > self._written_at + WRITE_EVERY):
            return
        self._written_at, self._sequence = time.monotonic(), self._sequence + 1
        if store.write([self._sheet(day) for day in self._seconds]):
            self._has_news = False
            for day in sorted(self._seconds)[:-2]:  # yesterday stays, since a clock may step back over midnight
                del self._seconds[day]

    def _sheet(self, day: str) -> Sheet:
        rows = [
            GpuRow(node=node, use=str(use), model=model, seconds=round(seconds, 2))
            for (node, use, model), seconds in self._seconds[day].items()
        ]
        return {"name": f"{day}_{self._writer}", "sequence": self._sequence, "rows": [], "in_flight": {}, "gpus": rows}
