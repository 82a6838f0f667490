"""Whether a host's key is the one in known_hosts. ssh-keygen does the look-up, so hashed and wildcard entries work."""

import hashlib
import os
import shlex
import time
from base64 import b64decode, b64encode
from collections.abc import Sequence

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import serialization as ssh_format

from llmgw.protocol.errors import ErrorKind
from llmgw.transport.pipe import Unreachable
from llmgw.transport.sshconfig import Target, openssh

_CERTIFICATE = "-cert-v01@openssh.com"


class KnownHost:
    def __init__(self, target: Target, timeout: float) -> None:
        self._target = target
        self._keys: dict[str, tuple[str, str]] = {}  # by the key in base64: its type and its file
        self._marked: dict[str, set[str]] = {"@revoked": set(), "@cert-authority": set()}
        for file in filter(os.path.isfile, target.known_hosts):
            for line in openssh("ssh-keygen", "-F", target.key_name, "-f", file, timeout=timeout).stdout.splitlines():
                fields = line.split()
                if len(fields) > 3 and fields[0] in self._marked:
                    self._marked[fields[0]].add(fields[3])
                elif len(fields) > 2 and fields[0] != "#":
                    self._keys[fields[2]] = fields[1], file

    def preferred(self, algorithms: Sequence[str]) -> list[str]:
        """The key types in known_hosts come first, or a host with several keys might offer one that looks changed."""
        known = {kind for kind, _ in self._keys.values()}
        ordered = sorted(algorithms, key=lambda name: ("ssh-rsa" if name.startswith("rsa-") else name) not in known)
        certified = [name + _CERTIFICATE for name in ordered if not name.endswith(_CERTIFICATE)]
        return [*certified, *ordered] if self._marked["@cert-authority"] and not known else ordered

    @property
    def is_listed(self) -> bool:
        return bool(self._keys or self._marked["@cert-authority"])

    def check(self, offered: str, certificate: bytes | None = None) -> None:
        """`offered` is the key in base64. Raises unless it is known, and says how to make it so."""
        target, blob = self._target, b64decode(offered)
        fingerprint = "SHA256:" + b64encode(hashlib.sha256(blob).digest()).decode().rstrip("=")
        if offered in self._marked["@revoked"]:
            raise Unreachable(
                f"the host key of {target.key_name} ({fingerprint}) is revoked in known_hosts", ErrorKind.HOST_KEY
            )
        if offered in self._keys or (certificate and self._certified(certificate)):
            return
        file = next((file for _, file in self._keys.values()), None) or target.known_hosts[0]
        if target.jumps or target.proxy_command or target.host not in target.key_name:
            add = shlex.join(["echo", f"{target.key_name} {_line(blob).decode()}"])
        else:
            add = shlex.join(["ssh-keyscan", "-p", str(target.port), target.host])
        add += f" >> {shlex.quote(file)}"
        if self._keys:
            remove = shlex.join(["ssh-keygen", "-R", target.key_name, "-f", file])
            raise Unreachable(
                f"the host key of {target.key_name} has changed, to {fingerprint}. "
                "This may be a man-in-the-middle attack",
                ErrorKind.HOST_KEY,
                f"if the machine was reinstalled and that is its key, run: {remove} && {add}",
            )
        if not os.path.isdir(os.path.dirname(file)):
            add = f"mkdir -p {shlex.quote(os.path.dirname(file))} && {add}"
        raise Unreachable(
            f"the host key of {target.key_name} is unknown",
            ErrorKind.HOST_KEY,
            f"check the fingerprint on the machine itself, and if it is {fingerprint}, run: {add}",
        )

    def _certified(self, blob: bytes) -> bool:
        try:
            certificate = ssh_format.load_ssh_public_identity(_line(blob))
            assert isinstance(certificate, ssh_format.SSHCertificate)
            certificate.verify_cert_signature()
        except (ValueError, InvalidSignature):
            return False
        signer = certificate.signature_key().public_bytes(ssh_format.Encoding.OpenSSH, ssh_format.PublicFormat.OpenSSH)
        name = self._target.host if self._target.key_name.startswith("[") else self._target.key_name
        return (
            signer.split()[1].decode() in self._marked["@cert-authority"] - self._marked["@revoked"]
            and certificate.type is ssh_format.SSHCertificateType.HOST
            and certificate.valid_after <= time.time() < certificate.valid_before
            and name.encode() in certificate.valid_principals
            and not certificate.critical_options
        )


def _line(blob: bytes) -> bytes:
    """A key's wire form begins with its type."""
    return blob[4 : 4 + int.from_bytes(blob[:4])] + b" " + b64encode(blob)
