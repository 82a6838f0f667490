"""Links to all of a cluster's nodes, made in parallel and kept alive."""

import resource
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from operator import attrgetter
from typing import Self

from llmgw.control.fleet.session import NodeSession, locating_env
from llmgw.model.desired import Cluster, Node
from llmgw.model.slurm import Slurm
from llmgw.protocol.agent import Agent
from llmgw.protocol.errors import ErrorKind
from llmgw.protocol.slurm import SlurmInterest
from llmgw.transport.dial import Dialer
from llmgw.transport.link import Call, Link, Operation, P, R, Refused
from llmgw.transport.pipe import Unreachable

PINGS_PER_LEASE = 3
LONGEST_REDIAL = 30.0
_DIALS_AT_A_TIME = 50  # each dial may block briefly, which must not delay the heartbeat


class Fleet:
    def __init__(self, cluster: Cluster, *, watch: bool = False, dialer: Dialer | None = None) -> None:
        """With `watch`, agents push their changes. As a context manager it also keeps its own heartbeat."""
        self.cluster = cluster
        self.dialer = dialer or Dialer()
        self.changed = threading.Event()
        self.sessions: dict[str, NodeSession] = {}
        self.leased: set[Link] = set()  # the links whose pings renew a lease
        self.reach: int | None = None  # how many nodes this controller reaches, which its pings tell the others
        self.is_making_progress: Callable[[], bool] = lambda: True  # if not, its pings renew no lease
        self._watch = watch
        self._closed = threading.Event()
        self._attaching = threading.Lock()
        self._pinged_at = self._beat_at = self._stalled_at = time.monotonic()
        self.configure(cluster)
        with suppress(ValueError, OSError):  # a thousand nodes need more than the usual 1024 descriptors
            hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))

    def __enter__(self) -> Self:
        def keep_alive() -> None:
            while not self._closed.wait(0.25):
                self.heartbeat()

        threading.Thread(target=keep_alive, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        for session in self.sessions.values():
            if session.link:
                session.link.close()
        self.dialer.close()

    def reachable(self) -> list[NodeSession]:
        return [session for session in list(self.sessions.values()) if session.reachable]

    def in_storage_order(self) -> list[NodeSession]:
        """By the hash of their names, so that every controller and gateway picks the same state nodes."""
        return sorted(self.sessions.values(), key=attrgetter("name_hash"))

    @property
    def changes(self) -> int:
        """Rises with every change that could alter a plan."""
        return sum(session.changes for session in list(self.sessions.values()))

    def configure(self, cluster: Cluster) -> None:
        """Follows a new list of nodes. A link is kept unless its node's connection settings have changed."""
        self.cluster, changed, declared = cluster, [], {node.name: node for node in cluster.nodes}
        for name, session in list(self.sessions.items()):
            node = declared.get(name)
            if node and connection_settings(node) == connection_settings(session.node):
                changed += [session] if locating_env(node) != locating_env(session.node) else []
                session.node = node
                if session.link:
                    session.link.timeout = node.ssh.timeout
            elif (link := self.sessions.pop(name).link) is not None:
                link.close("its settings changed")
        for node in cluster.nodes:
            if node.name not in self.sessions:
                self.sessions[node.name] = NodeSession(node, self.changed.set)
            session, slurm = self.sessions[node.name], _slurm_watch(cluster.slurm, node.name)
            changed += [session] if slurm != session.slurm else []
            session.slurm = slurm
            if session.twin and self.sessions.get(session.twin.name) is not session.twin:  # the node was renamed
                session.twin, session.tried, session.in_doubt, session.failed_dials = None, False, True, 0
        self.refresh(changed)

    def connect(self) -> None:
        """Tries every node that has no link, in parallel, so that all that hang cost one time-out together."""
        for wait in [self._start_dialling(session) for session in self.sessions.values() if not session.reachable]:
            wait()

    def rivals(self) -> str:
        """The errors of nodes that run this cluster under another user, workdir or name. Empty if there are none."""
        return "\n".join(
            f"{session.name}: {session.error}"
            for session in self.sessions.values()
            if session.error.kind is ErrorKind.RIVAL
        )

    def redial(self) -> None:
        """Like `connect`, but it does not wait, and it backs off exponentially from a node that keeps failing."""
        now, due = time.monotonic(), []
        # Within half a lease, or a standby that finds a node back first would take over as the one that reaches more.
        longest = min(LONGEST_REDIAL, self.cluster.policy.lease_timeout / 2)
        for session in self.sessions.values():
            pause = min(2 ** (session.failed_dials - 1), longest) if session.failed_dials else 0
            if session.reachable and now >= session.dialled_at + LONGEST_REDIAL:
                session.failed_dials = 0
            elif not session.reachable and not session.dialling and now >= session.dialled_at + pause:
                due.append(session)
        for session in sorted(due, key=lambda session: session.dialled_at)[:_DIALS_AT_A_TIME]:
            self._start_dialling(session)

    def _start_dialling(self, session: NodeSession) -> Callable[[], None]:
        session.dialling, session.failed_dials = True, min(session.failed_dials + 1, 16)

        def outcome() -> object:
            return session.link, session.tried, session.in_doubt, session.twin, str(session.error)

        def dial() -> None:
            before = outcome()
            try:
                self._dial(session)
            except (Unreachable, Refused) as error:
                session.error, session.in_doubt = error, False
            finally:
                session.dialled_at, session.tried, session.dialling = time.monotonic(), True, False
                if outcome() != before:  # or a fleet with some dead nodes would be planned all the time
                    session.note_change()

        return self.dialer.in_background(dial)

    def _dial(self, session: NodeSession) -> None:
        link, asked = self.dialer.dial(self.cluster.name, session.node), session.slurm
        try:
            report = session.ask_for_report(link).result()
            with self._attaching:
                links = ((other, other.link) for other in self.reachable())
                session.twin = next((other for other, its in links if its and its.identity == link.identity), None)
                if session.twin:
                    why = f"it is the same machine and workdir as {session.twin.name}"
                    raise Refused(why, ErrorKind.RIVAL, "remove one of them")
                if self.sessions.get(session.name) is not session:
                    raise Unreachable("its settings changed")
                session.attach(link, report)
            if self._watch:
                link.call(Agent.watch)
        except (Unreachable, Refused) as error:
            link.close(str(error))
            raise
        if asked != session.slurm:
            self.refresh([session])

    def ask(
        self, sessions: Iterable[NodeSession], op: Operation[P, R], /, *_: P.args, **args: P.kwargs
    ) -> Iterator[tuple[NodeSession, R | Refused]]:
        """Each node's result, or its refusal. A node that does not answer loses its link, and is left out."""
        return answers([(session, session.link.submit(op, *_, **args)) for session in sessions if session.link])

    def refresh(self, sessions: Iterable[NodeSession] | None = None) -> None:
        chosen = self.sessions.values() if sessions is None else sessions
        calls = [
            (session, session.ask_for_report(session.link)) for session in chosen if session.link and session.reachable
        ]
        for session, report in answers(calls):
            if isinstance(report, Refused):
                session.require_link().close(str(report))
            else:
                session.receive(report)

    @property
    def stalled_at(self) -> float:
        """When this process last found that it had stood still for longer than a lease, as in a paused VM."""
        now = time.monotonic()
        return now if now > self._beat_at + self.cluster.policy.lease_timeout else self._stalled_at

    def heartbeat(self) -> None:
        """Never waits. It drops the links whose last ping is overdue, and pings again when that is due."""
        self._stalled_at, self._beat_at = self.stalled_at, time.monotonic()
        due = time.monotonic() >= self._pinged_at + self.cluster.policy.lease_timeout / PINGS_PER_LEASE
        if due:
            self._pinged_at = time.monotonic()
        for session in self.reachable():
            if session.ping and session.ping.done:
                # A refusal means that the lease is gone, which the node's next report shows too.
                with suppress(Refused, Unreachable):
                    session.ping.result()
                session.ping = None
            if due and session.link and not session.ping:
                renew = session.link in self.leased and self.is_making_progress()
                session.ping = session.link.submit(Agent.ping, renew=renew, reach=self.reach)


def _slurm_watch(slurm: Slurm | None, node: str) -> SlurmInterest:
    """What a node's agent watches in Slurm. Slurm's controller watches the queue, or else two pool nodes do."""
    if not slurm or (node not in slurm.nodes and node != slurm.controller):
        return {}
    queue_watchers = (slurm.controller,) if slurm.controller else slurm.pool[:2]
    interest: SlurmInterest = {"name": slurm.nodes.get(node), "managed": slurm.managed, "bin": slurm.bin}
    if node in slurm.lends_gpus:
        interest["gpus"] = True
    if node in queue_watchers:
        interest["pool"] = {slurm.nodes[name]: slurm.pool_gpus.get(name) for name in slurm.pool}
    return interest


def connection_settings(node: Node) -> object:
    """Key files are left out: those in the repo have a new path at every commit."""
    ssh = replace(node.ssh, timeout=0, identity_file=None, known_hosts=None, config_file=None)
    return node.host, node.local, node.workdir, node.python, node.weights.path, ssh


def answers(calls: Iterable[tuple[NodeSession, Call[R]]]) -> Iterator[tuple[NodeSession, R | Refused]]:
    for session, call in calls:
        try:
            yield session, call.result()
        except Refused as refusal:
            yield session, refusal
        except Unreachable:
            continue
