"""Finds a cluster's processes without its records, which may be damaged or deleted."""

from __future__ import annotations

import os

from llmgw.agent import procs
from llmgw.agent.home import Home


def new_mark(home: Home, id: str) -> str:
    """Every process of a launch has its mark in its environment. Earlier releases made marks that are only random."""
    return f"{home.identity}:{id}:{os.urandom(12).hex()}"


def supervised_id(home: Home, process: procs.Process) -> str | None:
    """If the process is a supervisor of this cluster, the id of its replica or trainer."""
    arguments = procs.command_line(process.pid).split("\0")[:-1]
    return arguments[-1] if arguments[-3:-1] == ["supervise", str(home.folder)] else None


def by_replica(home: Home) -> dict[str, list[procs.Process]]:
    """The supervisors and the marked processes of this cluster, by the id of their replica or trainer."""
    found: dict[str, list[procs.Process]] = {}
    for process in procs.running():
        identity, _, rest = procs.mark_of(process.pid).partition(":")
        if id := supervised_id(home, process) or (identity == home.identity and rest.partition(":")[0]):
            found.setdefault(id, []).append(process)
    return found
