"""Serving does not wait for control."""

import signal
import socket
import subprocess
import time
from contextlib import contextmanager

import pytest

from tests.support.client import http, post, talk
from tests.support.faults import agent_of, lock_held
from tests.support.live import kill
from tests.support.tools import descendants, eventually, free_port, program


@pytest.fixture(params=["ssh", "local"])
def streaming(request, live, tmp_path):
    """Opens a stream, and at the end requires it to finish whole."""
    sshd = request.getfixturevalue("sshd") if request.param == "ssh" else None
    live.policy(lease_timeout="3s")
    live.node(via=sshd).model(env={"STANDIN_RESUME": str(tmp_path / "resume")})
    settings = live.declared("a")["ssh"] if sshd else live.cluster.setdefault("ssh", {})
    settings["timeout"] = "4s"
    live.push()
    live.apply()

    @contextmanager
    def stream():
        gateway = live.gateway()
        with http(gateway, body=talk("wait then finish", stream=True)) as response:
            assert b"wait" in response.readline()
            yield gateway, settings, sshd
            (tmp_path / "resume").touch()
            assert response.read().endswith(b"data: [DONE]\n\n")

    return stream


def follows(live, gateway):
    """Pushes a commit, and waits until the gateway goes by it."""
    live.models["m"]["aliases"] = ["new"]
    live.push()
    live.apply()
    eventually(lambda: post(gateway, talk("hello", "new"))[0] == 200)


@pytest.mark.parametrize("change", ["timeout", "name"])
def test_a_stream_survives_a_commit_that_changes_how_its_node_is_reached(live, streaming, change):
    with streaming() as (gateway, settings, _):
        settings.update(timeout="5s") if change == "timeout" else live.declared("a").update(name="renamed")
        follows(live, gateway)


def test_a_stream_survives_the_nodes_lock_being_held_and_so_do_new_requests(live, streaming):
    live.model("asleep", {"min": 0}).push()
    live.apply()
    with streaming() as (gateway, _, _), lock_held(live, "a"):
        assert post(gateway, talk("hello", "asleep"))[0] == 503  # the gateway has to write its demand to the node
        live.run("status")  # which waits out ssh.timeout
        live.run("status")
        assert post(gateway, talk("hello"))[0] == 200


def test_a_stream_survives_a_frozen_agent(live, streaming):
    with streaming() as (gateway, _, sshd):
        parent = sshd.process.pid if sshd else gateway.process.pid
        frozen = agent_of(parent, live, "a")
        kill(frozen, signal.SIGSTOP)
        try:
            while not agent_of(parent, live, "a", other_than=frozen):
                assert post(gateway, talk("hello"))[0] == 200
        finally:
            kill(frozen)


def test_a_quiet_stream_survives_though_no_agent_can_say_that_its_engine_is_well(live, tmp_path):
    live.policy(hung_after="2s")
    live.cluster["ssh"] = {"timeout": "10m"}
    live.node().model(replicas=2, env={"STANDIN_RESUME": str(tmp_path / "resume")}).apply()
    gateway = live.gateway()
    with http(gateway, body=talk("wait then finish", stream=True)) as response:
        kill(frozen := agent_of(gateway.process.pid, live, "a"), signal.SIGSTOP)
        try:
            gateway.until("replica_ejected")
            time.sleep(4)
            (tmp_path / "resume").touch()
            assert response.read().endswith(b"data: [DONE]\n\n")
        finally:
            kill(frozen)


@pytest.mark.parametrize("address", ["another machine's", "taken", "taken on another interface"])
def test_an_address_that_cannot_be_bound_leaves_the_gateway_where_it_was(live, address):
    port = free_port()
    live.cluster["gateway"] = {"listen": f"127.0.0.1:{port}", "keys": []}
    gateway = live.node().gateway()
    with socket.create_server(("127.0.0.2", port)), socket.create_server(("127.0.0.1", 0)) as taken:
        hosts = {"another machine's": f"192.0.2.1:{port}", "taken on another interface": f"0.0.0.0:{port}"}
        live.cluster["gateway"]["listen"] = hosts.get(address, f"127.0.0.1:{taken.getsockname()[1]}")
        live.write()
        gateway.until("message", "keeps its previous address")
        assert all(http(gateway, "/healthz").status == 200 for _ in range(200))


def test_a_git_server_that_hangs_holds_up_neither_a_gateway_nor_a_pause(live):
    live.node().model().push()
    port = free_port()
    command = [
        program("git"),
        "daemon",
        "--export-all",
        "--listen=127.0.0.1",
        f"--port={port}",
        f"--base-path={live.root}",
    ]
    with subprocess.Popen(command) as daemon:
        try:
            live.source = f"git://127.0.0.1:{port}/config"
            eventually(lambda: not subprocess.run(["git", "ls-remote", live.source], check=False).returncode)
            live.apply()
            for pid in daemon.pid, *descendants(daemon.pid):
                kill(pid, signal.SIGSTOP)
            assert post(live.gateway(), talk("hello"))[0] == 200
            assert "within 5s" in live.run("pause").stderr  # while the gateway's own fetch hangs
        finally:
            for pid in *descendants(daemon.pid), daemon.pid:
                kill(pid)
