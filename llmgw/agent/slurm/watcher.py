"""What a node reports of Slurm. Asking Slurm can take seconds, so a report uses the latest answer."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from math import inf
from typing import TYPE_CHECKING, NoReturn, cast

from llmgw.agent import claims, records, replicas
from llmgw.agent.formats import SlurmRecord
from llmgw.agent.home import Home
from llmgw.agent.records import Json
from llmgw.agent.slurm import machine
from llmgw.protocol.errors import Refusal
from llmgw.protocol.slurm import GpusView, SlurmInterest, SlurmMarks, SlurmNodeState, SlurmReport

if TYPE_CHECKING:
    from llmgw.agent.slurm.client import Client
    from llmgw.agent.slurm.placeholders import Placeholder, Placeholders

# A thousand nodes may query one slurmctld, so only a node that is waiting for a change polls fast.
FAST_POLL, SHARING_POLL, SLOW_POLL = 1.5, 5.0, 20.0
_SETTINGS_LAST = 60.0  # for how long Slurm's settings are taken to be unchanged
_SLURMD_STARTS_IN = 5.0  # once its node has been drained, and `JOINING` is gone


class SlurmWatcher:
    def __init__(self, home: Home) -> None:
        self.home = home
        self.interest: SlurmInterest = {}
        self.placeholders: Sequence[Placeholder] = ()  # as of the last refresh
        self._answer: SlurmReport = {}
        self._tools: tuple[object, float, Client, Placeholders] | None = None  # what they are for, and until when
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

    def _current_tools(self) -> tuple[Client, Placeholders]:
        from llmgw.agent.slurm.client import Client
        from llmgw.agent.slurm.placeholders import Placeholders

        state, name = machine.state(self.home.cluster), self.name or ""
        where = (
            self.interest.get("bin") or self.marks.get("bin"),
            None if state.get("controller") else state.get("conf_server"),
        )
        tools = self._tools
        if not tools or tools[0] != (where, name) or time.monotonic() > tools[1]:
            client = Client(*where)
            tools = self._tools = (where, name), time.monotonic() + _SETTINGS_LAST, client, Placeholders(client, name)
        return tools[2:]

    @property
    def client(self) -> Client:
        return self._current_tools()[0]

    @property
    def holder(self) -> Placeholders:
        return self._current_tools()[1]

    @property
    def slurmd_is_absent(self) -> bool:
        """Whether Slurm gave no state at the last refresh, and nothing will drain the node before slurmd starts."""
        return not self._answer.get("state") and not machine.JOINING.exists()

    @property
    def node_state(self) -> SlurmNodeState:
        return SlurmNodeState.of(self._answer)

    @property
    def gpus(self) -> GpusView | None:
        return self._answer.get("gpus")

    def gpus_in_use(self) -> set[str] | None:
        return replicas.gpus_in_use(self.home)

    def guard(self, also: Collection[str] = ()) -> None:
        """Tells the Prolog which GPUs a job may have. Call it under the node's lock, as the next two."""
        known, in_use = self.gpus["known"] if self.gpus else (), self.gpus_in_use()
        if not (known and in_use is not None) and not also:
            return  # what was allowed stays so, since only a start takes a GPU
        free = [str(at) for at, uuid in enumerate(known) if in_use is not None and uuid not in (*in_use, *also)]
        self._allow(["cpu", *free, *(f"job{id}" for id in self.marks.get("placeholders") or ())])

    def _allow(self, names: Collection[str]) -> None:
        from llmgw.agent.slurm import guard

        guard.allow(self.home, names)

    def cancel_placeholders(self) -> None:
        self.holder.cancel([each.id for each in self.placeholders if each.is_live])

    def stop_sharing(self) -> None:
        self._allow(())
        self.mark(sharing=None, acquiring_at=None, short_since=None, preempted=None, placeholders=None)

    def refresh(self, *, settings: bool = False) -> SlurmNodeState:
        """With `settings`, it reads Slurm's settings again too."""
        with self._refreshing:
            self._tools = None if settings else self._tools
            state = machine.state(self.home.cluster)
            answer = self._node(state)
            if state:
                answer["setup"], answer["containers"] = machine.setup(state), machine.containers(state)
                answer["hardware"], answer["version"] = state.get("hardware"), machine.version()
            if self.interest or state:
                answer["hostname"] = os.uname().nodename.partition(".")[0]
            if state.get("controller") or (self.interest.get("pool") and not state):
                answer.update(self._queue(with_busy=bool(state)))
            changed, self._answer = answer != self._answer, answer
        if changed:
            claims.notify_change(self.home)
            self._woken.set()
        return SlurmNodeState.of(answer)

    def _queue(self, *, with_busy: bool) -> SlurmReport:
        from llmgw.agent.slurm.demand import read_queue

        try:
            return {"queue": read_queue(self.client, self.interest.get("pool", {}), with_busy=with_busy)}
        except Refusal as refusal:
            return {"queue_error": str(refusal)}

    def _node(self, state: Json) -> SlurmReport:
        if machine.JOINING.exists():
            self._joining_at = time.monotonic()
        name, (slurmd, jobs), marks = self.name, machine.slurmd_and_jobs(), self.marks
        sharing, self.placeholders = marks.get("sharing"), self.placeholders if slurmd or jobs else ()
        if not (slurmd or jobs):
            return {"jobs": 0, "error": self._why_absent(state), "sharing": sharing}
        if not name:
            return {}
        from llmgw.agent.slurm.view import look

        own = set(marks.get("placeholders") or ())
        try:
            answer, self.placeholders = look(self.client, self.holder, name, self.interest, bool(sharing), jobs - own)
        except Refusal as refusal:
            return {"jobs": None if sharing else len(jobs) or None, "error": str(refusal), "sharing": sharing}
        return self._with_preempted(answer)

    def _with_preempted(self, answer: SlurmReport) -> SlurmReport:
        """The GPUs are noted once, since a replica that moves off them starts on another that is not held yet."""
        marks, gpus = self.marks, answer.get("gpus")
        is_new = not marks.get("preempted") and any(
            each.is_preempted and each.id in (marks.get("placeholders") or ()) for each in self.placeholders
        )
        if is_new and gpus and (exposed := set(self.gpus_in_use() or ()).difference(gpus["held"])):
            answer["preempted"] = sorted(exposed)
        return answer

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
        report = {**{key: marks.get(key) for key in SlurmMarks.__annotations__}, **self._answer, **progress}
        return cast(SlurmReport, {key: value for key, value in report.items() if value is not None}) or None

    def watch(self) -> NoReturn:
        while True:
            self._woken.clear()
            node_state, answer = self.refresh(), self._answer
            if node_state.sharing:
                self._keep_sharing()
            joining = "setup" in answer and answer["setup"]["slurmd"] and not answer.get("state")
            waits = joining or not node_state.known or (node_state.busy and not node_state.takes_jobs)
            holds = node_state.sharing and (not node_state.takes_jobs or (self.gpus and self.gpus["pending"]))
            urgent = ((waits or holds) and self.name) or "queue" in answer or self.interest.get("pool")
            self._woken.wait(FAST_POLL if urgent else SHARING_POLL if node_state.sharing else SLOW_POLL)

    def _keep_sharing(self) -> None:
        """A GPU whose replica has ended may take jobs again, and Slurm forgets a preempted job within minutes."""
        with suppress(OSError), self.home.lock():
            if self.marks.get("sharing"):
                self.guard()
                if preempted := self._answer.get("preempted"):
                    self.mark(preempted=preempted)
