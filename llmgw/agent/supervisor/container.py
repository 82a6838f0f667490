"""The supervisor of an engine or a trainer in Docker or Podman.

The engine is the container's first process. The supervisor's own child is only the runtime's client, which passes on
what the engine prints, and holds its claims. A client may end while the engine goes on, as when Docker's daemon
restarts, and is then started again.
"""

from __future__ import annotations

import signal
import time
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

from llmgw.agent import procs
from llmgw.agent.messages import PreparedCommand
from llmgw.agent.runtimes.named import detached_runtime_of
from llmgw.agent.runtimes.oci import Oci
from llmgw.agent.supervisor.base import L, Supervisor
from llmgw.agent.supervisor.job import JobSupervisor
from llmgw.agent.supervisor.replica import ReplicaSupervisor
from llmgw.agent.supervisor.trial import TrialSupervisor
from llmgw.protocol.errors import ErrorKind, Refusal
from llmgw.protocol.launch import StoredJob, StoredReplica

ATTACH_EVERY = 5.0
CLIENT_EXIT_TIMEOUT = 10.0


class Contained(Supervisor[L]):
    what = "the container"
    adopts_orphans = False  # they would be the runtime's own helpers, which other containers may need
    _attached_at = -ATTACH_EVERY

    @property
    def start_timeout(self) -> float:
        """A job's launch has none."""
        limit: object = self.launch.get("start_timeout")
        return limit if isinstance(limit, (int, float)) else 600

    @cached_property
    def _runtime(self) -> Oci:
        return detached_runtime_of(self.launch)

    def _start_engine(self, command: PreparedCommand, within: str = "") -> None:
        client, began = self._start_client(command["argv"], command["env"]), time.monotonic()
        self._update_status(message="starting its container", progress=None)
        while not (engine := self._runtime.first_process(self.launch["mark"])):
            if not client.alive():
                engine = client  # a short job may have ended well
                break
            if (waited := time.monotonic() - began) > self.start_timeout:
                raise Refusal(f"after {waited:.0f}s no process of its container can be seen from the agent")
            self._pause(min(0.1 + waited / 10, 2))
        self.engine = engine
        self._update_status(engine=engine, message="loading")

    def _start_client(self, argv: Sequence[str], env: Mapping[str, str]) -> procs.Process:
        try:
            child = self._spawn(argv, self._runtime.env, env, marked=False, pass_fds=self.claims)
        except OSError as error:
            raise Refusal(f"{argv[0]} cannot be run: {error.strerror}", ErrorKind.NODE) from None
        self._attached_at, client = time.monotonic(), procs.find(child.pid) or procs.Process(child.pid, 0, "")
        self._update_status(client=client)
        return client

    def _keep_attached(self) -> None:
        if not procs.recorded(self.status, "client") and time.monotonic() > self._attached_at + ATTACH_EVERY:
            self._start_client(self._runtime.attach_command(self.launch["mark"]), {})

    def _exit_code(self, process: procs.Process) -> int | None:
        """The client ends with the container's exit code, once it has passed on the last lines."""
        self._await_client()
        return super()._exit_code(procs.Process(*(self.status.get("client") or process)))

    def _why_ended(self, process: procs.Process) -> Refusal:
        self._await_client()
        try:
            self._runtime.version()
        except Refusal as failure:
            return Refusal(f"the container has ended, and {failure}", ErrorKind.NODE)
        return super()._why_ended(process)

    def _await_client(self) -> None:
        deadline = time.monotonic() + CLIENT_EXIT_TIMEOUT
        while procs.recorded(self.status, "client") and time.monotonic() < deadline:
            self._sleep(0.05)

    def _terminate(self, engine: procs.Process) -> None:
        """The kernel spares a container's first process any signal that it has no handler for."""
        number = signal.SIGTERM if engine.catches(signal.SIGTERM) else signal.SIGKILL
        if not engine.signal(number):
            self._runtime.signal(self.launch["mark"], number.name)

    def _processes(self) -> set[procs.Process]:
        return super()._processes() | procs.family([procs.recorded(self.status, "client")], [])

    def _kill_all(self, also: Iterable[procs.Process] = ()) -> set[procs.Process]:
        if self.engine and (self.engine.signal(signal.SIGKILL) or not self.engine.alive()):
            self._await_client()
        if "client" in self.status:
            self._runtime.remove(self.launch["mark"])
        return super()._kill_all(also)


class ContainerSupervisor(Contained[StoredReplica], ReplicaSupervisor):
    def _check_engine(self) -> str | None:
        problem = super()._check_engine()
        self._keep_attached()
        return problem


class ContainerJobSupervisor(Contained[StoredJob], JobSupervisor):
    def _look_after(self) -> None:
        super()._look_after()
        if self.engine and self.engine.alive():
            self._keep_attached()


class ContainerTrialSupervisor(ContainerSupervisor, TrialSupervisor):
    pass
