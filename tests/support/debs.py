"""Debian packages and repositories, for the real apt."""

import hashlib
import os
import subprocess

from tests.support.tools import program, write_tree


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def architecture():
    return subprocess.check_output([program("dpkg"), "--print-architecture"], text=True).strip()


def package(folder, name, version, programs=()):
    """Builds a package whose programs do nothing."""
    control = f"Package: {name}\nVersion: {version}\nArchitecture: {architecture()}\n"
    control += "Maintainer: Test <test@example.org>\nDescription: a stand-in\n"
    tree = write_tree(
        folder / f".{name}", {"DEBIAN/control": control} | {f"usr/bin/{p}": "#!/bin/sh\n" for p in programs}
    )
    for path in tree.rglob("*"):
        path.chmod(0o755)
    built = folder / f"{name}_{version}_{architecture()}.deb"
    subprocess.run(["dpkg-deb", "--build", "--root-owner-group", tree, built], check=True, capture_output=True)
    return built


def index(folder, keyring=None):
    """Makes the folder a flat repository. With a folder for a keyring it signs that, and returns the public key."""
    entries = [
        subprocess.check_output(["dpkg-deb", "--field", path], text=True)
        + f"Filename: ./{path.name}\nSize: {path.stat().st_size}\nSHA256: {sha256(path)}\n"
        for path in folder.glob("*.deb")
    ]
    (folder / "Packages").write_text("\n".join(entries))
    if not keyring:
        return None
    listed = f"{sha256(folder / 'Packages')} {(folder / 'Packages').stat().st_size} Packages"
    (folder / "Release").write_text(f"Date: Mon, 01 Jan 2024 00:00:00 UTC\nSHA256:\n {listed}\n")
    keyring.mkdir(mode=0o700)
    options = {"env": os.environ | {"GNUPGHOME": str(keyring)}, "cwd": folder, "stderr": subprocess.DEVNULL}
    gpg = [program("gpg"), "--batch", "--passphrase", ""]
    try:
        subprocess.check_call([*gpg, "--quick-generate-key", "test@example.org", "ed25519", "sign"], **options)
        subprocess.check_call([*gpg, "--clearsign", "--output", "InRelease", "Release"], **options)
        return subprocess.check_output([*gpg, "--armor", "--export"], **options)
    finally:
        subprocess.check_call(["gpgconf", "--kill", "gpg-agent"], **options)
