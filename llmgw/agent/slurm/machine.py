"""The files of a Slurm that llmgw manages, and what any user can see of Slurm without asking slurmctld."""

from __future__ import annotations

import os
import subprocess
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from llmgw.agent import hardware, procs, records
from llmgw.agent.clock import since_boot
from llmgw.agent.formats import SetupRecord
from llmgw.agent.home import short_hash
from llmgw.agent.records import Json
from llmgw.protocol.slurm import SetupView

ROOT = Path("/var/lib/llmgw-slurm")
STATE = ROOT / "setup.json"
JOINING = ROOT / "joining"  # while it exists, slurmd may start only once its node is drained
CONFIG = Path("/etc/slurm")
CACHED_CONFIG = Path("/run/slurm/conf")  # of a slurmd that fetches its files from slurmctld
LOGS = Path("/var/log/llmgw-slurm")
KEY = Path("/etc/munge/munge.key")
PLUGIN = Path("/usr/local/lib/slurm/spank_pyxis.so")
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
STARTUP_GRACE = 120.0  # for daemons to come up after a boot, or to join


def has_systemd() -> bool:
    return os.path.isdir("/run/systemd/system")


def stored_state() -> Json:
    return dict(records.read(STATE, SetupRecord) or {})


def state(cluster: str) -> Json:
    found = stored_state()
    return found if found.get("cluster") == cluster else {}


def slurmd_and_jobs() -> tuple[bool, set[str]]:
    """Whether a slurmd runs, and the jobs that have processes here."""
    found = procs.named("slurmd", "slurmstepd")
    titles = (procs.command_line(process.pid) for process in found["slurmstepd"])
    # With cgroup v2 one slurmstepd stays for good, and names no job. With hidepid no process of root's shows at all.
    jobs = {title.partition("[")[2].partition(".")[0] for title in titles if "[" in title}
    return bool(found["slurmd"]) or not procs.find(1), jobs


def fingerprint(path: Path) -> str | None:
    try:
        return short_hash(path.read_bytes().hex())
    except FileNotFoundError:
        return None


def build_of(program: str) -> str | None:
    """Changes when the program's package is upgraded."""
    for folder in PATH.split(":"):
        with suppress(OSError):
            status = os.stat(f"{folder}/{program}")
            return f"{status.st_size}-{status.st_mtime:.0f}"
    return None


def version() -> str | None:
    """Of the Slurm that is installed."""
    return _version(build_of("scontrol"))


@lru_cache(maxsize=1)
def _version(build: str | None) -> str | None:
    """A daemon is asked, since some releases of the other commands want their config even for this."""
    for name in "slurmd", "slurmctld":
        with suppress(OSError, IndexError):
            done = subprocess.run([name, "-V"], env={"PATH": PATH}, capture_output=True, text=True, check=False)
            return done.stdout.split()[-1]
    return None


def size() -> list[int]:
    """Changes when the machine gets or loses CPUs or memory, and must be declared anew."""
    found = hardware.machine()
    return [found["cpus"], found["memory_mib"] // 512]


def containers(state: Json) -> str | None:
    """The versions of the container tools, or None if they must be built. pyxis must match the installed Slurm."""
    built = state.get("built", {})
    intact = built and built["slurm"] == build_of("scontrol") and PLUGIN.exists() and build_of("enroot")
    return str(built["title"]) if intact else None


def setup(state: Json) -> SetupView:
    """The setup as it is reported. The digest is None if any part of the setup has since changed or gone."""
    key = state.get("key")
    with suppress(PermissionError):
        key = key if key == fingerprint(KEY) else None
    texts = {}
    if state.get("controller"):
        for name in "slurm.conf", "gres.conf":
            with suppress(OSError):
                texts[name] = (CONFIG / name).read_text(errors="replace")
    intact = (
        all(fingerprint(Path(path)) == mark for path, mark in state.get("files", {}).items())
        and (not state.get("slurmd") or state.get("size") == size())
        and (not state.get("containers") or containers(state))
        and (not state.get("daemons") or (key and _kept_running(state["daemons"])))
    )
    return {
        "controller": state.get("controller"),
        "slurmd": state.get("slurmd"),
        "head": state.get("head"),
        "plugstack": state.get("plugstack"),
        "at": state.get("at"),
        "digest": state.get("digest") if intact else None,
        "key": key,
        "listed": [line for text in texts.values() for line in text.splitlines() if line.startswith("NodeName=")],
    }


def _kept_running(daemons: Json) -> bool:
    """slurmd itself need not be running: it may be waiting for slurmctld, and is restarted whenever it fails."""
    running = procs.named(*daemons)
    watched = has_systemd() or all(procs.recorded(daemon, "warden") for daemon in daemons.values())
    others = all(running[name] for name in daemons if name != "slurmd")
    return bool(watched and (others or just_booted() or not procs.find(1)))


def just_booted() -> bool:
    return has_systemd() and since_boot() < STARTUP_GRACE


def stderr_tail(daemon: str) -> str:
    from llmgw.agent.logs import tail

    where = f"in {LOGS}/{daemon}.log"
    if has_systemd():
        journal = ["journalctl", "-u", "munge" if daemon == "munged" else daemon]
        done = subprocess.run([*journal, "-q", "-n20", "-ocat"], capture_output=True, check=False)
        lines, where = done.stdout.decode(errors="replace").splitlines(), f"see `{' '.join(journal)}`"
    else:
        lines = tail(LOGS / f"{daemon}.log", 20)
    # Its fatal line often says only that it gave up, and the errors before it why.
    end = max((at for at, line in enumerate(lines, 1) if "fatal" in line), default=len(lines))
    output = "; ".join(line.removeprefix(f"{daemon}: ")[:200] for line in lines[max(0, end - 3) : end])
    return f"{output} ({where})" if output else where
