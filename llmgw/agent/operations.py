"""What a controller can ask of a node. Each public method is an operation, and a generator streams its chunks."""

from __future__ import annotations

import re
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from llmgw.agent import claims, cluster_state, nvml, procs, records, replicas
from llmgw.agent.artifacts import ArtifactStore
from llmgw.agent.home import Home
from llmgw.agent.lease import Lease
from llmgw.agent.replica import ENDED, Folder
from llmgw.agent.reporter import Reporter
from llmgw.agent.wire import Json, frame, unframe
from llmgw.protocol.errors import Refusal

_SPENT = re.compile(r".+\.(files|dataset|model|checkpoint\d+)")  # never an artifact, whose name ends in a digest
_DRIVERS_PART = 0.85  # of the time for an answer, so that a node whose driver hangs still reports


class Operations:
    def __init__(self, home: Home, node: str, reporter: Reporter) -> None:
        self._home, self._node, self._reporter = home, node, reporter
        self._lease, self._slurm = Lease(home), reporter.slurm
        self._presence: socket.socket | None = None
        self._holds: dict[str, socket.socket | None] = {}
        self._holds_sequence = 0

    # Reading needs no lease.

    def report(self, weights: Json, slurm: Json, patience: float) -> Json:
        """`patience` is how long the controller waits for any answer."""
        claims.refuse_rivals(self._home, self._node)
        nvml.DRIVER.patience = patience * _DRIVERS_PART
        self._reporter.weights, self._slurm.interest = weights, slurm
        self._slurm.look()
        with self._home.lock():
            if self._presence:
                self._slurm.remember()
            return self._reporter.report()

    def ping(self, renew: bool = False) -> None:
        if renew:
            with self._home.lock():
                self._lease.renew()

    def launch(self, id: str) -> Json:
        return Folder(self._home, id).require()

    def logs(self, id: str, lines: int, follow: bool = False) -> Iterator[list[str]]:
        from llmgw.agent import logs

        folder = Folder(self._home, id)
        is_job = "job" in folder.require()["replica"]

        def over() -> bool:
            return is_job and folder.read("status").get("state") in ENDED

        yield from filter(None, logs.follow(folder.log, lines, over) if follow else [logs.tail(folder.log, lines)])

    def http(self, id: str, method: str, path: str, headers: Json, body: str, timeout: float) -> Iterator[int | str]:
        """The status, then the body in base64 as it comes."""
        import base64
        from http.client import HTTPException

        from llmgw.agent import probe

        folder = Folder(self._home, id)
        if folder.read("status").get("state") != "ready":  # or its port might be another program's by now
            raise Refusal(f"{id} is not ready")
        launch = folder.require()
        port, headers = launch["ports"]["http"], headers | probe.login(launch)
        try:
            with probe.request(port, path, timeout, method, base64.b64decode(body) or None, headers) as response:
                yield response.status
                while data := response.read1(2**18):
                    yield base64.b64encode(data).decode()
        except (OSError, HTTPException) as error:
            raise Refusal(f"{id} broke off its answer: {error}") from None

    def examine(self, order: Json) -> Iterator[Json]:
        """As a stream of one, since it may take longer than an answer may."""
        import subprocess

        program = procs.own_program("examine", str(self._home.workdir))
        done = subprocess.run(program, input=frame(order), capture_output=True, check=False)
        if not (facts := unframe(done.stdout.strip())):
            raise Refusal(f"it could not be examined: {done.stderr.decode(errors='replace').strip()[-300:]}")
        yield facts

    def trial(self, launch: Json, secrets: dict[str, str]) -> Iterator[Json]:
        """It leaves the cluster's records alone, and takes only VRAM that is free."""
        from llmgw.agent import trial

        yield from trial.follow(self._home, self._node, launch, secrets)

    def hold(self, ids: list[str], sequence: int) -> None:
        """A gateway's word that it may still send requests to these replicas, and to no others."""
        with self._home.lock():
            if sequence > self._holds_sequence:  # requests are answered in any order
                self._holds_sequence, before = sequence, self._holds
                self._holds = {id: before.pop(id, None) or claims.hold_route(self._home, id) for id in ids}
                for claim in filter(None, before.values()):
                    claim.close()

    def read_record(self) -> Json:
        with self._home.lock():
            return {"entries": cluster_state.read(self._home), "stamp": cluster_state.stamp(self._home)}

    def merge_record(self, entries: Json, now: float) -> list[str | None]:
        """The stamps before and after, by which a controller knows whether it missed somebody else's entries."""
        with self._home.lock():
            before = cluster_state.stamp(self._home)
            cluster_state.merge(self._home, entries, now)
            claims.notify_change(self._home)
            return [before, cluster_state.stamp(self._home)]

    def discard_record(self, stamp: str) -> None:
        with self._home.lock():
            if cluster_state.stamp(self._home) == stamp:
                cluster_state.discard(self._home)

    def take_lease(self, epoch: int, holder: Json, ttl: float, outrank: bool = False) -> Json:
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

    # Changing needs the lease. Each answers with the report that follows from it.

    @contextmanager
    def _fenced(self) -> Iterator[None]:
        with self._home.lock():
            self._lease.check()
            yield

    def start(self, launch: Json, secrets: dict[str, str]) -> Json:
        from llmgw.agent.slurm import orders

        with self._fenced():
            orders.admit(self._slurm)
            replicas.start(self._home, self._node, launch, secrets)
            return self._reporter.report(fresh=False)

    def stop(self, id: str, grace: float, standby: bool = False) -> Json:
        with self._fenced():
            replicas.stop(self._home, id, grace, standby)
            return self._reporter.report(fresh=False)

    def forget(self, ids: list[str]) -> Json:
        with self._fenced():
            for id in ids:
                replicas.forget(self._home, id)
                if _SPENT.fullmatch(id):
                    ArtifactStore(self._home.artifacts).drop(id)
            return self._reporter.report(fresh=False)

    def release(self, id: str) -> Json:
        with self._fenced():
            replicas.tell(self._home, id, "go", {})
            return self._reporter.report(fresh=False)

    def load(self, id: str, adapters: Json) -> Json:
        with self._fenced():
            replicas.tell(self._home, id, "load", {"adapters": adapters})
            return self._reporter.report(fresh=False)

    def shelf(self, method: str, item: str, **args: Any) -> Any:
        """An item never changes, so bringing one needs no lease."""
        import base64

        if "piece" in args:
            args["piece"] = base64.b64decode(args["piece"])
        answer = getattr(ArtifactStore(self._home.artifacts), method)(item, **args)
        return base64.b64encode(answer).decode() if isinstance(answer, bytes) else answer

    def shelf_link(self, item: str, shared: str) -> bool:
        return ArtifactStore(self._home.artifacts).link(item, Path(shared))

    def evict(self, weights: Json) -> list[str]:
        from llmgw.agent.prepare import eviction

        with self._fenced():
            pass  # deleting takes long, and needs only the entries' own locks
        return eviction.evict(self._home.weights(weights), weights)

    def slurm(self, action: str, forget: bool = False, **terms: Any) -> Json:
        from llmgw.agent.slurm import orders

        with self._fenced():
            try:
                getattr(orders, action)(self._slurm, **terms)
                if forget:
                    self._slurm.forget()
            finally:
                self._slurm.look()
            return self._reporter.report(fresh=False)

    def slurm_configure(self, order: Json) -> Json:
        from llmgw.agent.slurm import configure

        with self._fenced():
            configure.begin(self._home, order, ended=lambda: claims.notify_change(self._home))
            return self._reporter.report(fresh=False)

    def munge_key(self) -> str:
        from llmgw.agent.slurm import configure

        with self._fenced():
            return configure.munge_key(self._home)

    def drain(self, on: bool) -> Json:
        path = self._home.records / "drain.json"
        with self._fenced():
            if not on:
                with suppress(FileNotFoundError):
                    path.unlink()
            elif not records.read(path):
                records.write(path, {"since": time.time()})
            return self._reporter.report(fresh=False)
