"""Keeps munged, slurmctld and slurmd running: under systemd, or else each under a shell loop that restarts it.

The stored state has that loop's process under the key "warden".
"""

from __future__ import annotations

import shlex
import shutil
import signal
import subprocess
import time
from pathlib import Path

from llmgw.agent import procs
from llmgw.agent.records import Json
from llmgw.agent.slurm import machine, system

UNITS = "/etc/systemd/system/"
GATE = machine.ROOT / "gate"
_MARK = "LLMGW_SLURM_DAEMON"
_RESTART_LOOP = """while :; do
  [ ! -f {log} ] || [ "$(wc -c <{log})" -lt 8000000 ] || mv {log} {log}.1
  {{ {command}; }} >>{log} 2>&1
  sleep 1
done"""
_DROP_IN = """# Written by llmgw.
[Unit]
ConditionPathExists=
StartLimitIntervalSec=0

[Service]
{own}Restart=always
RestartSec=2
"""


def _unit(name: str) -> str:
    return "munge.service" if name == "munged" else f"{name}.service"


def drop_ins(commands: dict[str, list[str]]) -> dict[str, str]:
    """Overrides for the distribution's systemd units. munge's unit only needs to be restarted without limit."""
    if not machine.has_systemd():
        return {}
    texts = {}
    for name, argv in commands.items():
        command = shlex.join([shutil.which(name) or name, *argv]).replace("%", "%%")
        own = "" if name == "munged" else f"Type=simple\nExecStart=\nExecStart={command}\n"
        own += f"ExecStartPre={GATE}\nKillMode=process\n" if name == "slurmd" else ""
        texts[f"{UNITS}{_unit(name)}.d/llmgw.conf"] = _DROP_IN.format(own=own)
    return texts


def ensure_running(state: Json, name: str, argv: list[str], restart: bool) -> None:
    """Running jobs survive a restart of any of the three."""
    before = state["daemons"].get(name, {})
    restart = restart or before.get("argv") != argv
    if machine.has_systemd():
        system.run("systemctl", "enable", _unit(name))
        system.run("systemctl", "restart" if restart else "start", *["--no-block"] * (name == "slurmd"), _unit(name))
        state["daemons"][name] = {"argv": argv}
    elif restart or not procs.recorded(before, "warden"):
        stop(state, name)
        state["daemons"][name] = {"argv": argv, "warden": _start_restart_loop(name, argv)}


def _start_restart_loop(name: str, argv: list[str]) -> procs.Process | None:
    system.folder(machine.LOGS)
    user = ["setpriv", "--reuid=munge", "--regid=munge", "--init-groups"] if name == "munged" else []
    command = (f"{GATE} && " if name == "slurmd" else "") + shlex.join([*user, name, *argv])
    if name == "munged":
        system.folder(Path("/run/munge"), owner="munge")
    child = subprocess.Popen(
        ["/bin/sh", "-c", _RESTART_LOOP.format(log=machine.LOGS / f"{name}.log", command=command)],
        env={"PATH": machine.PATH, _MARK: name},
        cwd="/",
        start_new_session=True,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    return procs.find(child.pid)


def _daemon_processes(name: str) -> set[procs.Process]:
    """The daemons of this name that llmgw started. Their children are jobs, and are left out."""
    return {process for process in procs.named(name)[name] if procs.environment(process.pid).get(_MARK) == name}


def stop(state: Json, name: str) -> None:
    before = state["daemons"].pop(name, {})
    if machine.has_systemd():
        system.run("systemctl", "disable", "--now", _unit(name))
        return
    if restart_loop := procs.recorded(before, "warden"):
        restart_loop.signal(signal.SIGKILL)
        time.sleep(0.05)  # so that a daemon which the loop has just forked can be found by name
    for process in _daemon_processes(name):
        process.signal(signal.SIGTERM)
    deadline = time.monotonic() + 60  # slurmctld saves its queue as it ends
    while _daemon_processes(name) and time.monotonic() < deadline:
        time.sleep(0.05)
    procs.kill_all(lambda: _daemon_processes(name), timeout=5)
