"""The supervisor of a replica.

It waits for the engine to load, checks its answers, loads its adapters, and notices a crash or a hang. It does not
restart the engine: planner/state/failures.py sets the backoff before the next attempt.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack

from llmgw.agent import claims, probe, procs
from llmgw.agent.checks.checker import Checker, first_failure
from llmgw.agent.supervisor.adapters import Loader
from llmgw.agent.supervisor.base import PROBE_EVERY, Supervisor
from llmgw.protocol.errors import Refusal
from llmgw.protocol.launch import StoredReplica
from llmgw.protocol.readiness import CheckResult, EngineCheck

GATEWAY_TIMEOUT = 10.0  # a frozen gateway must not delay a stop for long


class ReplicaSupervisor(Supervisor[StoredReplica]):
    def _supervise(self) -> None:
        if not self.engine:
            command = self._prepare()
            if self.launch.get("prepare_only"):
                return
            self._update_status(lora_rank=int(command["facts"].get("lora_rank", 0)))
            if served_name := command["facts"].get("served_name"):
                self.launch = {**self.launch, "api": {**self.launch["api"], "served_name": served_name}}
                self._restore_records()
            self._wait_for_other_parts()
            with ExitStack() as gpu_locks:
                self._lock_gpus(gpu_locks)
                self._start_engine(command)
                self._await_health()
        elif self.status["state"] == "starting":
            self._await_health()
        if self.status["state"] == "starting":
            self._require_loopback()
            self._prove()
            self._update_status(state="ready", ready_at=self.clock.now(), message="")
        self._monitor()

    def _wait_for_other_parts(self) -> None:
        """The engines of a replica that spans nodes time out waiting for each other, so they all begin together."""
        while self.launch.get("gated") and not self.folder.is_released():
            self._update_status(
                gated=True, message="waiting for its other parts to download and install", progress=None
            )
            self._pause(1)
        self._update_status(gated=False)

    def _await_health(self) -> None:
        limit, setting = self.launch["start_timeout"], self.launch.get("start_timeout_setting", "policy.start_timeout")
        began = time.monotonic()
        while problem := self._check_engine():
            waited = time.monotonic() - began
            if waited > limit:
                raise Refusal(f"the engine was not ready after {limit:.0f}s ({setting}): {problem}")
            self._pause(min(0.05 + waited / 20, 1))

    def _require_loopback(self) -> None:
        """An image may ignore the address that it is given, and shares the node's network."""
        if "container" in self.launch and not self.launch.get("key") and probe.is_open_to_the_network(self.port):
            fix = 'pass {host} to it, or give its engine the "port" on which the image listens'
            raise Refusal(f"its container listens on the network with no API key, and not on loopback; {fix}")

    def _prove(self) -> None:
        """Raises Refusal unless the engine answers all that the launch asks of it."""
        readiness, built_in = self.launch.get("readiness"), self.launch["replica"].get("adapters", {})
        if not readiness:
            self._sync_adapters()
            return
        self._update_status(message="checking its answers")
        checker = Checker(self.launch, self.redactor.clean_text, built_in)
        failure = self._first_failure(checker.of_model(readiness))
        self._update_status(proof=checker.proof)
        if not self.launch.get("loading"):
            for name in built_in:
                failure = failure or self._failed_check(name, built_in, readiness["checks"])
        if failure:
            raise Refusal(failure)
        self._sync_adapters()
        refused = self.status.get("refused")
        if refused and not set(readiness["adapters"]) <= self.status["adapters"].keys():
            raise Refusal(refused["message"])

    def _failed_check(self, adapter: str, loaded: Mapping[str, str], checks: Sequence[EngineCheck]) -> str | None:
        if not (readiness := self.launch.get("readiness")):
            return None
        request = readiness["requests"].get(self.status["proof"]["kind"] or "")
        checker = Checker(self.launch, self.redactor.clean_text, loaded)
        return self._first_failure(checker.of_adapter(adapter, request, checks))

    def _first_failure(self, results: Iterator[CheckResult]) -> str | None:
        """The requests go out from another thread, so that a stop need not wait for a slow answer."""
        failure: Future[str | None] = Future()

        def run() -> None:
            try:
                failure.set_result(first_failure(results))
            except Exception as error:
                failure.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        while not wait([failure], timeout=0.1).done:
            self._pause(0)
        if failure.result():
            self._pause(0.2)  # if the request has crashed the engine, that says more
            self._require_alive()
        return failure.result()

    def _sync_adapters(self) -> None:
        request = self.folder.load_request()
        if request and request["number"] != self.status.get("followed"):
            loader = Loader(self.port, probe.auth_header(self.launch), self.folder, self.status, self._update_status)
            at_start = readiness["checks"] if (readiness := self.launch.get("readiness")) else ()
            loader.sync(
                request,
                lambda name: self._prepare("adapter", name),
                lambda name, id: self._failed_check(name, {name: id}, request.get("checks", at_start)),
                self._pause,
            )

    def _monitor(self) -> None:
        limit = self.launch["hung_after"]
        healthy_at = time.monotonic()
        while True:
            self._pause(min(PROBE_EVERY, limit / 4))
            self._end_if_withdrawn()
            self._sync_adapters()
            asked_at = time.monotonic()
            problem = self._check_engine()
            if not problem:
                healthy_at = time.monotonic()
            elif asked_at - healthy_at > limit and self._check_engine():  # again, in case this process was suspended
                raise Refusal(f"the engine hung: for {limit:.0f}s (policy.hung_after) {problem}")
            self._update_status(message=problem or "")

    def _end_if_withdrawn(self) -> None:
        fault = self.folder.fault()
        if fault and self.engine:
            self._drain(self.engine, fault.get("grace", 0))
            raise Refusal(fault["message"])

    def _check_engine(self) -> str | None:
        """Raises Refusal if the engine has crashed or exited. Otherwise returns why it is unhealthy, or None."""
        health = self.launch["health"]
        problem = probe.health_problem(self.port, health, min(5, self.launch["hung_after"])) if health else None
        self._require_alive()
        return problem

    def _require_alive(self) -> None:
        assert self.engine
        if not self.engine.alive():
            raise self._why_ended(self.engine)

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
