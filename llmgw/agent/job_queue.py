"""What the agent does for an engine that takes jobs: the first job's lock on its GPUs, and the deletion of files."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import PurePosixPath

from llmgw.agent import claims, probe
from llmgw.agent.folder import Folder
from llmgw.agent.threads import background
from llmgw.protocol.errors import Refusal
from llmgw.protocol.launch import StoredReplica

STALE_AFTER = 24 * 3600.0
_LOADED = ".loaded"


@contextmanager
def first_job(folder: Folder, launch: StoredReplica, path: str, timeout: float) -> Iterator[None]:
    """Such an engine loads its weights for its first job. So that job takes the lock that other engines load under."""
    queue, loaded = launch["queue"], folder.path / _LOADED
    if not queue or path != queue.get("submit") or not launch["cards"] or loaded.exists():
        yield
        return
    deadline = time.monotonic() + timeout

    def wait() -> None:
        if time.monotonic() > deadline:
            raise Refusal(f"another engine has been loading onto its GPU for {timeout:.0f}s")
        time.sleep(0.2)

    with ExitStack() as locks:
        claims.lock_gpus(launch["cards"], locks, wait)
        yield
        background(_hold_while_it_runs, folder, launch, locks.pop_all())


def _hold_while_it_runs(folder: Folder, launch: StoredReplica, locks: ExitStack) -> None:
    deadline = time.monotonic() + launch["start_timeout"]
    with locks, suppress(OSError):
        while probe.queued_jobs(launch["ports"]["http"], launch["queue"]) and time.monotonic() < deadline:
            (folder.path / _LOADED).touch()
            time.sleep(0.2)


def discard(folder: Folder, paths: Sequence[str], stale: Sequence[str]) -> None:
    """The engine can write these folders and may run as another user, so no link in them is followed."""
    for path in map(PurePosixPath, paths):
        with suppress(OSError), _opened(folder, path.parts[:-1]) as parent:
            os.unlink(path.name, dir_fd=parent)
    for top, _, prefix in (each.partition("/") for each in stale):
        with suppress(OSError), _opened(folder, [top]) as parent:
            for _, _, names, inner in os.fwalk(dir_fd=parent):
                for name in (name for name in names if name.startswith(prefix)):
                    if os.stat(name, dir_fd=inner, follow_symlinks=False).st_mtime < time.time() - STALE_AFTER:
                        os.unlink(name, dir_fd=inner)


@contextmanager
def _opened(folder: Folder, parts: Sequence[str]) -> Iterator[int]:
    if not parts or {"..", "/"}.intersection(parts):
        raise FileNotFoundError
    with ExitStack() as stack:
        current = None
        for part in (str(folder.scratch), *parts):
            current = os.open(part, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=current)
            stack.callback(os.close, current)
        assert current is not None
        yield current
