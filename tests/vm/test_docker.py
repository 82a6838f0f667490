"""A stand-in engine under real Docker, with and without root, and under rootless Podman."""

import json
import shlex

import pytest

from tests.support.client import post, talk
from tests.support.images import PASSWORD, STANDIN, USER
from tests.support.nvml import uuid
from tests.support.offline import A100
from tests.support.tools import eventually
from tests.vm.conftest import DAEMON, REGISTRY

ROOTLESS_DOCKER = f"""
mkdir -p .config/docker; echo {shlex.quote(json.dumps({**DAEMON, "live-restore": False}))} >.config/docker/daemon.json
PATH=$PATH:/usr/sbin:/usr/share/docker.io/contrib dockerd-rootless-setuptool.sh install --force >&2
"""


@pytest.fixture
def vm(booted, standin_layer, monkeypatch):
    monkeypatch.setenv("THE_TOKEN", "a secret token"), monkeypatch.setenv("THE_PASSWORD", PASSWORD)
    booted.registry.push("site/engine:1", standin_layer)
    login = {"username": USER, "password": {"env": "THE_PASSWORD"}, "insecure": True}
    booted.cluster["registries"] = {REGISTRY: login}
    (booted.folder / "llmgw.lock").unlink(missing_ok=True)
    booted.shell("vm", "echo weights >/srv/weights")
    env = {"MY_SECRET": {"env": "THE_TOKEN"}, "STANDIN_PRINTS": "MY_SECRET"}
    return booted.model(source="/srv/weights", engine="server", env=env, args=["{weights}"])


def is_logged(vm, replica, word):
    return vm.ask(replica, f"/say/{word}") and word in vm.run("logs", "m").stdout


@pytest.mark.parametrize("user, runtime", [("member", "docker"), ("rootless", "docker"), ("rootless", "podman")])
def test_an_image_is_pulled_served_found_again_rolled_and_removed(vm, standin_layer, user, runtime):
    vm.log_in_as(user, container_runtime=runtime)

    def doctor():
        return [each for each in vm.json("doctor", code=None)["findings"] if each["check"] == "containers"]

    if user == "rootless":
        vm.shell("vm", "loginctl disable-linger rootless")
        expected = "enable-linger" if runtime == "podman" else "docker must be running"
        assert expected in doctor()[0]["fix"]
        vm.shell("vm", "loginctl enable-linger rootless")
    if (user, runtime) == ("rootless", "docker"):
        vm.shell("vm", ROOTLESS_DOCKER, user)
    [found] = doctor()
    assert found["level"] == "ok" and found["message"].startswith(f"{'rootless ' * (user == 'rootless')}{runtime} ")

    vm.run("lock")
    applied = vm.apply()
    assert " of 12 MB" in applied.stdout + applied.stderr
    replica = vm.ready()
    inside, sizes = vm.ask(replica), vm.ask(replica, "/files?path=/srv/weights&path=/dev/shm")
    assert inside["env"]["MY_SECRET"] == "a secret token" and PASSWORD not in json.dumps(inside)
    assert not sizes["/srv/weights"]["writable"] and sizes["/dev/shm"]["bytes"] > 2**29
    assert vm.shell("vm", f"ps -o user= -p {replica['pid']}").strip() == user
    assert "secret token" not in vm.shell("vm", "cat /proc/[0-9]*/cmdline")
    listening = [line.split()[3] for line in vm.shell("vm", "ss -ltnH").splitlines() if f":{replica['port']} " in line]
    assert listening == [f"127.0.0.1:{replica['port']}"]
    gateway = vm.gateway()
    assert vm.desk.submit(post, gateway, talk("hello")).result()[0] == 200
    gateway.stop()

    status = vm.status_of(replica)
    vm.shell("vm", f"kill -KILL {status['supervisor'][0]} {status['client'][0]}")
    assert vm.ready() == replica
    eventually(lambda: is_logged(vm, replica, "found-again"), 180)

    vm.registry.push("site/engine:1", standin_layer, Env=["EDITION=2"])
    vm.run("lock", "--update")
    vm.apply()
    assert vm.ask(vm.ready())["env"]["EDITION"] == "2" and vm.engines() == {"vm": 1}
    vm.run("destroy", "--auto-approve")
    assert vm.engines() == {"vm": 0} and not vm.shell("vm", f"{runtime} ps --all --quiet", user)


def test_a_container_has_its_own_gpus_outlives_a_daemon_restart_and_is_replaced_if_it_does_not(vm, driver):
    driver.gpus(A100, A100, A100)
    vm.copy(driver.folder), vm.copy(driver.env["LD_LIBRARY_PATH"])
    exports = " ".join(f"{name}={value}" for name, value in driver.env.items())
    vm.shell("vm", f"echo '#!/bin/sh\n{exports} exec python3 \"$@\"' >{driver.python}; chmod -R a+rwx {driver.folder}")
    vm.log_in_as("member", python=str(driver.python), gpus={"exclude": [0]})
    vm.profile("m").update(gpu={}, gpus_per_node=2)
    vm.apply()
    replica = vm.ready()
    assert set(vm.shell("vm", "cat /run/given-gpus").split()) == {f"NVIDIA_VISIBLE_DEVICES={uuid(1)},{uuid(2)}"}
    assert vm.ask(replica)["env"]["CUDA_VISIBLE_DEVICES"] == "0,1"
    other = vm.shell("vm", "setsid sleep 600 >&- 2>&- <&- & echo $!", "member").strip()
    for pid, mib in (replica["pid"], 8000), (other, 500):
        vm.shell("vm", f"echo {uuid(1)} {mib} >{driver.folder}/processes/{pid}")
    assert vm.seen("vm")["gpus"][1]["foreign_mib"] == 500

    theirs = ["--name=llmgw-m-theirs", "--restart=always", "--network=host", vm.cluster["engines"]["server"]["image"]]
    vm.shell("vm", shlex.join(["docker", "run", "-d", *theirs, *STANDIN, "--host", "127.0.0.1", "--port", "9"]))
    vm.shell("vm", "systemctl restart docker")
    eventually(lambda: is_logged(vm, replica, "after-the-restart"), 180)
    assert vm.ready() == replica

    vm.shell("vm", "sed -i s/true/false/ /etc/docker/daemon.json; systemctl reload docker; sleep 5")
    vm.shell("vm", "systemctl stop docker docker.socket")
    [failed] = eventually(lambda: vm.replicas("failed"), 180)
    assert failed["cause"] == "node" and "docker" in failed["message"]
    vm.shell("vm", "systemctl start docker")
    print(vm.shell("vm", "docker inspect --format '{{json .State}}' llmgw-m-theirs"))
    theirs_since = "docker inspect --format '{{.State.StartedAt}}' llmgw-m-theirs"
    started_at = vm.shell("vm", f"docker start llmgw-m-theirs >/dev/null; {theirs_since}")
    vm.apply()
    assert vm.ready()["pid"] != replica["pid"]
    vm.run("destroy", "--auto-approve")
    assert vm.shell("vm", "docker ps --all --format '{{.Names}} {{.State}}'") == "llmgw-m-theirs running\n"
    assert vm.shell("vm", theirs_since) == started_at
