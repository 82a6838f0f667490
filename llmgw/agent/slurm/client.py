"""Slurm's commands, and what their output means."""

from __future__ import annotations

import os
import re
import subprocess

from llmgw.protocol.errors import ErrorKind, Refusal
from llmgw.protocol.slurm import DRAIN_REASON, QueueView, SlurmReport

TIMEOUT = 4.0  # with slurmctld down, Slurm's commands would retry for longer than llmgw waits for a report
_STATES_THAT_HOLD_A_NODE = "RUNNING,COMPLETING,CONFIGURING,SUSPENDED,STOPPED"
_STARVED = re.compile(r"Resources|ReqNodeNotAvail|NodeDown|Nodes required for job are")
_DENIED = re.compile(r"Invalid user id|Access/permission denied")
# A user's defaults for these commands would change what they print.
_USER_DEFAULTS = ("SQUEUE_", "SINFO_", "SCONTROL_")


class Client:
    def __init__(self, folder: str | None = None, conf_server: str | None = None) -> None:
        self._folder = os.path.expanduser(folder or "")
        self._own = {"SLURM_CONF_SERVER": conf_server} if conf_server else {}

    def ask(self, program: str, *args: str, sudo: bool = False) -> str:
        env = {name: value for name, value in os.environ.items() if not name.startswith(_USER_DEFAULTS)}
        env.update(self._own, SLURM_TIME_FORMAT="%s", LC_ALL="C")
        variables = ["env", *(f"{name}={value}" for name, value in self._own.items())] if self._own else []
        argv = [*(["sudo", "-n", *variables] if sudo else []), os.path.join(self._folder, program), *args]
        try:
            done = subprocess.run(
                argv, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=TIMEOUT, check=False
            )
        except OSError as error:
            raise Refusal(f"{argv[0]} cannot be run: {error.strerror}") from None
        except subprocess.TimeoutExpired:
            raise Refusal(f"Slurm's controller does not answer {program}") from None
        if done.returncode:
            output = (done.stderr.strip() or done.stdout).decode(errors="replace")
            kind = ErrorKind.DENIED if _DENIED.search(output) else ErrorKind.REFUSED
            raise Refusal(f"{program} says: {' '.join(output.split())[:300]}", kind)
        return done.stdout.decode(errors="replace")

    def control(self, *args: str) -> None:
        """The SSH user may be one of Slurm's administrators, and then needs no sudo."""
        try:
            self.ask("scontrol", *args)
        except Refusal as refusal:
            if refusal.kind is not ErrorKind.DENIED or not os.geteuid():
                raise
            try:
                self.ask("scontrol", *args, sudo=True)
            except Refusal as second:
                needs = (
                    "the SSH user must be root, one of Slurm's administrators, or have passwordless sudo for scontrol"
                )
                raise Refusal(f"{needs} ({second})") from None

    def node(self, name: str) -> SlurmReport:
        """The jobs are read last, so that a job that started just before a drain is not missed."""
        shown = self.ask("scontrol", "show", "node", name)
        state = re.search(r"^\s+State=(\S+)", shown, re.MULTILINE)
        reason = re.search(r"^\s+Reason=(.*?)(?: \[[^][]*@[^][]*\])?$", shown, re.MULTILINE)
        if not state:
            raise Refusal(f"scontrol shows no state for {name}")
        ends = list(self.jobs(name).values())
        limited = ends and all(end.isdigit() for end in ends)
        jobs_end = max(map(int, ends)) if limited else None
        return {"state": state[1], "reason": reason[1] if reason else None, "jobs": len(ends), "jobs_end": jobs_end}

    def jobs(self, nodes: str) -> dict[str, str]:
        """Each job that holds one of the nodes, with the end of its time limit."""
        listed = self.ask(
            "squeue", "--all", "--noheader", "--nodelist", nodes, "--states", _STATES_THAT_HOLD_A_NODE, "-o", "%A %l %e"
        )
        rows = (line.split() for line in listed.splitlines())
        return {row[0]: "" if row[1] == "UNLIMITED" else row[2] for row in rows if len(row) == 3}

    def queue(self) -> QueueView:
        rows = [line.split(" ", 2) for line in self.ask("squeue", "--all", "--noheader", "-o", "%t %D %r").splitlines()]
        widths = [int(row[1]) for row in rows if row[0] == "PD" and _STARVED.match(row[-1]) and row[1].isdigit()]
        states = self.ask("sinfo", "--all", "--noheader", "--Node", "-o", "%N %T") if rows else ""
        busy = set(re.findall(r"^(\S+) (?:allocated|mixed|completing|draining)", states, re.MULTILINE))
        return {"jobs": len(rows), "starved": len(widths), "widest": max(widths, default=0), "busy": sorted(busy)}

    def drain(self, nodes: str) -> None:
        self.control(*draining(nodes))


def draining(nodes: str) -> list[str]:
    """scontrol's arguments for llmgw's drain."""
    return ["update", f"NodeName={nodes}", "State=DRAIN", f"Reason={DRAIN_REASON}"]
