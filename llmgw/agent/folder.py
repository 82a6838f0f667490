"""The folder of one replica or trainer. Each file has one writer at a time, and is replaced whole.

launch.json  what to run; the agent writes it before any process exists
status.json  how it is going; the supervisor writes it, and the agent only while there is no supervisor
stop.json    the agent's request to stop
go.json      the agent's request that a trainer of a gang, or a part of a replica, begin
load.json    the agent's request to serve certain adapters
fault.json   why the agent killed the engine, or wants it withdrawn
orphan       exists while it has processes, and its launch or its status is lost
log, pipe    what the engine printed, and the pipe that it prints to

A supervisor restores its launch and its status if they are damaged or deleted. A damaged request counts as none, and
the next plan makes it again. A supervisor runs the code of the release that started it, so these files are shared
between releases.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import TypeVar, cast

from llmgw.agent import claims, procs, records
from llmgw.agent.discovery import by_replica
from llmgw.agent.formats import Fault, GoRequest, LoadRequest, Status, StopRequest
from llmgw.agent.home import Home
from llmgw.protocol.errors import Refusal
from llmgw.protocol.launch import StoredLaunch, StoredReplica
from llmgw.protocol.report import ProcessState

T = TypeVar("T")
_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*")


class Folder:
    def __init__(self, home: Home, id: str) -> None:
        if not _ID.fullmatch(id):
            raise Refusal(f"{id!r} is not a valid replica id")
        self.home, self.id = home, id
        self.path = home.replicas / id
        self.scratch = home.scratch / id
        self.log = self.path / "log"
        self.pipe = self.path / "pipe"

    @classmethod
    def all(cls, home: Home) -> list[Folder]:
        return [cls(home, path.name) for path in sorted(home.replicas.iterdir()) if _ID.fullmatch(path.name)]

    def _read(self, name: str, kind: type[T]) -> T | None:
        return records.read(self.path / f"{name}.json", kind)

    def launch(self) -> StoredLaunch | None:
        launch = self._read("launch", cast("type[StoredLaunch]", StoredLaunch))
        return launch if launch and launch["replica"]["id"] == self.id else None

    def status(self) -> Status | None:
        return self._read("status", Status)

    def state(self) -> ProcessState | None:
        status = self.status()
        return status["state"] if status else None

    def stop_request(self) -> StopRequest | None:
        return self._read("stop", StopRequest)

    def load_request(self) -> LoadRequest | None:
        return self._read("load", LoadRequest)

    def fault(self) -> Fault | None:
        return self._read("fault", Fault)

    def is_released(self) -> bool:
        return self._read("go", GoRequest) is not None

    def restore(self, name: str, record: Mapping[str, object]) -> None:
        """Writes the record again if its file is gone or says anything else."""
        if not records.holds(self.path / f"{name}.json", record):
            self.home.create()
            self.path.mkdir(exist_ok=True)
            self.write(name, record)

    def write(self, name: str, record: Mapping[str, object], *, durable: bool = True) -> None:
        records.write(self.path / f"{name}.json", record, durable=durable)
        claims.notify_change(self.home)

    def require(self) -> StoredLaunch:
        launch = self.launch()
        if not launch:
            raise Refusal(f"there is no replica {self.id} on this node")
        return launch

    def require_replica(self) -> StoredReplica:
        launch = self.require()
        if "output" in launch:
            raise Refusal(f"{self.id} belongs to a job, and is not a replica")
        return launch

    def remove(self) -> None:
        import shutil

        # The launch goes first: if this is interrupted, a folder without a launch is recognised as left over.
        with suppress(OSError):
            (self.path / "launch.json" if self.path.is_dir() else self.path).unlink()
        shutil.rmtree(self.scratch, ignore_errors=True)
        shutil.rmtree(self.path, ignore_errors=True)
        if not self.path.exists():  # else every listing would cause the next
            claims.notify_change(self.home)

    def processes(self) -> set[procs.Process]:
        """Every process of this replica, its supervisor too, as far as any record or the processes themselves tell."""
        launch, status = self.launch(), self.status()
        roots = [procs.recorded(status, role) for role in ("supervisor", "engine", "client")]
        return procs.family([*roots, *by_replica(self.home).get(self.id, ())], [launch["mark"]] if launch else [])
