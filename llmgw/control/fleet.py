"""Links to all of a cluster's nodes, made in parallel and kept alive."""

import resource
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

from llmgw.agent.wire import Json
from llmgw.control.member import Member
from llmgw.model.desired import Desired, Node
from llmgw.model.errors import LlmgwError
from llmgw.transport.dial import Dialer
from llmgw.transport.link import Call, Link, Refused
from llmgw.transport.pipe import Unreachable

BEATS_PER_LEASE = 3
LONGEST_REDIAL = 30.0
_DIALS_AT_A_TIME = 50  # each may wait a moment for its turn, and the heartbeat must not


class Fleet:
    def __init__(self, desired: Desired, *, watch: bool = False, dialer: Dialer | None = None) -> None:
        """With `watch`, agents push their changes. As a context manager it also keeps its own heartbeat."""
        self.desired = desired
        self.dialer = dialer or Dialer()
        self.changed = threading.Event()
        self.members: dict[str, Member] = {}
        self.leased: set[Link] = set()  # the links whose pings renew a lease
        self._watch = watch
        self._closed = threading.Event()
        self._attaching = threading.Lock()
        self._beaten_at = time.monotonic()
        self.configure(desired)
        with suppress(ValueError, OSError):  # a thousand nodes need more than the usual 1024 descriptors
            hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))

    def __enter__(self) -> Self:
        def keep_beating() -> None:
            while not self._closed.wait(0.25):
                self.beat()

        threading.Thread(target=keep_beating, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        for member in self.members.values():
            if member.link:
                member.link.close()
        self.dialer.close()

    def reachable(self) -> list[Member]:
        return [member for member in list(self.members.values()) if member.reachable]

    @property
    def news(self) -> int:
        """Rises with every change that could alter a plan."""
        return sum(member.news for member in list(self.members.values()))

    def configure(self, desired: Desired) -> None:
        """Follows a new list of nodes. A link is kept unless the way to its node has changed."""
        self.desired, changed = desired, []
        for name, member in list(self.members.items()):
            node = desired.node_named.get(name)
            if node and _way(node) == _way(member.node):
                member.node = node
            elif (link := self.members.pop(name).link) is not None:
                link.close("its settings changed")
        for node in desired.nodes:
            if node.name not in self.members:
                self.members[node.name] = Member(node, self.changed.set)
            member, slurm = self.members[node.name], _interest(desired, node.name)
            changed += [member] if slurm != member.slurm else []
            member.slurm = slurm
        self.refresh(changed)

    def connect(self) -> None:
        """Tries every node that has no link. However many hang, together they cost one time-out."""
        for wait in [self._start_dialling(member) for member in self.members.values() if not member.reachable]:
            wait()
        if rivals := self.rivals():
            raise LlmgwError(rivals)

    def rivals(self) -> str:
        return "\n".join(f"{member.name}: {member.error}" for member in self.members.values() if member.rival)

    def redial(self) -> None:
        """Like `connect`, but it does not wait, and leaves a node alone for longer after each miss."""
        now, due = time.monotonic(), []
        for member in self.members.values():
            pause = min(2 ** (member.misses - 1), LONGEST_REDIAL) if member.misses else 0
            if member.reachable and now >= member.dialled_at + LONGEST_REDIAL:
                member.misses = 0
            elif not member.reachable and not member.dialling and now >= member.dialled_at + pause:
                due.append(member)
        for member in sorted(due, key=lambda member: member.dialled_at)[:_DIALS_AT_A_TIME]:
            self._start_dialling(member)

    def _start_dialling(self, member: Member) -> Callable[[], None]:
        member.dialling, member.misses = True, min(member.misses + 1, 16)

        def dial() -> None:
            try:
                self._dial(member)
            except (Unreachable, Refused) as error:
                member.error, member.rival = str(error), getattr(error, "code", "") == "rival"
            finally:
                member.dialled_at, member.tried, member.dialling = time.monotonic(), True, False
                member.announce()

        return self.dialer.in_background(dial)

    def _dial(self, member: Member) -> None:
        link, asked = self.dialer.dial(self.desired.name, member.node), member.slurm
        try:
            report = member.ask_for_report(link).result()
            with self._attaching:
                twin = next((m for m in self.reachable() if m.link and m.link.identity == link.identity), None)
                if twin:
                    raise Refused(f"it is the same machine and workdir as {twin.name}; remove one of them", "rival")
                if self.members.get(member.name) is not member:
                    raise Unreachable("its settings changed")
                member.attach(link, report)
            if self._watch:
                link.call("watch")
        except (Unreachable, Refused) as error:
            link.close(str(error))
            raise
        if asked != member.slurm:
            self.refresh([member])

    def ask(self, members: Iterable[Member], op: str, **args: Any) -> Iterator[tuple[Member, Any]]:
        """Each member's result, or its refusal. One that does not answer loses its link, and is left out."""
        return answers([(member, member.link.submit(op, **args)) for member in members if member.link])

    def refresh(self, members: Iterable[Member] | None = None) -> None:
        chosen = self.members.values() if members is None else members
        calls = [(member, member.ask_for_report(member.link)) for member in chosen if member.link and member.reachable]
        for member, report in answers(calls):
            if isinstance(report, Refused):
                member.require_link().close(str(report))
            else:
                member.hear(report)

    def beat(self) -> None:
        """Never waits. It drops the links whose last ping is overdue, and pings again when that is due."""
        due = time.monotonic() >= self._beaten_at + self.desired.policy.lease_timeout / BEATS_PER_LEASE
        if due:
            self._beaten_at = time.monotonic()
        for member in self.reachable():
            if member.ping and member.ping.done:
                # A refusal means that the lease is gone, which the node's next report shows too.
                list(answers([(member, member.ping)]))
                member.ping = None
            if due and member.link and not member.ping:
                member.ping = member.link.submit("ping", renew=member.link in self.leased)


def _interest(desired: Desired, node: str) -> Json:
    """What its agent is to look at in Slurm. The queue is watched by the controller, or else by two of the pool."""
    slurm = desired.slurm
    if not slurm or (node not in slurm.nodes and node != slurm.controller):
        return {}
    scouts = (slurm.controller,) if slurm.controller else slurm.pool[:2]
    queue = bool(slurm.pool and not slurm.managed and node in scouts)
    return {"name": slurm.nodes.get(node), "managed": slurm.managed, "bin": slurm.bin, "queue": queue}


def _way(node: Node) -> object:
    """Key files are left out: those in the repo have a new path at every commit."""
    ssh = replace(node.ssh, identity_file=None, known_hosts=None, config_file=None)
    return node.host, node.local, node.workdir, node.python, node.weights.path, ssh


def answers(calls: Iterable[tuple[Member, Call]]) -> Iterator[tuple[Member, Any]]:
    for member, call in calls:
        try:
            yield member, call.result()
        except Refused as refusal:
            yield member, refusal
        except Unreachable:
            continue
