"""Chooses between the two SSH clients. paramiko is the usual one, since it needs no process for each node."""

import sys
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

from llmgw.protocol.errors import ErrorKind
from llmgw.transport.pipe import Deadline, Pipe, Unreachable
from llmgw.transport.sshconfig import Target

if TYPE_CHECKING:
    from llmgw.transport.openssh import OpenSshClient
    from llmgw.transport.ssh import ParamikoClient

PARAMIKO, OPENSSH = "paramiko", "openssh"
# Only after these may the other client fare better. A refused host key is final.
_CLIENTS_FAULTS = (ErrorKind.HANDSHAKE, ErrorKind.LOGIN)
# Settings of ssh's config that paramiko would ignore. It must not be tried at all where they decide on host keys.
_ABOUT_HOST_KEYS = ("knownhostscommand", "revokedhostkeys")
_ONLY_IN_OPENSSH = ("certificatefile", "pkcs11provider", "bindaddress", "bindinterface", "proxyusefdpass")


class SshClients:
    def __init__(self) -> None:
        self._paramiko: ParamikoClient | None = None
        self._openssh: OpenSshClient | None = None
        self._lock = threading.Lock()
        self._worked: dict[Target, str] = {}

    def run(self, chosen: str | None, route: Sequence[Target], command: str, deadline: Deadline) -> Pipe:
        errors: list[Unreachable] = []
        for name in [chosen] if chosen else self._candidates(route):
            try:
                pipe = (self._with_openssh() if name == OPENSSH else self._with_paramiko()).run(
                    route, command, deadline
                )
            except Unreachable as error:
                errors.append(error)
                if error.kind not in _CLIENTS_FAULTS or not deadline.left:
                    break
            else:
                self._worked[route[-1]] = name
                return pipe
        raise errors[0] if errors[0].kind is errors[-1].kind else errors[-1]

    def _candidates(self, route: Sequence[Target]) -> list[str]:
        def has_any(settings: Sequence[str]) -> bool:
            return any(hop.options.get(name, "no") not in ("no", "none") for hop in route for name in settings)

        if has_any(_ABOUT_HOST_KEYS):
            return [OPENSSH]
        # A login that fails can get this machine banned, so the likelier client goes first.
        usual = OPENSSH if has_any(_ONLY_IN_OPENSSH) or any(hop.has_master for hop in route) else PARAMIKO
        return [OPENSSH, PARAMIKO] if OPENSSH in (usual, self._worked.get(route[-1])) else [PARAMIKO, OPENSSH]

    def _with_openssh(self) -> "OpenSshClient":
        with self._lock:
            from llmgw.transport.openssh import OpenSshClient

            self._openssh = self._openssh or OpenSshClient()
            return self._openssh

    def _with_paramiko(self) -> "ParamikoClient":
        """Imported lazily: paramiko is slow to import, and a local node does not need it."""
        with self._lock:
            # Nearly half of that time goes to `invoke`, which only paramiko's own parser of ssh's config uses.
            unwanted = sys.modules.setdefault("invoke", None) is None  # type: ignore[arg-type]
            from llmgw.transport.ssh import ParamikoClient

            if unwanted:
                del sys.modules["invoke"]

            self._paramiko = self._paramiko or ParamikoClient()
            return self._paramiko

    def prepare(self, chosen: str | None) -> None:
        """Does the imports, so that they do not count towards a node's time-out."""
        self._with_openssh() if chosen == OPENSSH else self._with_paramiko()

    def close(self) -> None:
        if self._paramiko:
            self._paramiko.close()
