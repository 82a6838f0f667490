"""Runs Slurm's commands, with as much privilege as the site's settings call for."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from collections.abc import Collection, Mapping
from functools import cached_property

from llmgw.agent import procs
from llmgw.agent.slurm import fields
from llmgw.agent.slurm.fields import Fields
from llmgw.protocol.errors import ErrorKind, Refusal
from llmgw.protocol.slurm import DRAIN_REASON

TIMEOUT = 4.0  # with slurmctld down, Slurm's commands would retry for longer than llmgw waits for a report
NEEDS_PRIVILEGE = "the SSH user must be root, one of Slurm's administrators, or have passwordless sudo for scontrol"
_DENIED = re.compile(r"Invalid user id|Access/permission denied")
# Only these reach a command. Others, such as SQUEUE_FORMAT or SBATCH_TIMELIMIT, would change what it does.
_VARIABLES = ("PATH", "HOME", "TZ", "LD_LIBRARY_PATH", "SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_SACK_SOCKET")
_EVERYTHING = ("--all", "--local")  # hidden partitions too, and no other cluster of a federation


class Client:
    """It reads Slurm's settings once, so make a new one to see a change to them."""

    def __init__(self, folder: str | None = None, conf_server: str | None = None) -> None:
        self._folder = os.path.expanduser(folder or "")
        self._own = {"SLURM_CONF_SERVER": conf_server} if conf_server else {}

    def path(self, program: str) -> str:
        """sudo has a PATH of its own, and its rules name whole paths."""
        path = os.path.join(self._folder, program)
        return shutil.which(path) or path

    def ask(self, program: str, *args: str, sudo: bool = False) -> str:
        env = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
        env.update(self._own, SLURM_TIME_FORMAT="%s", LC_ALL="C")
        variables = ["env", *(f"{name}={value}" for name, value in self._own.items())] if self._own else []
        argv = [*(["sudo", "-n", *variables] if sudo else []), self.path(program), *args]
        try:
            done = subprocess.run(
                argv, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=TIMEOUT, check=False
            )
        except OSError as error:
            raise Refusal(f"{argv[0]} cannot be run: {error.strerror}") from None
        except subprocess.TimeoutExpired:
            raise Refusal(f"Slurm's controller does not answer {program}") from None
        if done.returncode:
            output = " ".join((done.stderr.strip() or done.stdout).decode(errors="replace").split())
            by_sudo = sudo and re.search(r"sudo(ers)?\b|is not allowed to", output)
            kind = ErrorKind.DENIED if by_sudo or _DENIED.search(output) else ErrorKind.REFUSED
            raise Refusal(output[-300:] if by_sudo else f"{program} says: {output[:300]}", kind)
        return done.stdout.decode(errors="replace")

    def control(self, *args: str) -> str:
        """The SSH user may be one of Slurm's administrators, and then needs no sudo."""
        try:
            return self.ask("scontrol", *args)
        except Refusal as refusal:
            if refusal.kind is not ErrorKind.DENIED or not os.geteuid():
                raise
        return self._as_root(*args)

    def _as_root(self, *args: str) -> str:
        try:
            return self.ask("scontrol", *args, sudo=True)
        except Refusal as refusal:
            if refusal.kind is ErrorKind.DENIED or not shutil.which("sudo"):
                raise Refusal(f"{NEEDS_PRIVILEGE} ({refusal})", ErrorKind.DENIED) from None
            raise

    @cached_property
    def config(self) -> Fields:
        return fields.settings(self.ask("scontrol", "show", "config"))

    @cached_property
    def is_administrator(self) -> bool:
        if not (uid := os.geteuid()) or self.config.get("SlurmUser", "").endswith(f"({uid})"):
            return True
        try:
            shown = self.ask("scontrol", "show", "assoc_mgr", "flags=users", f"users={procs.user_name(uid)}")
        except Refusal:
            return False
        return bool(re.search(rf"\({uid}\) .* AdminLevel=(Operator|Administrator)", shown))

    @cached_property
    def is_blind(self) -> bool:
        """Whether Slurm would leave other users' jobs out of its answers to this user, and not say so."""
        private = fields.words(self.config.get("PrivateData", ""))
        return bool({"jobs", "nodes", "partitions", "reservations"}.intersection(private)) and not self.is_administrator

    def show(self, *args: str) -> str:
        words = (*_EVERYTHING, "--details", "show", *args)
        return self._as_root(*words) if self.is_blind else self.ask("scontrol", *words)

    def squeue(self, *options: str, columns: Mapping[str, str]) -> list[Fields]:
        """`columns` has squeue's name for each of the fields, by the name that scontrol gives it."""
        layout = ",".join(f"{column}:0\t" for column in columns.values())
        listed = self.ask("squeue", *_EVERYTHING, "--noheader", "--Format", layout, *options)
        return [dict(zip(columns, map(fields.value, line.split("\t")))) for line in listed.splitlines()]

    def nodes(self, names: Collection[str] = ()) -> dict[str, Fields]:
        """With no names, every node."""
        found = {}
        for record in fields.records(self.show("node", *([",".join(names)] if names else [])), "NodeName"):
            node = fields.fields(record)
            reason = re.search(r"^ +Reason=(.*?)(?: \[[^][]*@[^][]*\])?$", record, re.MULTILINE)
            found[node["NodeName"]] = {**node, "Reason": reason[1] if reason else ""}
        return found

    def node(self, name: str) -> Fields:
        node = self.nodes([name]).get(name)
        if not node or not node.get("State"):
            raise Refusal(f"scontrol shows no state for {name}")
        return node

    @cached_property
    def partitions(self) -> dict[str, Fields]:
        found = map(fields.fields, fields.records(self.show("partition"), "PartitionName"))
        return {partition["PartitionName"]: partition for partition in found}

    @cached_property
    def reservations(self) -> str:
        return self.show("reservation")

    def drain(self, nodes: str) -> None:
        self.control(*draining(nodes))


def draining(nodes: str) -> list[str]:
    """scontrol's arguments for llmgw's drain."""
    return ["update", f"NodeName={nodes}", "State=DRAIN", f"Reason={DRAIN_REASON}"]
