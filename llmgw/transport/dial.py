"""From a node of the config to a link with its agent."""

import os
import shlex
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from llmgw.model.desired import Node
from llmgw.transport import bundle
from llmgw.transport.link import Link
from llmgw.transport.local import ChildPipe
from llmgw.transport.pipe import Deadline, Pipe
from llmgw.transport.sshconfig import Target, resolve

if TYPE_CHECKING:
    from llmgw.transport.ssh import SshDialer

# Handshakes are work for this process, and too many at once would all time out. A node that hangs must not hold up
# the others either, so a turn is only waited for so long.
_HANDSHAKES = 24
_TURN_PATIENCE = 0.02


class Dialer:
    def __init__(self) -> None:
        self._ssh: SshDialer | None = None
        self._lock = threading.Lock()
        self._turns = threading.Semaphore(_HANDSHAKES)

    def dial(self, cluster: str, node: Node) -> Link:
        """Raises Unreachable, within the node's time-out."""
        ssh = None if node.local else self._ssh_dialer()
        with Deadline(node.ssh.timeout) as deadline:
            target = resolve(node.host, node.ssh) if ssh else None
            pipe = self._over_ssh(ssh, node, target, deadline) if ssh and target else self._as_child(node)
            deadline.guard(pipe.close)
            link = Link(pipe, node.ssh.timeout)
            link.address = target.host if target else None
            link.boot(node.workdir, cluster, node.name)
            return link

    def in_background(self, dial: Callable[[], None]) -> Callable[[], None]:
        """Starts a call of `dial`, and returns what waits for its end."""
        has_turn = self._turns.acquire(timeout=_TURN_PATIENCE)

        def run() -> None:
            try:
                dial()
            finally:
                if has_turn:
                    self._turns.release()

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        return thread.join

    def close(self) -> None:
        if self._ssh:
            self._ssh.close()

    def _ssh_dialer(self) -> "SshDialer":
        """paramiko takes long to load, and a local node does without."""
        with self._lock:
            # Nearly half of that is for a package that serves only paramiko's own reading of ssh's config.
            unwanted = sys.modules.setdefault("invoke", None) is None  # type: ignore[arg-type]
            from llmgw.transport.ssh import SshDialer

            if unwanted:
                del sys.modules["invoke"]

            self._ssh = self._ssh or SshDialer()
            return self._ssh

    def _as_child(self, node: Node) -> Pipe:
        # Not the virtual environment's own: supervisors outlive it.
        python = os.path.expanduser(node.python) if node.python else os.path.realpath(sys.executable)
        return ChildPipe([python, *bundle.BOOT_ARGUMENTS])

    def _over_ssh(self, ssh: "SshDialer", node: Node, target: Target, deadline: Deadline) -> Pipe:
        from llmgw.transport.ssh import SshPipe

        python = node.python or "python3"
        program = "~/" + shlex.quote(python[2:]) if python.startswith("~/") else shlex.quote(python)
        connection = ssh.connect(target, node.ssh, deadline)
        return SshPipe(connection, f"exec {program} {shlex.join(bundle.BOOT_ARGUMENTS)}", deadline)
