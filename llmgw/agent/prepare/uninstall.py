"""Keeps the installed engines within `engines_budget_gb`.

An engine is needed while a launch or a catalog names it: of any cluster, on any machine that shares the workdir. Each
launch is stored before its preparer looks for an engine, and the preparer first waits for a deletion to end. So a
deletion either sees the launch, or is over before the preparer finds the engine.
"""

from __future__ import annotations

import fcntl
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

from llmgw.agent import cache, records
from llmgw.agent.formats import Status
from llmgw.agent.home import TRIALS, Home
from llmgw.agent.prepare.context import Context
from llmgw.agent.prepare.dependencies import RESOLVERS
from llmgw.protocol.launch import Arg, EnginesNeeded, StoredLaunch
from llmgw.protocol.report import ENDED

# The kinds of dependency that are an install, or that go into an install's name. They do nothing but through `install`.
_INSTALLS = ("conda", "pypi", "python", "git", "overlay", "requirements", "expand", "python_of", "installed_python")
_TOOLS = "py-rattler-"  # what installs the others
_PACKAGES = "conda"  # their unpacked packages. An engine has hard links or copies, and runs without these


def await_end(engines: Path) -> None:
    with suppress(OSError), records.locked(engines / ".deleting", fcntl.LOCK_SH):
        pass


def uninstall(home: Home, budget: int) -> list[str]:
    """Deletes what nothing needs, the longest unused first. If a record cannot be read, it deletes nothing."""
    try:
        spare = _spare(home)
        victims = _over_budget(home.engines, spare, budget) if spare else []
        if not victims:
            return []
        with records.locked(home.engines / ".deleting"):
            still_spare, trash = _spare(home), Path(tempfile.mkdtemp(prefix=".trash", dir=home.engines))
            victims = [entry for entry in victims if entry in still_spare]
            is_idle = not any(cache.is_being_built(entry) for entry in _entries(home.engines))
            for entry in [*victims, *home.engines.glob(_PACKAGES)] if is_idle else victims:
                entry.rename(trash / entry.name)
    except (OSError, records.Damaged):
        return []
    kernels = (path for entry in victims for path in home.workdir.glob(f"kernels/*/{entry.name[:80]}-*"))
    for folder in *home.engines.glob(".trash*"), *kernels:
        shutil.rmtree(folder, ignore_errors=True)
    return [entry.name for entry in victims]


def _entries(engines: Path) -> list[Path]:
    """Also those whose install was cut off. A folder that has no lock beside it is not llmgw's."""
    return [entry for entry in engines.iterdir() if cache.lock_of(entry).exists()]


def _spare(home: Home) -> list[Path]:
    needs = _Needs(home.engines)
    for machine in (home.workdir / "machines").iterdir():
        for other in (Home(folder) for folder in machine.iterdir() if folder.is_dir()):
            needs.add_all_of(other)
    entries = (entry for entry in _entries(home.engines) if not entry.name.startswith(_TOOLS))
    spare = [entry for entry in entries if not needs.has(entry) and not cache.is_being_built(entry)]
    return sorted(spare, key=lambda entry: cache.is_complete(entry) and (entry / cache.MANIFEST).lstat().st_mtime)


def _over_budget(engines: Path, spare: list[Path], budget: int) -> list[Path]:
    """A file that several engines share by hard links counts once, for the engine that is kept the longest."""
    counted: set[int] = set()
    total = sum(cache.size(entry, counted) for entry in _entries(engines) if entry not in spare)
    sizes = {entry: cache.size(entry, counted) for entry in reversed(spare)}
    total += sum(sizes.values())
    if total + cache.size(engines / _PACKAGES, counted) <= budget:
        return []
    victims = spare[:1]  # and with it the packages
    while len(victims) < len(spare) and total - sum(sizes[entry] for entry in victims) > budget:
        victims.append(spare[len(victims)])
    return victims


class _Needs:
    """Stands in for the preparer's context, and notes each install instead of doing it."""

    def __init__(self, engines: Path) -> None:
        self.engines = engines
        self._entries: set[Path] = set()
        self._titles: tuple[str, ...] = ()
        self._paths: set[str] = set()  # as a `command` may lead into an installed engine

    def has(self, entry: Path) -> bool:
        is_named = entry in self._entries or entry.name.startswith(self._titles)
        return is_named or any(f"/{entry.name}" in path for path in self._paths)

    def add_all_of(self, home: Home) -> None:
        if needed := records.load(home.needed_engines, EnginesNeeded):
            self._add(needed["arguments"], needed["images"])
        for folder in _folders(home.replicas):
            launch = records.load(folder / "launch.json", cast("type[StoredLaunch]", StoredLaunch))
            if not launch:
                raise records.Damaged(f"{folder} has no launch")
            status = records.read(folder / "status.json", Status)
            if not (home.cluster.endswith(TRIALS) and status and status["state"] in ENDED):
                arguments = [launch["command"], launch["env"], launch.get("loading"), launch.get("trial")]
                container = launch.get("container")
                pull = container and container["pull"]
                self._add(arguments, {container["image"]: pull["reference"]} if container and pull else {})

    def _add(self, arguments: object, images: Mapping[str, str]) -> None:
        self._entries.update(self.engines / cache.image_entry_name(*image) for image in images.items())
        for dependency in self._dependencies(arguments):
            self._titles += tuple(dependency.get("titles", ()))  # whichever of these it found then
            self.resolve(dependency)

    def _dependencies(self, value: object) -> Iterator[dict[str, Any]]:
        """Also those that are resolved only in some cases, such as a converter's Python."""
        if isinstance(value, str) and self.engines.name in value:
            self._paths.add(value)
        if isinstance(value, (dict, list)):
            for each in value.values() if isinstance(value, dict) else value:
                yield from self._dependencies(each)
        if isinstance(value, dict) and value.get("need") in _INSTALLS:
            yield value

    def resolve(self, arg: Arg) -> str:
        if not isinstance(arg, dict):
            return arg if isinstance(arg, str) else "".join(map(self.resolve, arg))
        arguments = dict(arg)
        kind = arguments.pop("need")
        return str(RESOLVERS[kind](cast(Context, self), **arguments)) if kind in _INSTALLS else ""

    def install(self, entry: Path, build: object) -> Path:
        self._entries.add(entry)
        return entry


def _folders(replicas: Path) -> list[Path]:
    with suppress(FileNotFoundError):
        return [folder for folder in replicas.iterdir() if folder.is_dir()]
    return []
