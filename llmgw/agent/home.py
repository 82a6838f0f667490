"""Where things are under a workdir.

agent/<digest>/                       this code
engines/, weights/                    caches, which machines may share
machines/<machine>/<cluster>/records/ the state of one cluster on one machine
machines/<machine>/<cluster>/scratch/ a folder per replica that its engine may write
machines/<machine>/<cluster>/shelf/   artifacts: the inputs and outputs of jobs
"""

from __future__ import annotations

import hashlib
import os
import socket
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path

from llmgw.agent import records
from llmgw.agent.clock import Clock

TRIALS = "+trials"  # after a cluster's name, for the folder of its trials


def short_hash(*parts: object) -> str:
    return hashlib.sha256("\0".join(map(str, parts)).encode()).hexdigest()[:12]


def machine_name() -> str:
    """Tells apart machines that share a home. Clones of one image have the same machine-id, hence the host name too."""
    identity = Path("/etc/machine-id")
    host = socket.gethostname().partition(".")[0].replace("/", "_")
    return f"{host}-{short_hash(identity.read_text().strip() if identity.exists() else '')[:8]}"


class Home:
    """One cluster's folder on this machine."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.cluster = folder.name
        self.workdir = folder.parents[2]
        self.records = folder / "records"
        self.replicas = self.records / "replicas"
        self.needed_engines = self.records / "engines.json"
        self.scratch = folder / "scratch"
        self.artifacts = folder / "shelf"
        self.identity = short_hash(folder, os.geteuid())

    @classmethod
    def open(cls, workdir: str, cluster: str) -> Home:
        home = cls(Path(workdir).resolve() / "machines" / machine_name() / cluster)
        home.create()
        records.keep_ballast(home.folder)
        return home

    @property
    def main(self) -> Home:
        """The cluster's own folder, if this is that of its trials."""
        return Home(self.folder.with_name(self.cluster.removesuffix(TRIALS)))

    def create(self) -> None:
        self.scratch.mkdir(parents=True, exist_ok=True)
        self.records.mkdir(mode=0o700, exist_ok=True)
        self.replicas.mkdir(exist_ok=True)

    @cached_property
    def clock(self) -> Clock:
        return Clock(self.records, self.identity)

    @property
    def engines(self) -> Path:
        return self.workdir / "engines" / os.uname().machine

    def weights(self, path: str | None) -> Path:
        return Path(path or self.workdir / "weights").expanduser()

    def lock(self) -> AbstractContextManager[None]:
        """The node's lock. Whatever checks a precondition and then acts holds it throughout."""
        return records.locked(self.records / "lock")
