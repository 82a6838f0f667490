"""Links to all of a cluster's nodes, made in parallel and kept alive."""

import resource
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, Self

from llmgw.control.member import Member
from llmgw.model.desired import Desired
from llmgw.model.errors import LlmgwError
from llmgw.transport.dial import Dialer
from llmgw.transport.link import Call, Refused
from llmgw.transport.pipe import Unreachable

PING_EVERY = 5.0
# Handshakes are work for this process, and too many at once would all time out. A node that hangs must not hold up
# the others either, so a turn is only waited for so long.
_HANDSHAKES = 24
_TURN_PATIENCE = 0.02


class Fleet:
    def __init__(self, desired: Desired, *, watch: bool = False) -> None:
        """With `watch`, agents push their changes."""
        self.desired = desired
        self.dialer = Dialer()
        self.changed = threading.Event()
        self.members = {node.name: Member(node, self.changed.set) for node in desired.nodes}
        self.heartbeat: Callable[[], None] = self.ping
        self._watch = watch
        self._closed = threading.Event()
        self._attaching = threading.Lock()
        self._turns = threading.Semaphore(_HANDSHAKES)
        with suppress(ValueError, OSError):  # a thousand nodes need more than the usual 1024 descriptors
            hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))

    def __enter__(self) -> Self:
        threading.Thread(target=self._beat, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        for member in self.members.values():
            if member.link:
                member.link.close()
        self.dialer.close()

    def reachable(self) -> list[Member]:
        return [member for member in self.members.values() if member.reachable]

    def connect(self) -> None:
        """Tries every node that has no link. However many hang, together they cost one time-out."""
        for thread in [self.start_dialling(member) for member in self.members.values() if not member.reachable]:
            thread.join()
        if rivals := [f"{member.name}: {member.error}" for member in self.members.values() if member.rival]:
            raise LlmgwError("\n".join(rivals))

    def start_dialling(self, member: Member) -> threading.Thread:
        has_turn = self._turns.acquire(timeout=_TURN_PATIENCE)

        def dial() -> None:
            try:
                self._dial(member)
            except (Unreachable, Refused) as error:
                member.error, member.rival = str(error), getattr(error, "code", "") == "rival"
            finally:
                if has_turn:
                    self._turns.release()

        thread = threading.Thread(target=dial, daemon=True)
        thread.start()
        return thread

    def _dial(self, member: Member) -> None:
        link = self.dialer.dial(self.desired.name, member.node)
        try:
            report = link.call("report", weights=member.weights)
            with self._attaching:
                twin = next((m for m in self.reachable() if m.link and m.link.identity == link.identity), None)
                if twin:
                    raise Refused(f"it is the same machine and workdir as {twin.name}; remove one of them", "rival")
                member.attach(link, report)
            if self._watch:
                link.call("watch")
        except (Unreachable, Refused) as error:
            link.close(str(error))
            raise

    def ask(self, members: Iterable[Member], op: str, **args: Any) -> Iterator[tuple[Member, Any]]:
        """Each member's result, or its refusal. One that does not answer loses its link, and is left out."""
        return answers([(member, member.link.submit(op, **args)) for member in members if member.link])

    def refresh(self) -> None:
        for member, report in answers(
            [(m, m.link.submit("report", weights=m.weights)) for m in self.reachable() if m.link]
        ):
            if isinstance(report, Refused):
                member.require_link().close(str(report))
            else:
                member.hear(report)

    def ping(self) -> None:
        list(self.ask(self.reachable(), "ping"))

    def _beat(self) -> None:
        # Each in a thread of its own, or a node that hangs would delay the next beat of all the others.
        while not self._closed.wait(PING_EVERY):
            threading.Thread(target=self.heartbeat, daemon=True).start()


def answers(calls: Iterable[tuple[Member, Call]]) -> Iterator[tuple[Member, Any]]:
    for member, call in calls:
        try:
            yield member, call.result()
        except Refused as refusal:
            yield member, refusal
        except Unreachable:
            continue
