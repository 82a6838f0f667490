"""`./check vm`: a Debian machine under QEMU, with systemd, cgroups, Docker, Podman and Slurm. It needs no KVM."""

import json
import os
import shlex
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from llmgw.model.digest import digest
from tests.support.containers import ENGINE, InContainers
from tests.support.images import Registry
from tests.support.lab import NETWORK, Lab
from tests.support.sshd import make_key
from tests.support.tools import eventually, program, write_tree

REGISTRY = f"{NETWORK}.1:5000"  # on the controller's machine
PACKAGES = [
    *("systemd-sysv", "dbus", "dbus-user-session", "udev", "libpam-systemd", "linux-image-cloud-amd64"),
    *("openssh-server", "python3", "iproute2", "procps", "kmod"),
    *("docker.io", "podman", "crun", "rootlesskit", "slirp4netns", "uidmap", "fuse-overlayfs"),
    *("munge", "slurmd", "slurmctld", "slurm-client"),
]
DAEMON = {"insecure-registries": [REGISTRY], "live-restore": True}
# Docker offers `--gpus` only if NVIDIA's hook is installed. The real one gives the container the GPUs that the variable
# in its bundle names; this one notes them.
HOOK = """#!/bin/sh
grep -o 'NVIDIA_VISIBLE_DEVICES=[^"]*' "$(sed 's/.*"bundle":"\\([^"]*\\)".*/\\1/')/config.json" >/run/given-gpus
"""
FILES = {
    "etc/hostname": "vm\n",
    "etc/fstab": "/dev/vda / ext4 defaults 0 0\n",
    "etc/systemd/network/all.network": "[Match]\nName=en*\n[Network]\nAddress=10.0.2.15/24\nGateway=10.0.2.2\n",
    "etc/docker/daemon.json": json.dumps(DAEMON),
    "usr/local/bin/nvidia-container-runtime-hook": HOOK,
}
SETUP = """
chmod +x /usr/local/bin/*; systemctl enable systemd-networkd
useradd -m -G docker member; useradd -m rootless
for home in /root /home/*; do install -D -m 644 /id.pub $home/.ssh/authorized_keys; done
"""


@pytest.fixture(scope="session")
def disk(tmp_path_factory):
    """A folder with the machine's disk, kernel and key. With LLMGW_TEST_WORKDIR it stays for the next run."""
    folder = Path(os.environ.get("LLMGW_TEST_WORKDIR") or tmp_path_factory.mktemp("disk"), f"vm-{digest(PACKAGES)}")
    if not (folder / "disk.img").exists():
        shutil.rmtree(folder, ignore_errors=True)
        (root := folder / "root").mkdir(parents=True)
        include = f"--include={','.join(PACKAGES)}"
        subprocess.run([program("mmdebstrap"), "--quiet", "--variant=minbase", include, "bookworm", root], check=True)
        write_tree(root, FILES | {"id.pub": make_key(folder / "id") + "\n"})
        subprocess.run(["chroot", root, "sh", "-ec", SETUP], check=True)
        for name in "vmlinuz", "initrd.img":
            shutil.copy(next(root.glob(f"boot/{name}-*")), folder / name)
        subprocess.run([program("mke2fs"), "-q", "-t", "ext4", "-d", root, folder / "new.img", "4G"], check=True)
        (folder / "new.img").rename(folder / "disk.img")
        shutil.rmtree(root)
    return folder


class Machine(Lab, InContainers):
    """It runs in the controller's network namespace, and forgets every write when it ends."""

    def boot(self, disk):
        self.registry, self._key = Registry(self.root / "registry"), disk / "id"
        qemu = [program("qemu-system-x86_64"), "-accel", "tcg", "-cpu", "max", "-m", "2048", "-display", "none"]
        qemu += [
            "-smp",
            "4",
            "-kernel",
            disk / "vmlinuz",
            "-initrd",
            disk / "initrd.img",
            "-serial",
            f"file:{self.root}/console",
        ]
        qemu += ["-append", "root=/dev/vda rw console=ttyS0 apparmor=0 mitigations=off"]
        qemu += ["-drive", f"file={disk}/disk.img,if=virtio,format=raw,snapshot=on"]
        qemu += ["-nic", "user,model=virtio-net-pci,hostfwd=tcp:127.0.0.1:2222-:22"]
        for command in qemu, self.registry.command(REGISTRY, private=True):
            self._children.append(subprocess.Popen([*self.inside, *command], stdout=subprocess.DEVNULL))
        eventually(lambda: time.sleep(2) or "active" in self.shell("vm", "systemctl is-active docker").split(), 600)
        self.cluster["ssh"] |= {"port": 2222, "identity_file": str(self._key), "timeout": "90s"}
        self.cluster["ssh"]["known_hosts"] = str(self.root / "known_hosts")
        self.cluster["engines"] = {"server": ENGINE | {"image": f"{REGISTRY}/site/engine:1"}}
        self.policy(lost_after="5m", lease_timeout="3m", hung_after="5m")
        del self.cluster["python"]

    def log_in_as(self, user, **settings):
        self.cluster["ssh"]["user"] = user
        self.cluster["nodes"] = [{"name": "vm", "host": "127.0.0.1", "workdir": f"/home/{user}/.llmgw", **settings}]

    def shell(self, name, command, user="root", data=None):
        options = [f"UserKnownHostsFile={self.root}/known_hosts", "StrictHostKeyChecking=no", "ConnectTimeout=20"]
        ssh = [program("ssh"), "-F", os.devnull, "-i", self._key, "-p", "2222", *(f"-o{each}" for each in options)]
        argv = [*self.inside, *ssh, f"{user}@127.0.0.1", shlex.join(["bash", "-c", command])]
        done = subprocess.run(argv, input=data or b"", capture_output=True, check=False, timeout=600)
        print(done.stderr.decode(), end="")
        return done.stdout.decode()

    def copy(self, folder):
        """To the same path."""
        packed = subprocess.check_output(["tar", "-cP", folder])
        self.shell("vm", "tar -xP; chmod -R a+rX /tmp/*", data=packed)


@pytest.fixture(scope="session")
def booted(tmp_path_factory, disk):
    with Machine(tmp_path_factory.mktemp("machine")) as machine:
        machine.boot(disk)
        yield machine
