"""llmgw's own Slurm with its default settings, under real systemd with cgroup v2."""

import shlex

import pytest

from tests.support.offline import A100, RTX3090
from tests.support.tools import STANDINS

# With no driver behind a device file, opening it fails all the same. Only a cgroup makes that "not permitted".
OPENS = "for n in 1 2 7; do head -c0 /dev/nvidia$n 2>&1 | grep -q 'not permitted' || echo $n; done"


@pytest.fixture
def vm(booted, driver):
    before = dict(booted.cluster)
    booted.log_in_as("root", python="/srv/python", workdir="/srv/llmgw")
    driver.gpus((*A100, "reordered"), A100, RTX3090)
    for folder in driver.folder, driver.env["LD_LIBRARY_PATH"]:
        booted.copy(folder)
    variables = " ".join(f"{name}={value}" for name, value in driver.env.items())
    booted.shell("vm", "install /dev/stdin /srv/python", data=f'#!/bin/sh\n{variables} exec python3 "$@"'.encode())
    booted.shell("vm", "cat >/srv/engine.py", data=(STANDINS / "engine.py").read_bytes())
    booted.shell("vm", "printf GGUF >/srv/tiny.gguf; for n in 1 2 7; do mknod -m 666 /dev/nvidia$n c 195 $n; done")
    booted.cluster["engines"] = {"llamacpp": {"command": ["python3", "/srv/engine.py"]}}
    booted.cluster["slurm"] = {"managed": True, "controller": "vm", "nodes": "all", "lent": "all"}
    booted.models.clear()
    yield booted
    booted.run("destroy", "--auto-approve")
    booted.cluster.clear(), booted.cluster.update(before), booted.models.clear()


def test_it_runs_a_job_after_the_first_apply_and_confines_one_to_the_gpus_that_are_lent(vm):
    vm.apply()
    assert "slurmstepd.scope/job_" in vm.shell("vm", "srun -D /tmp cat /proc/self/cgroup")
    vm.cluster["slurm"]["lent"] = [{"node": "vm", "gpus": 2}]
    shown = vm.model(source="/srv/tiny.gguf", gpu={"min_memory_gb": 70}).apply("--wait").stdout
    assert vm.ready()["gpus"] == [0] and "ConstrainDevices" not in shown
    assert vm.shell("vm", f"srun -D /tmp --gres=gpu:2 sh -c {shlex.quote(OPENS)}").split() == ["1", "2"]
    assert vm.plan()["slurm"]["nodes"]["vm"]["lent_gpus"] == [1, 2]
