"""Engines in real Podman and Apptainer, from a real registry. tests/vm does the same with Docker."""

import json
import shlex
import subprocess
from urllib.parse import urlencode

import pytest

from tests.support.containers import ENGINE, IMAGE, ContainerLab
from tests.support.images import ADDRESS, PASSWORD, STANDIN, USER, Registry
from tests.support.nvml import uuid
from tests.support.offline import A100
from tests.support.tools import STANDINS, eventually, write_tree

BOTH = pytest.mark.parametrize("runtime", ["podman", "apptainer"])
APPTAINER_IS_LONG = pytest.mark.parametrize("runtime", ["podman", pytest.param("apptainer", marks=pytest.mark.long)])
TOKEN = "line one $(id)\nline two"


def files(lab, replica, *paths):
    return list(lab.ask(replica, "/files?" + urlencode({"path": paths}, doseq=True)).values())


@BOTH
def test_a_private_image_is_pinned_pulled_run_found_again_rolled_and_removed(
    containers, standin_layer, runtime, monkeypatch
):
    lab, first = containers, containers.registry.push("site/engine:1", standin_layer, WorkingDir="/app")
    lab.machine("a", runtime, private=True)
    blobs = write_tree(lab.root / "blobs", {"0a1b": "weights", "unrelated": "another model"})
    (weights := lab.root / 'it\'s a "model", $(id): v1').mkdir()
    (weights / "model.bin").symlink_to("../blobs/0a1b")
    env = {"MY_SECRET": {"env": "THE_TOKEN"}, "STANDIN_PRINTS": "MY_SECRET", "DATA": "/app", "PLAIN": "a b"}
    lab.model(source=str(weights), engine="server", env=env, args=["weights={weights}"])
    assert "wants a login" in lab.run("lock", code=1).stderr
    monkeypatch.setenv("THE_TOKEN", TOKEN), monkeypatch.setenv("THE_PASSWORD", PASSWORD)
    lab.cluster["registries"] = {ADDRESS: {"username": USER, "password": {"env": "THE_PASSWORD"}}}
    assert lab.json("lock")["images"] == {IMAGE: first}
    second = lab.registry.push("site/engine:1", standin_layer, Env=["EDITION=2"])

    lab.apply()
    replica = lab.ready()
    inside = lab.ask(replica)
    assert f"weights={weights}" in inside["argv"] and "EDITION" not in inside["env"]
    assert [inside["env"][name] for name in ("MY_SECRET", "DATA", "PLAIN")] == [TOKEN, "/app", "a b"]
    model, other, memory = files(lab, replica, weights / "model.bin", blobs / "unrelated", "/dev/shm")
    assert not model["writable"] and other is None and memory["bytes"] > 2**30
    listening = [line.split()[3] for line in lab.shell("a", "ss -ltnH").splitlines() if f":{replica['port']} " in line]
    assert listening == [f"127.0.0.1:{replica['port']}"]
    visible = lab.shell("a", f"cat /proc/[0-9]*/cmdline; grep -rh --exclude-dir=agent -I . {lab.root}/node-a")
    assert "line one" not in visible and PASSWORD not in visible + json.dumps(inside)

    status = lab.status_of(replica)
    helpers = [status[role][0] for role in ("supervisor", "client") if role in status]
    lab.shell("a", f"kill -KILL {' '.join(map(str, helpers))}")
    assert lab.ready() == replica
    eventually(lambda: lab.ask(replica, "/say/found-again") and "found-again" in lab.run("logs", "m").stdout)
    assert "the stand-in is starting [secret]" in lab.run("logs", "m").stdout

    assert lab.json("lock", "--update", "m")["images"] == {IMAGE: second}
    assert second in lab.run("plan").stdout
    lab.apply()
    assert lab.ask(lab.ready())["env"]["EDITION"] == "2" and lab.engines() == {"a": 1}
    [found] = [each for each in lab.json("doctor", code=None)["findings"] if each["check"] == "containers"]
    assert found["level"] == "ok" and found["message"].startswith(f"{runtime} ")
    lab.run("destroy", "--auto-approve")
    assert lab.engines() == {"a": 0} and not lab.containers("a")


@APPTAINER_IS_LONG
def test_a_slow_pull_shows_progress_precedes_the_stop_and_is_not_timed(containers, standin_layer, runtime, driver):
    lab = containers.machine("a", runtime, **driver.gpus(A100))
    lab.registry.push("site/engine:1", standin_layer, Entrypoint=STANDIN)
    give_gpus_to_podman(lab, 1)
    lab.cluster["engines"]["server"] = {"image": IMAGE}
    lab.cluster["engines"]["native"] = {"command": [word.replace("/app", str(STANDINS)) for word in ENGINE["command"]]}
    lab.model(engine="native", gpu={}).apply()
    old = lab.ready()
    lab.shell("a", f"tc qdisc add dev lo root tbf rate {len(standin_layer[1]) // 12}bps burst 128k latency 1s")
    lab.model(engine="server", gpu={}, start_timeout="10s", args=ENGINE["command"][len(STANDIN) :])
    applying = lab.spawn("apply", "--auto-approve")

    def progress():
        records = (lab.root / "node-a").glob("machines/*/*/records/replicas/*/status.json")
        return next(filter(None, (json.loads(path.read_text()).get("progress") for path in records)), None)

    done, total = eventually(progress, 60)
    assert done < total == pytest.approx(len(standin_layer[1]), rel=0.02)
    assert lab.status_of(old)["state"] == "ready"
    out, errors = applying.communicate()
    assert applying.returncode == 0 and f"pulling {IMAGE}" in out + errors
    assert lab.ready()["id"] != old["id"]


def give_gpus_to_podman(lab, count):
    """A CDI specification in the form that `nvidia-ctk cdi generate` writes, with /dev/null for each GPU."""
    devices = [
        {"name": uuid(at), "containerEdits": {"deviceNodes": [{"path": f"/dev/nvidia{at}", "hostPath": "/dev/null"}]}}
        for at in range(count)
    ]
    specification = json.dumps({"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": devices})
    lab.shell("a", f"mkdir -p /etc/cdi; echo {shlex.quote(specification)} >/etc/cdi/nvidia.json")


@BOTH
def test_a_container_gets_only_its_own_gpu_whose_vram_counts_as_ours(containers, standin_layer, runtime, driver):
    lab = containers.machine("a", runtime, **driver.gpus(A100, A100), gpus={"exclude": [0]})
    lab.registry.push("site/engine:1", standin_layer)
    lab.model(engine="server", gpu={}, gpu_memory_mib=9000)
    if runtime == "podman":
        assert f"no CDI specification names {uuid(1)}" in lab.run("doctor", code=1).stdout
        give_gpus_to_podman(lab, 2)
        assert "CDI" not in lab.run("doctor", code=None).stdout
    lab.apply()
    replica = lab.ready()
    if runtime == "podman":
        assert [bool(found) for found in files(lab, replica, "/dev/nvidia0", "/dev/nvidia1")] == [False, True]
    assert lab.ask(replica)["env"]["CUDA_VISIBLE_DEVICES"] == {"podman": "0", "apptainer": "1"}[runtime]
    pid = lab.shell("a", "pgrep -f '^/usr/bin/python3 -I -S /app/engine.py'").strip()
    driver.hold(pid, 1, 8000), driver.hold(1, 1, 500)
    assert lab.seen()["gpus"][1]["foreign_mib"] == 500


def test_an_image_with_a_port_of_its_own_is_published_on_loopback_and_one_that_ignores_its_host_is_refused(
    containers, standin_layer
):
    lab = containers.machine("a", "podman")
    arguments = ["--alias", "vendor", "--host", "0.0.0.0", "--port"]
    lab.registry.push("site/engine:1", standin_layer, Entrypoint=STANDIN, Cmd=[*arguments, "8000"])
    lab.cluster["engines"]["server"] = {"image": IMAGE}
    lab.model(engine="server", args=[*arguments, "{port}"])
    refused = lab.apply(code=1)
    assert "listens on the network with no API key" in refused.stdout + refused.stderr and not lab.containers("a")
    lab.cluster["engines"]["server"]["port"] = 8000
    del lab.model(engine="server").models["m"]["source"]
    lab.apply()
    assert lab.ask(replica := lab.ready())["argv"][-1] == "8000"
    assert "refused" in lab.shell("a", f"exec 2>&1; exec 3<>/dev/tcp/{lab.address('a')}/{replica['port']}")


def test_a_crash_lost_records_and_a_reboot_leave_no_container_and_touch_nobody_elses(containers, standin_layer):
    lab = containers.machine("a", "podman")
    lab.registry.push("site/engine:1", standin_layer)
    failed = lab.model(engine="server", env={"STANDIN_EXITS": "3"}).apply(code=1)
    assert "the container exited with code 3" in (said := failed.stdout + failed.stderr) and "out of memory" in said
    assert not lab.containers("a")
    theirs = ["--name=llmgw-m-theirs", "--network=host", IMAGE, *STANDIN, "--host", "127.0.0.1", "--port", "9"]
    lab.shell("a", f"podman run -d {shlex.join(theirs)} >/dev/null")
    images = lab.shell("a", "podman images --quiet")

    lab.model(engine="server").apply()
    lab.shell("a", f"kill -KILL {lab.status_of(lab.ready())['supervisor'][0]}; rm -r {lab.root}/node-a/*")
    lab.run("destroy", "--auto-approve")
    eventually(lambda: lab.containers("a") == ["llmgw-m-theirs"])
    assert lab.engines() == {"a": 0} and lab.shell("a", "podman ps --quiet")

    lab.apply()
    lab.reboot("a"), lab.equip("a")
    lab.inside = lab.hosts["a"][0].enter
    lab.run("destroy", "--auto-approve")
    eventually(lambda: lab.containers("a") == ["llmgw-m-theirs"])
    assert lab.shell("a", "podman images --quiet") == images


def test_slurms_guard_sees_a_container_that_has_lost_every_process_around_it(slurm, standin_layer):
    slurm.head().machine("a").model().apply()
    slurm.registry = Registry(slurm.root / "registry")
    slurm.registry.push("site/engine:1", standin_layer)
    ContainerLab.equip(slurm, "a")
    slurm.cluster |= {"container_runtime": "podman", "engines": {"server": ENGINE}}
    steps = slurm.model(engine="server").json("apply", "--auto-approve")["steps"]
    assert [step["node"] for step in steps if step["action"] == "slurm_configure"] == ["a"]
    status = ContainerLab.status_of(slurm, slurm.ready())
    slurm.shell("a", f"kill -KILL {status['supervisor'][0]} {status['client'][0]} {slurm.pids('a', 'conmon')[0]}")
    eventually(lambda: "llmgw:busy" not in slurm.shell("a", "cat /proc/net/unix"))
    job = slurm.submit("batch")
    slurm.shell("head", "scontrol update NodeName=a State=RESUME")
    eventually(lambda: slurm.sinfo("a") == "drained llmgw: serving models" and slurm.job(job) == "PENDING", 60)
    assert not slurm.began("batch") and slurm.engines()["a"] == 1


@APPTAINER_IS_LONG
def test_prefetch_pulls_an_image_through_the_controller_and_starts_nothing(containers, standin_layer, runtime):
    lab, port = containers, ADDRESS.rpartition(":")[2]
    lab.registry.push("site/engine:1", standin_layer)
    lab.machine("a", runtime)
    registry = f"198.19.0.1:{port}"  # which the node has no route to
    lab.inside = lab.hosts["desk"][0].enter
    lab.hosts["desk"][0].ip("address add 198.19.0.1/32 dev lo")
    lab.cluster |= {"registries": {registry: {"insecure": True}}, "weights": {"fetch": "controller"}}
    lab.cluster["engines"]["server"]["image"] = f"{registry}/site/engine:1"
    with subprocess.Popen([*lab.inside, *lab.registry.command(address=registry)], stderr=subprocess.DEVNULL) as server:
        try:
            assert "pulling" in lab.model(engine="server").run("prefetch").stderr
        finally:
            server.kill()
    assert lab.engines() == {"a": 0} and "pulling" not in lab.apply().stderr


@APPTAINER_IS_LONG
def test_a_job_runs_in_its_image_with_its_files_and_leaves_its_output(containers, standin_layer, runtime):
    lab = containers.machine("a", runtime)
    lab.registry.push("site/engine:1", standin_layer)
    lab.files["note.txt"] = "from the repo\n"
    script = 'read line <note.txt; [ -e /app/engine.py ] && echo "$line" >"$LLMGW_OUTPUT_DIR/made"; echo trained'
    lab.runtime(image=IMAGE, command=["/bin/sh", "-ec", script], files=["note.txt"]).job(runtime="r").run("lock")
    lab.apply("--wait")
    lab.run("train", "download", "j", "--out", lab.root / "out")
    assert (lab.root / "out/made").read_text() == "from the repo\n" and "trained" in lab.run(
        "train", "logs", "j"
    ).stdout
    lab.job(runtime="r", command=["/bin/sh", "-c", "exit 3"])
    assert "exited with code 3" in lab.apply("--wait", code=1).stderr and not lab.containers("a")
