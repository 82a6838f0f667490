"""One node as the controller knows it: its link, and its agent's latest report."""

import hashlib
import threading
import time
from collections.abc import Callable, Generator, Iterator

from llmgw.control.fleet.clocks import NodeClock
from llmgw.control.launch import weights_settings
from llmgw.model.desired import Node
from llmgw.protocol.agent import Agent
from llmgw.protocol.cluster_state import Stamps
from llmgw.protocol.containers import LOCATING_VARIABLES
from llmgw.protocol.errors import KindedError
from llmgw.protocol.report import NO_REPORT, ProcessState, ReplicaView, Report, TrainerView
from llmgw.protocol.slurm import SlurmInterest
from llmgw.transport.link import Call, Link, Operation, P, R
from llmgw.transport.pipe import Unreachable


def locating_env(node: Node) -> dict[str, str]:
    return {name: value for name in LOCATING_VARIABLES if isinstance(value := node.env.get(name), str)}


class NodeSession:
    def __init__(self, node: Node, on_change: Callable[[], None]) -> None:
        self.node, self.name = node, node.name
        self.name_hash = hashlib.sha256(node.name.encode()).digest()
        self.slurm: SlurmInterest = {}
        self.link: Link | None = None
        self.report = NO_REPORT
        self.changes = 0  # rises with every change that could alter a plan
        self.error: KindedError = Unreachable("it has not been tried yet")  # why it has no link, while it has none
        self.clock = NodeClock(time.time())
        self.twin: NodeSession | None = None  # it has no link because this other session leads to the same records
        self.in_doubt = True  # while it has no link: no attempt to connect has failed since it last had one
        self.tried = self.dialling = False
        self.failed_dials = 0  # consecutive dials that gave no lasting link
        self.dialled_at = 0.0
        self.ping: Call[None] | None = None
        self._change: Call[Report] | None = None
        self._on_change = on_change
        self._report_lock = threading.Lock()

    @property
    def reachable(self) -> bool:
        return self.link is not None and not self.link.closed

    @property
    def down(self) -> bool:
        """It has no link, and an attempt to connect has failed since it last had one."""
        return not self.reachable and not self.in_doubt

    def ask_for_report(self, link: Link) -> Call[Report]:
        node, env = self.node, locating_env(self.node)
        return link.submit(
            Agent.report, weights=weights_settings(node), slurm=self.slurm, env=env, timeout=node.ssh.timeout
        )

    def attach(self, link: Link, report: Report) -> None:
        with self._report_lock:
            self.clock, self.twin, self.in_doubt = NodeClock(report["now"]), None, False
            self.report, self.link, self.error = report, link, Unreachable("the connection was lost")
        link.on_report = lambda later: self.receive(later) if link is self.link else None
        link.on_close = lambda: self._lost(link)
        self._lost(link)

    def _lost(self, link: Link) -> None:
        if link.closed and link is self.link:
            self.error, self.in_doubt = Unreachable(link.closed), True
            self.note_change()

    def note_change(self) -> None:
        self.changes += 1
        self._on_change()

    def receive(self, report: Report) -> None:
        with self._report_lock:
            if report["sequence"] > self.report["sequence"]:
                changed = _planning_inputs(report) != _planning_inputs(self.report)
                self.report = report
                self.clock.heard(report["now"])
                self.changes += changed
        self._on_change()

    def wrote_state(self, stamps: Stamps, *, in_step: bool) -> None:
        """One's own write does not count as a change, unless it shows that somebody else has written since the read."""
        with self._report_lock:
            if not in_step or self.report["state_stamp"] == stamps["before"]:  # else a later report may have come first
                self.report = {**self.report, "state_stamp": stamps["after"]}
        if not in_step:
            self.note_change()

    def require_link(self) -> Link:
        if not self.link or self.link.closed:
            raise Unreachable(f"{self.name} is unreachable: {self.error}")
        return self.link

    def until_free(self) -> Iterator[None]:
        """Yields until a change would be sent at once."""
        while self._change and not self._change.done:
            yield

    def change(self, op: Operation[P, Report], /, *_: P.args, **args: P.kwargs) -> Iterator[None]:
        """Yields until the agent has made a change. Changes go one at a time, so that each has its own time-out."""
        yield from self.until_free()
        link = self.require_link()
        self._change = link.submit(op, *_, **args)
        report = yield from self.wait_for(self._change)
        if link is self.link:
            self.receive(report)

    def disown_change(self) -> None:
        """Closes the link if a change is unanswered. A lease is one agent's, so the change can then no longer pass."""
        if self.link and self._change and not self._change.answered:
            self.link.close("it has not answered a request that was made under an earlier lease")

    def ask(self, op: Operation[P, R], /, *_: P.args, **args: P.kwargs) -> Generator[None, None, R]:
        """Yields until the agent has answered a request that needs no lease."""
        return self.wait_for(self.require_link().submit(op, *_, **args))

    def wait_for(self, call: Call[R]) -> Generator[None, None, R]:
        call.on_reply = self._on_change
        while not call.done:
            yield
        return call.result()

    def serving(self) -> list[ReplicaView]:
        """The node's replicas that take requests. Of a replica that spans nodes, only the first part does."""
        return [view for view in self.report["replicas"] if view["state"] == "ready" and not view["rank"]]

    def trainer(self, id: str) -> TrainerView | None:
        return next((view for view in self.report["trainers"] if view["id"] == id), None)

    def replica(self, id: str) -> ReplicaView | None:
        return next((view for view in self.report["replicas"] if view["id"] == id), None)

    def replica_state(self, id: str) -> ProcessState | None:
        view = self.replica(id)
        return view["state"] if view else None


def _planning_inputs(report: Report) -> object:
    """The parts of a report that can alter a plan. A download's progress, for example, cannot."""
    replicas = [(v["id"], v["state"], v["adapters"], v["loading"], v["gated"]) for v in report["replicas"]]
    trainers = [(view["id"], view["state"]) for view in report["trainers"]]
    return {**report, "replicas": replicas, "trainers": trainers, "sequence": None, "now": None, "relays_wanted": None}
