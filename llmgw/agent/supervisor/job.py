"""The supervisor of a trainer or an initializer. Unlike an engine, these run to completion and leave an output."""

from __future__ import annotations

import json
import math
import shutil
import signal
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import cast

from llmgw.agent import hardware, procs
from llmgw.agent.artifacts import ArtifactStore
from llmgw.agent.records import Json
from llmgw.agent.supervisor.base import Supervisor
from llmgw.protocol.errors import ErrorKind, Refusal
from llmgw.protocol.launch import StoredJob
from llmgw.protocol.report import ProcessState, TrainingProgress

CURVE_POINTS = 100
CHECK_VRAM_EVERY = 5.0
CHECKPOINT_GRACE = 60.0  # for a job that has run out of time
MAX_GPU_LOCK = 120.0  # seconds that a trainer keeps engines from loading onto its GPUs, if it reports no step
_METRICS = ("step", "steps", "loss", "held_out_loss", "peak_mib", "examples", "tokens", "trained_tokens")


class JobSupervisor(Supervisor[StoredJob]):
    what = "it"
    _read_to = 0
    _error: str | None = None
    _finished = False
    _checkpoint_step: int | None = None  # of a checkpoint that the trainer has written, and that is no artifact yet
    _keep_scratch = False  # set if the scratch folder holds the only copy of the job's result

    def _supervise(self) -> None:
        if not self.engine:
            command = self._prepare()
            self._update_status(facts=command["facts"])
            if not command["argv"]:  # a built-in initializer, whose work was its preparation
                self._save_output(Path(command["facts"]["output"]), follow=True)
                return
            while self.launch["forms"] and not self.folder.is_released():
                self._update_status(state="waiting", message="", progress=None)
                self._pause(1)
            if self.launch["forms"] and "container" in self.launch:
                command = self._prepare()  # what the initializers fetched can be mounted now
            with ExitStack() as gpu_locks:
                self._lock_gpus(gpu_locks)
                self._start_engine(command, "work")
                self._update_status(state="running", message="")
                self._watch_until(time.monotonic() + MAX_GPU_LOCK, first_step=True)
        self._watch_until(math.inf)
        assert self.engine
        # An adopted process gives no exit code, so its progress file must say that it is done.
        code = self._exit_code(self.engine)
        if code or ((code is None or self._error) and not self._finished):
            failure = self._why_ended(self.engine)
            raise Refusal(self._error or failure.cause, failure.kind)
        self._kill_all()
        self._save_output(self.folder.scratch / "output")

    def _watch_until(self, deadline: float, first_step: bool = False) -> None:
        assert self.engine
        checked_at = 0.0
        while self.engine.alive() and time.monotonic() < deadline and not (first_step and self._has_stepped()):
            self._pause(0.5)
            self._look_after()
            if time.monotonic() > checked_at + CHECK_VRAM_EVERY:
                checked_at = time.monotonic()
                self._check_vram_limit()
        self._reap()
        self._read_progress()

    def _has_stepped(self) -> bool:
        """The counts of its examples come before it has loaded the model."""
        return not {"examples", "tokens", "trained_tokens"}.issuperset(self.status.get("training", {}))

    def _look_after(self) -> None:
        self._read_progress()
        if step := self._checkpoint_step:
            self._checkpoint_step = None
            self._keep_checkpoint(step)
        timeout = self.launch.get("timeout")
        if timeout and self.engine and self.clock.now() > self.status["since"] + timeout:
            self._drain(self.engine, CHECKPOINT_GRACE)
            if not self._finished:
                raise Refusal("it has trained for as long as its timeout allows")

    def _keep_checkpoint(self, step: int) -> None:
        """The oldest stays, since the controller may be copying it. If the disk is full, the job goes on."""
        if not (name := self.launch["checkpoint"]):
            return
        artifacts = ArtifactStore(self.folder.home.artifacts)
        steps = sorted(int(item.rpartition("-")[2]) for item in artifacts.items() if item.startswith(f"{name}-"))
        with suppress(OSError, Refusal):
            if step > max(steps, default=0):
                artifacts.seal(f"{name}-{step}", self.folder.scratch / "checkpoint")
                for earlier in steps[1:]:
                    artifacts.drop(f"{name}-{earlier}")

    def _check_vram_limit(self) -> None:
        limit = self.launch["replica"].get("share_mib")
        if not limit:
            return
        for gpu, mib in hardware.held_by({process.pid for process in self._processes()}):
            if mib > limit:
                raise Refusal(f"it holds {mib} MiB of GPU {gpu.index}, and its VRAM limit is {limit}")

    def _read_progress(self) -> None:
        """Malformed lines are ignored, since the user's script writes them."""
        training: Json = dict(self.status.get("training") or {})
        path = self.folder.scratch / "work" / ".progress"
        with suppress(OSError), path.open("rb") as file:
            file.seek(self._read_to)
            while (line := file.readline(2**16)).endswith(b"\n") or len(line) == 2**16:
                self._read_to = file.tell()
                with suppress(ValueError, AttributeError, RecursionError):
                    self._parse_progress(json.loads(line), training)
        if training:
            self._update_status(training=cast(TrainingProgress, training))

    def _parse_progress(self, reported: Json, training: Json) -> None:
        self._error, self._finished = (
            str(reported.get("error") or self._error or "")[:1000],
            reported.get("done") is True,
        )
        if type(step := reported.get("checkpoint")) is int and 0 < step < 1e15:
            self._checkpoint_step = step
        metrics = {
            key: reported[key]
            for key in _METRICS
            if type(reported.get(key)) in (int, float) and 0 <= reported[key] < 1e15
        }
        training.update({key: round(value, 4) if "loss" in key else int(value) for key, value in metrics.items()})
        curve = training.get("curve", [])
        if "loss" in metrics and "step" in metrics and (not curve or training["step"] > curve[-1][0]):
            # The latest point is always shown. It is kept only if it is far enough from the point before.
            stride = max(training.get("steps", 0), training["step"]) / CURVE_POINTS
            crowded = len(curve) > 1 and curve[-1][0] - curve[-2][0] < stride
            curve = [*(curve[:-1] if crowded else curve), [training["step"], training["loss"]]]
            training["curve"] = curve if len(curve) <= 1.5 * CURVE_POINTS else curve[::-2][::-1]

    def _save_output(self, output: Path, follow: bool = False) -> None:
        item, artifacts = self.launch["output"], ArtifactStore(self.folder.home.artifacts)
        if not item:
            return
        self._update_status(message="saving its output")
        extra = {}
        if about := self.launch["about"]:
            metrics = {key: value for key, value in self.status.get("training", {}).items() if key != "curve"}
            about = {**about, "base_revision": self.status["facts"].get("base_revision") or None, **metrics}
            extra["llmgw.json"] = (json.dumps(about, indent=1) + "\n").encode()
        try:
            shared = Path(self.launch["shared"]) if self.launch["shared"] else None
            (ArtifactStore(shared) if shared else artifacts).seal(item, output, extra, follow)
            if shared:
                artifacts.link(item, shared)
        except OSError as error:
            self._keep_scratch = True
            raise Refusal(f"its output cannot be saved: {error}", ErrorKind.NODE) from None

    def _drain(self, engine: procs.Process, grace: float) -> None:
        """The built-in trainer is told by a file, since torchrun would give it only 30 s after a signal."""
        if self.launch["stops_by_file"]:
            (self.folder.scratch / "stop").touch()
        else:
            engine.signal(signal.SIGTERM)
        deadline = time.monotonic() + grace
        while engine.alive() and time.monotonic() < deadline:
            self._update_status(message="writing its checkpoint")
            self._sleep(0.1)
        self._read_progress()

    def _end(self, state: ProcessState, message: str = "") -> None:
        """A rank may end before its own request to stop has come, so a checkpoint is kept however it ends."""
        checkpoint = self.folder.scratch / "checkpoint"
        done = state == "stopped" and not self.folder.stop_request()
        with suppress(OSError, Refusal):
            if not done and self.engine and self.launch["checkpoint"] and any(checkpoint.iterdir()):
                ArtifactStore(self.folder.home.artifacts).seal(self.launch["checkpoint"], checkpoint)
        if not self._keep_scratch:
            shutil.rmtree(self.folder.scratch, ignore_errors=True)
        super()._end("done" if done else state, message)
