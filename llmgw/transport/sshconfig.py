"""What ssh would do for a host. OpenSSH itself is asked, since only it reads its config in full."""

import os
import pwd
import re
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from urllib.parse import urlsplit

from llmgw.model.desired import Ssh
from llmgw.protocol.errors import ErrorKind
from llmgw.transport.pipe import Unreachable

MAX_JUMPS = 8
_USUAL_KNOWN_HOSTS = "~/.ssh/known_hosts"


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
    arguments: tuple[str, ...]  # with which ssh reads the same config, and takes the same user and port
    options: Mapping[str, str] = field(compare=False)  # all that `ssh -G` says, with the first value of each

    @property
    def has_master(self) -> bool:
        """Whether a ControlMaster's socket is there."""
        return os.path.exists(self.options.get("controlpath", ""))


def openssh(*argv: str, timeout: float) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            argv,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=timeout,
            check=False,
            start_new_session=True,  # with no terminal, nothing can prompt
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
    arguments = _arguments(ssh)
    options = _options(alias, arguments, ssh.timeout)
    first = {key: values[0] for key, values in options.items()}
    host, port, user = first["hostname"], int(first["port"]), first["user"]
    tokens = {"%": "%", "h": host, "n": alias, "p": str(port), "r": user, "d": os.path.expanduser("~")}

    def filled(text: str) -> str:
        return re.sub(r"%([%hnprd])", lambda match: tokens[match[1]], text)

    def path(text: str) -> str:
        return os.path.expanduser(os.path.expandvars(filled(text)))

    identities = [path(name) for name in options.get("identityfile", ())]
    agent = first.get("identityagent", "SSH_AUTH_SOCK")
    return Target(
        alias=alias,
        host=host,
        port=port,
        user=user,
        key_name=first.get("hostkeyalias") or (host if port == 22 else f"[{host}]:{port}"),
        known_hosts=_known_hosts(ssh, first),
        identities=(os.path.expanduser(ssh.identity_file), *identities) if ssh.identity_file else tuple(identities),
        identities_only=first.get("identitiesonly") == "yes",
        agent=None if agent == "none" else os.environ.get(agent) if agent == "SSH_AUTH_SOCK" else path(agent),
        jumps=tuple(first["proxyjump"].split(",")) if first.get("proxyjump", "none") != "none" else (),
        proxy_command=filled(first["proxycommand"]) if first.get("proxycommand", "none") != "none" else None,
        arguments=arguments,
        options=first,
    )


def _known_hosts(ssh: Ssh, options: Mapping[str, str]) -> tuple[str, ...]:
    """The first is where a new key belongs. A config that throws host keys away gets the usual file instead."""

    def files(*names: str) -> list[str]:
        return [_under_home(name) for name in names if name not in (os.devnull, "none", "")]

    if ssh.known_hosts:
        return tuple(files(ssh.known_hosts) or files(_USUAL_KNOWN_HOSTS))
    # ssh prints the names unquoted, so a space counts as part of a name unless a path begins after it.
    own, shared = (re.split(" (?=[/~])", options.get(f"{whose}knownhostsfile", "")) for whose in ("user", "global"))
    return *(files(*own) or files(_USUAL_KNOWN_HOSTS)), *files(*shared)


def route(target: Target, ssh: Ssh) -> list[Target]:
    """Its jump hosts in the order of travel, and then the target."""
    hops = [target]
    while hops[0].jumps and not hops[0].proxy_command:
        if len(hops) > MAX_JUMPS:
            raise Unreachable(
                f"ProxyJump leads through more than {MAX_JUMPS} hosts; does it apply to {hops[0].alias} itself?"
            )
        hops.insert(0, _last_jump(hops[0], ssh))
    return hops


def _last_jump(target: Target, ssh: Ssh) -> Target:
    """The hop just before the target. It keeps the cluster's key and known hosts, but has its own user and port."""
    *earlier, last = target.jumps
    parts = urlsplit(last if last.startswith("ssh://") else f"ssh://{last}")
    alias = re.sub(r":\d+$", "", parts.netloc.rpartition("@")[2]).strip("[]")
    hop = resolve(alias, replace(ssh, user=parts.username, port=parts.port))
    return replace(hop, jumps=tuple(earlier), proxy_command=None) if earlier else hop


def _arguments(ssh: Ssh) -> tuple[str, ...]:
    own = os.path.expanduser("~/.ssh/config")
    config = ssh.config_file or (own if has_other_home() and os.path.exists(own) else None)
    flags = {"-F": config and os.path.expanduser(config), "-l": ssh.user, "-p": ssh.port}
    return tuple(str(arg) for flag, value in flags.items() if value for arg in (flag, value))


def _options(alias: str, arguments: tuple[str, ...], timeout: float) -> dict[str, list[str]]:
    done = openssh("ssh", "-G", "-T", *arguments, "--", alias, timeout=timeout)
    if done.returncode:
        raise Unreachable(f"ssh cannot read its config: {' '.join(done.stderr.split())}")
    options: dict[str, list[str]] = {}
    for line in done.stdout.splitlines():
        key, _, value = line.partition(" ")
        options.setdefault(key, []).append(value)
    return options


def has_other_home() -> bool:
    """ssh looks in the account's home and ignores $HOME, which CI runners set to somewhere else."""
    return _login_home() != os.path.expanduser("~")


def _login_home() -> str:
    return pwd.getpwuid(os.getuid()).pw_dir.rstrip("/")


def _under_home(path: str) -> str:
    return os.path.expanduser(path.replace(f"{_login_home()}/.ssh/", "~/.ssh/", 1))
