import os
import shutil

import pytest
import yaml

from llmgw.cli.main import main
from tests.support.offline import A100, T4
from tests.support.tools import PYTHON


def findings(live, code=1):
    found = live.json("doctor", code=code)["findings"]
    assert all(bool(finding["fix"]) == (finding["level"] != "ok") for finding in found)
    return {(f["node"], f["check"]): f"{f['message']} -> {f['fix']}" for f in found if f["level"] != "ok"}


def test_a_healthy_node_has_every_check_and_no_problem(live, sshd, hub):
    hub.publish("org/m", {"model.safetensors": b"weights"})
    live.node(via=sshd, env=hub.env).model(source="hf://org/m")
    found = live.json("doctor")["findings"]
    assert {f["check"] for f in found} >= {
        "ssh",
        "python",
        "forwarding",
        "driver",
        "disk",
        "clock",
        "weights",
        "logind",
    }
    assert "0 problems" in live.run("doctor", "a").stdout and hub.sent < 5


def test_each_finding_comes_with_its_fix(live, sshd, hub, driver, tmp_path):
    hub.token = "hf_x"
    hub.publish("org/gated", {"model.safetensors": b"x"})
    (tmp_path / "none").touch()
    (once := tmp_path / "python").write_text(f'#!/bin/sh\nmkdir {tmp_path}/logged-in || exit\nexec {PYTHON} "$@"\n')
    once.chmod(0o755)
    live.node("shut", via=sshd, python=str(once)).node(
        "old", env=hub.env, labels={"has": "gpus"}, **driver.gpus(A100, (*T4, "mig"), cuda=12020)
    )
    live.node("stranger", via=sshd, ssh=sshd.settings | {"known_hosts": str(tmp_path / "none")})
    live.node("bare", via=sshd, python="/no/python")
    live.model("m", source="/nowhere").model("n", source="hf://org/gated", engine="vllm", version="0.33.0", gpu={})
    found = findings(live)
    assert "more than once" in found["shut", "forwarding"] and "/nowhere does not exist" in found["shut", "weights"]
    assert str(tmp_path / "none") in found["stranger", "host key"].partition("->")[2]
    assert "install Python 3.9" in found["bare", "python"] and "gpus.exclude" in found["old", "driver"]
    assert "HF_TOKEN" in found["old", "weights"] and "needs 13.0" in live.run("doctor", "old", code=1).stdout


def test_a_missing_key_file_is_a_login_problem_whatever_its_folder_is_called(live, sshd, tmp_path):
    key = tmp_path / "workdir" / "host key" / "python"
    live.node("a", via=sshd, ssh=sshd.settings | {"identity_file": str(key)}).model()
    found = findings(live)
    assert [check for node, check in found if node == "a"] == ["ssh"] and str(key) in found["a", "ssh"]


def test_sudo_disk_logind_and_the_clock_are_checked_on_the_machine(slurm, tmp_path):
    slurm.head(disk="8m").machine("a", ssh={"user": "ops"}, workdir="/var/tmp/llmgw", python="/usr/local/bin/ahead")
    ahead = "import time; now = time.time; time.time = lambda: now() + 90; "
    slurm.shell(
        "a",
        f"""useradd -p '*' -s /bin/sh ops; mkdir -p /run/systemd/system /etc/systemd/logind.conf.d
        printf '[Login]\\nKillUserProcesses=yes\\n' >/etc/systemd/logind.conf.d/site.conf
        printf '#!/bin/sh\\nexec /usr/bin/python3 -c "{ahead}$4"' | install /dev/stdin /usr/local/bin/ahead""",
    )
    del slurm.slurm["settings"]["TaskPlugin"]
    found = findings(slurm)
    assert "task/none" in found["a", "cgroups"]
    assert "0.0 GB free" in found["head", "disk"] and "90s ahead of" in found["a", "clock"]
    assert "KillExcludeUsers=ops" in found["a", "logind"] and "ops ALL=(ALL) NOPASSWD" in found["a", "sudo"]
    assert ("head", "sudo") not in found


@pytest.mark.parametrize("cuda, engine", [(13000, "vllm"), (12020, "llamacpp")])
def test_init_writes_a_config_that_fits_the_machines(live, sshd, driver, tmp_path, monkeypatch, capsys, cuda, engine):
    sshd.options = [f"SetEnv HOME={tmp_path} PATH={tmp_path}/bin:/usr/bin:/bin"]
    sshd.restart()
    (tmp_path / "bin").mkdir(), (tmp_path / ".ssh").mkdir()
    shutil.copy(driver.gpus(A100, T4, cuda=cuda)["python"], tmp_path / "bin/python3")
    driver.hold(os.getpid(), 1, 5000)
    (tmp_path / ".ssh/config").write_text(f"IdentityFile {sshd.key}\nUserKnownHostsFile {sshd.known_hosts}\n")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    host = f"{sshd.user}@127.0.0.1:{sshd.port}"
    assert main(["init", "fleet", "--node", host, "127.0.0.1:1"]) == 1 and not (tmp_path / "fleet").exists()
    assert main(["init", "fleet", "--node", host]) == 0
    cluster, chat = ((tmp_path / "fleet" / name).read_text() for name in ("cluster.yaml", "catalog/chat.yaml"))
    assert "1 x a100-80g, 1 x t4-15g" in cluster and "exclude: [1]" in cluster
    assert yaml.safe_load(chat)["profiles"][0]["engine"] == engine and "32B" in yaml.safe_load(chat)["source"]
    capsys.readouterr()
    assert main(["plan", "-C", "fleet", "--strict"]) == 0 and "2 to start." in capsys.readouterr().out
