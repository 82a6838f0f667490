"""Runs `setup` as root, detached, since installing can take longer than a connection lasts."""

from __future__ import annotations

import os
import subprocess
import threading
from typing import Callable

from llmgw.agent import logs, procs, records
from llmgw.agent.clock import since_boot
from llmgw.agent.formats import SetupRun
from llmgw.agent.home import Home
from llmgw.agent.messages import SetupMessage
from llmgw.agent.slurm import machine
from llmgw.protocol.errors import ErrorKind, Refusal
from llmgw.protocol.framing import frame, unframe
from llmgw.protocol.slurm import SlurmReport, SlurmSetupRequest

NEEDS_ROOT = '"managed: true" needs the SSH user to be root, or to have passwordless sudo'


def _as_root(*argv: str) -> list[str]:
    return [*(["sudo", "-n"] if os.geteuid() else []), *argv]


def begin(home: Home, request: SlurmSetupRequest, ended: Callable[[], object]) -> None:
    if "doing" in status(home):
        raise Refusal("Slurm is being set up here already", ErrorKind.MOVED)
    python, *args = procs.own_program("slurm-setup", str(home.clock.now() - since_boot()))
    run: SetupRun = {"digest": request["digest"], "at": home.clock.now()}
    with (home.records / "slurm-setup.log").open("wb") as output:
        try:
            child = subprocess.Popen(
                _as_root(python, "-B", *args),
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        except FileNotFoundError:
            records.write(home.records / "slurm-setup.json", run)
            output.write(b"sudo: it is not installed\n")
            return
    records.write(home.records / "slurm-setup.json", {**run, "process": procs.find(child.pid)})

    def feed_and_wait() -> None:
        child.communicate(frame(request))
        ended()

    threading.Thread(target=feed_and_wait, daemon=True).start()


def status(home: Home) -> SlurmReport:
    """What the latest run is `doing`, or how it `failed`."""
    path, log = home.records / "slurm-setup.json", home.records / "slurm-setup.log"
    run = records.read(path, SetupRun)
    if not run or not log.exists():
        return {}
    running, lines = procs.recorded(run, "process"), logs.tail(log, 2000)
    last = next(filter(None, (unframe(line.encode(), SetupMessage) for line in reversed(lines))), SetupMessage())
    if running:
        return {"doing": last.get("doing", "configuring Slurm")}
    if last.get("done"):
        return {}
    last_line = next((line for line in reversed(lines) if line.strip()), "")
    message = last.get("refusal") or (
        f"{NEEDS_ROOT} ({last_line})" if last_line.startswith("sudo") else "it was cut off"
    )
    began, ended = path.stat().st_mtime, log.stat().st_mtime
    return {"failed": {"digest": run["digest"], "at": run.get("at", began) + max(0, ended - began), "message": message}}


def munge_key(home: Home) -> str:
    done = subprocess.run(_as_root("cat", str(machine.KEY)), stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if done.returncode or not machine.state(home.cluster).get("key"):
        raise Refusal(f"its munge key cannot be read: {done.stderr.decode(errors='replace').strip() or 'it has none'}")
    return done.stdout.hex()
