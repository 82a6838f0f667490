"""The trial of an engine, for `llmgw doctor --engines`: it is installed, checked, started, asked and stopped.

A trial has records of its own beside the cluster's, so no plan sees it as a replica. It ends by itself.
"""

from __future__ import annotations

import json
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack
from http.client import HTTPException

from llmgw.agent import hardware, logs, probe, procs, replicas
from llmgw.agent.home import Home
from llmgw.agent.replica import ENDED, Folder
from llmgw.agent.supervisor import Supervisor, death
from llmgw.agent.wire import Json
from llmgw.protocol.errors import ErrorKind, Refusal

ANSWER_PATIENCE = 300.0
_LINES = 400  # vLLM prints the cause of a failure well before its last traceback
_MARK = "llmgw: trial stage "


def follow(cluster: Home, node: str, launch: Json, secrets: dict[str, str]) -> Iterator[Json]:
    """Starts the trial, or joins it if it runs. Yields what it is doing, and at last its `stages`."""
    home = Home.open(str(cluster.workdir), f"{cluster.cluster}+trials")
    folder = Folder(home, launch["replica"]["id"])
    with home.lock():
        replicas.start(home, node, launch, secrets)
    said = None
    while True:
        with home.lock():
            replicas.listing(home, node)  # it records the end of a supervisor that was killed
            status = folder.read("status")
        if status["state"] in ENDED:
            break
        if status.get("message") not in (said, None, ""):
            said = status["message"]
            yield {"doing": said}
        time.sleep(0.2)
    stages = status.get("stages", {})
    if status["state"] == "failed":
        failure = {
            "error": status["message"],
            "kind": status.get("kind", ErrorKind.NODE),
            "lines": _lines_of_stage(folder),
        }
        stages[status.get("stage", "install")] = failure
    yield {"stages": stages, "log": str(folder.log)}


def _lines_of_stage(folder: Folder) -> list[str]:
    lines = [line[:400] for line in logs.tail(folder.log, _LINES)]
    return lines[max((at + 1 for at, line in enumerate(lines) if line.startswith(_MARK)), default=0) :]


class TrialSupervisor(Supervisor):
    """A check that fails does not keep the others from running. Any other failure ends the trial."""

    def _live(self) -> None:
        if self.engine:
            raise Refusal("the trial lost its supervisor", ErrorKind.NODE)
        trial = self.launch["trial"]
        self._begin("install")
        checks = {name: self._prepare("check", name) for name in trial["checks"]}
        passed = [self._check(name, command) for name, command in checks.items()]
        if not (all(passed) and trial["exchanges"]):
            return
        self._begin("model")
        command = self._prepare()
        self._begin("start")
        with ExitStack() as turns:
            self._wait_for_turn(turns)
            self._start_engine(command)
            self._await_ready()
        self._begin("answer")
        for exchange in trial["exchanges"]:
            self._ask(exchange)
        gpus = hardware.read_gpus({process.pid for process in self.folder.processes()})["gpus"]
        self._record("answer", held={gpu["uuid"]: gpu["own_mib"] for gpu in gpus if gpu["own_mib"]})
        procs.kill_all(self.folder.processes, patience=10)

    def _begin(self, stage: str) -> None:
        os.write(self.pipe, f"{_MARK}{stage}\n".encode())
        self._note(stage=stage)

    def _record(self, stage: str, **result: object) -> None:
        self._note(stages={**self.status.get("stages", {}), stage: result})

    def _check(self, name: str, command: Json) -> bool:
        self._begin(name)
        child = self._spawn_as_engine(command)
        self._note(message=f"checking: {name}", progress=None)
        limit = self.launch["start_timeout"]
        deadline = time.monotonic() + limit
        while child.pid not in self.exits and time.monotonic() < deadline:
            self._pause(1)
        code = self.exits.get(child.pid)
        procs.kill_all(self.folder.processes, patience=10)
        self.log.flush()
        if code == 0:
            self._record(name)
        else:
            error = f"the check was not done after {limit:.0f}s" if code is None else death(code, "the check")
            self._record(name, error=error, kind=ErrorKind.ENGINE, lines=_lines_of_stage(self.folder))
        return code == 0

    def _ask(self, exchange: Json) -> None:
        path, body = exchange["path"], exchange["body"] and json.dumps(exchange["body"]).encode()
        headers = {"Content-Type": "application/json", **probe.login(self.launch)}
        deadline = time.monotonic() + ANSWER_PATIENCE
        while True:
            try:
                with probe.request(self.port, path, ANSWER_PATIENCE, "POST" if body else "GET", body, headers) as reply:
                    said = reply.read(2**16).decode(errors="replace")
            except (OSError, HTTPException) as error:
                raise Refusal(f"{path} does not answer ({error})") from None
            if reply.status == 200 and exchange["expected"] in said:
                return
            if body or time.monotonic() > deadline:
                raise Refusal(f'{path} answers {reply.status} without "{exchange["expected"]}": {said[:300]}')
            self._pause(0.5)
