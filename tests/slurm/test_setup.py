"""llmgw's own Slurm, set up on test hosts by `llmgw apply` alone."""

import subprocess
import tarfile

from tests.slurm.test_lending import actions
from tests.support import debs
from tests.support.offline import A100, RTX3090
from tests.support.slurm import SYSTEM
from tests.support.tools import PYTHON, STANDINS, eventually, program


def test_gpus_are_declared_as_observed_and_a_job_gets_one(slurm, driver):
    slurm.head().with_gpus(driver, "a", (*RTX3090, "reordered"), A100)
    slurm.slurm["lent"] = ["a"]
    slurm.apply()
    gres = slurm.shell("head", "cat /etc/slurm/gres.conf")
    assert "Type=rtx3090 File=/dev/nvidia7" in gres and "Type=a100 File=/dev/nvidia1" in gres
    assert slurm.shell("head", "srun -D /tmp --gres=gpu:rtx3090:1 printenv SLURM_STEP_GPUS").strip().isdigit()
    assert slurm.shell("a", "ls /etc/slurm/*.conf").split() == ["/etc/slurm/plugstack.conf"]  # Debian's own


def test_a_slurmd_that_is_down_leaves_its_node_to_llmgw_and_says_why(slurm):
    slurm.head().machine("a").slurm["lent"] = ["a"]
    slurm.apply()
    slurm.shell("a", f"echo exit 1 >/var/lib/llmgw-slurm/gate; kill {slurm.pids('a', 'slurmd')[0]}")
    eventually(lambda: not slurm.pids("a", "slurmd"))
    plan = slurm.model().plan()
    assert [step["action"] for step in plan["steps"]] == ["start", "slurm_configure"]
    assert "slurmd is not running" in plan["warnings"][0]


def test_slurms_reason_is_shown_for_a_node_with_less_than_was_declared(slurm):
    slurm.head().machine("a").slurm["lent"] = ["a"]
    slurm.apply()
    slurm.shell("head", "sed -i 's/RealMemory=/RealMemory=9/' /etc/slurm/slurm.conf")
    slurm.shell("head", f"kill {slurm.pids('head', 'slurmctld')[0]}")
    eventually(lambda: "Low RealMemory" in slurm.run("plan").stdout, 90)


def test_a_lost_setup_is_restored_and_a_bad_setting_leaves_the_queue_running(slurm):
    slurm.head().machine("a").slurm["lent"] = ["a"]
    slurm.apply()
    job = slurm.submit("batch")
    eventually(lambda: slurm.began("batch"), 60)
    slurm.shell("a", "rm /etc/munge/munge.key")
    slurm.shell("head", "rm /etc/slurm/cgroup.conf")
    assert actions(slurm) == [("slurm_configure", "head"), ("slurm_configure", "a")]
    slurm.slurm["settings"]["NoSuchSetting"] = "1"
    assert "unrecognized key: NoSuchSetting" in slurm.apply(code=1).stderr and slurm.job(job) == "RUNNING"
    del slurm.slurm["settings"]["NoSuchSetting"]
    slurm.apply()
    slurm.finish("batch", job)

    slurm.slurm |= {"nodes": [], "lent": []}
    slurm.model().apply()
    assert "is UP" in slurm.shell("head", "scontrol ping") and not slurm.pids("a", "slurmd")
    assert slurm.engines()["a"] == 1 and not slurm.plan()["steps"]


def test_the_controller_moves_only_once_its_queue_is_empty(slurm):
    slurm.head().machine("a").apply()
    job = slurm.submit("batch")
    slurm.slurm["controller"] = "a"
    assert "whose queue holds 1 job" in slurm.apply().stdout and slurm.job(job) == "PENDING"
    slurm.shell("head", f"scancel {job}")
    slurm.slurm["lent"] = ["a"]
    slurm.apply()
    assert slurm.shell("a", "srun -D /tmp hostname") == "a\n" and not slurm.pids("head", "slurmctld")


def test_a_slurm_conf_that_llmgw_did_not_write_is_left_alone(slurm):
    slurm.head().machine("a").model()
    slurm.shell("head", "echo ClusterName=theirs >/etc/slurm/slurm.conf")
    key = slurm.shell("head", "cksum /etc/munge/munge.key")
    assert "/etc/slurm/slurm.conf was not written by llmgw" in slurm.apply(code=1).stderr
    assert slurm.shell("head", "cat /etc/slurm/slurm.conf; cksum /etc/munge/munge.key") == "ClusterName=theirs\n" + key
    assert slurm.engines()["a"] == 1


def test_a_user_with_sudo_has_slurm_installed_from_the_distribution_and_one_without_is_told(slurm, tmp_path):
    program("sudo")
    repository = tmp_path / "repository"
    repository.mkdir()
    fetch = f"cp {SYSTEM}/srv/slurmd_*.deb ." if SYSTEM else "apt-get download slurmd"
    subprocess.run(fetch, shell=True, cwd=repository, check=True, capture_output=True)
    debs.index(repository)
    slurm.head().machine("a", ssh={"user": "ops"}, workdir="/var/tmp/llmgw", python="/usr/bin/python3")
    slurm.shell(
        "a",
        f"""useradd -p '*' -s /bin/sh ops; dpkg --purge slurmd; cp -r {repository} /var/repository
        echo 127.0.0.1 a >>/etc/hosts; printf '#!/bin/sh\\nexit 101' | install /dev/stdin /usr/sbin/policy-rc.d
        rm -r /etc/apt/sources.list*; echo 'deb [trusted=yes] file:/var/repository ./' >/etc/apt/sources.list""",
    )
    slurm.slurm["lent"] = ["a"]
    assert "needs the SSH user to be root, or to have passwordless sudo" in slurm.apply(code=1).stderr
    slurm.shell("a", "echo 'ops ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/ops")
    assert not slurm.shell("a", "command -v slurmd")
    slurm.apply()
    assert slurm.shell("head", "srun -D /tmp hostname") == "a\n" and not slurm.plan()["steps"]


def test_under_systemd_the_distributions_units_run_it(slurm):
    program("systemd-analyze")
    slurm.head().slurm |= {"nodes": ["head"], "lent": ["head"]}
    slurm.shell(
        "head", f"mkdir -p /run/systemd/system; sed '1s|.*|#!{PYTHON}|' {STANDINS}/systemctl.py >/usr/bin/systemctl"
    )
    slurm.apply()
    assert slurm.shell("head", "srun -D /tmp hostname") == "head\n" and not slurm.plan()["steps"]
    assert (
        slurm.shell("head", "systemd-analyze verify --man=no munge.service slurmd.service slurmctld.service 2>&1") == ""
    )
    slurm.run("destroy", "--auto-approve")
    assert slurm.shell("head", "find /etc/systemd/system -name llmgw.conf") == "" and not slurm.pids("head", "slurmd")


def mirror(slurm, tmp_path):
    """Stand-ins for NVIDIA's releases and repository, served by the controller's host."""
    top = tmp_path / "mirror"
    nvidia = top / "nvidia/stable/deb" / debs.architecture()
    packages = [debs.package(top / "enroot/v4.2.1", name, "4.2.1-1", [name]) for name in ("enroot", "enroot+caps")]
    debs.package(nvidia, "libnvidia-container-tools", "1.0-1", ["nvidia-container-cli"])
    (top / "nvidia/gpgkey").write_bytes(debs.index(nvidia, tmp_path / "gpg"))
    with tarfile.open(top / "v0.24.0.tar.gz", "w:gz") as archive:
        archive.add(STANDINS / "pyxis", "pyxis-0.24.0")
    slurm.shell("head", f"setsid {PYTHON} -m http.server -d {top} 80 >/dev/null 2>&1 &")
    url = f"http://{slurm.address('head')}"
    return {
        "containers": True,
        "enroot": {"url": f"{url}/enroot", "sha256": [debs.sha256(path) for path in packages]},
        "pyxis": {"url": url, "sha256": [debs.sha256(top / "v0.24.0.tar.gz")]},
        "nvidia_repository": f"{url}/nvidia",
    }


def test_the_plugin_is_required_only_once_every_machine_has_it(slurm, driver, tmp_path):
    slurm.head().with_gpus(driver, "a", A100)
    for name in "head", "a":
        slurm.shell(name, "rm -rf /etc/apt/sources.list /etc/apt/sources.list.d/* /etc/apt/apt.conf.d/*prox*")
        slurm.shell(name, "rm -f /usr/bin/nvidia-container-cli")
    right = mirror(slurm, tmp_path)
    slurm.cluster["shared_path"] = "/mnt/our data"
    slurm.slurm |= {**right, "lent": ["a"], "pyxis": {**right["pyxis"], "sha256": ["0" * 64]}}
    assert "which slurm.pyxis.sha256 does not list" in slurm.apply(code=1).stderr
    assert slurm.shell("head", "ls /usr/local/lib/slurm /usr/bin/enroot; grep pyxis /etc/slurm/plugstack.conf") == ""
    assert slurm.plan()["slurm"]["containers"] == "installing"

    slurm.slurm |= {**right, "enroot": {"url": right["enroot"]["url"]}, "pyxis": {"url": right["pyxis"]["url"]}}
    assert "enroot will not be installed until `llmgw lock` has pinned it" in slurm.run("plan").stdout
    pins = slurm.json("lock")["slurm"]
    assert sorted(pins["enroot 4.2.1"].values()) == sorted(right["enroot"]["sha256"])
    assert pins["pyxis 0.24.0"] == {"v0.24.0.tar.gz": right["pyxis"]["sha256"][0]}
    slurm.apply()
    in_an_image = "srun -D /tmp --container-image=ubuntu printenv STANDIN_IMAGE 2>&1"
    assert slurm.plan()["slurm"]["containers"] == "on"
    eventually(lambda: slurm.shell("head", in_an_image) == "ubuntu\n")
    assert slurm.shell("a", "cat /etc/enroot/mounts.d/*").startswith(r"/mnt/our\040data /mnt/our\040data none")
    assert (
        slurm.shell("a", "stat -c %a /run/enroot /var/lib/enroot /usr/bin/nvidia-container-cli") == "1777\n1777\n755\n"
    )

    slurm.slurm = slurm.cluster["slurm"] = {key: value for key, value in slurm.slurm.items() if key not in right}
    slurm.apply()
    assert "unrecognized option" in slurm.shell("head", in_an_image)
    eventually(lambda: "pyxis" not in slurm.shell("a", "cat /run/slurm/conf/plugstack.conf"))
