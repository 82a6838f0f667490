"""What ssh would do for a host. OpenSSH itself is asked, since only it reads its config in full."""

import os
import pwd
import re
import subprocess
from dataclasses import dataclass, replace
from urllib.parse import urlsplit

from llmgw.model.desired import Ssh
from llmgw.protocol.errors import ErrorKind
from llmgw.transport.pipe import Unreachable


@dataclass(frozen=True)
class Target:
    alias: str
    host: str
    port: int
    user: str
    key_name: str  # its name in known_hosts
    known_hosts: tuple[str, ...]
    identities: tuple[str, ...]
    identities_only: bool
    agent: str | None  # ssh-agent's socket
    jumps: tuple[str, ...]
    proxy_command: str | None


def openssh(*argv: str, timeout: float) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            argv, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=timeout, check=False
        )
    except FileNotFoundError:
        raise Unreachable(f"this controller has no {argv[0]}; install the OpenSSH client") from None
    except subprocess.TimeoutExpired:
        raise Unreachable(f"{argv[0]} did not finish") from None


def resolve(alias: str, ssh: Ssh) -> Target:
    if ssh.identity_file and not os.path.isfile(os.path.expanduser(ssh.identity_file)):
        raise Unreachable(
            f"ssh.identity_file is {ssh.identity_file}, and this controller has no such file",
            ErrorKind.LOGIN,
            "correct the path, or take the setting out",
        )
    options = _options(alias, ssh)
    first = {key: values[0] for key, values in options.items()}
    host, port, user = first["hostname"], int(first["port"]), first["user"]
    tokens = {"%": "%", "h": host, "n": alias, "p": str(port), "r": user, "d": os.path.expanduser("~")}

    def filled(text: str) -> str:
        return re.sub(r"%([%hnprd])", lambda match: tokens[match[1]], text)

    def path(text: str) -> str:
        return os.path.expanduser(os.path.expandvars(filled(text)))

    known = first.get("userknownhostsfile", "").split() + first.get("globalknownhostsfile", "").split()
    identities = [path(name) for name in options.get("identityfile", ())]
    agent = first.get("identityagent", "SSH_AUTH_SOCK")
    return Target(
        alias=alias,
        host=host,
        port=port,
        user=user,
        key_name=first.get("hostkeyalias") or (host if port == 22 else f"[{host}]:{port}"),
        known_hosts=(os.path.expanduser(ssh.known_hosts),) if ssh.known_hosts else tuple(map(_under_home, known)),
        identities=(os.path.expanduser(ssh.identity_file), *identities) if ssh.identity_file else tuple(identities),
        identities_only=first.get("identitiesonly") == "yes",
        agent=None if agent == "none" else os.environ.get(agent) if agent == "SSH_AUTH_SOCK" else path(agent),
        jumps=tuple(first["proxyjump"].split(",")) if first.get("proxyjump", "none") != "none" else (),
        proxy_command=filled(first["proxycommand"]) if first.get("proxycommand", "none") != "none" else None,
    )


def last_jump(target: Target, ssh: Ssh) -> Target:
    """The hop just before the target. It keeps the cluster's key and known hosts, but has its own user and port."""
    *earlier, last = target.jumps
    parts = urlsplit(last if last.startswith("ssh://") else f"ssh://{last}")
    alias = re.sub(r":\d+$", "", parts.netloc.rpartition("@")[2]).strip("[]")
    hop = resolve(alias, replace(ssh, user=parts.username, port=parts.port))
    return replace(hop, jumps=tuple(earlier), proxy_command=None) if earlier else hop


def _options(alias: str, ssh: Ssh) -> dict[str, list[str]]:
    own = os.path.expanduser("~/.ssh/config")
    config = ssh.config_file or (own if _login_home() != os.path.expanduser("~") and os.path.exists(own) else None)
    flags = {"-F": config and os.path.expanduser(config), "-l": ssh.user, "-p": ssh.port}
    args = [str(arg) for flag, value in flags.items() if value for arg in (flag, value)]
    done = openssh("ssh", "-G", "-T", *args, "--", alias, timeout=ssh.timeout)
    if done.returncode:
        raise Unreachable(f"ssh cannot read its config: {' '.join(done.stderr.split())}")
    options: dict[str, list[str]] = {}
    for line in done.stdout.splitlines():
        key, _, value = line.partition(" ")
        options.setdefault(key, []).append(value)
    return options


def _login_home() -> str:
    """ssh looks here and ignores $HOME, which CI runners set to somewhere else."""
    return pwd.getpwuid(os.getuid()).pw_dir.rstrip("/")


def _under_home(path: str) -> str:
    return os.path.expanduser(path.replace(f"{_login_home()}/.ssh/", "~/.ssh/", 1))
