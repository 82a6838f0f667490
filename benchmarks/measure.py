"""Times whole commands in turns, so that other load on the machine affects all of them alike."""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from tests.support.tools import ROOT

LLMGW = [str(Path(sys.executable).with_name("llmgw"))]
PEERS = ROOT / ".venv" / "peers"


def once(command, cwd=None, env=None):
    """Seconds, and the peak memory in MB."""
    began = time.perf_counter()
    quiet = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"} | (env or {})
    # By GNU time, since a child of this process would start out with this process's own peak.
    with subprocess.Popen(["/usr/bin/time", "--format=\n%M", *command], cwd=cwd, env=variables, **quiet) as child:
        errors = child.stderr.read()
    assert child.returncode == 0, errors.decode()
    return time.perf_counter() - began, int(errors.split()[-1]) * 1024 / 1e6


def in_turns(runs, rounds=5):
    """By name, the median seconds and the peak MB of `rounds` runs, after one that warms the caches."""
    results = {name: [] for name in runs}
    for _ in range(rounds + 1):
        for name, run in runs.items():
            results[name].append(run())
    return {
        name: (statistics.median(s for s, _ in found[1:]), max(mb for _, mb in found))
        for name, found in results.items()
    }


def cpu_seconds(*pids):
    stats = (Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in pids)
    return sum(int(fields[11]) + int(fields[12]) for fields in stats) / os.sysconf("SC_CLK_TCK")


def conda_program(package, name):
    subprocess.run(
        [sys.executable, "-m", "tests.support.conda_tools", PEERS / package, package],
        check=True,
        stdout=subprocess.DEVNULL,
    )
    return str(PEERS / package / "bin" / name)


def pip_program(package, name):
    folder = PEERS / package
    if not (folder / "bin" / name).exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin/pip", "install", "--quiet", package], check=True)
    return str(folder / "bin" / name)
