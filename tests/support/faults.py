"""Ways to damage a node's records, stall its agents and step a machine's clock."""

import fcntl
import glob
import json
import os
import shlex
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

from llmgw.agent import procs
from llmgw.agent.home import Home
from tests.support.tools import PYTHON, STANDINS, descendants, program


def _unreadable(path):
    """Reading the start of a process's memory fails with EIO, as a bad sector does."""
    (link := path.with_suffix(".link")).symlink_to("/proc/self/mem")
    link.replace(path)  # in one step, since an agent may be writing the file


def _edited(change):
    return lambda path: path.write_text(json.dumps(change(json.loads(path.read_text()))))


def make_a_folder(path):
    path.unlink()
    path.mkdir()


DAMAGE = {
    "empty": lambda path: path.write_text(""),
    "cut short": lambda path: path.write_text(path.read_text().strip()[:-9]),
    "a list": lambda path: path.write_text("[1]"),
    "wrong types": _edited(lambda record: {key: [[]] for key in record}),
    "misspelt keys": _edited(lambda record: {f"{key}x": value for key, value in record.items()}),
    "unreadable": _unreadable,
    "gone": Path.unlink,
}


def records_of(live, node):
    [folder] = Path(live.declared(node)["workdir"]).glob(f"machines/*/{live.cluster['name']}/records")
    return folder


def agent_of(parent, live, node, other_than=None):
    """The pid of an agent that watches the node, among the descendants of a controller, a gateway or sshd."""
    home = str(records_of(live, node).parent)
    identity = f"bell:{Home(Path(home)).identity}:"
    rows = [line.split() for line in Path("/proc/net/unix").read_text().splitlines()]
    sockets = {f"socket:[{row[6]}]" for row in rows if identity in row[-1]}
    for pid in set(descendants(parent)) - {other_than}:
        if "llmgw-agent" in procs.command_line(pid) and sockets & set(_descriptors(pid)):
            return pid
    return None


def _descriptors(pid):
    for path in glob.glob(f"/proc/{pid}/fd/*"):
        with suppress(OSError):
            yield os.readlink(path)


@contextmanager
def lock_held(live, node, name="lock"):
    with (records_of(live, node) / name).open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


class WallClock:
    """The wall clock of whatever runs with `env`, or of the node that has `python`."""

    def __init__(self, folder, ahead=0):
        folder.mkdir()
        library, self._file, self.python = folder / "clock.so", folder / "ahead", folder / "python"
        subprocess.run([program("cc"), "-shared", "-fPIC", "-o", library, STANDINS / "clock.c"], check=True)
        self.env = {"LD_PRELOAD": str(library), "STANDIN_CLOCK": str(self._file)}
        exports = " ".join(f"{name}={shlex.quote(value)}" for name, value in self.env.items())
        self.python.write_text(f'#!/bin/sh\n{exports} exec {shlex.quote(PYTHON)} "$@"\n')
        self.python.chmod(0o755)
        self.set(ahead)

    def set(self, ahead):
        self._file.with_suffix(".new").write_text(str(ahead))
        self._file.with_suffix(".new").replace(self._file)
