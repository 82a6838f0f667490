"""Small things that many tests need."""

import glob
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
STANDINS = ROOT / "tests" / "standins"
PYTHON = os.path.realpath(sys.executable)
# What a machine behind a proxy or a package cache needs for downloads. An SSH command does not inherit it.
DOWNLOAD_ENV = {
    name: os.environ[name]
    for name in ("SSL_CERT_FILE", "SSL_CERT_DIR", "PIP_CERT", "PIP_INDEX_URL", "HTTPS_PROXY", "NO_PROXY", "HF_ENDPOINT")
    if name in os.environ
}


def require(present, what):
    """Skips the test if something that it needs is missing. In CI it fails instead."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")
    return present


def program(name):
    return require(shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin:/sbin"), name)


def eventually(condition, timeout=30):
    """Polls, and returns the condition's first true value. The time-out is only there so that a failing test ends."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return value


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def descendants(pid):
    found = []
    for children in glob.glob(f"/proc/{pid}/task/*/children"):
        with suppress(OSError):  # it has ended meanwhile
            for child in map(int, Path(children).read_text().split()):
                found += [child, *descendants(child)]
    return found


def git(folder, *args):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.org", "-c", "init.defaultBranch=main"]
    done = subprocess.run(["git", *identity, "-C", folder, *args], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def commit(folder, message="Change the config"):
    if not (folder / ".git").exists():
        git(folder, "init")
    git(folder, "add", "-A")
    git(folder, "commit", "--allow-empty", "-m", message)
    return git(folder, "rev-parse", "HEAD")


def write_tree(root, files):
    for name, content in files.items():
        path, data = root / name, content if isinstance(content, bytes) else content.encode()
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.is_file() or path.read_bytes() != data:
            path.write_bytes(data)
    return root
