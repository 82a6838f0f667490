"""Sees one replica from its downloads to its end, detached from every connection.

It never restarts an engine: it records the failure, and the next plan decides. The engine outlives even this process,
since it holds both ends of the pipe that it prints to; the next agent to look then starts a supervisor that adopts it.
"""

from __future__ import annotations

import ctypes
import fcntl
import os
import select
import signal
import subprocess
import time
import traceback
from contextlib import ExitStack, suppress
from typing import Any

from llmgw.agent import claims, hardware, logs, probe, procs
from llmgw.agent.account import Account
from llmgw.agent.adapters import Loader
from llmgw.agent.replica import Folder, ended
from llmgw.agent.replicas import WAKE
from llmgw.agent.wire import Json, unframe
from llmgw.protocol.errors import ErrorKind, Refusal

PROBE_EVERY = 2.0
EXIT_PATIENCE = 15.0  # from SIGTERM to SIGKILL
MEMORY_PATIENCE = 10.0
GATEWAY_PATIENCE = 10.0  # one that is frozen must not hold up a stop for long
TAIL_LINES = 15
_PR_SET_CHILD_SUBREAPER = 36
_F_SETPIPE_SZ = 1031
# Whose fault a failure is, as the planner is told. Any other kind is the engine's.
_CAUSES = {ErrorKind.DOWNLOAD: "download", ErrorKind.WEIGHTS: "download", ErrorKind.NODE: "node"}


class Stop(Exception):
    """The agent ordered a stop."""


class Supervisor:
    what = "the engine"

    def __init__(self, folder: Folder, handover: Json) -> None:
        self.folder, self.launch, self.status = folder, folder.require(), folder.read("status")
        self.claims: list[int] = handover["claims"]
        self.engine = procs.recorded(self.status, "engine")
        self.secrets: dict[str, str] = handover.get("secrets", {})
        if self.engine:
            inherited = procs.environment(self.engine.pid)
            self.secrets = {name: inherited.get(name, "") for name in self.launch["secrets"]}
        self.redactor = logs.Redactor([*self.secrets.values(), self.launch.get("key") or ""])
        self.port: int = self.launch["ports"].get("http", 0)
        self.children: list[subprocess.Popen[bytes]] = []  # kept, or collecting one would reap it
        self.exits: dict[int, int] = {}
        self.terminated = self.unsaved = False
        self.pipe = self._open_pipe()
        self.log = logs.LogWriter(self.pipe, folder.log, self.redactor)
        self.wakeup = self._listen_for_signals()

    def _open_pipe(self) -> int:
        with suppress(FileExistsError):
            os.mkfifo(self.folder.pipe, 0o600)
        pipe = os.open(self.folder.pipe, os.O_RDWR)
        with suppress(OSError):
            fcntl.fcntl(pipe, _F_SETPIPE_SZ, 2**20)
        return pipe

    def _listen_for_signals(self) -> int:
        reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, signal.SIGHUP, WAKE):
            signal.signal(number, lambda *_: None)
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "terminated", True))
        # Workers whose parent dies become this process's children, so none can slip away.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        return reader

    def run(self) -> None:
        try:
            self._live()
            self._end("stopped")
        except Stop:
            self._stop()
        except Refusal as failure:
            self._fail(str(failure), failure.kind)
        except Exception as error:
            os.write(self.pipe, traceback.format_exc().encode())
            self._fail(f"its supervisor failed: {error}", ErrorKind.BUG)

    def _live(self) -> None:
        if not self.engine:
            command = self._prepare()
            if self.launch.get("prepare_only"):
                return
            self._note(lora_rank=int(command["facts"].get("lora_rank", 0)))
            self._wait_for_other_parts()
            with ExitStack() as turns:
                self._wait_for_turn(turns)
                self._start_engine(command)
                self._await_ready()
        elif self.status["state"] == "starting":
            self._await_ready()
        self._watch()

    def _prepare(self, *only: str) -> Json:
        program = procs.own_program("prepare", str(self.folder.home.folder), self.folder.id, *only)
        child = self._spawn(program, dict(os.environ), stdout=subprocess.PIPE)
        assert child.stdout
        pending = b""
        with child.stdout:
            while True:
                if not self._pause(PROBE_EVERY, child.stdout.fileno()):
                    continue
                data = os.read(child.stdout.fileno(), 2**16)
                if not data:
                    raise Refusal("its preparation was killed", ErrorKind.DOWNLOAD)
                *lines, pending = (pending + data).split(b"\n")
                for message in filter(None, map(unframe, lines)):
                    if "failure" in message:
                        raise Refusal(**message["failure"])
                    if "command" in message:
                        return dict(message["command"])
                    self._note(**message)

    def _wait_for_other_parts(self) -> None:
        """The engines of a replica that spans nodes time out waiting for each other, so they all begin together."""
        while self.launch.get("gated") and not self.folder.read("go"):
            self._note(gated=True, message="waiting for its other parts to download and install", progress=None)
            self._pause(1)
        self._note(gated=False)

    def _wait_for_turn(self, turns: ExitStack) -> None:
        """An engine sizes itself by the memory that is free, so two must not load onto one GPU at once."""
        for uuid in sorted(self.launch["cards"]):
            while not (turn := claims.take(f"card:{uuid}")):
                self._note(message="waiting for another engine to finish loading onto its GPU", progress=None)
                self._pause(0.2)
            turns.enter_context(turn)

    def _start_engine(self, command: Json, within: str = "") -> None:
        child = self._spawn_as_engine(command, within)
        self.engine = procs.find(child.pid) or procs.Process(child.pid, 0, "")
        self._note(engine=self.engine, message="loading", progress=None)

    def _spawn_as_engine(self, command: Json, within: str = "") -> subprocess.Popen[bytes]:
        account = Account(self.launch["run_as"], self.folder.home.workdir)
        options = {"cwd": account.folder(self.folder.scratch / within), "pass_fds": self.claims, **account.switch()}
        try:
            return self._spawn(command["argv"], account.environment(), command["env"], **options)
        except OSError as error:
            raise Refusal(f"{command['argv'][0]} cannot be run: {error.strerror}") from None

    def _spawn(
        self, argv: list[str], base: dict[str, str], own: Json | None = None, **options: Any
    ) -> subprocess.Popen[bytes]:
        base = {name: value for name, value in base.items() if name not in self.launch.get("withheld", ())}
        env = {**base, **self.launch["env"], **self.secrets, **(own or {}), procs.MARK_VARIABLE: self.launch["mark"]}
        streams = {"stdin": subprocess.DEVNULL, "stdout": self.pipe, "stderr": self.pipe}
        self.children.append(subprocess.Popen(argv, env=env, start_new_session=True, **{**streams, **options}))
        return self.children[-1]

    def _await_ready(self) -> None:
        limit, setting = self.launch["start_timeout"], self.launch.get("start_timeout_setting", "policy.start_timeout")
        began = time.monotonic()
        while complaint := self._complaint():
            waited = time.monotonic() - began
            if waited > limit:
                raise Refusal(f"the engine was not ready after {limit:.0f}s ({setting}): {complaint}")
            self._pause(min(0.05 + waited / 20, 1))
        self._follow_load()
        now = time.time()
        self._note(state="ready", since=now, ready_at=now, message="")

    def _follow_load(self) -> None:
        order = self.folder.read("load")
        if order and order["number"] != self.status.get("followed"):
            loader = Loader(self.port, probe.login(self.launch), self.folder.scratch, self.status, self._note)
            loader.follow(order, lambda name: self._prepare("adapter", name), self._pause)

    def _watch(self) -> None:
        limit = self.launch["hung_after"]
        healthy_at = time.monotonic()
        while True:
            self._pause(min(PROBE_EVERY, limit / 4))
            self._follow_load()
            asked_at = time.monotonic()
            complaint = self._complaint()
            if not complaint:
                healthy_at = time.monotonic()
            elif asked_at - healthy_at > limit and self._complaint():  # twice, lest it was this process that slept
                raise Refusal(f"the engine hung: for {limit:.0f}s (policy.hung_after) {complaint}")
            self._note(message=complaint or "")

    def _complaint(self) -> str | None:
        health = self.launch["health"]
        complaint = probe.complaint(self.port, health, min(5, self.launch["hung_after"])) if health else None
        assert self.engine
        if not self.engine.alive():
            self._reap()
            raise Refusal(
                death(self.exits.get(self.engine.pid), self.what),
                ErrorKind.NODE if self.terminated else ErrorKind.ENGINE,
            )
        return complaint

    def _pause(self, seconds: float, *descriptors: int) -> bool:
        """Sleeps until a signal comes or a descriptor can be read, and says whether one can. Raises on an order."""
        ready = self._sleep(seconds, *descriptors)
        if self.folder.read("stop"):
            raise Stop
        if self.terminated:
            raise Refusal(
                "its supervisor got SIGTERM, as when the node shuts down or a logout ends its processes", ErrorKind.NODE
            )
        return ready

    def _sleep(self, seconds: float, *descriptors: int) -> bool:
        ready = select.select([self.wakeup, *descriptors], [], [], seconds)[0]
        if self.wakeup in ready:
            os.read(self.wakeup, 4096)
        self._reap()
        return any(descriptor in ready for descriptor in descriptors)

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while (waited := os.waitpid(-1, os.WNOHANG))[0]:
                if any(child.pid == waited[0] for child in self.children):
                    self.exits[waited[0]] = os.waitstatus_to_exitcode(waited[1])

    def _stop(self) -> None:
        working = self.status["state"] in ("ready", "running")
        if self.engine and working:
            self._let_work_end(self.engine, self.folder.read("stop")["grace"])
        members = self.folder.processes()
        before = hardware.used_mib(self.launch["cards"]) if self.launch["cards"] and self.engine else 0
        if self.engine:
            self.engine.signal(signal.SIGTERM)
            deadline = time.monotonic() + EXIT_PATIENCE
            while self.engine.alive() and time.monotonic() < deadline:
                self._sleep(0.1)
        while stuck := procs.kill_all(lambda: self.folder.processes() | _alive(members), patience=5):
            self._note(message=f"waiting for pid {min(stuck).pid}, which SIGKILL has not ended")
        if before and working:
            self._await_memory(before)
        self._end("stopped")

    def _let_work_end(self, engine: procs.Process, grace: float) -> None:
        deadline = time.monotonic() + grace
        # Quiet must last a moment: a request may be on its way here, or a queued job's result not yet fetched.
        queue = self.launch["queue"]
        busy_at, quiet = time.monotonic(), 1.0 if queue else 0.2
        while engine.alive() and time.monotonic() < deadline:
            if count := probe.open_requests(self.port, queue) if self.port else 0:
                busy_at = time.monotonic()
                self._note(message=f"waiting for open requests: {count}")
            elif time.monotonic() < busy_at + GATEWAY_PATIENCE and claims.is_routed(self.folder.home, self.folder.id):
                self._note(message="waiting for a gateway to withdraw its route")
            elif time.monotonic() > busy_at + quiet:
                return
            self._sleep(0.05)

    def _await_memory(self, before: int) -> None:
        """The driver frees memory a moment after the process ends. What stays longer shows as foreign."""
        deadline = time.monotonic() + MEMORY_PATIENCE
        while hardware.used_mib(self.launch["cards"]) >= before and time.monotonic() < deadline:
            self._note(message="waiting for its memory to return")
            self._sleep(0.2)

    def _fail(self, message: str, kind: ErrorKind) -> None:
        procs.kill_all(self.folder.processes, patience=10)
        self.log.flush()
        tail = [line[:400] for line in logs.tail(self.folder.log, TAIL_LINES)]
        self._end("failed", self.redactor.clean_text(message), cause=_CAUSES.get(kind, "engine"), kind=kind, tail=tail)

    def _end(self, state: str, message: str = "", **details: object) -> None:
        self._reap()
        self.log.flush()
        for claim in self.claims:
            os.close(claim)
        self._note(**ended(self.status, state, message, **details))

    def _note(self, **changes: Any) -> None:
        """A disk that is full must not cost a serving engine, so a write that fails is left to the next."""
        status = {**self.status, **changes}
        if status != self.status or self.unsaved:
            self.status, self.unsaved = status, True
            with suppress(OSError):
                self.folder.write("status", status, durable=not changes.get("progress"))
                self.unsaved = False


def _alive(members: set[procs.Process]) -> set[procs.Process]:
    return {member for member in members if member.alive()}


def death(code: int | None, what: str) -> str:
    if code is None:
        return f"{what} exited"
    if code >= 0:
        return f"{what} exited with code {code}"
    return f"{what} was killed by signal {-code} ({signal.strsignal(-code)})"
