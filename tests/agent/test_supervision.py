import json
import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from llmgw.agent import claims
from tests.support.live import Live, ask, kill
from tests.support.tools import ROOT, STANDINS, descendants, eventually, program, require, running


def failure(live):
    [replica] = eventually(lambda: live.replicas("failed"))
    return replica


def test_workers_do_not_outlive_a_killed_engine(live):
    live.node().model(env={"STANDIN_WORKERS": "2"}).apply()
    replica = live.ready()
    workers = ask(replica)["workers"]
    kill(replica["pid"])
    assert "killed by signal 9" in failure(live)["message"]
    assert len(workers) == 2 and not any(map(running, workers))


def test_a_stop_ends_the_whole_tree(live):
    live.node().model(env={"STANDIN_WORKERS": "2"}).apply()
    supervisor = live.supervisor(live.ready())
    tree = [supervisor, *descendants(supervisor)]
    live.models.clear()
    live.apply()
    eventually(lambda: not any(map(running, tree)))
    assert len(tree) >= 4 and not live.records()


def test_a_stop_lets_an_open_stream_finish(live, tmp_path):
    live.node().model(env={"STANDIN_RESUME": str(tmp_path / "resume")}).apply()
    chat = live.spawn("chat", "m", "wait then finish")
    assert chat.stdout.read(5) == "wait "
    destroy = live.spawn("destroy", "--auto-approve")
    eventually(lambda: any("open requests: 1" in replica["message"] for replica in live.replicas("draining")))
    (tmp_path / "resume").touch()
    assert chat.communicate()[0] == "then finish \n" and chat.returncode == 0 and destroy.wait() == 0


def test_a_stream_that_outlasts_the_grace_is_cut_and_says_so(live, tmp_path):
    live.policy(request_grace="1s")
    live.node().model(env={"STANDIN_RESUME": str(tmp_path / "never")}).apply()
    chat = live.spawn("chat", "m", "wait")
    chat.stdout.read(5)
    live.run("destroy", "--auto-approve")
    assert "broke off" in chat.communicate()[1] and chat.returncode == 1


def test_an_engine_that_hangs_after_it_was_ready_is_failed(live):
    live.policy(hung_after="1s")
    live.node().model().apply()
    pid = live.ready()["pid"]
    kill(pid, signal.SIGSTOP)
    assert "hung" in failure(live)["message"] and not running(pid)


def test_an_engine_that_never_comes_up_is_failed_at_the_deadline(live):
    live.policy(start_timeout="1s")
    errors = live.node().model(env={"STANDIN_LOADS": "1000"}).apply(code=1).stderr
    assert "not ready after 1s" in errors and "answers 503" in errors and "the stand-in is starting" in errors


def test_a_command_that_is_not_there_is_named(live):
    live.cluster["engines"]["llamacpp"]["command"] = ["/opt/nowhere/llama-server"]
    assert "/opt/nowhere/llama-server cannot be run" in live.node().model().apply(code=1).stderr


def test_the_engine_outlives_its_supervisor_and_gets_another(live):
    live.node().model(env={"TOKEN": {"env": "HOSTILE"}}).apply(env={"HOSTILE": "s3cr3t-value"})
    replica = live.ready()
    first = live.supervisor(replica)
    kill(first)
    ask(replica, "/say/meanwhile-s3cr3t-value")
    assert live.ready()["pid"] == replica["pid"] and live.supervisor(replica) != first
    eventually(lambda: "meanwhile-[secret]" in live.run("logs", "m").stdout)
    kill(replica["pid"])
    assert failure(live)["message"] == "the engine exited"


def rewrite_status(live, change):
    [folder] = live.records()
    status = json.loads((folder / "status.json").read_text())
    for pid in status["supervisor"][0], status["engine"][0]:
        kill(pid)
    for role in "supervisor", "engine":
        status[role] = change(status[role])
    (folder / "status.json").write_text(json.dumps(status))


def test_a_pid_that_was_reused_is_left_alone(live):
    live.node().model().apply()
    with subprocess.Popen(["sleep", "600"]) as stranger:
        rewrite_status(live, lambda process: [stranger.pid, *process[1:]])
        live.run("destroy", "--auto-approve")
        assert stranger.poll() is None
        stranger.kill()


def test_after_a_reboot_a_replica_is_started_again_and_no_crash_is_counted(live):
    live.policy(max_backoff="5m")
    live.node().model().apply()
    rewrite_status(live, lambda process: [*process[:2], "an earlier boot"])
    [step] = live.plan()["steps"]
    assert "the node restarted" in step["reason"]


def test_a_launch_that_was_stored_but_never_started_is_repaired(live):
    live.node().model().apply()
    rewrite_status(live, lambda process: process)
    (live.records()[0] / "status.json").unlink()
    live.apply()
    assert [replica["state"] for replica in live.replicas()] == ["ready"]


def test_ports_are_on_loopback_outside_the_ephemeral_range_and_not_in_use(live):
    low, high = map(int, Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split())
    live.node().model().apply()
    first = live.ready()
    assert not low <= first["port"] <= high and ask(first)["argv"].count("127.0.0.1") == 1
    with socket.socket() as squatter:
        taken, claim = claims.free_port()  # or it might be one that another test's engine is about to bind
        with claim:
            squatter.bind(("127.0.0.1", taken))
        live.model(replicas=3).apply()
        assert taken not in {replica["port"] for replica in live.replicas("ready")}


def test_a_record_of_a_later_format_is_refused_and_kept(live):
    live.node().model().apply()
    path = live.records()[0] / "launch.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))
    assert "later llmgw" in live.apply(code=1).stderr and path.exists()


@pytest.fixture
def public():
    """A cluster whose files any user can reach."""
    require(os.geteuid() == 0 and os.path.exists("/usr/bin/python3"), "root and /usr/bin/python3")
    with tempfile.TemporaryDirectory() as folder, Live(Path(folder)) as live:
        os.chmod(folder, 0o755)
        live.cluster["engines"]["llamacpp"]["command"] = [
            "/usr/bin/python3",
            shutil.copy(STANDINS / "engine.py", folder),
        ]
        yield live


@pytest.mark.slow
def test_as_root_it_runs_engines_as_the_configured_user(public):
    public.node(run_as="nobody").model().apply(env={"ROOTS_OWN": "1"})
    engine = ask(public.ready())
    assert engine["uid"] == pwd.getpwnam("nobody").pw_uid and "ROOTS_OWN" not in engine["env"]
    assert os.stat(engine["env"]["HOME"]).st_uid == engine["uid"]


@pytest.mark.slow
def test_a_workdir_that_the_engines_user_cannot_enter_is_refused(public):
    (public.root / "private").mkdir(mode=0o700)
    public.node(run_as="nobody", workdir=str(public.root / "private/llmgw")).model()
    assert "cannot enter the workdir" in public.apply(code=1).stderr


def wrapped_python(live, name, *prefix):
    path = live.root / name
    path.write_text(f'#!/bin/sh\nexec {" ".join(prefix)} /usr/bin/python3 "$@"\n')
    path.chmod(0o755)
    return str(path)


@pytest.mark.slow
def test_the_agent_needs_no_root_and_a_second_user_is_told_of_the_first(public):
    (public.root / "node-a").mkdir()
    shutil.chown(public.root / "node-a", "nobody")
    python = wrapped_python(public, "as-nobody", program("setpriv"), "--reuid=nobody --regid=nogroup --clear-groups")
    public.node(python=python).model().apply()
    assert ask(public.ready())["uid"] == pwd.getpwnam("nobody").pw_uid
    del public.declared("a")["python"]
    assert "already runs here as user nobody" in public.apply(code=1).stderr


@pytest.mark.slow
def test_machines_that_share_a_home_keep_their_records_apart(public):
    for name in "ab":
        python = wrapped_python(public, name, program("unshare"), f"""--uts sh -c 'hostname {name}; exec "$@"' -""")
        public.node(name, python=python, workdir=str(public.root / "home"))
    public.model(replicas=2).apply()
    assert sorted(replica["node"] for replica in public.replicas()) == ["a", "b"]


def test_every_module_of_the_agent_loads_on_the_oldest_python():
    python = require(os.environ.get("LLMGW_TEST_PYTHON39"), "Python 3.9")
    paths = (path.relative_to(ROOT).with_suffix("") for path in ROOT.glob("llmgw/agent/**/[a-z]*.py"))
    script = "".join(f"import {'.'.join(path.parts)}\n" for path in paths)
    assert subprocess.run([python, "-B", "-S", "-c", script], cwd=ROOT, check=False).returncode == 0
