"""From a commit to an answer, with nothing standing in: git, sshd, the hub, conda-forge and llama.cpp."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest

from llmgw.config.load import load
from llmgw.control import geometry
from llmgw.model.codec import encode
from tests.support.client import post
from tests.support.live import ask, kill
from tests.support.tools import PYTHON, ROOT, commit, descendants, eventually, git, running

pytestmark = [pytest.mark.real, pytest.mark.slow]
SMOL = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"


def test_the_life_of_a_model_through_commits_over_ssh(real, sshd, workdir):
    real.node(via=sshd, workdir=workdir, python=os.environ.get("LLMGW_TEST_PYTHON39", PYTHON))
    real.model("smol", source=SMOL, context_length=1024)
    first = real.push("Serve SmolLM2")
    real.apply()
    assert "Paris" in real.run("chat", "smol", QUESTION).stdout
    no_slurm = {"nodes": {}, "containers": "off"}
    assert real.plan() == {"format": 1, "commit": first, "steps": [], "waiting": [], "warnings": [], "slurm": no_slurm}

    old = real.ready()
    real.profile("smol")["context_length"] = 2048
    real.push("Double the context")
    assert [step["action"] for step in real.json("apply", "--auto-approve")["steps"]] == ["start", "stop"]
    assert not running(old["pid"])

    kill(real.ready()["pid"])
    eventually(lambda: "killed by signal 9" in real.run("plan").stdout)
    real.apply()
    replica = real.ready()

    following = real.spawn("logs", "smol", "-f")
    following.stdout.readline()
    for agent in eventually(sshd.agents):
        kill(agent)
    assert following.wait() == 1
    real.model("second", source=SMOL, context_length=512)
    real.push("Add a model")
    controller = real.spawn("apply", "--auto-approve")
    eventually(lambda: len(real.records()) == 2)
    controller.send_signal(signal.SIGKILL)
    assert "Paris" in real.run("chat", "smol", QUESTION).stdout
    real.apply()
    assert replica in real.replicas("ready") and len(real.replicas()) == 2

    supervisors = [real.supervisor(replica) for replica in real.replicas()]
    processes = [pid for supervisor in supervisors for pid in (supervisor, *descendants(supervisor))]
    real.models.clear()
    real.push("Remove the models")
    real.apply("--allow-mass-stop")
    eventually(lambda: not any(map(running, processes)))
    assert len(processes) >= 4 and not real.replicas()


@pytest.mark.parametrize("context", [2048, 8192])
def test_the_estimate_is_never_under_what_llama_cpp_reports_and_within_a_tenth(real, workdir, context):
    real.node(workdir=workdir).model("smol", source=SMOL, context_length=context, args=["--log-verbosity", "4"]).run(
        "lock"
    )
    real.apply()
    log = real.run("logs", "smol", "-n", "2000").stdout
    reported = {
        part: float(re.findall(rf"{part} buffer size = +([\d.]+) MiB", log)[-1]) for part in ("model", "KV", "compute")
    }
    total, account = load(real.folder).models[0].profiles[0].estimate
    weights, cache = (int(re.search(rf"(\d+) of {part}", account)[1]) for part in ("weights", "cache"))
    print(f"context {context}: estimated {account}; llama.cpp reports {reported}")
    assert weights >= reported["model"] and cache >= reported["KV"] and total - 768 >= sum(reported.values())
    assert weights + cache <= 1.1 * (reported["model"] + reported["KV"])

    with open(f"/proc/{real.ready()['pid']}/cmdline") as file:
        argv = file.read().split("\0")
    with open(argv[argv.index("--model") + 1], "rb") as gguf:
        [pin] = json.loads((real.folder / "llmgw.lock").read_text())["sources"].values()
        assert encode(geometry.of_gguf(lambda at: os.pread(gguf.fileno(), 2**20, at))) == pin["geometry"]


@pytest.mark.long
def test_a_conversion_that_was_cut_short_is_made_again(real, workdir, tmp_path):
    real.node(workdir=workdir, weights={"path": str(tmp_path / "weights")}).model("smol", source=SMOL).run("prefetch")
    [converted] = tmp_path.glob("weights/gguf-*/model.gguf")
    os.truncate(converted, converted.stat().st_size // 2)
    real.apply()
    assert "Paris" in real.run("chat", "smol", QUESTION).stdout


@pytest.mark.long
def test_requests_that_each_fit_the_context_succeed_together(real, workdir):
    real.node(workdir=workdir).model("waits", source=SMOL, context_length=256)
    real.model("works", source=SMOL, context_length=256, max_concurrent=4).apply()
    for replica in real.replicas("ready"):
        engine = SimpleNamespace(url=f"http://127.0.0.1:{replica['port']}")
        bodies = [{"prompt": [1000 + number] * 120, "n_predict": 8, "ignore_eos": True} for number in range(4)]
        with ThreadPoolExecutor(4) as pool:
            assert [status for status, _ in pool.map(partial(post, engine, path="/completion"), bodies)] == [200] * 4
        assert [slot["n_ctx"] for slot in ask(replica, "/slots")] == [256] * (4 if replica["model"] == "works" else 1)


@pytest.mark.long
@pytest.mark.parametrize("pooling, batch", [("mean", "1024"), ("last", "512")])
def test_an_embedding_model_takes_an_input_as_long_as_its_context(real, workdir, pooling, batch):
    real.node(workdir=workdir).model(source=SMOL, context_length=1024, args=["--embeddings", f"--pooling={pooling}"])
    real.apply()
    replica = real.ready()
    engine = SimpleNamespace(url=f"http://127.0.0.1:{replica['port']}")
    status, answer = post(engine, {"input": [1000] * 1000}, "/v1/embeddings")
    assert status == 200 and answer["usage"]["prompt_tokens"] == 1000, answer
    with open(f"/proc/{replica['pid']}/cmdline") as file:
        assert f"--ubatch-size\0{batch}\0" in file.read()


def test_doctor_tries_llama_cpp_with_a_tiny_model(real, sshd, workdir):
    real.node(via=sshd, workdir=workdir, python=os.environ.get("LLMGW_TEST_PYTHON39", PYTHON)).model()
    output = real.run("doctor", "--engines").stdout
    assert (
        "9222 on the CPU: it is installed, and loads" in output and "9222 on the CPU: it starts and answers" in output
    )


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """The checkout as it is now, committed to a repository elsewhere."""
    folder = tmp_path_factory.mktemp("project")
    for name in git(ROOT, "ls-files", "--cached", "--others", "--exclude-standard").splitlines():
        if os.path.lexists(ROOT / name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(ROOT / name, folder / name, follow_symlinks=False)
    commit(folder)
    return folder


@pytest.mark.parametrize("how", ["wheel", pytest.param("git URL", marks=pytest.mark.long)])
def test_installed_outside_the_checkout_it_does_the_main_job(real, sshd, workdir, project, how):
    package = f"git+file://{project}"
    if how == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--outdir", real.root / "dist", project], check=True)
        [package] = (real.root / "dist").glob("*.whl")
    subprocess.run([PYTHON, "-m", "venv", real.root / "venv"], check=True)
    subprocess.run([real.root / "venv/bin/pip", "install", "--quiet", package], check=True)
    assert not list((real.root / "venv").glob("lib/*/site-packages/torch*"))
    real.command = [str(real.root / "venv/bin/llmgw")]
    real.node(via=sshd, workdir=workdir).model("smol", source=SMOL).push()
    real.apply()
    assert "Paris" in real.run("chat", "smol", QUESTION).stdout
    real.run("destroy", "--auto-approve")


def test_the_readmes_command_prints_an_answer_and_how_to_stop(project, tmp_path):
    git(tmp_path, "clone", project, "fresh")
    assert "\n./quickstart " in (project / "README.md").read_text()
    env = os.environ | {"HOME": str(tmp_path), "PATH": f"{os.path.dirname(PYTHON)}:/usr/bin:/bin"}
    options = {"cwd": tmp_path / "fresh", "env": env, "text": True, "capture_output": True}
    done = subprocess.run(["./quickstart"], check=False, **options)
    stop = re.search(r"\S*llmgw destroy.*", done.stdout)
    stopped = subprocess.run(
        stop[0] if stop else ".venv/bin/llmgw destroy -C demo --auto-approve", shell=True, check=False, **options
    )
    shutil.rmtree(tmp_path / ".llmgw", ignore_errors=True)
    assert done.returncode == 0 and "Paris" in done.stdout, done.stdout + done.stderr
    assert stop and "1 stopped" in stopped.stdout
