"""The supervisor of a trial: it installs an engine, checks it, starts it, asks it and stops it."""

from __future__ import annotations

import json
import os
import shutil
import time
from contextlib import ExitStack
from http.client import HTTPException

from llmgw.agent import claims, hardware, logs, probe
from llmgw.agent.folder import Folder
from llmgw.agent.messages import PreparedCommand
from llmgw.agent.supervisor.base import exit_message
from llmgw.agent.supervisor.replica import ReplicaSupervisor
from llmgw.protocol.doctor import StageFailed, StagePassed
from llmgw.protocol.errors import ErrorKind, Refusal
from llmgw.protocol.launch import Exchange

ANSWER_TIMEOUT = 300.0
_LINES = 400  # vLLM prints the cause of a failure well before its last traceback
_MARK = "llmgw: trial stage "


def lines_of_stage(folder: Folder) -> list[str]:
    lines = [line[:400] for line in logs.tail(folder.log, _LINES)]
    return lines[max((at + 1 for at, line in enumerate(lines) if line.startswith(_MARK)), default=0) :]


class TrialSupervisor(ReplicaSupervisor):
    """A check that fails does not keep the others from running. Any other failure ends the trial."""

    def _supervise(self) -> None:
        if self.engine:
            raise Refusal("the trial lost its supervisor", ErrorKind.NODE)
        trial = self.launch["trial"]
        self._begin("install")
        if trial.get("prefetch"):
            self._prepare()
            self._record("install", {"held": {}})
            return
        checks = {name: self._prepare("check", name) for name in trial["checks"]}
        passed = [self._check(name, command) for name, command in checks.items()]
        if trial.get("install"):
            self._install()
        if not (all(passed) and trial["exchanges"]):
            return
        self._begin("model")
        command = self._prepare()
        self._begin("start")
        with ExitStack() as gpu_locks:
            self._lock_gpus(gpu_locks)
            self._start_engine(command)
            self._await_health()
        self._begin("answer")
        for exchange in trial["exchanges"]:
            self._ask(exchange)
        held = hardware.held_by({process.pid for process in self._processes()})
        self._record("answer", {"held": {gpu.uuid: mib for gpu, mib in held}})
        self._kill_all()

    def _pause(self, seconds: float, *descriptors: int) -> bool:
        if self.launch["trial"].get("prefetch") and not claims.is_waited_for(self.folder.home, self.folder.id):
            raise Refusal("the command that asked for it has ended", ErrorKind.NODE)
        return super()._pause(seconds, *descriptors)

    def _install(self) -> None:
        command = self._prepare("install")
        program, path = command["argv"][0], command["env"].get("PATH")
        if "container" not in self.launch and not shutil.which(program, path=path):
            raise Refusal(f"{program} cannot be run: there is no such program")
        self._record("install", {"held": {}})

    def _begin(self, stage: str) -> None:
        os.write(self.pipe, f"{_MARK}{stage}\n".encode())
        self._update_status(stage=stage)

    def _record(self, stage: str, result: StageFailed | StagePassed) -> None:
        self._update_status(stages={**self.status.get("stages", {}), stage: result})

    def _check(self, name: str, command: PreparedCommand) -> bool:
        self._begin(name)
        child = self._spawn_as_engine(command)
        self._update_status(message=f"checking: {name}", progress=None)
        limit = self.launch["start_timeout"]
        deadline = time.monotonic() + limit
        while child.pid not in self.exits and time.monotonic() < deadline:
            self._pause(1)
        code = self.exits.get(child.pid)
        self._kill_all()
        self.log.flush()
        if code == 0:
            self._record(name, {"held": {}})
        else:
            error = f"the check was not done after {limit:.0f}s" if code is None else exit_message(code, "the check")
            self._record(name, {"error": error, "kind": ErrorKind.ENGINE, "lines": lines_of_stage(self.folder)})
        return code == 0

    def _ask(self, exchange: Exchange) -> None:
        path, body = exchange["path"], json.dumps(exchange["body"]).encode() if exchange["body"] else None
        headers = {"Content-Type": "application/json", **probe.auth_header(self.launch)}
        deadline = time.monotonic() + ANSWER_TIMEOUT
        while True:
            try:
                with probe.request(self.port, path, ANSWER_TIMEOUT, "POST" if body else "GET", body, headers) as reply:
                    answer = reply.read(2**16).decode(errors="replace")
            except (OSError, HTTPException) as error:
                raise Refusal(f"{path} does not answer ({error})") from None
            if reply.status == 200 and exchange["expected"] in answer:
                return
            if body or time.monotonic() > deadline:
                raise Refusal(f'{path} answers {reply.status} without "{exchange["expected"]}": {answer[:300]}')
            self._pause(0.5)
