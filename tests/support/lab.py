"""Test hosts: each has its own network, processes, mounts and name, and a real sshd.

They are attached to a bridge in its own namespace, so the machine's network is never touched. A partition moves some
hosts to a second bridge. Everything ends with the process that created it.
"""

import ctypes
import os
import re
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.standins.hub import Hub
from tests.support.live import Live
from tests.support.sshd import make_key
from tests.support.tools import PYTHON, eventually, program, require

# Set aside for benchmarks (RFC 2544), and here not routed anywhere.
NETWORK = "198.18.0"


class Namespace:
    def __init__(self, script, *kinds):
        command = [
            program("setpriv"),
            "--pdeathsig",
            "KILL",
            program("unshare"),
            "--net",
            *kinds,
            "bash",
            "-ec",
            script,
        ]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self.process.stdout.readline() == b"up\n"
        self.enter = [program("nsenter"), "--target", str(self.process.pid), "--net"]

    def ip(self, *commands):
        subprocess.run([*self.enter, program("ip"), "-batch", "-"], input="\n".join(commands).encode(), check=True)

    def end(self):
        self.process.kill()
        self.process.communicate()


class Lab(Live):
    def __init__(self, root):
        require(os.geteuid() == 0, "root, for namespaces")
        super().__init__(root)
        self.switch = Namespace("echo up; read")
        self.switch.ip(*(f"link add {bridge} up type bridge" for bridge in ("whole", "apart")))
        self.hosts, self._numbers, self._mounts, self._ports = {}, {}, {}, 0
        keys = root / "keys"
        keys.mkdir()
        (keys / "known_hosts").write_text(f"* {make_key(keys / 'host')}\n")
        make_key(keys / "id")
        files = {"identity_file": f"{keys}/id", "known_hosts": f"{keys}/known_hosts", "config_file": os.devnull}
        self.cluster |= {"ssh": {"user": "root", "timeout": "4s", **files}, "python": PYTHON}
        self.policy(lost_after="2s", lease_timeout="4s")
        self.inside = self.controller_host("desk")
        self.desk = ThreadPoolExecutor(4, initializer=self.enter_desk)  # for clients of a gateway

    def enter_desk(self):
        """Moves the calling thread to the controller's network."""
        with open(f"/proc/{self.hosts['desk'][0].process.pid}/ns/net") as network:
            assert ctypes.CDLL(None).setns(network.fileno(), 0) == 0

    def __exit__(self, *_):
        super().__exit__()
        self.desk.shutdown(wait=False)
        for namespace in *(host for host, _ in self.hosts.values()), self.switch:
            namespace.end()

    def controller_host(self, name):
        """A network namespace for a controller. Returns the prefix that runs a command there."""
        return self._plug(name, Namespace("echo up; read")).enter

    def host(self, name, disk=None, own=(), system="", **settings):
        """`disk` is the size of a file system for the workdir. Writes to the `own` folders stay private to the host.

        Those folders come from the root file system at `system`, if one is given.
        """
        workdir = self.root / f"node-{name}"
        workdir.mkdir()
        mounts = [f"mount -t tmpfs -o size={disk} none {shlex.quote(str(workdir))}"] if disk else []
        for folder in own:
            upper, work = (self.root / f"disk-{name}" / part / folder[1:] for part in ("upper", "work"))
            upper.mkdir(parents=True), work.mkdir(parents=True)
            lower = folder if folder == "/dev" else system + folder
            mounts.append(f"mount -t overlay -o lowerdir={lower},upperdir={upper},workdir={work} none {folder}")
        self._mounts[name] = "\n".join(mounts)
        self._boot(name)
        self.cluster["nodes"].append({"name": name, "host": self.address(name), "workdir": str(workdir), **settings})
        return self

    def address(self, name):
        return f"{NETWORK}.{self._numbers.setdefault(name, len(self._numbers) + 1)}"

    def _boot(self, name):
        keys = self.root / "keys"
        options = [f"HostKey {keys}/host", "AuthorizedKeysFile /run/authorized", f"SetEnv HOME={keys}", "UsePAM no"]
        options += ["StrictModes no", "PidFile none", "Subsystem sftp internal-sftp"]
        sshd = shlex.join([program("sshd"), "-f", os.devnull, *(f"-o{option}" for option in options)])
        script = f"""
            mount -t tmpfs -o ro none /sys/fs/cgroup; mount -t tmpfs none /run; mkdir /run/sshd
            cp {keys}/id.pub /run/authorized
            echo {name} >/proc/sys/kernel/hostname
            {self._mounts[name]}
            {sshd}
            echo up; exec >&-
            while sleep 3600 & do wait; done"""
        self._plug(name, Namespace(script, "--pid", "--fork", "--kill-child", "--mount-proc", "--uts", "--ipc"))

    def _plug(self, name, host):
        self._ports += 1
        port, address = f"port{self._ports}", self.address(name)
        self.switch.ip(
            f"link add {port} type veth peer name eth0 netns {host.process.pid}", f"link set {port} master whole up"
        )
        hardware = f"02:00:00:00:00:{self._numbers[name]:02x}"
        host.ip("link set lo up", f"link set eth0 address {hardware} up", f"address add {address}/24 dev eth0")
        self.hosts[name] = host, port
        return host

    def shell(self, name, command):
        """Runs in the host, and returns what it printed."""
        outer = self.hosts[name][0].process.pid
        first = Path(f"/proc/{outer}/task/{outer}/children").read_text().strip()
        args = [program("nsenter"), "--target", first, "--net", "--pid", "--mount", "--uts", "--ipc"]
        env = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "HOME": "/tmp"}
        done = subprocess.run([*args, "bash", "-c", command], env=env, capture_output=True, text=True, check=False)
        print(done.stderr, end="")
        return done.stdout

    def engines(self):
        """By host, how many engines truly run there."""
        return {node["name"]: len(self.engine_pids(node["name"])) for node in self.cluster["nodes"]}

    def engine_pids(self, name):
        """A container runtime's client has the engine's arguments too, and one of its own.

        One read finds both, since a client that ended between two reads would look like an engine.
        """
        found = self.shell(name, "grep -sHzxE '[-]-(alias|sig-proxy=false)' /proc/[0-9]*/cmdline")
        engines, clients = (set(re.findall(rf"(\d+)/cmdline:{flag}", found)) for flag in ("--alias", "--sig-proxy"))
        return engines - clients

    def limit(self, name, bytes_per_second):
        """Limits the host's link, in each direction."""
        host, port = self.hosts[name]
        shape = ["root", "tbf", "rate", f"{bytes_per_second}bps", "burst", "128k", "latency", "50ms"]
        for namespace, device in (host, "eth0"), (self.switch, port):
            subprocess.run([*namespace.enter, program("tc"), "qdisc", "replace", "dev", device, *shape], check=True)

    def hub(self):
        """A stand-in for the hub, on the controller's host."""
        return self.desk.submit(Hub, self.address("desk")).result()

    def reboot(self, name):
        host, port = self.hosts[name]
        self.switch.ip(f"link delete {port}")
        host.end()
        self._boot(name)

    def partition(self, *names):
        """Cuts the named hosts off from all others. With no names, it heals the partition."""
        self.switch.ip(
            *(
                f"link set {port} master {'apart' if name in names else 'whole'}"
                for name, (_, port) in self.hosts.items()
            )
        )

    def until_engines(self, **expected):
        eventually(lambda: self.engines() == expected, 90)
