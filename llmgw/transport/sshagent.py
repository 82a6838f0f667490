"""A client of ssh-agent. paramiko's own can only use SSH_AUTH_SOCK, and not the IdentityAgent of an SSH config."""

import socket
from contextlib import suppress
from typing import Any, cast

from paramiko import AgentKey, Message, SSHException

# The agent protocol's message numbers. The answer to each request has the next number.
_REQUEST_IDENTITIES, _SIGN_REQUEST = 11, 13
_SIGN_FLAGS = {"rsa-sha2-256": 2, "rsa-sha2-512": 4}


class SshAgent:
    def __init__(self, path: str | None) -> None:
        """An agent that cannot be reached has no keys."""
        self._socket = socket.socket(socket.AF_UNIX)
        self._answers = self._socket.makefile("rb")
        self.keys: list[AgentKey] = []
        if path:
            with suppress(OSError, SSHException):
                self._socket.connect(path)
                listed = self.ask(_REQUEST_IDENTITIES, Message())
                self.keys = [_Key(self, listed.get_binary(), listed.get_binary()) for _ in range(listed.get_int())]

    def ask(self, kind: int, body: Message) -> Message:
        request = bytes([kind]) + body.asbytes()
        self._socket.sendall(len(request).to_bytes(4) + request)
        answer = self._answers.read(int.from_bytes(self._answers.read(4)))
        if answer[:1] != bytes([kind + 1]):
            raise SSHException("ssh-agent refused the request")
        return Message(answer[1:])

    def close(self) -> None:
        self._answers.close()
        self._socket.close()


class _Key(AgentKey):
    def __init__(self, agent: SshAgent, blob: bytes, comment: bytes) -> None:
        super().__init__(cast(Any, agent), blob, comment.decode(errors="replace"))
        self._holder = agent

    def sign_ssh_data(self, data: Any, algorithm: str | None = None) -> Any:
        flags = _SIGN_FLAGS.get((algorithm or "").removesuffix("-cert-v01@openssh.com"), 0)
        request = Message()
        request.add_string(self.asbytes())
        request.add_string(data)
        request.add_int(flags)
        return self._holder.ask(_SIGN_REQUEST, request).get_binary()
