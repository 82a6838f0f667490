"""Installs packages and writes files. It runs as root."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from llmgw.agent.messages import SetupMessage
from llmgw.agent.records import Json
from llmgw.agent.slurm import machine
from llmgw.protocol.errors import Refusal
from llmgw.protocol.framing import frame

if TYPE_CHECKING:
    from typing import Unpack

_ASIDE = ".before-llmgw"


def report(**message: Unpack[SetupMessage]) -> None:
    sys.stdout.buffer.write(frame(message))
    sys.stdout.flush()


def run(*argv: str, cwd: Path | None = None) -> str:
    try:
        done = subprocess.run(
            argv, cwd=cwd, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False
        )
    except OSError as error:
        raise Refusal(f"{argv[0]} cannot be run: {error.strerror}") from None
    output = done.stdout.decode(errors="replace")
    if done.returncode:
        raise Refusal(f"{argv[0]} failed: {' '.join(output.strip().splitlines()[-3:])[:500]}")
    return output


def family() -> str:
    found = next((name for name in ("apt-get", "dnf") if shutil.which(name)), None)
    if not found:
        raise Refusal("this machine has neither apt-get nor dnf; install Slurm and munge by hand")
    return found


def install(title: str, apt: list[str], dnf: list[str]) -> None:
    report(doing=f"installing {title}")
    try:
        if family() == "dnf":
            run("dnf", "install", "--assumeyes", *dnf)
            return
        options = ["--yes", "--quiet", "-o", "DPkg::Lock::Timeout=300", "-o", "Dpkg::Options::=--force-confold"]
        subprocess.call(["apt-get", "update", "--quiet"])  # one dead repository must not hold up the others
        run("apt-get", "install", "--no-install-recommends", *options, *apt)
    except Refusal as refusal:
        advice = "; on Red Hat's family it comes from EPEL, which must be enabled" if shutil.which("dnf") else ""
        raise Refusal(f"installing {title}: {refusal}{advice}") from None


def put(path: Path, data: bytes, mode: int = 0o644, owner: str = "root") -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    staging = path.with_name(f".{path.name}.llmgw")
    with open(os.open(staging, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    shutil.chown(staging, owner, owner)
    staging.replace(path)


def set_aside(path: Path) -> None:
    """Renames a file that llmgw did not write, such as a package's sample, so that it is never overwritten."""
    names = (path.with_name(f"{path.name}{_ASIDE}{number or ''}") for number in range(1000))
    if path.exists():
        path.rename(next(name for name in names if not name.exists()))


def sync(state: Json, texts: dict[str, str], among: tuple[str, ...]) -> set[str]:
    """Writes `texts`, and removes llmgw's other files under the `among` prefixes. Returns the changed paths."""
    own, changed = state.setdefault("files", {}), set()
    for name in [name for name in own if name.startswith(among) and name not in texts]:
        Path(name).unlink(missing_ok=True)
        if os.path.exists(name + _ASIDE) and not name.endswith("/slurm.conf"):
            os.rename(name + _ASIDE, name)
        del own[name]
        changed.add(name)
    for name, text in texts.items():
        path = Path(name)
        if not path.exists() or path.read_bytes() != text.encode():
            if name not in own:
                set_aside(path)
            put(path, text.encode(), 0o755 if text.startswith("#!") else 0o644)
            changed.add(name)
        own[name] = machine.fingerprint(path)
    return changed


def folder(path: Path, mode: int = 0o755, owner: str = "root") -> None:
    path.mkdir(parents=True, exist_ok=True)
    shutil.chown(path, owner, owner)
    path.chmod(mode)
