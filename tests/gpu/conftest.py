"""`./check gpu`: llmgw on this machine's real GPUs. It ends with a report to paste into a bug report."""

import functools
import os
import platform
import shutil
import subprocess
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from llmgw import __version__
from llmgw.agent import hardware
from llmgw.protocol.admission import IDLE_GPU_MIB
from tests.support.tools import DOWNLOAD_ENV, ROOT

SEEN = hardware.read_gpus()
WHEELS = os.environ.get("LLMGW_TEST_WHEELS")


@pytest.fixture(scope="session", autouse=True)
def idle_gpus():
    """Finding none is a failure, since a run that proved nothing must not look like a pass."""
    idle = [gpu for gpu in SEEN["gpus"] if not gpu["error"] and gpu["foreign_mib"] <= IDLE_GPU_MIB]
    if not idle:
        pytest.fail(f"this machine has no idle NVIDIA GPU: {SEEN.get('driver_error') or SEEN['gpus']}", pytrace=False)
    return idle


@pytest.fixture
def one_gpu(live, idle_gpus):
    """A node that may use only the last idle GPU, so that a replica which fell back on the first would show."""
    live.gpu = idle_gpus[-1]
    others = [gpu["index"] for gpu in SEEN["gpus"] if gpu is not live.gpu]
    workdir = {"workdir": os.environ["LLMGW_TEST_WORKDIR"]} if "LLMGW_TEST_WORKDIR" in os.environ else {}
    live.cluster["env"] = dict(DOWNLOAD_ENV)
    return live.node(gpus={"exclude": others}, **workdir)


@pytest.fixture(scope="session")
def torch():
    """A Python with torch for CUDA: LLMGW_TEST_TORCH, or else python3."""
    python = os.environ.get("LLMGW_TEST_TORCH") or shutil.which("python3")
    if subprocess.run(
        [python, "-c", "import torch; torch.ones(1).cuda()"], capture_output=True, check=False
    ).returncode:
        pytest.skip("python3 has no torch that works on the GPU; name another Python in LLMGW_TEST_TORCH")
    return python


@pytest.fixture(scope="session")
def package_index():
    """The variables that point a node at peft and accelerate: those that were fetched, or else the usual index's."""
    if not WHEELS:
        yield {}
        return
    handler = functools.partial(SimpleHTTPRequestHandler, directory=Path(WHEELS, "index").absolute())
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield {"PIP_INDEX_URL": f"http://127.0.0.1:{server.server_port}", "NO_PROXY": "127.0.0.1"}
        server.shutdown()


@pytest.fixture(scope="session")
def network():
    if WHEELS:
        pytest.skip("it downloads an engine, and this run is from fetched wheels")


def _first_line(*command):
    if not shutil.which(command[0]):
        return "unknown"
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.partition("\n")[0] or "unknown"


def pytest_terminal_summary(terminalreporter):
    """The report contains no host name, user name or UUID."""
    write = terminalreporter.write_line
    terminalreporter.section("report")
    write(f"llmgw {__version__}, commit {_first_line('git', '-C', ROOT, 'describe', '--always', '--dirty')}")
    write(f"{platform.platform()}, Python {platform.python_version()}")
    driver = _first_line("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
    write(f"driver {driver}, CUDA {SEEN.get('cuda', 'unknown')} {SEEN.get('driver_error', '')}")
    for gpu in SEEN["gpus"]:
        state = gpu["error"] or f"{gpu['foreign_mib']} of {gpu['memory_mib']} MiB in use"
        write(f"GPU {gpu['index']}: {gpu['name']}, compute capability {gpu['compute_capability']}, {state}")
    for outcome in "passed", "skipped", "failed", "error":
        for report in terminalreporter.stats.get(outcome, ()):
            write(f"{outcome:<8}{report.head_line.removeprefix('test_').replace('_', ' ')} ({report.duration:.0f}s)")
            details = [f"{name}: {value}" for name, value in report.user_properties]
            if outcome != "passed":
                crash = getattr(report.longrepr, "reprcrash", None)
                details += (report.longrepr[2] if report.skipped else crash.message if crash else "").splitlines()[-5:]
            for line in details:
                write(f"{'':<10}{line[:300]}")
