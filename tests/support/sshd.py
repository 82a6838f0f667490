"""A real sshd on a loopback port, with keys of its own."""

import getpass
import os
import socket
import subprocess
from contextlib import contextmanager, suppress

from llmgw.config.load import load
from llmgw.control.fleet.connections import Fleet
from tests.support.tools import descendants, eventually, free_port, program


def make_key(path, kind="ed25519", passphrase=""):
    subprocess.run([program("ssh-keygen"), "-q", "-t", kind, "-N", passphrase, "-f", path], check=True)
    return " ".join(path.with_name(path.name + ".pub").read_text().split()[:2])


def errors(live):
    """Why each node is unreachable; empty for one that is not."""
    with Fleet(load(live.write())) as fleet:
        fleet.connect()
        return ["" if session.reachable else str(session.error) for session in fleet.sessions.values()]


def entry(name, server, *lines):
    """A host of an ssh config."""
    usual = [
        "HostName 127.0.0.1",
        f"Port {server.port}",
        f"IdentityFile {server.key}",
        f"UserKnownHostsFile {server.known_hosts}",
    ]
    return "\n  ".join([f"Host {name}", *lines, *usual]) + "\n"


@contextmanager
def ssh_agent(folder, *keys):
    """Yields its socket."""
    with subprocess.Popen([program("ssh-agent"), "-D", "-a", folder / "agent"], stdout=subprocess.DEVNULL) as agent:
        try:
            eventually((folder / "agent").exists)
            subprocess.run(["ssh-add", "-q", *keys], env={"SSH_AUTH_SOCK": str(folder / "agent")}, check=True)
            yield str(folder / "agent")
        finally:
            agent.terminate()


class Sshd:
    def __init__(self, folder, *options):
        folder.mkdir()
        self.folder, self.port, self.options, self.user = folder, free_port(), list(options), getpass.getuser()
        self.key, self.known_hosts, self.log = folder / "id", folder / "known_hosts", folder / "log"
        self.host_key = make_key(folder / "host")
        (folder / "authorized").write_text(make_key(self.key) + "\n")
        self.name = f"[127.0.0.1]:{self.port}"
        self.known_hosts.write_text(f"{self.name} {self.host_key}\n")
        self.settings = {
            "port": self.port,
            "user": self.user,
            "identity_file": str(self.key),
            "known_hosts": str(self.known_hosts),
            "config_file": os.devnull,
        }
        self.process, self.prefix = None, []

    def __enter__(self):
        if os.geteuid() == 0:
            os.makedirs("/run/sshd", exist_ok=True)
        options = [
            *self.options,
            f"ListenAddress 127.0.0.1:{self.port}",
            f"HostKey {self.folder}/host",
            f"AuthorizedKeysFile {self.folder}/authorized",
            f"SetEnv HOME={self.folder}",  # no shell start-up files
            *("PidFile none", "UsePAM no", "StrictModes no", "PasswordAuthentication no"),
        ]
        (self.folder / "config").write_text("\n".join(options) + "\n")
        self.process = subprocess.Popen(
            [*self.prefix, program("sshd"), "-D", "-f", self.folder / "config", "-E", self.log]
        )
        eventually(self._listens)
        return self

    def _listens(self):
        assert self.process.poll() is None, self.log.read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def __exit__(self, *_):
        self.process.terminate()
        self.process.wait()

    def restart(self, *options):
        self.__exit__()
        self.options += options
        self.__enter__()

    def agents(self, program=b"llmgw-agent"):
        found = []
        for pid in descendants(self.process.pid):
            with suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as command:
                found += [pid] if command.read().endswith(b"\0%b\0" % program) else []
        return found
