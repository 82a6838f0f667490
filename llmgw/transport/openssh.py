"""SSH connections by the OpenSSH client, which has Kerberos, hardware keys, certificates and ControlMaster."""

import os
import re
import shlex
import socket
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from math import ceil
from pathlib import Path

from llmgw.protocol.errors import ErrorKind
from llmgw.transport.hostkeys import KnownHost
from llmgw.transport.local import ChildPipe
from llmgw.transport.pipe import HANDSHAKE_TRIES, Deadline, Pipe, Unreachable
from llmgw.transport.sshconfig import Target, has_other_home, openssh

_FAILED = 255  # ssh's own exit code, as opposed to the command's
# Options on the command line outrank every config.
_ALWAYS = {
    "StrictHostKeyChecking": "yes",
    "NoHostAuthenticationForLocalhost": "no",
    "VerifyHostKeyDNS": "no",
    "UpdateHostKeys": "no",
    "GlobalKnownHostsFile": os.devnull,  # its files are among the target's
    "BatchMode": "yes",
    "ControlMaster": "no",  # it uses a master that is there, and never becomes one that others would depend on
    "ClearAllForwardings": "yes",
    "ForwardAgent": "no",
    "ForwardX11": "no",
    "PermitLocalCommand": "no",
    "RemoteCommand": "none",
    "LogLevel": "ERROR",
}
# Not every build has these. A key exchange by Kerberos would do without the host key.
_IF_KNOWN = {"GSSAPIKeyExchange": "no", "SessionType": "default", "StdinNull": "no", "ForkAfterAuthentication": "no"}
_NO_LOGIN = {"ControlPath": "none", "PreferredAuthentications": "none"}  # ssh checks the host key, and gives up

_BAD_HOST_KEY = "Host key verification failed"
_BAD_LOGIN = re.compile("Permission denied [(]|Too many authentication failures")
_BUSY = re.compile("(kex|ssh)_exchange_identification|Connection (closed|reset) by")


class _SshProcess(ChildPipe):
    def close(self) -> None:
        self.end()  # over a dead connection, ssh would wait long for the other end to close


class OpenSshClient:
    def __init__(self) -> None:
        self._verified: set[Target] = set()

    def run(self, route: Sequence[Target], command: str, deadline: Deadline) -> Pipe:
        for at, hop in enumerate(route, 1):
            if hop.has_master and hop not in self._verified:
                self._verify_behind_master(route[:at], deadline)
        # The empty line shows that the login has worked.
        argv = [*_ssh(route, deadline.seconds), "-T", "--", route[-1].alias, f"echo; {command}"]
        for tries in range(1, HANDSHAKE_TRIES + 1):
            pipe = _SshProcess(argv)
            deadline.guard(pipe.close)
            with suppress(OSError):
                if pipe.socket.recv(1, socket.MSG_PEEK):
                    return pipe
            if pipe.exit_code != _FAILED:
                return pipe  # the link says what the command printed
            said = pipe.stderr_tail(20)
            pipe.close()
            final = route[-1].proxy_command or _BAD_HOST_KEY in said or _BAD_LOGIN.search(said) or "connect " in said
            if final or not _BUSY.search(said) or "open failed" in said or not deadline.left:
                break
            deadline.back_off(tries)
        raise _diagnosed(route, said, deadline)

    def _verify_behind_master(self, route: Sequence[Target], deadline: Deadline) -> None:
        """ssh checks no host key when it uses a master, and the master may have been opened without a check."""
        said = _probe(route, deadline)
        if _BAD_HOST_KEY in said:
            raise _host_key_error(route, deadline)
        if not _BAD_LOGIN.search(said) and not KnownHost(route[-1], deadline.seconds).is_listed:
            raise _host_key_error(route, deadline)
        self._verified.add(route[-1])


def _ssh(route: Sequence[Target], timeout: float, own: Mapping[str, str] | None = None) -> list[str]:
    """The command that leads to the route's end, up to its options."""
    *jumps, target = route
    options = {
        **_ALWAYS,
        **{name: value for name, value in _IF_KNOWN.items() if name.lower() in target.options},
        "UserKnownHostsFile": " ".join(map(_quoted, target.known_hosts)),
        "ServerAliveInterval": str(ceil(timeout)),
    }
    if jumps:  # ssh's own ProxyJump would pass none of these options on to the jump host
        proxy = [*_ssh(jumps, timeout), "-W", f"[{target.host}]:{target.port}", "--", jumps[-1].alias]
        options["ProxyCommand"] = shlex.join(proxy).replace("%", "%%")
        options["ControlPath"] = _quoted(target.options["controlpath"]) if target.has_master else "none"
    keys = target.identities if has_other_home() else target.identities[:1]  # the first may be ssh.identity_file
    settings = [*{**options, **(own or {})}.items()]
    settings += [("IdentityFile", _quoted(path)) for path in keys if os.path.isfile(path)]
    return ["ssh", *target.arguments, *(f"-o{name}={value}" for name, value in settings)]


def _quoted(path: str) -> str:
    return '"' + path.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%") + '"'


def _probe(route: Sequence[Target], deadline: Deadline, **own: str) -> str:
    """What ssh says when it connects and offers no credentials."""
    argv = [*_ssh(route, deadline.seconds, _NO_LOGIN | own), "-T", "--", route[-1].alias, "true"]
    return " ".join(openssh(*argv, timeout=deadline.left).stderr.split())


def _diagnosed(route: Sequence[Target], said: str, deadline: Deadline) -> Unreachable:
    """The first hop that cannot be reached is at fault. If all the jump hosts can, the target is."""
    for at, hop in enumerate(route[:-1], 1):
        if not hop.has_master and not _BAD_LOGIN.search(own := _probe(route[:at], deadline)):
            error = _error(route[:at], own, deadline)
            return Unreachable(f"the jump host {hop.alias}: {error.cause}", error.kind, error.fix)
    return _error(route, said, deadline)


def _error(route: Sequence[Target], said: str, deadline: Deadline) -> Unreachable:
    target = route[-1]
    if _BAD_HOST_KEY in said:
        return _host_key_error(route, deadline)
    if _BAD_LOGIN.search(said):
        fix = "a key with a passphrase or a PIN needs ssh-agent (use ssh-add), and a second factor a ControlMaster"
        return Unreachable(f"{target.user}@{target.host} refused the login ({said[-400:]})", ErrorKind.LOGIN, fix)
    return Unreachable(f"no SSH session with {target.host}:{target.port}: {said[-400:]}")


def _host_key_error(route: Sequence[Target], deadline: Deadline) -> Unreachable:
    """ssh does not show the key that it refused, so it is made to write that into a file of its own."""
    target = route[-1]
    with tempfile.TemporaryDirectory(prefix="llmgw-") as folder:
        (file := Path(folder, "offered")).touch()
        _probe(route, deadline, StrictHostKeyChecking="no", UserKnownHostsFile=_quoted(str(file)))
        fields = file.read_text().split()
    try:
        if fields:
            KnownHost(target, deadline.seconds).check(fields[2])
    except Unreachable as error:
        return error
    fix = f"see why with: ssh -o StrictHostKeyChecking=yes -o ControlPath=none {shlex.quote(target.alias)}"
    return Unreachable(f"the host key of {target.key_name} is not accepted", ErrorKind.HOST_KEY, fix)
