"""The node's report of itself, on request and whenever it changes."""

from __future__ import annotations

import os
import select
import time
from collections.abc import Mapping
from itertools import chain, count
from typing import Callable

from llmgw.agent import claims, cluster_state, hardware, records, replicas
from llmgw.agent.artifacts import ArtifactStore
from llmgw.agent.cache import downloaded_sources
from llmgw.agent.formats import LeaseRecord, SetupRun, Since, SlurmRecord
from llmgw.agent.home import Home
from llmgw.agent.lease import Lease
from llmgw.agent.runtimes.detect import available
from llmgw.agent.slurm.watcher import SlurmWatcher
from llmgw.protocol.errors import Refusal
from llmgw.protocol.launch import WeightsSettings
from llmgw.protocol.report import Report, Survey

POLL_EVERY = 3.0  # for changes that nothing announces: a supervisor that was killed, a lease that ran out
SURVEY_EVERY = 30.0  # for the GPUs and the weights, which cost more to look at


class Reporter:
    def __init__(self, home: Home, node: str) -> None:
        self.home, self.node = home, node
        self.weights: WeightsSettings = {"path": None, "budget_bytes": 0, "shared": False}
        self.env: Mapping[str, str] = {}
        self.slurm = SlurmWatcher(home)
        self._sequence = count(1)
        self._state_checked: tuple[str | None, list[str]] = None, []
        self._survey: Survey | None = None
        self._surveyed_at = 0.0
        self._states: dict[str, str] = {}  # of the replicas and trainers, by id, at that time

    def report(self, *, fresh: bool = True) -> Report:
        """Call it under the node's lock. Unless it is `fresh`, the survey is repeated only if it may be out of date."""
        if not os.path.exists(__file__):
            raise Refusal("its workdir was deleted")  # the next connection brings the agent's code again
        due = fresh or time.monotonic() > self._surveyed_at + SURVEY_EVERY
        vanished = not all((self.home.replicas / id).exists() for id in self._states)
        replica_views, trainer_views = replicas.listing(self.home, self.node, search=due or vanished)
        states: dict[str, str] = {view["id"]: view["state"] for view in (*replica_views, *trainer_views)}
        if due or states != self._states or not self._survey:
            self._survey = {
                **hardware.machine(),
                **replicas.gpu_report(self.home),
                "weights": downloaded_sources(self.home.weights(self.weights["path"])),
                "container_runtimes": available({**os.environ, **self.env}),
                "neighbours": claims.neighbours(self.home),
            }
            self._surveyed_at, self._states = time.monotonic(), states
        drain = records.read(self.home.records / "drain.json", Since)
        return {
            **self._survey,
            "replicas": replica_views,
            "trainers": trainer_views,
            "artifacts": ArtifactStore(self.home.artifacts).items(),
            "relays_wanted": claims.relays_wanted(self.home),
            "draining_since": drain["since"] if drain else None,
            "slurm": self.slurm.report(),
            "lease": Lease(self.home).view(),
            "state_stamp": cluster_state.stamp(self.home),
            "sequence": next(self._sequence),
            "now": self.home.clock.now(),
            "clock_ahead": self.home.clock.ahead(),
            "damaged": self._damage(),
        }

    def _damage(self) -> list[str]:
        if self._state_checked[0] != (stamp := cluster_state.stamp(self.home)):  # it can be megabytes
            self._state_checked = stamp, cluster_state.damage(self.home)
        kinds = {"lease": LeaseRecord, "drain": Since, "slurm": SlurmRecord, "slurm-setup": SetupRun}
        found = (records.damage(self.home.records / f"{name}.json", kind) for name, kind in kinds.items())
        return [*self._state_checked[1], *chain.from_iterable(found), *ArtifactStore(self.home.artifacts).damage()]

    def watch(self, push: Callable[[Report], None]) -> None:
        last = None
        with claims.change_listener(self.home) as listener:
            while True:
                with self.home.lock():
                    report = self.report(fresh=False)
                content = {**report, "sequence": None, "now": None}
                if content != last:
                    last = content
                    push(report)
                timeout = POLL_EVERY
                while select.select([listener], [], [], timeout)[0]:
                    listener.recv(1)
                    timeout = 0
