"""SSH connections by paramiko, direct or through jump hosts, and a program at the far end of one."""

import logging
import socket
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import paramiko

from llmgw.protocol.errors import ErrorKind, Failure
from llmgw.transport.hostkeys import KnownHost
from llmgw.transport.local import ChildPipe
from llmgw.transport.login import log_in
from llmgw.transport.pipe import HANDSHAKE_TRIES, Deadline, Pipe, Unreachable
from llmgw.transport.sshconfig import Target

_SENT_AT_A_TIME = 2**15 - 64  # one packet. paramiko would copy all the rest of the data after each
_IDLE_WAKE = 10.0  # paramiko's own 0.1 s has every idle connection's thread wake ten times a second

logging.getLogger("paramiko").addHandler(logging.NullHandler())
logging.getLogger("paramiko").propagate = False


class _Buffered(socket.socket):
    """paramiko reads a packet in several pieces, and each system call would hand the interpreter to another thread."""

    _buffer = memoryview(b"")

    def recv(self, size: int, flags: int = 0, /) -> bytes:
        # Just enough for a whole small packet, since each connection's thread keeps the most heap that it has used.
        buffer = self._buffer or memoryview(super().recv(max(size, 2**11)))
        self._buffer = buffer[size:]
        return bytes(buffer[:size])


class Connection:
    def __init__(self, transport: paramiko.Transport, hang_up: Callable[[], None]) -> None:
        self.transport, self._hang_up = transport, hang_up

    def close(self) -> None:
        with suppress(OSError, EOFError):
            self._hang_up()  # first, or the transport would wait for its thread to notice
            self.transport.close()

    def forward(self, host: str, port: int, timeout: float) -> paramiko.Channel:
        return self.transport.open_channel("direct-tcpip", (host, port), ("127.0.0.1", 0), timeout=timeout)


class ParamikoClient:
    """Nodes behind one jump host share one connection to it."""

    def __init__(self) -> None:
        self._jumps: dict[Target, Connection] = {}
        self._failed: dict[Target, tuple[float, Failure]] = {}
        self._jump_locks: dict[Target, threading.Lock] = defaultdict(threading.Lock)

    def close(self) -> None:
        for connection in self._jumps.values():
            connection.close()

    def run(self, route: Sequence[Target], command: str, deadline: Deadline) -> Pipe:
        return SshPipe(self._connect(route, deadline), command, deadline)

    def _connect(self, route: Sequence[Target], deadline: Deadline) -> Connection:
        target = route[-1]
        known = KnownHost(target, deadline.seconds)
        for tries in range(1, HANDSHAKE_TRIES + 1):
            sock, hang_up, stderr_tail = self._socket(route, deadline)
            connection = Connection(paramiko.Transport(sock), hang_up)
            transport = connection.transport
            deadline.guard(connection.close)
            sock.settimeout(_IDLE_WAKE)
            transport.banner_timeout = transport.handshake_timeout = transport.auth_timeout = deadline.seconds
            options = transport.get_security_options()
            options.key_types = known.preferred(options.key_types)
            # GCM needs no second pass for a MAC, which paramiko would compute in Python.
            options.ciphers = sorted(options.ciphers, key=lambda name: "gcm" not in name)
            try:
                transport.start_client(timeout=deadline.left)
                key = transport.get_remote_server_key()
                known.check(key.get_base64(), key.public_blob.key_blob if key.public_blob else None)
                log_in(transport, target)
            except (paramiko.SSHException, OSError, EOFError) as error:
                connection.close()
                # Only a hang-up before the banner is retried.
                if transport.remote_version or target.proxy_command or deadline.passed or tries == HANDSHAKE_TRIES:
                    why = f"no SSH session with {target.host}:{target.port}: {stderr_tail() or error}"
                    kind = ErrorKind.HANDSHAKE if transport.remote_version else ErrorKind.CONNECTION
                    raise Unreachable(why, kind) from None
                deadline.back_off(tries)
            else:
                return connection
        raise AssertionError

    def _socket(self, route: Sequence[Target], deadline: Deadline) -> tuple[Any, Callable[[], None], Callable[[], str]]:
        """A socket or channel for SSH, a function that closes it, and a function that returns its stderr."""
        *jumps, target = route
        if target.proxy_command:
            child = ChildPipe(["/bin/sh", "-c", f"exec {target.proxy_command}"])
            return child.socket, child.end, child.stderr_tail
        if jumps:
            hop, jump = jumps[-1], self._jump(jumps, deadline.seconds)
            try:
                channel = jump.forward(target.host, target.port, deadline.left)
            except (paramiko.SSHException, OSError, EOFError) as error:
                raise Unreachable(
                    f"the jump host {hop.alias} cannot reach {target.host}:{target.port}: {error}"
                ) from None
            return channel, channel.close, str
        try:
            sock = socket.create_connection((target.host, target.port), deadline.left or 0.001)
        except OSError as error:
            raise Unreachable(f"{target.host}:{target.port}: {error.strerror or error}") from None
        sock = _Buffered(fileno=sock.detach())
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # So that a connection into a partition ends, rather than being retried for a quarter of an hour.
        if hasattr(socket, "TCP_USER_TIMEOUT"):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(2000 * deadline.seconds))
        return sock, lambda: _shut(sock), str

    def _jump(self, route: Sequence[Target], timeout: float) -> Connection:
        hop, asked_at = route[-1], time.monotonic()
        with self._jump_locks[hop]:
            # Threads that waited for the lock during a failed attempt share its failure.
            if hop in self._failed and self._failed[hop][0] > asked_at:
                raise Unreachable(**self._failed[hop][1])
            if hop not in self._jumps or not self._jumps[hop].transport.is_active():
                try:
                    with Deadline(timeout * 0.9) as deadline:  # ends first, so that the error names this hop
                        self._jumps[hop] = self._connect(route, deadline)
                except Unreachable as error:
                    self._failed[hop] = (
                        time.monotonic(),
                        {**error.failure(), "cause": f"the jump host {hop.alias}: {error.cause}"},
                    )
                    raise Unreachable(**self._failed[hop][1]) from None
            return self._jumps[hop]


def _shut(sock: socket.socket) -> None:
    with suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)


class SshPipe:
    def __init__(self, connection: Connection, command: str, deadline: Deadline) -> None:
        self.connection = connection
        self._errors = b""
        try:
            self._channel = connection.transport.open_session(timeout=deadline.left)
            self._channel.settimeout(deadline.seconds)
            self._channel.exec_command(command)
        except (paramiko.SSHException, OSError, EOFError) as error:
            raise Unreachable(f"sshd would not run the agent: {error}") from None

    def send(self, data: bytes) -> None:
        try:
            for start in range(0, len(data), _SENT_AT_A_TIME):
                self._channel.sendall(data[start : start + _SENT_AT_A_TIME])
        except (EOFError, paramiko.SSHException) as error:
            raise ConnectionError(error) from None

    def receive(self) -> bytes:
        while True:
            self._take_errors()  # unread, they would use up the channel's window
            with suppress(TimeoutError):
                return self._channel.recv(2**16)

    def _take_errors(self) -> None:
        while self._channel.recv_stderr_ready():
            self._errors = (self._errors + self._channel.recv_stderr(2**16))[-2000:]

    def stderr_tail(self) -> str:
        self._channel.status_event.wait(1)
        self._take_errors()
        return " ".join(b" ".join(self._errors.splitlines()[-3:]).decode(errors="replace").split())

    def close(self) -> None:
        self.connection.close()
