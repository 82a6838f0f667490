"""What a node reports of Slurm. Asking Slurm can take seconds, so a report uses the latest answer."""

from __future__ import annotations

import os
import threading
import time
from contextlib import suppress
from math import inf
from typing import TYPE_CHECKING, NoReturn, cast

from llmgw.agent import claims, records
from llmgw.agent.formats import SlurmRecord
from llmgw.agent.home import Home
from llmgw.agent.records import Json
from llmgw.agent.slurm import machine
from llmgw.protocol.errors import Refusal
from llmgw.protocol.slurm import SlurmInterest, SlurmMarks, SlurmNodeState, SlurmReport

if TYPE_CHECKING:
    from llmgw.agent.slurm.client import Client

# A thousand nodes may query one slurmctld, so only a node that is waiting for a change polls fast.
FAST_POLL, SLOW_POLL = 1.5, 20.0
_SLURMD_STARTS_IN = 5.0  # once its node has been drained, and `JOINING` is gone


class SlurmWatcher:
    def __init__(self, home: Home) -> None:
        self.home = home
        self.interest: SlurmInterest = {}
        self._answer: SlurmReport = {}
        self._was_doing = False
        self._joining_at = -inf  # when `JOINING` was last seen, by the monotonic clock
        self._refreshing = threading.Lock()
        self._woken = threading.Event()
        self._path = home.records / "slurm.json"

    @property
    def marks(self) -> SlurmRecord:
        """slurm.json. The node remembers that it is in Slurm, since jobs keep coming after the config drops it."""
        return records.read(self._path, SlurmRecord) or {}

    def mark(self, **changes: object) -> None:
        marks = self.marks
        if any(marks.get(key) != value for key, value in changes.items()):
            records.write(self._path, {**marks, **changes})

    def now(self) -> float:
        return self.home.clock.now()

    def remember(self) -> None:
        if self.interest.get("name"):
            self.mark(name=self.interest["name"], bin=self.interest.get("bin"))

    def forget(self) -> None:
        self._path.unlink(missing_ok=True)

    @property
    def name(self) -> str | None:
        state = machine.state(self.home.cluster)
        return (state["name"] if state.get("slurmd") else None) or self.interest.get("name") or self.marks.get("name")

    @property
    def client(self) -> Client:
        from llmgw.agent.slurm.client import Client

        state = machine.state(self.home.cluster)
        server = None if state.get("controller") else state.get("conf_server")
        return Client(self.interest.get("bin") or self.marks.get("bin"), server)

    @property
    def slurmd_is_absent(self) -> bool:
        """Whether Slurm gave no state at the last refresh, and nothing will drain the node before slurmd starts."""
        return not self._answer.get("state") and not machine.JOINING.exists()

    def refresh(self) -> SlurmNodeState:
        with self._refreshing:
            state = machine.state(self.home.cluster)
            answer = self._node(state)
            if state:
                answer["setup"], answer["containers"] = machine.setup(state), machine.containers(state)
                answer["hardware"] = state.get("hardware")
            if self.interest or state:
                answer["hostname"] = os.uname().nodename.partition(".")[0]
            if state.get("controller") or (self.interest.get("queue") and not state):
                with suppress(Refusal):
                    answer["queue"] = self.client.queue()
            changed, self._answer = answer != self._answer, answer
        if changed:
            claims.notify_change(self.home)
            self._woken.set()
        return SlurmNodeState(answer.get("state"), answer.get("reason"), answer.get("jobs"))

    def _node(self, state: Json) -> SlurmReport:
        if machine.JOINING.exists():
            self._joining_at = time.monotonic()
        name, (slurmd, jobs) = self.name, machine.slurmd_and_jobs()
        if not (slurmd or jobs):
            return {"jobs": 0, "error": self._why_absent(state)}
        if not name:
            return {}
        try:
            answer = self.client.node(name)
        except Refusal as refusal:
            return {"jobs": jobs or None, "error": str(refusal)}
        return {**answer, "jobs": max(answer["jobs"] or 0, jobs)}

    def _why_absent(self, state: Json) -> str | None:
        if machine.just_booted():
            return None
        if state.get("slurmd"):
            joining = time.monotonic() < self._joining_at + _SLURMD_STARTS_IN
            young = joining and self.now() < state.get("at", inf) + machine.STARTUP_GRACE
            return None if young else f"slurmd is not running: {machine.stderr_tail('slurmd')}"
        return "slurmd is not running" if self.interest.get("name") and not self.interest["managed"] else None

    def report(self) -> SlurmReport | None:
        """None: a Slurm runs here that this cluster has nothing to do with."""
        marks, progress = self.marks, SlurmReport()
        if (self.home.records / "slurm-setup.json").exists():
            from llmgw.agent.slurm.configure import status

            progress = status(self.home)
        if self._was_doing and "doing" not in progress:
            self.refresh()  # otherwise the report would show the setup as ended, without its effects
        self._was_doing = "doing" in progress
        report = {**self._answer, **{key: marks.get(key) for key in SlurmMarks.__annotations__}, **progress}
        return cast(SlurmReport, {key: value for key, value in report.items() if value is not None}) or None

    def watch(self) -> NoReturn:
        while True:
            self._woken.clear()
            node_state, answer = self.refresh(), self._answer
            joining = "setup" in answer and answer["setup"]["slurmd"] and not answer.get("state")
            waits = joining or not node_state.known or (node_state.busy and not node_state.takes_jobs)
            urgent = (waits and self.name) or "queue" in answer or self.interest.get("queue")
            self._woken.wait(FAST_POLL if urgent else SLOW_POLL)
