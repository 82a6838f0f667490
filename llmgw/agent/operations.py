"""The agent's side of each operation. `protocol.agent.Agent` says what they do."""

from __future__ import annotations

import base64
import re
import socket
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from llmgw.agent import claims, cluster_state, nvml, procs, records, replicas
from llmgw.agent.artifacts import ArtifactStore
from llmgw.agent.folder import Folder
from llmgw.agent.formats import Since
from llmgw.agent.home import Home
from llmgw.agent.lease import Lease
from llmgw.agent.reporter import Reporter
from llmgw.agent.slurm import holding, lending
from llmgw.agent.usage import UsageFolder
from llmgw.protocol.agent import Agent, Manifest, Secrets
from llmgw.protocol.cluster_state import Ages, Entries, Stamps, StateCopy
from llmgw.protocol.doctor import Examination, Findings, TrialUpdate
from llmgw.protocol.errors import Refusal
from llmgw.protocol.framing import frame, unframe
from llmgw.protocol.launch import (
    AdapterCalls,
    AnyLaunch,
    EnginesNeeded,
    JobLaunch,
    ReplicaLaunch,
    StoredReplica,
    TrialLaunch,
    WeightsSettings,
)
from llmgw.protocol.readiness import CheckResult, EngineCheck, Readiness
from llmgw.protocol.report import ENDED, Holder, Report
from llmgw.protocol.slurm import HoldRequest, SlurmInterest, SlurmSetupRequest
from llmgw.protocol.telemetry import Telemetry
from llmgw.protocol.usage import Sheet

_TEMPORARY_ARTIFACT = re.compile(
    r".+\.(files|dataset|model|checkpoint[\d-]+)"
)  # a run's result ends in a digest instead
_DRIVER_TIMEOUT_FRACTION = 0.85  # of the request's time-out, so that a node whose driver hangs still reports


class Operations(Agent):
    def __init__(self, home: Home, node: str, reporter: Reporter, start_watching: Callable[[], None]) -> None:
        self._home, self._node, self._reporter, self._start_watching = home, node, reporter, start_watching
        self._lease, self._slurm, self._artifacts = Lease(home), reporter.slurm, ArtifactStore(home.artifacts)
        self._presence: socket.socket | None = None
        self._holds: dict[str, socket.socket | None] = {}
        self._holds_sequence, self._holding = 0, threading.Lock()

    def report(
        self, *, weights: WeightsSettings, slurm: SlurmInterest, env: Mapping[str, str], timeout: float
    ) -> Report:
        claims.refuse_rivals(self._home, self._node)
        nvml.DRIVER.timeout = timeout * _DRIVER_TIMEOUT_FRACTION
        self._reporter.weights, self._reporter.env, self._slurm.interest = weights, env, slurm
        self._slurm.refresh(settings=True)
        with self._home.lock():
            if self._presence:
                self._slurm.remember()
            return self._reporter.report()

    def watch(self) -> None:
        self._start_watching()

    def ping(self, *, renew: bool, reach: int | None) -> None:
        if renew:
            with self._home.lock():
                if self._lease.renew(reach):
                    claims.notify_change(self._home)

    def launch(self, *, id: str) -> StoredReplica:
        return Folder(self._home, id).require_replica()

    def logs(self, *, id: str, lines: int, follow: bool) -> Iterator[Sequence[str]]:
        from llmgw.agent import logs

        folder = Folder(self._home, id)
        is_job = "job" in folder.require()["replica"]

        def has_ended() -> bool:
            return is_job and folder.state() in ENDED

        yield from filter(None, logs.follow(folder.log, lines, has_ended) if follow else [logs.tail(folder.log, lines)])

    def http(
        self, *, id: str, method: str, path: str, headers: Mapping[str, str], body: str, timeout: float
    ) -> Iterator[int | str]:
        from http.client import HTTPException

        from llmgw.agent import job_queue, probe

        folder = Folder(self._home, id)
        if folder.state() != "ready":  # or its port might be another program's by now
            raise Refusal(f"{id} is not ready")
        launch = folder.require_replica()
        port, headers = launch["ports"]["http"], {**headers, **probe.auth_header(launch)}
        sent = method, base64.b64decode(body) or None, headers
        try:
            with (
                job_queue.first_job(folder, launch, path, timeout),
                probe.request(port, path, timeout, *sent) as response,
            ):
                yield response.status
                while data := response.read1(2**18):
                    yield base64.b64encode(data).decode()
        except (OSError, HTTPException) as error:
            raise Refusal(f"{id} broke off its answer: {error}") from None

    def discard(self, *, id: str, paths: Sequence[str], stale: Sequence[str]) -> None:
        from llmgw.agent import job_queue

        job_queue.discard(Folder(self._home, id), paths, stale)

    def verify(
        self, *, id: str, request: EngineCheck, addressing: Mapping[str, Any], peer_passed: bool
    ) -> Iterator[bool]:
        from llmgw.agent.verify import verify

        yield verify(Folder(self._home, id), request, addressing, peer_passed)

    def check(self, *, id: str, readiness: Readiness) -> Iterator[CheckResult]:
        from llmgw.agent.checks.serving import check_now

        yield from check_now(Folder(self._home, id), readiness)

    def withdraw(self, *, id: str, pid: int | None, why: str, grace: float) -> None:
        with self._home.lock():
            replicas.withdraw(self._home, id, pid, why, grace)

    def examine(self, *, request: Examination) -> Iterator[Findings]:
        import subprocess

        program = procs.own_program("examine", str(self._home.workdir))
        done = subprocess.run(program, input=frame(request), capture_output=True, check=False)
        if not (findings := unframe(done.stdout.strip(), Findings)):
            raise Refusal(f"it could not be examined: {done.stderr.decode(errors='replace').strip()[-300:]}")
        yield findings

    def trial(self, *, launch: TrialLaunch, secrets: Secrets) -> Iterator[TrialUpdate]:
        from llmgw.agent import trial

        yield from trial.follow(self._home, self._node, launch, secrets)

    def hold(self, *, ids: Sequence[str], sequence: int) -> None:
        with self._holding:
            if sequence > self._holds_sequence:  # requests are answered in any order
                self._holds_sequence, before = sequence, self._holds
                self._holds = {id: before.pop(id, None) or claims.hold_route(self._home, id) for id in ids}
                for claim in filter(None, before.values()):
                    claim.close()

    def telemetry(self, *, replicas: Sequence[str]) -> Telemetry:
        from llmgw.agent.telemetry import measure

        return measure(self._home, replicas)

    def usage_index(self, *, since: str) -> Mapping[str, int]:
        return UsageFolder(self._home).index(since)

    def damaged_usage(self, *, since: str) -> Mapping[str, int]:
        return UsageFolder(self._home).damaged(since)

    def read_usage(self, *, names: Sequence[str]) -> Sequence[Sheet]:
        return UsageFolder(self._home).read(names)

    def write_usage(self, *, sheets: Sequence[Sheet]) -> None:
        UsageFolder(self._home).write(sheets)

    def read_state(self) -> StateCopy:
        return cluster_state.read(self._home)

    def merge_state(self, *, entries: Entries, ages: Ages) -> Stamps:
        stamps = cluster_state.merge(self._home, entries, ages)
        claims.notify_change(self._home)
        return stamps

    def discard_state(self, *, stamp: str | None) -> None:
        cluster_state.discard(self._home, stamp)

    def artifact_manifest(self, *, item: str) -> Manifest:
        return self._artifacts.manifest(item)

    def artifact_piece(self, *, item: str, name: str, number: int, digest: str) -> str:
        return base64.b64encode(self._artifacts.piece(item, name, number, digest)).decode()

    def artifact_begin(self, *, item: str, manifest: Manifest) -> Mapping[str, int] | None:
        return self._artifacts.begin(item, manifest)

    def artifact_put(self, *, item: str, name: str, number: int, piece: str, digest: str) -> None:
        self._artifacts.put(item, name, number, base64.b64decode(piece), digest)

    def artifact_finish(self, *, item: str) -> None:
        self._artifacts.finish(item)

    def artifact_link(self, *, item: str, shared: str) -> bool:
        return self._artifacts.link(item, Path(shared))

    def take_lease(self, *, epoch: int, holder: Holder, ttl: float, outrank: bool) -> Report:
        self._presence = self._presence or claims.presence(self._home, self._node)
        claims.refuse_rivals(self._home, self._node)
        with self._home.lock():
            self._lease.take(epoch, holder, ttl, outrank)
            with suppress(OSError):
                self._slurm.remember()
            claims.notify_change(self._home)
            return self._reporter.report()

    def release_lease(self) -> None:
        if self._presence:
            self._presence.close()
            self._presence = None
            with self._home.lock():
                self._lease.release()
            claims.notify_change(self._home)

    @contextmanager
    def _fenced(self) -> Iterator[None]:
        """Holds the node's lock, and refuses unless this connection has the lease."""
        with self._home.lock():
            self._lease.check()
            yield

    def start(self, *, launch: ReplicaLaunch, secrets: Secrets) -> Report:
        return self._start(launch, secrets)

    def start_job(self, *, launch: JobLaunch, secrets: Secrets) -> Report:
        return self._start(launch, secrets)

    def _start(self, launch: AnyLaunch, secrets: Secrets) -> Report:
        with self._fenced():
            holding.require_free(self._slurm, launch["cards"])
            replicas.start(self._home, self._node, launch, secrets)
            return self._reporter.report(fresh=False)

    def release(self, *, id: str) -> Report:
        with self._fenced():
            replicas.release(self._home, id)
            return self._reporter.report(fresh=False)

    def load(self, *, id: str, adapters: Mapping[str, AdapterCalls], checks: Sequence[EngineCheck]) -> Report:
        with self._fenced():
            replicas.load(self._home, id, adapters, checks)
            return self._reporter.report(fresh=False)

    def stop(self, *, id: str, grace: float, standby: bool) -> Report:
        with self._fenced():
            replicas.stop(self._home, id, grace, standby)
            return self._reporter.report(fresh=False)

    def forget(self, *, ids: Sequence[str]) -> Report:
        with self._fenced():
            for id in ids:
                replicas.forget(self._home, id)
                if _TEMPORARY_ARTIFACT.fullmatch(id):
                    self._artifacts.drop(id)
            return self._reporter.report(fresh=False)

    def drain(self, *, on: bool) -> Report:
        path = self._home.records / "drain.json"
        with self._fenced():
            if not on:
                path.unlink(missing_ok=True)
            elif not records.read(path, Since):
                records.write(path, Since(since=self._home.clock.now()))
            return self._reporter.report(fresh=False)

    def evict(self, *, weights: WeightsSettings) -> Iterator[str]:
        from llmgw.agent.prepare import eviction

        with self._fenced():
            pass  # deleting takes long, and needs only the entries' own locks
        yield from eviction.evict(self._home.weights(weights["path"]), weights)

    def uninstall(self, *, needed: EnginesNeeded, budget_bytes: int | None) -> Iterator[str]:
        with self._fenced():
            if not records.holds(self._home.needed_engines, needed):
                records.write(self._home.needed_engines, needed)
        if budget_bytes is not None:
            from llmgw.agent.prepare.uninstall import uninstall

            yield from uninstall(self._home, budget_bytes)

    def slurm_offer(self) -> Report:
        return self._change_slurm(lambda: lending.offer(self._slurm))

    def slurm_lend(self, *, reserve_from: float | None, forget: bool, now: float) -> Report:
        return self._change_slurm(lambda: lending.lend(self._slurm, reserve_from, forget, now))

    def slurm_reclaim(self, *, withdraw: bool, fence: bool, now: float) -> Report:
        return self._change_slurm(lambda: lending.reclaim(self._slurm, withdraw, fence, now))

    def slurm_requeue(self, *, gpus: Sequence[str]) -> Report:
        return self._change_slurm(lambda: lending.requeue(self._slurm, gpus))

    def slurm_acquire(self, *, request: HoldRequest, now: float) -> Report:
        return self._change_slurm(lambda: holding.acquire(self._slurm, request, now))

    def slurm_settle(self, *, request: HoldRequest) -> Report:
        return self._change_slurm(lambda: holding.settle(self._slurm, request))

    def _change_slurm(self, change: Callable[[], None]) -> Report:
        with self._fenced():
            try:
                change()
            finally:
                self._slurm.refresh()
            return self._reporter.report(fresh=False)

    def slurm_configure(self, *, request: SlurmSetupRequest) -> Report:
        from llmgw.agent.slurm import configure

        with self._fenced():
            configure.begin(self._home, request, ended=lambda: claims.notify_change(self._home))
            return self._reporter.report(fresh=False)

    def munge_key(self) -> str:
        from llmgw.agent.slurm import configure

        with self._fenced():
            return configure.munge_key(self._home)
