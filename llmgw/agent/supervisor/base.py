"""What every supervisor does: prepare the command, start it, stop it, and keep status.json up to date."""

from __future__ import annotations

import ctypes
import fcntl
import os
import select
import signal
import subprocess
import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from llmgw.agent import claims, hardware, logs, procs
from llmgw.agent.account import Account
from llmgw.agent.folder import Folder
from llmgw.agent.formats import Status, StatusChanges
from llmgw.agent.messages import Handover, PreparedCommand, PreparerMessage
from llmgw.agent.replicas import WAKE
from llmgw.protocol.downloads import SECRET_PREFIX
from llmgw.protocol.errors import ErrorKind, Refusal
from llmgw.protocol.framing import unframe
from llmgw.protocol.launch import StoredJob, StoredReplica
from llmgw.protocol.report import Cause, ProcessState

if TYPE_CHECKING:
    from typing import Unpack

PROBE_EVERY = 2.0
EXIT_TIMEOUT = 15.0  # from SIGTERM to SIGKILL
KILL_TIMEOUT = 10.0
VRAM_FREED_TIMEOUT = 10.0
TAIL_LINES = 15
_PR_SET_CHILD_SUBREAPER = 36
_F_SETPIPE_SZ = 1031
# Whose fault a failure is, as the planner is told. Any other kind is the engine's.
_CAUSES: dict[ErrorKind, Cause] = {
    ErrorKind.DOWNLOAD: "download",
    ErrorKind.WEIGHTS: "download",
    ErrorKind.NODE: "node",
}


class Stop(Exception):
    """The agent has asked for a stop."""


L = TypeVar("L", StoredReplica, StoredJob)


class Supervisor(ABC, Generic[L]):
    what = "the engine"  # how messages refer to the process
    adopts_orphans = True  # orphaned workers become this process's children, so that they can be found and killed

    def __init__(self, folder: Folder, launch: L, status: Status, handover: Handover) -> None:
        self.launch: L = launch
        self.folder, self.status, self.clock = folder, status, folder.home.clock
        self.claims = handover["claims"]
        self.engine = procs.recorded(self.status, "engine")
        self._given_secrets = handover["secrets"]  # those for downloads go only to the preparer
        self.secrets = _for_the_engine(self._given_secrets)
        if self.engine:
            self.secrets = procs.inherited(self.engine, self.launch["secrets"])
        self.redactor = logs.Redactor([*(self._given_secrets or self.secrets).values(), self.launch.get("key") or ""])
        self.port: int = self.launch["ports"].get("http", 0)
        self.children: list[subprocess.Popen[bytes]] = []  # referenced, since garbage collection would reap them
        self.exits: dict[int, int] = {}
        self.terminated = False
        self._restored_at = time.monotonic()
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
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, int(self.adopts_orphans), 0, 0, 0)
        return reader

    def run(self) -> None:
        try:
            self._supervise()
            self._end("stopped")
        except Stop:
            self._stop()
        except Refusal as failure:
            self._fail(str(failure), failure.kind)
        except Exception as error:
            os.write(self.pipe, traceback.format_exc().encode())
            self._fail(f"its supervisor failed: {error}", ErrorKind.BUG)

    @abstractmethod
    def _supervise(self) -> None:
        """Runs until the work is done. If `self.engine` is set already, an earlier supervisor started it."""

    @abstractmethod
    def _drain(self, engine: procs.Process, grace: float) -> None:
        """Gives the process up to `grace` seconds to finish what it is doing, before it is stopped."""

    def _prepare(self, *only: str) -> PreparedCommand:
        program = procs.own_program("prepare", str(self.folder.home.folder), self.folder.id, *only)
        child = self._spawn(program, dict(os.environ), self._given_secrets, stdout=subprocess.PIPE)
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
                for message in filter(None, (unframe(line, PreparerMessage) for line in lines)):
                    if "failure" in message:
                        raise Refusal(**message["failure"])
                    if "command" in message:
                        return message["command"]
                    self._update_status(message=message["message"], progress=message["progress"])

    def _lock_gpus(self, gpu_locks: ExitStack) -> None:
        def wait() -> None:
            self._update_status(message="waiting for another engine to finish loading onto its GPU", progress=None)
            self._pause(0.2)

        claims.lock_gpus(self.launch["cards"], gpu_locks, wait)

    def _start_engine(self, command: PreparedCommand, within: str = "") -> None:
        child = self._spawn_as_engine(command, within)
        self.engine = procs.find(child.pid) or procs.Process(child.pid, 0, "")
        self._update_status(engine=self.engine, message="loading", progress=None)

    def _spawn_as_engine(self, command: PreparedCommand, within: str = "") -> subprocess.Popen[bytes]:
        account = Account(self.launch["run_as"], self.folder.home.workdir)
        options = {
            "cwd": account.folder(self.folder.scratch / within),
            "pass_fds": self.claims,
            **account.popen_options(),
        }
        try:
            return self._spawn(command["argv"], account.environment(), command["env"], **options)
        except OSError as error:
            raise Refusal(f"{command['argv'][0]} cannot be run: {error.strerror}") from None

    def _spawn(
        self,
        argv: Sequence[str],
        base: dict[str, str],
        own: Mapping[str, str] | None = None,
        *,
        marked: bool = True,
        **options: Any,
    ) -> subprocess.Popen[bytes]:
        base = {name: value for name, value in base.items() if name not in self.launch.get("withheld", ())}
        env = {**base, **self.launch["env"], **self.secrets, **(own or {})}
        env |= {procs.MARK_VARIABLE: self.launch["mark"]} if marked else {}
        streams = {"stdin": subprocess.DEVNULL, "stdout": self.pipe, "stderr": self.pipe}
        self.children.append(subprocess.Popen(argv, env=env, start_new_session=True, **{**streams, **options}))
        return self.children[-1]

    def _pause(self, seconds: float, *descriptors: int) -> bool:
        """Sleeps until a signal comes or a descriptor can be read, and says whether one can. May raise Stop."""
        ready = self._sleep(seconds, *descriptors)
        if self.folder.stop_request():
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
        if self.wakeup in ready or time.monotonic() > self._restored_at + PROBE_EVERY:
            self._restore_records()
        self._reap()
        return any(descriptor in ready for descriptor in descriptors)

    def _restore_records(self) -> None:
        """This process has the only other copy of them. It also makes up for a write that failed on a full disk."""
        self._restored_at = time.monotonic()
        with suppress(OSError):
            self.folder.restore("status", self.status)
            self.folder.restore("launch", self.launch)

    def _processes(self) -> set[procs.Process]:
        """Every process of the launch, except this one."""
        own = procs.find(os.getpid())
        return {process for process in procs.family([own, self.engine], [self.launch["mark"]]) if process != own}

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while (waited := os.waitpid(-1, os.WNOHANG))[0]:
                if any(child.pid == waited[0] for child in self.children):
                    self.exits[waited[0]] = os.waitstatus_to_exitcode(waited[1])

    def _stop(self) -> None:
        working = self.status["state"] in ("ready", "running")
        if self.engine and working and (request := self.folder.stop_request()):
            self._drain(self.engine, request["grace"])
        members = self._processes()
        before = hardware.used_mib(self.launch["cards"]) if self.launch["cards"] and self.engine else 0
        if self.engine:
            self._terminate(self.engine)
            deadline = time.monotonic() + EXIT_TIMEOUT
            while self.engine.alive() and time.monotonic() < deadline:
                self._sleep(0.1)
        while stuck := self._kill_all(members):
            self._update_status(message=f"waiting for pid {min(stuck).pid}, which SIGKILL has not ended")
        if before and working:
            self._await_vram_freed(before)
        self._end("stopped")

    def _exit_code(self, process: procs.Process) -> int | None:
        """Of a process that has ended. None if it was another supervisor's child."""
        self._reap()
        return self.exits.get(process.pid)

    def _why_ended(self, process: procs.Process) -> Refusal:
        kind = ErrorKind.NODE if self.terminated else ErrorKind.ENGINE
        return Refusal(exit_message(self._exit_code(process), self.what), kind)

    def _terminate(self, engine: procs.Process) -> None:
        engine.signal(signal.SIGTERM)

    def _kill_all(self, also: Iterable[procs.Process] = ()) -> set[procs.Process]:
        """Returns the processes that have not ended."""
        return procs.kill_all(lambda: self._processes() | {each for each in also if each.alive()}, timeout=KILL_TIMEOUT)

    def _await_vram_freed(self, before: int) -> None:
        """The driver frees VRAM a moment after a process ends. VRAM that stays in use counts as other processes'."""
        deadline = time.monotonic() + VRAM_FREED_TIMEOUT
        while hardware.used_mib(self.launch["cards"]) >= before and time.monotonic() < deadline:
            self._update_status(message="waiting for its VRAM to be freed")
            self._sleep(0.2)

    def _fail(self, message: str, kind: ErrorKind) -> None:
        self._kill_all()
        self.log.flush()
        tail = [line[:400] for line in logs.tail(self.folder.log, TAIL_LINES)]
        self.status = {**self.status, "cause": _CAUSES.get(kind, "engine"), "kind": kind, "tail": tail}
        self._end("failed", self.redactor.clean_text(message))

    def _end(self, state: ProcessState, message: str = "") -> None:
        self._reap()
        self.log.flush()
        for claim in self.claims:
            os.close(claim)
        self._update_status(message=message, progress=None, state=state)

    def _update_status(self, state: ProcessState | None = None, **changes: Unpack[StatusChanges]) -> None:
        """A write that fails must not stop a serving engine. `_restore_records` makes up for it."""
        status: Status = {**self.status, **changes}
        if state and state != status["state"]:
            status["state"], status["since"] = state, self.clock.now()
        if status != self.status:
            self.status = status
            with suppress(OSError):
                self.folder.write("status", status, durable=not changes.get("progress"))


def _for_the_engine(secrets: Mapping[str, str]) -> Mapping[str, str]:
    return {name: value for name, value in secrets.items() if not name.startswith(SECRET_PREFIX)}


def exit_message(code: int | None, what: str) -> str:
    if code is None:
        return f"{what} exited"
    if code >= 0:
        return f"{what} exited with code {code}"
    return f"{what} was killed by signal {-code} ({signal.strsignal(-code)})"
