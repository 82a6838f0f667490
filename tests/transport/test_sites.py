"""Hosts that only the OpenSSH client reaches. No test here names a client, unless it says so."""

import os
import subprocess
from contextlib import contextmanager
from textwrap import dedent

import pytest

from tests.support.sshd import Sshd, entry, errors, make_key
from tests.support.tools import eventually, free_port, program


def test_a_certificate_file_logs_in_without_a_failed_attempt(live, sshd):
    make_key(sshd.folder / "ca")
    signing = ["-s", sshd.folder / "ca", "-I", "me", "-n", sshd.user, f"{sshd.key}.pub"]
    subprocess.run(["ssh-keygen", "-q", *signing], check=True)
    (sshd.folder / "id-cert.pub").rename(sshd.folder / "elsewhere.pub")
    (sshd.folder / "authorized").write_text("")
    sshd.restart(f"TrustedUserCAKeys {sshd.folder}/ca.pub")
    assert errors(live.configured(entry("a", sshd, f"CertificateFile {sshd.folder}/elsewhere.pub"))) == [""]
    assert "authenticating user" not in sshd.log.read_text()


@pytest.mark.parametrize(
    "option",
    [
        "KexAlgorithms curve25519-sha256",
        "KexAlgorithms sntrup761x25519-sha512@openssh.com",
        "Ciphers chacha20-poly1305@openssh.com",
    ],
)
def test_a_server_with_one_algorithm_is_reached_and_only_with_a_known_host_key(live, sshd, option):
    sshd.restart(option)
    assert errors(live.node(via=sshd)) == [""]
    sshd.known_hosts.write_text("")
    assert "is unknown" in errors(live)[0]


def test_a_client_that_is_named_is_the_only_one_tried(live, sshd):
    sshd.restart("KexAlgorithms sntrup761x25519-sha512@openssh.com")
    assert "no SSH session" in errors(live.node(via=sshd, ssh=sshd.settings | {"client": "paramiko"}))[0]


def test_after_a_refused_host_key_no_other_client_is_tried(live, sshd):
    sshd.restart("LogLevel VERBOSE")
    sshd.known_hosts.write_text(f"{sshd.name} {make_key(sshd.folder / 'other')}\n")
    assert "has changed" in errors(live.node(via=sshd))[0]
    assert sshd.log.read_text().count("Connection from") == 2  # the other is the test's, to see that it listens


def test_a_host_key_that_the_config_revokes_is_refused(live, sshd):
    [error] = errors(live.configured(entry("a", sshd, f"RevokedHostKeys {sshd.folder}/host.pub")))
    assert "host key" in error and "Accepted" not in sshd.log.read_text()


@contextmanager
def master(live, server, alias):
    """Opens a ControlMaster, and then makes every other login fail, as a second factor would."""
    argv = [program("ssh"), "-F", live.root / "ssh_config", "-MN", "-oStrictHostKeyChecking=no", alias]
    with subprocess.Popen(argv) as process:
        try:
            eventually(lambda: list(live.root.glob("cm-*")))
            (server.folder / "authorized").write_text("")
            yield
        finally:
            process.terminate()


@pytest.fixture
def control_path(live, monkeypatch):
    """It is relative, since a socket's path must be short."""
    monkeypatch.chdir(live.root)
    return "ControlPath cm-%C"


def test_a_master_that_was_opened_with_a_second_factor_carries_the_agent_and_the_tunnel(live, sshd, control_path):
    with master(live.configured(entry("a", sshd, control_path)), sshd, "a"):
        live.model().apply()
        assert "can open its tunnel" in live.run("doctor", code=None).stdout
    assert sshd.log.read_text().count("Accepted publickey") == 1
    assert "refused the login" in errors(live)[0]


def test_a_jump_hosts_master_is_used(live, sshd, control_path):
    with Sshd(live.root / "gate") as gate:
        live.configured(entry("gate", gate, control_path) + entry("a", sshd, "ProxyJump gate"))
        with master(live, gate, "gate"):
            assert errors(live) == [""]


def test_a_master_does_not_make_an_unknown_host_key_good(live, sshd, control_path):
    with master(live.configured(entry("a", sshd, control_path)), sshd, "a"):
        sshd.known_hosts.write_text("")
        assert "is unknown" in errors(live)[0]


def test_a_kerberos_ticket_logs_in(live, sshd, monkeypatch):
    folder, port = sshd.folder, free_port()
    (folder / "krb5.conf").write_text(
        dedent(f"""
        [libdefaults]
        default_realm = TEST
        dns_canonicalize_hostname = false
        dns_lookup_kdc = false
        qualify_shortname = ""
        [realms]
        TEST = {{
          kdc = 127.0.0.1:{port}
          kdc_listen = 127.0.0.1:{port}
          kdc_tcp_listen = 127.0.0.1:{port}
          database_name = {folder}/principals
          key_stash_file = {folder}/stash
        }}
    """)
    )
    files = {
        "KRB5_CONFIG": "krb5.conf",
        "KRB5_KDC_PROFILE": "krb5.conf",
        "KRB5_KTNAME": "keytab",
        "KRB5CCNAME": "ticket",
    }
    for name, file in {**files, "KRB5RCACHEDIR": ""}.items():
        monkeypatch.setenv(name, str(folder / file))
    subprocess.run([program("kdb5_util"), "create", "-s", "-P", os.urandom(8).hex()], check=True)
    for principal in sshd.user, "host/node":
        for query in f"addprinc -randkey {principal}", f"ktadd {principal}":
            subprocess.run([program("kadmin.local"), "-q", query], check=True)
    sshd.restart("GSSAPIAuthentication yes", "GSSAPIStrictAcceptorCheck no", "PubkeyAuthentication no")
    with subprocess.Popen([program("krb5kdc"), "-n"]) as kdc:
        try:
            eventually(lambda: not subprocess.run([program("kinit"), "-k", sshd.user], check=False).returncode)
            live.configured(entry("a", sshd, "GSSAPIAuthentication yes", "GSSAPIServerIdentity node"))
            assert errors(live) == [""] and "Accepted gssapi" in sshd.log.read_text()
        finally:
            kdc.terminate()
