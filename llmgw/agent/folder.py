"""The folder of one replica or trainer. Each file has one writer at a time, and is replaced whole.

launch.json  what to run; the agent writes it before any process exists
status.json  how it is going; the supervisor writes it, and the agent only while there is no supervisor
stop.json    the agent's request to stop
go.json      the agent's request that a trainer of a gang, or a part of a replica, begin
load.json    the agent's request to serve certain adapters
log, pipe    what the engine printed, and the pipe that it prints to

A supervisor runs the code of the release that started it, so these files are shared between releases.
"""

from __future__ import annotations

import re
import time
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict, cast

from llmgw.agent import claims, procs, records
from llmgw.agent.home import Home
from llmgw.protocol.doctor import StageFailed, StagePassed
from llmgw.protocol.errors import ErrorKind, Refusal
from llmgw.protocol.launch import AdapterCalls, StoredLaunch, StoredReplica
from llmgw.protocol.report import Cause, ProcessState, TrainingProgress
from llmgw.protocol.slurm import FailedAttempt

_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*")


class Status(TypedDict, total=False):
    """It is empty until the first supervisor has been started. `ProcessView` and `ReplicaView` explain the fields."""

    state: ProcessState
    since: float
    message: str
    progress: Sequence[int] | None
    supervisor: procs.Process | None
    engine: procs.Process  # the engine's first process, or the trainer's
    gated: bool
    # After a failure:
    kind: ErrorKind
    cause: Cause
    tail: Sequence[str]
    # Of a replica:
    ready_at: float
    adapters: Mapping[str, str]
    loaded: Mapping[str, LoadedAdapter]
    lora_rank: int
    ranks: Mapping[str, int]
    refused: FailedAttempt | None
    followed: int  # the number of the last load.json that was carried out
    # Of a trainer:
    facts: Mapping[str, str]
    training: TrainingProgress
    # Of a trial:
    stage: str
    stages: Mapping[str, StageFailed | StagePassed]


class LoadedAdapter(TypedDict):
    id: str
    unload: Sequence[Any]


class StopRequest(TypedDict):
    at: float
    grace: float
    standby: bool


class LoadRequest(TypedDict):
    adapters: Mapping[str, AdapterCalls]
    number: int  # rises with each request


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

    def _read(self, name: str) -> Any:
        return records.read(self.path / f"{name}.json") or None

    def launch(self) -> StoredLaunch | None:
        return cast("StoredLaunch | None", self._read("launch"))

    def status(self) -> Status:
        return cast(Status, self._read("status") or {})

    def stop_request(self) -> StopRequest | None:
        return cast("StopRequest | None", self._read("stop"))

    def load_request(self) -> LoadRequest | None:
        return cast("LoadRequest | None", self._read("load"))

    def is_released(self) -> bool:
        return bool(self._read("go"))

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
        (self.path / "launch.json").unlink(missing_ok=True)
        shutil.rmtree(self.scratch, ignore_errors=True)
        shutil.rmtree(self.path, ignore_errors=True)
        claims.notify_change(self.home)

    def processes(self) -> set[procs.Process]:
        """Every process of this replica, except its supervisor."""
        status = self.status()
        supervisor = procs.recorded(status, "supervisor")
        members = procs.family([supervisor, procs.recorded(status, "engine")], [self.require()["mark"]])
        return {member for member in members if member != supervisor}


def ended(status: Status, state: ProcessState, message: str = "") -> Status:
    return {**status, "state": state, "since": time.time(), "message": message, "progress": None}
