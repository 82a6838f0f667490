"""Processes, identified by pid, start time and boot id, because pids are reused."""

from __future__ import annotations

import os
import pwd
import signal
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, Callable, NamedTuple

MARK_VARIABLE = "LLMGW_PROCESS_MARK"
CONTAINER_VARIABLE = "LLMGW_CONTAINER"  # names the runtime, in a container's processes. Slurm's guard looks for it


class Process(NamedTuple):
    pid: int
    started: int
    boot: str

    def alive(self) -> bool:
        return find(self.pid) == self

    def signal(self, number: int) -> bool:
        """Says whether the signal was sent."""
        if self.alive():
            with suppress(ProcessLookupError, PermissionError):  # a container may have been told to run as root
                os.kill(self.pid, number)
                return True
        return False

    def catches(self, number: int) -> bool:
        mask = _read(self.pid, "status").partition(b"SigCgt:")[2].split()[:1]
        return bool(mask and int(mask[0], 16) >> (number - 1) & 1)


@cache
def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def _read(pid: int, name: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            return file.read()
    except OSError:
        return b""


def _stat(pid: int) -> tuple[Process, int] | None:
    """The running process and its parent. A zombie has ended, unless some of its threads have not."""
    fields = _read(pid, "stat").rpartition(b")")[2].split()
    if not fields or (fields[0] in (b"Z", b"X") and int(fields[17]) <= 1):
        return None
    return Process(pid, int(fields[19]), boot_id()), int(fields[1])


def find(pid: int) -> Process | None:
    found = _stat(pid)
    return found[0] if found else None


def recorded(record: Mapping[str, Any] | None, key: str) -> Process | None:
    """The process that a record names, if it still runs."""
    process = Process(*record[key]) if record and record.get(key) else None
    return process if process and process.alive() else None


def named(*names: str) -> dict[str, list[Process]]:
    found: dict[str, list[Process]] = {name: [] for name in names}
    for pid in _pids():
        name = os.fsdecode(_read(pid, "comm")).strip()
        # A daemon that executes itself again may take its file's real name, such as slurmd-wlm. Its arguments stay.
        if name not in found and name.startswith(names):
            name = os.path.basename(command_line(pid).partition("\0")[0])
        if name in found and (process := find(pid)):
            found[name].append(process)
    return found


def _pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def running() -> list[Process]:
    return [process for process in map(find, _pids()) if process]


def mark_of(pid: int) -> str:
    _, found, rest = (b"\0" + _read(pid, "environ")).partition(f"\0{MARK_VARIABLE}=".encode())
    return os.fsdecode(rest.partition(b"\0")[0]) if found else ""


def command_line(pid: int) -> str:
    return os.fsdecode(_read(pid, "cmdline"))


def cgroups(pid: int) -> str:
    return os.fsdecode(_read(pid, "cgroup"))


def environment(pid: int) -> dict[str, str]:
    pairs = (os.fsdecode(entry).partition("=") for entry in _read(pid, "environ").split(b"\0"))
    return {name: value for name, _, value in pairs}


def family(roots: Iterable[Process | None], marks: Iterable[str]) -> set[Process]:
    """The roots, whatever carries one of the marks in its environment, and all their descendants.

    The mark finds a worker that was orphaned while no supervisor ran.
    """
    wanted = [f"{MARK_VARIABLE}={mark}".encode() for mark in marks]
    todo = [root for root in roots if root and root.alive()]
    children = defaultdict(list)
    for pid in _pids():
        found = _stat(pid)
        if found:
            children[found[1]].append(found[0])
            variables = _read(pid, "environ") if wanted else b""
            if any(mark in variables for mark in wanted):
                todo.append(found[0])
    members: set[Process] = set()
    while todo:
        process = todo.pop()
        if process not in members:
            members.add(process)
            todo += children[process.pid]
    return members


def inherited(root: Process, names: Iterable[str]) -> dict[str, str]:
    """The values that a process was given for these variables. Under Apptainer only its children have them."""
    environments = [environment(member.pid) for member in (root, *family([root], []))]
    return {name: next((found[name] for found in environments if name in found), "") for name in names}


def kill_all(members: Callable[[], set[Process]], timeout: float) -> set[Process]:
    """Kills repeatedly, since a process may fork meanwhile. Returns the processes still alive after the time-out."""
    deadline = time.monotonic() + timeout
    to_kill: set[Process] = set()
    while True:
        to_kill = members() | {process for process in to_kill if process.alive()}
        if not to_kill or time.monotonic() > deadline:
            return to_kill
        for process in to_kill:
            process.signal(signal.SIGKILL)
        time.sleep(0.02)


def describe(pid: int) -> str:
    """A process's name, pid and user. It leaves out the command line, which may hold a secret."""
    name = os.fsdecode(_read(pid, "comm")).strip()
    try:
        return f"{name} (pid {pid}, {user_name(os.stat(f'/proc/{pid}').st_uid)})"
    except OSError:
        return f"pid {pid}"


def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"uid {uid}"


def own_program(name: str, *args: str) -> list[str]:
    """The command for another program of this same copy of the agent."""
    return [sys.executable, "-I", "-S", str(Path(__file__).parents[2]), name, *args]
