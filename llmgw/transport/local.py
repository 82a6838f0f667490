"""A program as a child process, behind a socket."""

import socket
import subprocess
import threading
from collections import deque
from contextlib import suppress

from llmgw.protocol.errors import ErrorKind
from llmgw.transport.pipe import Unreachable


class ChildPipe:
    def __init__(self, argv: list[str]) -> None:
        self.socket, theirs = socket.socketpair()
        with theirs:
            try:
                # In a session of its own, so that Ctrl-C reaches only the controller.
                self._child = subprocess.Popen(
                    argv, stdin=theirs.fileno(), stdout=theirs.fileno(), stderr=subprocess.PIPE, start_new_session=True
                )
            except OSError as error:
                self.socket.close()
                raise Unreachable(f"{argv[0]} cannot be run: {error.strerror}", ErrorKind.PYTHON) from None
        self._errors: deque[bytes] = deque(maxlen=20)
        self._reaper = threading.Thread(target=self._reap, daemon=True)
        self._reaper.start()

    def _reap(self) -> None:
        assert self._child.stderr
        with self._child.stderr:
            self._errors.extend(self._child.stderr)
        self._child.wait()

    def send(self, data: bytes) -> None:
        self.socket.sendall(data)

    def receive(self) -> bytes:
        with suppress(OSError):
            return self.socket.recv(2**16)
        return b""

    def stderr_tail(self, lines: int = 3) -> str:
        self._reaper.join(1)
        return " ".join(b"".join(list(self._errors)[-lines:]).decode(errors="replace").split())

    @property
    def exit_code(self) -> int | None:
        self._reaper.join(1)
        return self._child.poll()

    def close(self) -> None:
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self.socket.close()

    def end(self) -> None:
        """For a child that would not notice its input closing."""
        ChildPipe.close(self)
        self._child.terminate()
