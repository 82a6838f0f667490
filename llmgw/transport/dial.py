"""Connects to a node of the config, and starts its agent, a tunnel or a relay there."""

import os
import shlex
import sys
import threading
from collections.abc import Callable

from llmgw.model.desired import Node
from llmgw.protocol.downloads import RelayOffer
from llmgw.transport import bundle
from llmgw.transport.clients import SshClients
from llmgw.transport.link import Link
from llmgw.transport.local import ChildPipe
from llmgw.transport.pipe import Deadline, Pipe
from llmgw.transport.sshconfig import resolve, route

# Handshakes cost this process CPU time, and too many at once would all time out. But a node that hangs must not hold up
# the others, so a dial waits only briefly for a slot, and then goes ahead without one.
_MAX_HANDSHAKES = 24
_SLOT_TIMEOUT = 0.02


class Dialer:
    def __init__(self) -> None:
        self._ssh = SshClients()
        self._slots = threading.Semaphore(_MAX_HANDSHAKES)
        self._tunnel_slots = threading.Semaphore(_MAX_HANDSHAKES)  # these go to nodes that have just answered

    def dial(self, cluster: str, node: Node) -> Link:
        """Raises Unreachable, within the node's time-out."""
        link = self._start(cluster, node, bundle.AGENT)
        link.listen()
        return link

    def dial_tunnel(self, cluster: str, node: Node) -> Pipe:
        """It gets a connection of its own, since an sshd may allow only one session on each."""
        with self._tunnel_slots:
            return self._start(cluster, node, bundle.TUNNEL).pipe

    def dial_relay(self, cluster: str, node: Node, offer: RelayOffer) -> Link:
        """Likewise. Only the link's pipe is of use."""
        with self._tunnel_slots:
            return self._start(cluster, node, bundle.RELAY, offer)

    def _start(self, cluster: str, node: Node, program: str, offer: RelayOffer | None = None) -> Link:
        arguments = [*bundle.BOOT_ARGUMENTS, program]
        if not node.local:
            self._ssh.prepare(node.ssh.client)
        with Deadline(node.ssh.timeout) as deadline:
            target = None if node.local else resolve(node.host, node.ssh)
            if target:
                pipe = self._ssh.run(node.ssh.client, route(target, node.ssh), _command(node, arguments), deadline)
            else:
                pipe = _as_child(node, arguments)
            deadline.guard(pipe.close)
            link = Link(pipe, node.ssh.timeout)
            link.address = target.host if target else None
            link.boot(node.workdir, cluster, node.name, program, offer)
            return link

    def in_background(self, dial: Callable[[], None]) -> Callable[[], None]:
        """Calls `dial` in a thread, and returns a function that waits for it."""
        has_slot = self._slots.acquire(timeout=_SLOT_TIMEOUT)

        def run() -> None:
            try:
                dial()
            finally:
                if has_slot:
                    self._slots.release()

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        return thread.join

    def close(self) -> None:
        self._ssh.close()


def _as_child(node: Node, arguments: list[str]) -> Pipe:
    # Not the virtual environment's Python, since supervisors may outlive that environment.
    python = os.path.expanduser(node.python) if node.python else os.path.realpath(sys.executable)
    return ChildPipe([python, *arguments])


def _command(node: Node, arguments: list[str]) -> str:
    python = node.python or "python3"
    program = "~/" + shlex.quote(python[2:]) if python.startswith("~/") else shlex.quote(python)
    return f"exec {program} {shlex.join(arguments)}"
