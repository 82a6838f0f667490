"""The checks that `llmgw doctor` runs on a node. They run in their own process, which gets the node's `env`."""

from __future__ import annotations

import configparser
import os
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Callable

from llmgw.agent import logs, procs
from llmgw.agent.account import Account
from llmgw.agent.prepare.hub import Hub
from llmgw.agent.runtimes.named import RUNTIMES
from llmgw.agent.slurm import machine, site
from llmgw.protocol.doctor import Examination, Findings, HubRepo, RuntimeFindings
from llmgw.protocol.errors import Failure, Refusal
from llmgw.protocol.framing import frame, unframe

CHECK_TIMEOUT = 20.0
_MISSING_WEIGHTS_FIX = "put the weights there, or keep the model off this node with a node_selector"
_CGROUPS = "/sys/fs/cgroup"


def _free_bytes(path: Path) -> int:
    return shutil.disk_usage(next(folder for folder in (path, *path.parents) if folder.exists())).free


def _kills_at_logout(user: str) -> bool:
    """Reads logind's config. Later files win, and a file in /etc overrides another of the same name."""
    roots = [Path(root, "systemd") for root in ("/usr/lib", "/run", "/etc")]
    extra = {path.name: path for root in roots for path in root.glob("logind.conf.d/*.conf")}
    files = configparser.ConfigParser(strict=False, interpolation=None)
    files.read([*(root / "logind.conf" for root in roots), *(extra[name] for name in sorted(extra))])
    login = dict(files["Login"]) if files.has_section("Login") else {}
    if not machine.has_systemd() or user in login.get("killexcludeusers", "root").split():
        return False
    only = login.get("killonlyusers", "").split()
    return user in only if only else login.get("killuserprocesses", "").lower() in ("yes", "true", "on", "1")


def _is_root() -> bool:
    sudo = shutil.which("sudo")
    return not os.geteuid() or bool(
        sudo and not subprocess.run([sudo, "-n", "true"], capture_output=True, check=False).returncode
    )


def _check_source(source: str, hub: HubRepo | None) -> None:
    if hub:
        Hub(os.environ).check_access(hub["repo"], hub["revision"])
    elif not Path(source).expanduser().exists():
        raise Refusal(f"{source} does not exist", fix=_MISSING_WEIGHTS_FIX)


def _try_runtime(name: str, gpus: Sequence[str]) -> RuntimeFindings:
    runtime = RUNTIMES[name](os.environ)
    try:
        return {
            "version": runtime.version(),
            "rootless": runtime.is_rootless(),
            "problems": dict(runtime.problems(gpus)),
        }
    except Refusal as refusal:
        return {"version": "", "rootless": False, "problems": {str(refusal): "make that work there, as the SSH user"}}


def _run_checks(checks: Mapping[str, Callable[[], object]]) -> dict[str, Failure]:
    """Returns the failures by name. The checks run in parallel, since a firewall can make each of them hang."""
    found = dict.fromkeys(checks, Refusal(f"no answer within {CHECK_TIMEOUT:g}s").failure())

    def attempt(name: str) -> None:
        try:
            checks[name]()
            del found[name]
        except Refusal as refusal:
            found[name] = refusal.failure()
        except OSError as error:
            found[name] = Refusal(str(error)).failure()

    threads = [threading.Thread(target=attempt, args=(name,), daemon=True) for name in checks]
    for thread in threads:
        thread.start()
    deadline = time.monotonic() + CHECK_TIMEOUT
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
    return dict(found)


def main(workdir: str) -> None:
    request = unframe(sys.stdin.buffer.read().strip(), Examination)
    assert request
    os.environ.update({**request["env"], **request["secrets"]})
    user, clean = procs.user_name(os.geteuid()), logs.Redactor(request["secrets"].values()).clean_text
    weights = Path(request["weights"]["path"] or Path(workdir, "weights")).expanduser()
    source_checks = {source: partial(_check_source, source, hub) for source, hub in request["sources"].items()}
    facts: Findings = {
        "user": user,
        "python": sys.version.split()[0],
        "free_bytes": {workdir: _free_bytes(Path(workdir)), str(weights): _free_bytes(weights)},
        "kills_at_logout": _kills_at_logout(user),
        "root": request["slurm"] and _is_root(),
        "cgroups": os.path.isdir(_CGROUPS)
        and not os.statvfs(_CGROUPS).f_flag & os.ST_RDONLY
        and bool(os.listdir(_CGROUPS)),
        "slurm_version": machine.version() if request["slurm"] else None,
        "site": site.examine(request["site"]),
        "missing": [name for name in request["programs"] if not shutil.which(os.path.expanduser(name))],
        "runtimes": {name: _try_runtime(name, gpus) for name, gpus in request["runtimes"].items()},
        "shared": not request["shared_path"] or os.access(request["shared_path"], os.W_OK),
        "run_as": _run_checks({"": lambda: Account(request["run_as"], Path(workdir)).check_workdir_access()}).get(""),
        "unreached": {
            source: {**why, "cause": clean(why["cause"])} for source, why in _run_checks(source_checks).items()
        },
    }
    os.write(1, frame(facts))
    os._exit(0)
