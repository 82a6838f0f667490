"""Sets this machine up in a Slurm that llmgw manages.

It runs as root, reads its request on stdin, and is idempotent.
"""

from __future__ import annotations

import os
import pwd
import re
import shlex
import shutil
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Callable

from llmgw.agent import logs, procs, records
from llmgw.agent.clock import since_boot
from llmgw.agent.slurm import containers, daemons, guard, jobs, machine, system
from llmgw.agent.slurm.client import Client, draining
from llmgw.protocol.errors import Refusal
from llmgw.protocol.framing import unframe
from llmgw.protocol.slurm import SlurmSetupRequest

KEY_BYTES = 1024
START_TIMEOUT = 20.0
_SLURM_UID = "64030"  # Debian's. It must be the same on every machine
_SAVED = machine.ROOT / "state"
_OLD_STATE = re.compile(r"recover.*incompatible")
# Slurm runs this before a job's first process. It holds even if a drain is lost, or lifted by hand.
_GUARD = """#!/bin/sh
# Written by llmgw. No job starts on a GPU that llmgw uses, nor on a node that llmgw has not lent.
PATH={path}
{line}
"""
_GATE = """#!/bin/sh
# Written by llmgw. A node that joins is drained before its slurmd starts.
[ -e {joining} ] || exit 0
export SLURM_CONF_SERVER={server}
shown=$(scontrol show node {name}) || {{ echo "{name} is not in slurm.conf yet, or slurmctld is down"; exit 1; }}
case "$shown" in
  *State=*DRAIN*) ;;
  *"Reason=Not responding"* | *"Reason=Node unexpectedly rebooted"*) {drain} || exit ;;
  *Reason=*) ;;
  *) {drain} || exit ;;
esac
rm {joining}
"""


class Setup:
    def __init__(self, request: SlurmSetupRequest, booted_at: float) -> None:
        """`booted_at` is by the node's clock."""
        self._booted_at = booted_at
        self.request, self.client = request, Client()
        self.state = machine.stored_state() or {"cluster": request["cluster"], "daemons": {}}
        self.commands: dict[str, list[str]] = {}
        if request["controller"] or request["slurmd"]:
            self.commands["munged"] = ["--foreground"]
        if request["controller"]:
            self.commands["slurmctld"] = ["-D"]
        if request["slurmd"]:
            self.commands["slurmd"] = ["-D", "-N", request["name"], "--conf-server", request["conf_server"] or ""]

    def run(self) -> None:
        self._refuse_what_is_not_ours()
        self._refuse_to_lose_jobs()
        self._save(digest=None)
        try:
            if self.commands:
                self._install()
            self._run_daemons()
            containers.configure(self.state, self.request)
            self.state.update(digest=self.request["digest"], containers=bool(self.request["containers"]))
        finally:
            self._save(at=self._booted_at + since_boot())

    def _save(self, **changes: object) -> None:
        self.state.update(changes)
        records.write(machine.STATE, self.state)

    def _refuse_what_is_not_ours(self) -> None:
        advice = 'llmgw overwrites no such Slurm: use it with "managed: false", or move it away'
        if self.state["cluster"] != self.request["cluster"]:
            if self.state["daemons"]:
                raise Refusal(f'the cluster "{self.state["cluster"]}" runs its Slurm on this machine')
            self.state["cluster"] = self.request["cluster"]
        for path in (
            machine.CONFIG / "slurm.conf",
            Path("/etc/slurm-llnl/slurm.conf"),
            machine.CACHED_CONFIG / "slurm.conf",
        ):
            with suppress(FileNotFoundError):
                ours = path.read_bytes().startswith(b"# Written by llmgw") or str(path) in self.state.get("files", ())
                if not ours and not self.state.get("installing"):
                    raise Refusal(f"{path} was not written by llmgw; {advice}")
        for name, running in procs.named("slurmd", "slurmctld").items():
            if running and not machine.STATE.exists():
                raise Refusal(f"a {name} runs here that llmgw did not start; {advice}")

    def _refuse_to_lose_jobs(self) -> None:
        if self.state.get("slurmd") and not self.request["slurmd"] and machine.slurmd_and_jobs()[1]:
            raise Refusal("Slurm jobs still run here")
        dropped = _nodes(self._present_files()) - _nodes(self.request["files"])
        matters = dropped and procs.named("slurmctld")["slurmctld"] and not self.request["abandon"]
        if matters and (running := jobs.on_nodes(self.client, sorted(dropped))):
            raise Refusal(f"job {min(running)} still runs on a node that would leave slurm.conf")

    def _present_files(self) -> dict[str, str]:
        paths = [Path(name) for name in self.state.get("files", ())]
        return {path.name: path.read_text() for path in paths if path.parent == machine.CONFIG and path.exists()}

    def _install(self) -> None:
        missing = [name for name in (*self.commands, "scontrol") if not shutil.which(name)]
        if missing or self.state.get("installing"):
            self._save(installing=True)  # a slurm.conf that appears from here on is a package's sample
            servers = [name for name in self.commands if name != "munged"]
            rpms = [f"slurm-{name}" for name in servers]
            try:
                system.install("Slurm", ["munge", "slurm-client", *servers], ["munge", "slurm", *rpms])
            finally:
                if str(machine.CONFIG / "slurm.conf") not in self.state.get("files", ()):
                    system.set_aside(machine.CONFIG / "slurm.conf")
                self._save(installing=False)
        try:
            pwd.getpwnam("slurm")
        except KeyError:
            system.run("useradd", "--system", "--user-group", "--uid", _SLURM_UID, "--shell", "/sbin/nologin", "slurm")
        system.folder(_SAVED, 0o700, "slurm")
        system.folder(machine.ROOT / "spool")
        if self.request["slurmd"]:
            found = [line for line in system.run("slurmd", "-C").splitlines() if line.startswith("NodeName=")]
            self.state.update(hardware=found[0] if found else None, size=machine.size())

    def _put_key(self) -> bool:
        """Installs the munge key, and returns whether it changed. A package's own key differs on every machine."""
        present, given = machine.fingerprint(machine.KEY), self.request["key"]
        ours = present is not None and present == self.state.get("key")
        key = bytes.fromhex(given) if given else machine.KEY.read_bytes() if ours else os.urandom(KEY_BYTES)
        if ours and key == machine.KEY.read_bytes():
            return False
        system.folder(machine.KEY.parent, 0o700, "munge")
        system.set_aside(machine.KEY)
        system.put(machine.KEY, key, 0o400, "munge")
        self._save(key=machine.fingerprint(machine.KEY))
        return True

    def _run_daemons(self) -> None:
        request, state = self.request, self.state
        system.report(doing="starting Slurm" if self.commands else "stopping Slurm")
        moved = (state.get("conf_server"), state.get("slurmd")) != (request["conf_server"], request["slurmd"])
        for name in reversed(list(state["daemons"])):
            if name not in self.commands or (name == "slurmd" and moved):
                daemons.stop(state, name)
        if moved:
            shutil.rmtree(machine.CACHED_CONFIG, ignore_errors=True)
            machine.JOINING.touch() if request["slurmd"] else machine.JOINING.unlink(missing_ok=True)
        system.sync(state, self._scripts(), (f"{machine.ROOT}/",))
        if system.sync(state, daemons.drop_ins(self.commands), (daemons.UNITS,)):
            system.run("systemctl", "daemon-reload")
        self._save(**{key: request.get(key) for key in ("name", "controller", "slurmd", "head", "conf_server")})
        if self.commands:
            daemons.ensure_running(state, "munged", self.commands["munged"], restart=self._put_key())
            _await("munged", lambda: system.run("munge", "--no-input"))
        self._run_controller()
        if request["slurmd"]:
            daemons.ensure_running(state, "slurmd", self.commands["slurmd"], restart=False)

    def _scripts(self) -> dict[str, str]:
        if not self.request["slurmd"]:
            return {}
        name = self.request["name"]
        drain = shlex.join(["scontrol", *draining(name)])
        values = {"joining": machine.JOINING, "server": shlex.quote(self.request["conf_server"] or ""), "name": name}
        return {
            str(guard.SCRIPT): _GUARD.format(path=machine.PATH, line=guard.prolog_line()),
            str(daemons.GATE): _GATE.format(drain=drain, **values),
        }

    def _run_controller(self) -> None:
        """A change is a restart, since `scontrol reconfigure` after adding a node kills slurmctld."""
        before, wanted = self._present_files(), self.request["files"]
        try:
            known = set() if self._start_with_its_queue(wanted) else _nodes(before)
        except Refusal:
            if before and before != wanted:  # go back to the old files, so that a bad setting does not halt the queue
                with suppress(Refusal):
                    self._start_controller(before)
            raise
        if added := _nodes(wanted) - known:
            # Slurm's saved state may know an added node from earlier, with an administrator's drain that must stay.
            explained = self.client.ask("sinfo", "--noheader", "--Node", "--list-reasons", "-o", "%N").split()
            if new := added.difference(explained):
                self.client.drain(",".join(sorted(new)))
        if wanted and wanted != before:
            with suppress(Refusal):  # it returns only when every node has answered
                self.client.control("reconfigure")  # or the nodes would keep their old files

    def _start_with_its_queue(self, files: Mapping[str, str]) -> bool:
        """Says whether slurmctld's saved state had to be given up. It reads that of only two or three releases back."""
        try:
            self._start_controller(files)
            return False
        except Refusal as refusal:
            if not _OLD_STATE.search(str(refusal)):
                raise
        if not self.request["abandon"]:
            raise Refusal(
                f"slurmctld {machine.version()} cannot read the queue that another release saved in {_SAVED}",
                fix="go back to that release and upgrade by at most two releases at a time, or set "
                f"slurm.abandon_queue_of: {self.request['name']} to start with an empty queue",
            )
        daemons.stop(self.state, "slurmctld")
        system.set_aside(_SAVED)
        system.folder(_SAVED, 0o700, "slurm")
        self._start_controller(files)
        return True

    def _start_controller(self, files: Mapping[str, str]) -> None:
        texts = {str(machine.CONFIG / Path(name).name): text for name, text in files.items()}
        changed = system.sync(self.state, texts, (f"{machine.CONFIG}/",))
        self._save(plugstack="plugstack.conf" in files)
        if files:
            daemons.ensure_running(self.state, "slurmctld", self.commands["slurmctld"], restart=bool(changed))
            _await("slurmctld", lambda: self.client.ask("sinfo", "--noheader"))


def _nodes(files: Mapping[str, str]) -> set[str]:
    lines = [line for line in files.get("slurm.conf", "").splitlines() if "State=FUTURE" not in line]
    return {line.split()[0].partition("=")[2] for line in lines if line.startswith("NodeName=")}


def _await(daemon: str, answers: Callable[[], object]) -> None:
    """Waits until the daemon answers. It gives up early if the daemon has no process."""
    began = time.monotonic()
    seen_at = began
    while True:
        if procs.named(daemon)[daemon]:
            with suppress(Refusal):
                answers()
                return
            seen_at = time.monotonic()
        if time.monotonic() > min(seen_at + 3, began + START_TIMEOUT):
            raise Refusal(f"{daemon} did not come up: {machine.stderr_tail(daemon)}")
        time.sleep(0.1)


def main(booted_at: str) -> None:
    request = unframe(sys.stdin.buffer.read().strip(), SlurmSetupRequest)
    if not request:
        return
    os.umask(0o022)
    os.environ.update({**request["env"], **request["secrets"], "DEBIAN_FRONTEND": "noninteractive", "LC_ALL": "C"})
    os.environ["PATH"] = machine.PATH
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        del os.environ[name]
    for name in "http_proxy", "https_proxy":  # apt knows only these spellings
        if name.upper() in os.environ:
            os.environ.setdefault(name, os.environ[name.upper()])
    try:
        system.folder(machine.ROOT)
        with records.locked(machine.ROOT / "lock"):
            Setup(request, float(booted_at)).run()
        system.report(done=True)
    except (Refusal, OSError) as error:
        system.report(refusal=logs.Redactor(request["secrets"].values()).clean_text(str(error)))
