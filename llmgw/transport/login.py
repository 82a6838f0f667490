"""Logging in with the keys that ssh would try."""

import os
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import lru_cache
from pathlib import Path

import paramiko
from cryptography.exceptions import UnsupportedAlgorithm
from paramiko.pkey import UnknownKeyType

from llmgw.protocol.errors import ErrorKind
from llmgw.transport.pipe import Unreachable
from llmgw.transport.sshagent import SshAgent
from llmgw.transport.sshconfig import Target


def log_in(transport: paramiko.Transport, target: Target) -> None:
    tried: list[str] = []
    with closing(SshAgent(target.agent)) as agent:
        for name, key in _keys(target, agent, tried):
            tried.append(name)
            with suppress(paramiko.SSHException):
                transport.auth_publickey(target.user, key)
            if transport.is_authenticated():
                return
            if not transport.is_active():
                break
    advice = f"tried {'; '.join(tried)}" if tried else "there is no key to try: set ssh.identity_file, or use ssh-add"
    raise Unreachable(f"{target.user}@{target.host} refused the login ({advice})", ErrorKind.LOGIN)


def _keys(target: Target, agent: SshAgent, notes: list[str]) -> Iterator[tuple[str, paramiko.PKey]]:
    """The configured keys first, since sshd allows only so many tries."""
    agent_keys = {key.get_base64(): key for key in agent.keys}
    for path in dict.fromkeys(target.identities):
        public = Path(f"{path.removesuffix('.pub')}.pub")  # naming a public key picks that key in the agent
        blob = (*public.read_text(errors="replace").split()[1:2], "")[0] if os.access(public, os.R_OK) else ""
        if os.path.isfile(path):
            key = _load(path, os.stat(path).st_mtime_ns, _certificate_time(path))
            if key:
                agent_keys.pop(key.get_base64(), None)
                yield path, key
            elif blob not in agent_keys:
                notes.append(f"not {path}, which has a passphrase or cannot be read: use ssh-add")
        if blob in agent_keys:
            yield f"{path} from ssh-agent", agent_keys.pop(blob)
    if not target.identities_only:
        yield from ((f"{key.fingerprint} from ssh-agent", key) for key in agent_keys.values())


def _certificate_time(path: str) -> int:
    with suppress(OSError):
        return os.stat(f"{path}-cert.pub").st_mtime_ns
    return 0


@lru_cache(maxsize=64)
def _load(path: str, *_times: int) -> paramiko.PKey | None:
    """The times are there so that a renewed key or certificate is read again."""
    with suppress(OSError, TypeError, ValueError, UnsupportedAlgorithm, paramiko.SSHException, UnknownKeyType):
        return paramiko.PKey.from_path(path)
    return None
