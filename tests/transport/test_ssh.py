import os
import re
import shutil
import socket
import subprocess
from contextlib import ExitStack

import openai
import pytest

from llmgw.transport import bundle
from tests.support.sshd import Sshd, entry, errors, make_key, ssh_agent
from tests.support.tools import PYTHON, free_port, require


@pytest.fixture(autouse=True, params=["paramiko", "openssh"])
def client(request, live):
    live.cluster["ssh"] = {"client": request.param}
    return request.param


def test_the_agent_is_sent_once_and_cached_by_digest(live, sshd):
    assert errors(live.node(via=sshd)) == [""]
    folder = live.root / "node-a/agent" / bundle.digest()
    made = folder.stat().st_ino
    assert errors(live) == [""] and folder.stat().st_ino == made and len(list(folder.parent.iterdir())) == 1


@pytest.mark.parametrize("known, message", [("", "is unknown"), ("other", "has changed")])
def test_a_wrong_host_key_is_refused_with_the_command_that_fixes_it(live, sshd, known, message):
    sshd.known_hosts.write_text(known and f"{sshd.name} {make_key(sshd.folder / known)}\n")
    [error] = errors(live.node(via=sshd))
    assert message in error and "Accepted publickey" not in sshd.log.read_text()
    subprocess.run(error.partition("run: ")[2], shell=True, check=True, capture_output=True)
    assert errors(live) == [""]


def test_hashed_and_wildcard_entries_count_and_other_hosts_markers_do_no_harm(live, sshd):
    other = make_key(sshd.folder / "other")
    subprocess.run(["ssh-keygen", "-H", "-f", sshd.known_hosts], check=True, capture_output=True)
    assert errors(live.node(via=sshd)) == [""]
    sshd.known_hosts.write_text(
        f"@cert-authority *.example.org {other}\n@revoked * {other}\n[127.0.0.*]:* {sshd.host_key}\n"
    )
    assert errors(live) == [""]


def test_a_revoked_key_is_refused_though_it_is_known(live, sshd):
    sshd.known_hosts.write_text(f"{sshd.name} {sshd.host_key}\n@revoked * {sshd.host_key}\n")
    assert "revoked" in errors(live.node(via=sshd))[0]


@pytest.mark.parametrize("kind", ["rsa", "ecdsa"])
def test_of_a_hosts_several_keys_the_known_one_is_asked_for(live, sshd, kind):
    sshd.known_hosts.write_text(f"{sshd.name} {make_key(sshd.folder / kind, kind)}\n")
    sshd.restart(f"HostKey {sshd.folder / kind}")
    assert errors(live.node(via=sshd)) == [""]


@pytest.mark.parametrize(
    "principal, validity, accepted",
    [("127.0.0.1", "-1d:+1d", True), ("other", "-1d:+1d", False), ("127.0.0.1", "-2d:-1d", False)],
)
def test_a_host_certificate_counts_for_its_names_while_it_is_valid(live, sshd, principal, validity, accepted):
    sshd.known_hosts.write_text(f"@cert-authority * {make_key(sshd.folder / 'ca')}\n")
    signing = ["-s", sshd.folder / "ca", "-I", "node", "-h", "-n", principal, "-V", validity, sshd.folder / "host.pub"]
    subprocess.run(["ssh-keygen", "-q", *signing], check=True)
    sshd.restart(f"HostCertificate {sshd.folder}/host-cert.pub")
    assert (errors(live.node(via=sshd)) == [""]) == accepted


def test_a_key_with_a_passphrase_works_through_ssh_agent(live, sshd, monkeypatch):
    with ssh_agent(sshd.folder, sshd.key) as agent:
        subprocess.run(["ssh-keygen", "-q", "-p", "-N", "passphrase", "-f", sshd.key], check=True, capture_output=True)
        assert "use ssh-add" in errors(live.node(via=sshd))[0]
        monkeypatch.setenv("SSH_AUTH_SOCK", agent)
        assert errors(live) == [""]


def test_a_public_key_picks_one_of_the_agents_many_keys(live, sshd, monkeypatch):
    others = [sshd.folder / f"other{number}" for number in range(7)]  # sshd allows six tries
    list(map(make_key, others))
    with ssh_agent(sshd.folder, *others, sshd.key) as agent:
        sshd.key.unlink()
        monkeypatch.setenv("SSH_AUTH_SOCK", agent)
        assert errors(live.configured(entry("a", sshd, f"IdentityFile {sshd.key}.pub", "IdentitiesOnly yes"))) == [""]


LAX = ["StrictHostKeyChecking no", "NoHostAuthenticationForLocalhost yes", "UserKnownHostsFile /dev/null"]


@pytest.mark.parametrize("jump", [False, True], ids=["the node", "its jump host"])
def test_a_config_that_throws_host_keys_away_still_needs_one_and_is_told_a_real_file(live, sshd, monkeypatch, jump):
    monkeypatch.setenv("HOME", str(live.root / "a 100% home"))
    with Sshd(live.root / "far") as far:
        live.configured(
            entry("gate", sshd, *LAX) + entry("a", far, "ProxyJump gate") if jump else entry("a", sshd, *LAX)
        )
        [error] = errors(live)
        assert "is unknown" in error and "/dev/null" not in error and ("the jump host gate" in error) == jump
        assert "Accepted" not in sshd.log.read_text()
        subprocess.run(error.partition("run: ")[2], shell=True, check=True, capture_output=True)
        assert errors(live) == [""]


def test_a_file_of_host_keys_may_have_a_space_in_its_name(live, sshd):
    moved = sshd.known_hosts.rename(sshd.folder / "known hosts")
    assert errors(live.configured(entry("a", sshd, f'UserKnownHostsFile /nowhere "{moved}"'))) == [""]


def test_a_config_for_interactive_logins_does_not_disturb_the_agent(live, sshd):
    lines = ["RequestTTY force", "RemoteCommand sleep 100", f"LocalForward {sshd.port} 127.0.0.1:1", "LogLevel DEBUG"]
    assert errors(live.configured(entry("a", sshd, *lines, "ExitOnForwardFailure yes", "SessionType none"))) == [""]


def test_a_gateway_reaches_a_replica_through_its_tunnel(live, sshd):
    live.node(via=sshd).model().apply()
    client = openai.OpenAI(base_url=live.gateway().url + "/v1", api_key="none")
    answer = client.chat.completions.create(model="m", messages=[{"role": "user", "content": "hello"}])
    assert "hello" in answer.choices[0].message.content and sshd.agents(b"llmgw-tunnel")


def test_ssh_config_applies_with_include_and_a_chain_of_jumps(live, sshd, tmp_path, monkeypatch, client):
    with Sshd(tmp_path / "outer") as outer, Sshd(tmp_path / "inner") as inner:
        (tmp_path / ".ssh").mkdir()
        (tmp_path / ".ssh/config").write_text(f"Include {tmp_path}/.ssh/more\n")
        (tmp_path / ".ssh/more").write_text(
            entry("outer", outer) + entry("inner", inner) + entry("cuda*", sshd, "ProxyJump outer,inner")
        )
        monkeypatch.setenv("HOME", str(tmp_path))
        live.cluster["nodes"] = [{"name": f"cuda{n}", "python": PYTHON, "workdir": f"{tmp_path}/{n}"} for n in range(4)]
        assert errors(live) == [""] * 4
        logins = [server.log.read_text().count("Accepted publickey") for server in (outer, inner, sshd)]
        assert logins == ([1, 1, 4] if client == "paramiko" else [4, 4, 4])
        sshd.known_hosts.write_text("")
        subprocess.run(errors(live)[0].partition("run: ")[2], shell=True, check=True)
        assert errors(live) == [""] * 4
    assert all("the jump host outer" in error for error in errors(live))


def test_a_proxy_command_is_used(live, sshd, tmp_path):
    with Sshd(tmp_path / "gate") as gate:
        config = tmp_path / "ssh_config"
        config.write_text(entry("gate", gate) + entry("a", sshd, f"ProxyCommand ssh -F {config} -W %h:%p gate"))
        live.cluster["nodes"] = [
            {"name": "a", "python": PYTHON, "workdir": f"{tmp_path}/a", "ssh": {"config_file": str(config)}}
        ]
        assert errors(live) == [""] and "Accepted publickey" in gate.log.read_text()


def test_a_noisy_login_does_not_disturb_the_protocol(live, sshd):
    noise = """printf 'Welcome!\\n{"id": 1}\\nno newline'; echo 'setlocale: cannot change locale' >&2"""
    sshd.restart(f'ForceCommand {noise}; eval "$SSH_ORIGINAL_COMMAND"')
    live.node(via=sshd).model().apply()
    assert live.ready()


def test_a_busy_sshd_is_tried_again(live, sshd):
    sshd.restart("MaxStartups 2")
    for number in range(8):
        live.node(f"n{number}", via=sshd)
    assert errors(live) == [""] * 8 and "MaxStartups" in sshd.log.read_text()


def test_nodes_that_hang_are_waited_for_together_and_cost_the_others_nothing(live, sshd):
    with ExitStack() as stack:
        mute = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(40)]
        for number, server in enumerate(mute):
            live.node(f"mute{number}", via=sshd, ssh=sshd.settings | {"port": server.getsockname()[1], "timeout": "6s"})
        live.node("dead", via=sshd, ssh=sshd.settings | {"port": free_port()}).node("a", via=sshd)
        plan = live.model().spawn("plan", "--json")
        calls = [stack.enter_context(server.accept()[0]) for server in mute]
        calls[0].recv(100)  # its banner
        calls[0].setblocking(False)
        with pytest.raises(BlockingIOError):  # the first is still being waited for, though the last has been dialled
            calls[0].recv(1)
        output = plan.communicate()[0]
    assert output.count("no answer within 6s") == 40 and "Connection refused" in output and '"node": "a"' in output


def test_a_login_that_hangs_shows_as_unreachable(live, sshd):
    sshd.restart("ForceCommand cat >/dev/null")
    assert errors(live.node(via=sshd, ssh=sshd.settings | {"timeout": "1s"})) == ["no answer within 1s (ssh.timeout)"]


def test_what_keeps_the_agent_from_starting_is_reported(live, sshd, monkeypatch):
    live.node("a", via=sshd, python="python-missing").node("b", via=sshd, workdir="/proc/llmgw")
    no_python, no_workdir = errors(live)
    assert re.search("python-missing.* not found", no_python) and "/proc/llmgw cannot be written" in no_workdir
    monkeypatch.setattr(bundle, "OLDEST_PYTHON", (3, 99))
    assert "needs Linux and Python" in errors(live)[1]


def test_the_agent_runs_on_python_3_9(live, sshd, driver, hub):
    python = require(os.environ.get("LLMGW_TEST_PYTHON39") or shutil.which("python3.9"), "Python 3.9")
    version = subprocess.run([python, "-V"], capture_output=True, text=True, check=False).stdout
    require(version.startswith("Python 3.9."), "a working Python 3.9 in LLMGW_TEST_PYTHON39")
    settings = driver.gpus(("Tesla T4", 15360, "7.5"))
    driver.python.write_text(driver.python.read_text().replace(PYTHON, python))
    hub.publish("org/tiny", {"w.gguf": b"GGUF"})
    live.node(via=sshd, env=hub.env, **settings).model(source="hf://org/tiny", gpu={}).apply()
    assert os.path.samefile(f"/proc/{live.supervisor(live.ready())}/exe", python)
    assert live.run("chat", "m", "hello").stdout == "hello \n" and "starting" in live.run("logs", "m").stdout
    live.run("destroy", "--auto-approve")
