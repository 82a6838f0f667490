"""What a job trains on: its files from the repo, its training data, and the id of the run that follows from them."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import replace

from llmgw.config.entry import Entry
from llmgw.config.files import Files
from llmgw.config.problems import ConfigError, Problem
from llmgw.config.training_data import MAX_BYTES, Examples, first_reading, read_examples
from llmgw.model.digest import run_id
from llmgw.model.lock import Lock
from llmgw.model.source import FORM, hub_source
from llmgw.model.training import HELD_OUT_FILE, PAIRS_FILE, FirstReading, Job, Reading

MAX_FILES_BYTES = 64 * 2**20


class Inputs:
    def __init__(self, job: Job, layers: list[Entry], files: Files, lock: Lock, warnings: list[str]) -> None:
        self._job, self._files, self._lock, self._warnings = job, files, lock, warnings
        self._copied = self._read_files(next((layer for layer in reversed(layers) if "files" in layer), layers[-1]))
        self._examples: dict[str, Examples] = {}  # these three by the name of the trainer's file
        self._first: dict[str, Examples | None] = {}
        self._datasets: dict[str, str] = {}
        self._refusals: list[str] = []
        self._differences: list[str] = []
        for name, owner in (PAIRS_FILE, layers[-1]), (HELD_OUT_FILE, layers[-1].child("gate")):
            try:
                if "data" in owner:
                    self._read_data(name, owner)
            except ConfigError as error:
                owner.refuse_file("data", error)

    @property
    def longest(self) -> int | None:
        """The longest example in characters, if the repo has them all."""
        return None if self._datasets else max((each.longest for each in self._examples.values()), default=None)

    def job(self) -> Job:
        job = self._with(self._examples, replace(self._job, datasets=self._datasets))
        first = {name: examples for name, examples in self._first.items() if examples}
        if not self._differences or first.keys() != self._first.keys():
            return replace(job, refusal=next(iter(self._refusals), None))
        then = self._with(first, job)
        reading = FirstReading(then.run, then.data_digest, self._differences[0], then.files)
        return replace(job, first_reading=reading, refusal=next(iter(self._refusals), None))

    def _with(self, examples: Mapping[str, Examples], job: Job) -> Job:
        digests = {name: hashlib.sha256(data).hexdigest() for name, data in self._copied.items()}
        digests |= {name: each.digest for name, each in examples.items()}
        files = self._copied | {name: each.file for name, each in examples.items()}
        return replace(job, files=files, data_digest=digests.get(PAIRS_FILE), run=run_id(job, digests))

    def _read_data(self, name: str, owner: Entry) -> None:
        path = owner["data"]
        if path.startswith("hf://"):
            path = path.replace("hf://datasets/", "hf://", 1) if path.count("/") > 3 else path
            if not hub_source(path):
                owner.refuse("data", f"{path[:200]} is not of the form {FORM}")
        if path.startswith(("hf://", "/", "~/")) and not self._is_in_the_repo(path):
            self._datasets[name] = self._lock.pin_dataset(path)
            return
        data, reading = self._files.read_bytes(path, MAX_BYTES), self._job.reading
        first = self._first[name] = first_reading(path, data) if reading == Reading() else None
        try:
            examples = self._examples[name] = read_examples(path, data, reading)
        except ConfigError as error:
            if not first:
                raise
            # A fleet may have run it, and must go on reconciling.
            problem = error.problems[0]
            place = f"{path}:{problem.line}" if problem.line else path
            why = f"{place}: {'; '.join(filter(None, (problem.message, problem.hint)))}"
            self._refusals.append(why)
            self._differences.append(path)
            self._examples[name] = Examples([(0, {"refused": hashlib.sha256(data).hexdigest()})])
            self._warnings.append(f"{why}; the job {self._job.name} starts no new run until that is fixed")
            return
        self._warnings += [f"{path}: {note}" for note in examples.notes]
        if first and first.digest != examples.digest:
            now = dict(examples.found)
            line = next((line for line, example in first.found if now.get(line) != example), 1)
            self._differences.append(f"line {line} of {path}")

    def _is_in_the_repo(self, path: str) -> bool:
        """Earlier releases took a whole path, if it led into the repo."""
        return os.path.realpath(path).startswith(os.path.join(self._files.root, "")) and path.startswith("/")

    def _read_files(self, owner: Entry) -> dict[str, bytes]:
        found: dict[str, bytes] = {}
        for index, name in enumerate(owner.get("files", ())):
            try:
                found |= self._tree(name, MAX_FILES_BYTES - sum(map(len, found.values())))
            except ConfigError as error:
                owner.refuse_file(("files", index), error)
        return found

    def _tree(self, name: str, room: int) -> Mapping[str, bytes]:
        """A folder stands for the files in it. Each keeps its path from the config's root, less any leading `..`."""
        found = {}
        for path in self._files.below(name):
            parts = (part for part in os.path.normpath(path).split("/") if part not in ("..", ""))
            data = found["/".join(parts)] = self._files.read_bytes(path, MAX_FILES_BYTES)
            if (room := room - len(data)) < 0:
                raise ConfigError([Problem(name, 0, f"a job's files may have {MAX_FILES_BYTES // 2**20} MiB in all")])
        return found
