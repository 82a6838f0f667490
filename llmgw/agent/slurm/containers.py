"""Installs enroot, pyxis and nvidia-container-cli. It runs as root."""

from __future__ import annotations

import hashlib
import os
import shutil
import tempfile
from pathlib import Path

from llmgw.agent.records import Json
from llmgw.agent.slurm import machine, system
from llmgw.agent.web import get, shown
from llmgw.protocol.errors import Refusal
from llmgw.protocol.slurm import ContainerTools, Release, SlurmSetupRequest, enroot_urls, pyxis_url

_FOLDERS = {"/run/enroot": 0o1777, "/var/lib/enroot": 0o1777, "/run/pyxis": 0o755}
# Not under XDG_RUNTIME_DIR, which a job has only while its user is logged in.
_ENROOT_CONF = """# Written by llmgw.
ENROOT_RUNTIME_PATH /run/enroot/user-$(id -u)
ENROOT_DATA_PATH /var/lib/enroot/user-$(id -u)/data
ENROOT_CACHE_PATH /var/lib/enroot/user-$(id -u)/cache
"""
_FILES = ("/etc/enroot/", "/etc/tmpfiles.d/")


def configure(state: Json, request: SlurmSetupRequest) -> None:
    """Turning containers off leaves the programs installed."""
    wanted, texts = request["containers"], {}
    if wanted:
        _install(state, wanted)
        if request["has_gpus"] and not shutil.which("nvidia-container-cli"):
            _nvidia(wanted["nvidia_repository"])
        for name, mode in _FOLDERS.items():
            system.folder(Path(name), mode)
        texts["/etc/enroot/enroot.conf"] = _ENROOT_CONF
        texts["/etc/tmpfiles.d/llmgw.conf"] = "".join(f"d {name} {mode:04o}\n" for name, mode in _FOLDERS.items())
    if wanted and request["shared_path"]:
        path = "".join(f"\\{ord(letter):03o}" if letter in " \\#$" else letter for letter in request["shared_path"])
        texts["/etc/enroot/mounts.d/50-llmgw.fstab"] = f"{path} {path} none x-create=dir,rbind 0 0\n"
    system.sync(state, texts, _FILES)


def _install(state: Json, wanted: ContainerTools) -> None:
    enroot, pyxis = wanted["enroot"], wanted["pyxis"]
    title = f"pyxis {pyxis['version']}, enroot {enroot['version']}"
    if machine.containers(state) == title:
        return
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        folder.chmod(0o755)  # apt reads packages as a user of its own
        urls = enroot_urls(enroot["url"], enroot["version"], os.uname().machine, rpm=system.family() == "dnf")
        packages = [str(_fetch("enroot", url, enroot, folder)) for url in urls]
        source = _fetch("pyxis", pyxis_url(pyxis["url"], pyxis["version"]), pyxis, folder)
        system.install(f"enroot {enroot['version']}", ["--allow-downgrades", *packages], packages)
        if not (shutil.which("cc") and shutil.which("make") and os.path.exists("/usr/include/slurm/spank.h")):
            tools = ["gcc", "make"]
            system.install("a compiler", [*tools, "libc6-dev", "libslurm-dev"], [*tools, "slurm-devel"])
        system.report(doing=f"building pyxis {pyxis['version']}")
        (folder / "source").mkdir()
        system.run("tar", "-xf", str(source), "--strip-components=1", "--no-same-owner", cwd=folder / "source")
        system.run("make", machine.PLUGIN.name, cwd=folder / "source")
        system.put(machine.PLUGIN, (folder / "source" / machine.PLUGIN.name).read_bytes())
    state["built"] = {"title": title, "slurm": machine.build_of("scontrol")}


def _fetch(name: str, url: str, release: Release, folder: Path) -> Path:
    if not release["sha256"]:
        raise Refusal(f"{shown(url)} is not pinned", fix="run `llmgw lock`, and commit llmgw.lock")
    system.report(doing=f"downloading {name} {release['version']}")
    data = get(url, {})[0]
    if (found := hashlib.sha256(data).hexdigest()) not in release["sha256"]:
        raise Refusal(f"{shown(url)} has the SHA-256 {found}, which slurm.{name}.sha256 does not list, nor llmgw.lock")
    path = folder / url.rpartition("/")[2]
    path.write_bytes(data)
    return path


def _nvidia(url: str) -> None:
    """A site that has the repository already keeps its own entry: apt refuses two with different keys."""
    dnf = system.family() == "dnf"
    lists = Path("/etc/yum.repos.d" if dnf else "/etc/apt/sources.list.d")
    own = lists / ("llmgw-nvidia.repo" if dnf else "llmgw-nvidia.list")
    if not any(url.encode() in path.read_bytes() for path in lists.glob("*") if path.is_file()):
        key = Path("/usr/share/keyrings/llmgw-nvidia.asc")
        system.put(key, get(f"{url}/gpgkey", {})[0])
        repo = f"[llmgw-nvidia]\nname=libnvidia-container\nbaseurl={url}/stable/rpm/$basearch\n"
        repo += f"repo_gpgcheck=1\ngpgcheck=0\ngpgkey=file://{key}\n"
        system.put(own, (repo if dnf else f"deb [signed-by={key}] {url}/stable/deb/$(ARCH) /\n").encode())
    system.install("nvidia-container-cli", ["libnvidia-container-tools"], ["libnvidia-container-tools"])
