"""Checks a commit's signature against a list of keys on the controller's machine, which no commit can change."""

import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from llmgw.model.errors import LlmgwError


@contextmanager
def trusting(signers: str) -> Iterator[tuple[list[str], dict[str, str]]]:
    """Options and variables under which git trusts the keys of this file, and none of the user's own.

    The file is in ssh-keygen's allowed-signers format, or holds armoured OpenPGP keys.
    """
    path = Path(signers).expanduser().absolute()
    try:
        openpgp = b"BEGIN PGP PUBLIC KEY" in path.read_bytes()
    except OSError as error:
        raise LlmgwError(f"the signers in {signers} cannot be read: {error.strerror}") from None
    with tempfile.TemporaryDirectory(prefix="llmgw-") as keyring:
        if openpgp:
            command = ["gpg", "--homedir", keyring, "--batch", "--quiet", "--no-autostart", "--import", str(path)]
            try:
                subprocess.run(command, capture_output=True, check=False)  # with no key imported, nothing verifies
            except FileNotFoundError:
                raise LlmgwError(f"the OpenPGP keys in {signers} need gpg, and this controller has none") from None
        settings = {
            "gpg.ssh.allowedSignersFile": "/dev/null" if openpgp else path,
            "gpg.ssh.program": "ssh-keygen",
            "gpg.openpgp.program": "gpg",
            "gpg.x509.program": "false",
            "gpg.minTrustLevel": "undefined" if openpgp else "fully",
        }
        yield [arg for key, value in settings.items() for arg in ("-c", f"{key}={value}")], {"GNUPGHOME": keyring}
