"""One replica's folder, or a trainer's. Each file has one writer at a time, and is replaced whole.

launch.json  the agent's intent, written before any process exists
status.json  the supervisor's account; the agent writes it only while there is no supervisor
stop.json    the agent's order to stop
go.json      its order that a trainer of a gang, or a part of a replica, begin
load.json    its order of the adapters to serve
log, pipe    what the engine printed, and the pipe that it prints to
"""

from __future__ import annotations

import re
import time

from llmgw.agent import claims, procs, records
from llmgw.agent.home import Home
from llmgw.agent.wire import Json
from llmgw.protocol.errors import Refusal

ENDED = ("failed", "stopped", "done")
_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*")


class Folder:
    def __init__(self, home: Home, id: str) -> None:
        if not _ID.fullmatch(id):
            raise Refusal(f"{id!r} is no replica id")
        self.home, self.id = home, id
        self.path = home.replicas / id
        self.scratch = home.scratch / id
        self.log = self.path / "log"
        self.pipe = self.path / "pipe"

    @classmethod
    def all(cls, home: Home) -> list[Folder]:
        return [cls(home, path.name) for path in sorted(home.replicas.iterdir()) if _ID.fullmatch(path.name)]

    def read(self, name: str) -> Json:
        return records.read(self.path / f"{name}.json") or {}

    def write(self, name: str, record: Json, *, durable: bool = True) -> None:
        records.write(self.path / f"{name}.json", record, durable=durable)
        claims.notify_change(self.home)

    def require(self) -> Json:
        launch = self.read("launch")
        if not launch:
            raise Refusal(f"there is no replica {self.id} on this node")
        return launch

    def remove(self) -> None:
        import shutil

        # Without its launch a folder is known to be debris, should this be cut short.
        (self.path / "launch.json").unlink(missing_ok=True)
        shutil.rmtree(self.scratch, ignore_errors=True)
        shutil.rmtree(self.path, ignore_errors=True)
        claims.notify_change(self.home)

    def processes(self) -> set[procs.Process]:
        """Everything that runs for this replica, less its supervisor."""
        status = self.read("status")
        supervisor = procs.recorded(status, "supervisor")
        members = procs.family([supervisor, procs.recorded(status, "engine")], [self.require()["mark"]])
        return {member for member in members if member != supervisor}


def ended(status: Json, state: str, message: str = "", **details: object) -> Json:
    return {**status, "state": state, "since": time.time(), "message": message, "progress": None, **details}
