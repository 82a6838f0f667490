"""`./check engines`: the real engines, installed by llmgw on a node that has no CUDA toolkit and no compiler."""

import glob
import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from llmgw.engines import ENGINES
from tests.support.live import Live
from tests.support.nvml import Driver
from tests.support.offline import H100
from tests.support.tools import DOWNLOAD_ENV, PYTHON, ROOT

VLLM = ENGINES["vllm"]
COMPILERS = ["cc", "c++", "gcc", "g++", "cpp", "as", "ld", "nvcc", "ptxas", "clang", "clang++", "ninja"]
TOOLKITS = ["/usr/local/cuda*", "/opt/cuda*", "/usr/lib/gcc", "/usr/include"]


@pytest.fixture(scope="session")
def kept(tmp_path_factory):
    """With LLMGW_TEST_WORKDIR the installs stay for the next run."""
    folder = Path(os.environ.get("LLMGW_TEST_WORKDIR") or tmp_path_factory.mktemp("installed"))
    folder.mkdir(exist_ok=True)
    yield folder
    if "LLMGW_TEST_WORKDIR" not in os.environ:
        shutil.rmtree(folder)


@pytest.fixture(scope="session")
def libraries(kept, nvml_library, tmp_path_factory):
    """The stand-in for NVML, and NVIDIA's own stub of libcuda: engines can load it, and every call of it fails."""
    install = [sys.executable, "-m", "tests.support.conda_tools", kept / "stub", "cuda-driver-dev 13.0.*"]
    subprocess.run(install, check=True, cwd=ROOT, capture_output=True)
    folder = tmp_path_factory.mktemp("driver")
    shutil.copy(nvml_library / "libnvidia-ml.so.1", folder)
    shutil.copy(kept / "stub/lib/stubs/libcuda.so", folder / "libcuda.so.1")
    return folder


class Bare(Live):
    """One node, whose agent runs in a mount namespace with this machine's compilers and CUDA toolkit covered."""

    def __init__(self, root, workdir, libraries, *gpus, cuda=13000):
        super().__init__(root)
        self.cluster |= {"engines": {}, "env": DOWNLOAD_ENV}
        self.policy(start_timeout="30m")
        self.driver = Driver(root / "driver", libraries)
        python = self.driver.gpus(*gpus, cuda=cuda)["python"] if gpus else PYTHON
        programs = {os.path.realpath(path) for name in COMPILERS for path in _on_the_path(name)}
        folders = {os.path.realpath(path) for pattern in TOOLKITS for path in glob.glob(pattern)}
        steps = [f"mount --bind /dev/null {shlex.quote(path)}" for path in sorted(programs)]
        steps += [f"mount -t tmpfs none {shlex.quote(path)}" for path in sorted(folders)]
        steps += ["! cc --version 2>/dev/null", "unset CUDA_HOME CUDA_PATH CC CXX", f'exec {shlex.quote(python)} "$@"']
        unshare = "unshare --mount" + " --map-root-user" * bool(os.geteuid())
        self.python = root / "bare-python"
        self.python.write_text(f'#!/bin/sh\nexec {unshare} sh -c {shlex.quote(" && ".join(steps))} sh "$@"\n')
        self.python.chmod(0o755)
        self.workdir = workdir
        self.node(workdir=str(workdir), python=str(self.python))

    def findings(self, engine):
        """The findings of `doctor --engines`, each without the title that it begins with."""
        child = self.spawn("doctor", "--engines", "--json")
        out, errors = child.communicate()
        assert "Traceback" not in errors, errors
        own = [finding for finding in json.loads(out)["findings"] if finding["check"] == engine]
        return [(finding["level"], finding["message"].partition(": ")[2], finding["fix"]) for finding in own]

    def installed(self, title):
        """The environment of this title that was installed last."""
        return max(self.workdir.glob(f"engines/*/{title}-*/.llmgw.json"), key=os.path.getmtime).parent


def _on_the_path(name):
    return filter(None, (shutil.which(name, path=folder) for folder in os.get_exec_path()))


@pytest.fixture
def bare(tmp_path, kept, libraries):
    made = []

    def make(*gpus, **driver):
        made.append(Bare(tmp_path, kept / "node", libraries, *gpus, **driver))
        return made[-1]

    yield make
    for live in made:
        live.__exit__()


class InstalledVllm:
    """The environment that `doctor --engines` left on a node with an H100, and what it found."""

    def __init__(self, live, version, cuda):
        self.live, self.version, self.cuda = live, version, cuda
        live.cluster["engines"] = {"vllm": {"version": version}}
        self.findings = live.model(engine="vllm", gpu={}).findings("vllm")
        self.prefix = live.installed(f"vLLM-{version}")
        [launch] = live.json("render", "m")["launches"]
        [self.kernels] = live.workdir.glob(f"kernels/*/{self.prefix.name}-*")
        filled = {f"<vLLM {version}>": self.prefix, "<kernel cache>": self.kernels, "<the node's PATH>": os.defpath}
        self.env = {name: _filled(value, filled) for name, value in launch["env"].items()}
        self.env |= {"HOME": str(live.root), "HF_HUB_OFFLINE": "1"}

    def run(self, *arguments, env=None, program=None):
        """Runs the environment's Python, or another program, with the engine's own variables on the bare node."""
        run = f"import os, sys; os.execve(sys.argv[1], sys.argv[1:], {self.live.driver.env | self.env | (env or {})!r})"
        command = [self.live.python, "-c", run, program or self.prefix / "bin/python", *arguments]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
        return done.stdout

    def ask(self, depth, cases, env=None, gpus=(H100,)):
        """See inside_vllm.py."""
        asked, answered = self.live.root / "cases.json", self.live.root / "answers.json"
        asked.write_text(json.dumps(cases))
        self.live.driver.gpus(*gpus, cuda=self.cuda)
        try:
            self.run(ROOT / "tests/installed/inside_vllm.py", depth, asked, answered, env=env)
        finally:
            self.live.driver.gpus(H100, cuda=self.cuda)
        return json.loads(answered.read_text())


def _filled(text, values):
    for placeholder, value in values.items():
        text = text.replace(placeholder, str(value))
    return text


@pytest.fixture(scope="session", params=[VLLM.default_version, VLLM.older_version])
def vllm(request, tmp_path_factory, kept, libraries):
    cuda = 13000 if request.param == VLLM.default_version else 12080
    with Bare(tmp_path_factory.mktemp("vllm"), kept / "node", libraries, H100, cuda=cuda) as live:
        yield InstalledVllm(live, request.param, cuda)
