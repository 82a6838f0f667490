"""Keeps the weights folder within its budget.

Before a replica uses an entry of the cache, it writes a marker file into the entry's `.users/`. A folder without
`.users/` is not llmgw's, and is neither counted nor deleted.
"""

from __future__ import annotations

import fcntl
import os
import shutil
from contextlib import suppress
from pathlib import Path

from llmgw.agent import records
from llmgw.agent.cache import MANIFEST, lock_of, size
from llmgw.agent.folder import Folder
from llmgw.agent.formats import CacheUser, Status
from llmgw.agent.home import TRIALS, machine_name, short_hash
from llmgw.protocol.launch import WeightsSettings
from llmgw.protocol.report import ENDED

_USERS = ".users"
# Other file systems may be mounted by other machines too, whose replicas this machine cannot see.
_LOCAL_FILE_SYSTEMS = ("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "bcachefs", "overlay", "tmpfs")


def note_use(entry: Path, folder: Folder) -> None:
    """Marks the entry as in use. That fails in a read-only shared folder, from which nothing is evicted anyway."""
    with suppress(OSError):
        entry.parent.mkdir(parents=True, exist_ok=True)
        with records.locked(lock_of(entry).with_suffix(".use")):
            (entry / _USERS).mkdir(parents=True, exist_ok=True)
            records.write(
                entry / _USERS / short_hash(folder.path), {"machine": machine_name(), "replica": str(folder.path)}
            )


def evict(weights: Path, settings: WeightsSettings, incoming: int = 0) -> list[str]:
    """Deletes what nothing uses, the longest unused first, until there is room for `incoming` bytes."""
    if settings.get("shared") or not weights.is_dir() or not _on_local_disk(weights):
        return []
    entries = sorted(
        (path.parent for path in weights.glob(f"*/{_USERS}")), key=lambda entry: (entry / _USERS).stat().st_mtime
    )
    sizes = {entry: size(entry, set()) for entry in entries}
    excess = sum(sizes.values()) + incoming - settings["budget_bytes"]
    evicted = []
    for entry in entries:
        with (
            suppress(BlockingIOError),
            records.locked(lock_of(entry).with_suffix(".use"), fcntl.LOCK_EX | fcntl.LOCK_NB),
        ):
            if _in_use(entry):
                os.utime(entry / _USERS)
            elif excess > 0:
                (entry / MANIFEST).unlink(missing_ok=True)
                shutil.rmtree(entry)
                excess -= sizes[entry]
                evicted.append(entry.name)
    return evicted


def _in_use(entry: Path) -> bool:
    """When in doubt, it is: a record may be damaged or another user's, or the entry may just have been evicted."""
    try:
        users = [records.load(path, CacheUser) for path in (entry / _USERS).iterdir() if path.name[0] != "."]
        for user in filter(None, users):
            replica = Path(user["replica"])
            if user["machine"] != machine_name():
                return True
            status = records.load(replica / "status.json", Status)
            # A replica that was stopped is kept for a rollback. A trial is not.
            over = ENDED if replica.parents[2].name.endswith(TRIALS) else ("failed", "done")
            if replica.exists() and not (status and status["state"] in over):
                return True
    except (OSError, IndexError, records.Damaged):
        return True
    return False


def _on_local_disk(path: Path) -> bool:
    path = path.resolve()
    mounts = (line.split()[1:3] for line in Path("/proc/mounts").read_text(errors="replace").splitlines())
    kinds = {Path(place.replace("\\040", " ")): kind for place, kind in mounts}
    return next((kinds[place] for place in (path, *path.parents) if place in kinds), "") in _LOCAL_FILE_SYSTEMS
