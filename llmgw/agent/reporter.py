"""The node's report of itself, on request and whenever it changes."""

from __future__ import annotations

import select
import time
from itertools import count
from typing import Callable

from llmgw.agent import claims, cluster_state, hardware, records, replicas
from llmgw.agent.artifacts import ArtifactStore
from llmgw.agent.home import Home
from llmgw.agent.lease import Lease
from llmgw.agent.prepare.cache import downloaded_sources
from llmgw.agent.slurm.watcher import SlurmWatcher
from llmgw.agent.wire import Json

LOOK_EVERY = 3.0  # for what rings no bell: a supervisor that was killed, a lease that ran out
SURVEY_EVERY = 30.0  # for the GPUs and the weights, which cost more to look at


class Reporter:
    def __init__(self, home: Home, node: str) -> None:
        self.home, self.node = home, node
        self.weights: Json = {}
        self.slurm = SlurmWatcher(home)
        self._sequence = count(1)
        self._survey: Json = {}
        self._surveyed: tuple[float, object] = (0, None)

    def report(self, *, fresh: bool = True) -> Json:
        """Under the node's lock. Of two reports, the one with the higher `sequence` is the later."""
        views = replicas.listing(self.home, self.node)
        states = [(view["id"], view["state"]) for view in views]
        if fresh or states != self._surveyed[1] or time.monotonic() > self._surveyed[0] + SURVEY_EVERY:
            folder = self.home.weights(self.weights)
            self._survey = {
                **hardware.machine(),
                **replicas.gpu_report(self.home),
                "weights": downloaded_sources(folder),
            }
            self._survey["neighbours"] = claims.neighbours(self.home)
            self._surveyed = time.monotonic(), states
        return {
            **self._survey,
            "replicas": [view for view in views if "job" not in view],
            "trainers": [view for view in views if "job" in view],
            "shelf": ArtifactStore(self.home.artifacts).items(),
            "draining_since": (records.read(self.home.records / "drain.json") or {}).get("since"),
            "slurm": self.slurm.report(),
            "lease": Lease(self.home).view(),
            "record": cluster_state.stamp(self.home),
            "sequence": next(self._sequence),
            "now": time.time(),
        }

    def watch(self, push: Callable[[Json], None]) -> None:
        last = None
        with claims.change_listener(self.home) as bell:
            while True:
                with self.home.lock():
                    report = self.report(fresh=False)
                substance = {**report, "sequence": None, "now": None}
                if substance != last:
                    last = substance
                    push(report)
                patience = LOOK_EVERY
                while select.select([bell], [], [], patience)[0]:
                    bell.recv(1)
                    patience = 0
