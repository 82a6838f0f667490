"""The supervisor of a replica.

It waits for the engine to be ready, loads its adapters, and notices a crash or a hang. It does not restart the engine:
planner/state/failures.py sets the backoff before the next attempt.
"""

from __future__ import annotations

import time
from contextlib import ExitStack

from llmgw.agent import claims, probe, procs
from llmgw.agent.supervisor.adapters import Loader
from llmgw.agent.supervisor.base import PROBE_EVERY, Supervisor, exit_message
from llmgw.protocol.errors import ErrorKind, Refusal
from llmgw.protocol.launch import StoredReplica

GATEWAY_TIMEOUT = 10.0  # a frozen gateway must not delay a stop for long


class ReplicaSupervisor(Supervisor[StoredReplica]):
    def _supervise(self) -> None:
        if not self.engine:
            command = self._prepare()
            if self.launch.get("prepare_only"):
                return
            self._update_status(lora_rank=int(command["facts"].get("lora_rank", 0)))
            self._wait_for_other_parts()
            with ExitStack() as gpu_locks:
                self._lock_gpus(gpu_locks)
                self._start_engine(command)
                self._await_ready()
        elif self.status["state"] == "starting":
            self._await_ready()
        self._monitor()

    def _wait_for_other_parts(self) -> None:
        """The engines of a replica that spans nodes time out waiting for each other, so they all begin together."""
        while self.launch.get("gated") and not self.folder.is_released():
            self._update_status(
                gated=True, message="waiting for its other parts to download and install", progress=None
            )
            self._pause(1)
        self._update_status(gated=False)

    def _await_ready(self) -> None:
        limit, setting = self.launch["start_timeout"], self.launch.get("start_timeout_setting", "policy.start_timeout")
        began = time.monotonic()
        while problem := self._check_engine():
            waited = time.monotonic() - began
            if waited > limit:
                raise Refusal(f"the engine was not ready after {limit:.0f}s ({setting}): {problem}")
            self._pause(min(0.05 + waited / 20, 1))
        self._sync_adapters()
        self._update_status(state="ready", ready_at=self.clock.now(), message="")

    def _sync_adapters(self) -> None:
        request = self.folder.load_request()
        if request and request["number"] != self.status.get("followed"):
            loader = Loader(self.port, probe.auth_header(self.launch), self.folder, self.status, self._update_status)
            loader.sync(request, lambda name: self._prepare("adapter", name), self._pause)

    def _monitor(self) -> None:
        limit = self.launch["hung_after"]
        healthy_at = time.monotonic()
        while True:
            self._pause(min(PROBE_EVERY, limit / 4))
            self._sync_adapters()
            asked_at = time.monotonic()
            problem = self._check_engine()
            if not problem:
                healthy_at = time.monotonic()
            elif asked_at - healthy_at > limit and self._check_engine():  # again, in case this process was suspended
                raise Refusal(f"the engine hung: for {limit:.0f}s (policy.hung_after) {problem}")
            self._update_status(message=problem or "")

    def _check_engine(self) -> str | None:
        """Raises Refusal if the engine has crashed or exited. Otherwise returns why it is unhealthy, or None."""
        health = self.launch["health"]
        problem = probe.health_problem(self.port, health, min(5, self.launch["hung_after"])) if health else None
        assert self.engine
        if not self.engine.alive():
            self._reap()
            raise Refusal(
                exit_message(self.exits.get(self.engine.pid), self.what),
                ErrorKind.NODE if self.terminated else ErrorKind.ENGINE,
            )
        return problem

    def _drain(self, engine: procs.Process, grace: float) -> None:
        deadline = time.monotonic() + grace
        # The engine must stay idle a moment: a request may be in transit, or a queued job's result not yet fetched.
        queue = self.launch["queue"]
        busy_at, quiet = time.monotonic(), 1.0 if queue else 0.2
        while engine.alive() and time.monotonic() < deadline:
            if count := probe.open_requests(self.port, queue) if self.port else 0:
                busy_at = time.monotonic()
                self._update_status(message=f"waiting for open requests: {count}")
            elif time.monotonic() < busy_at + GATEWAY_TIMEOUT and claims.is_routed(self.folder.home, self.folder.id):
                self._update_status(message="waiting for a gateway to withdraw its route")
            elif time.monotonic() > busy_at + quiet:
                return
            self._sleep(0.05)
