"""One node as the controller knows it: its link, and the latest that its agent said."""

import threading
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any

from llmgw.agent.wire import Json
from llmgw.model.desired import Node
from llmgw.protocol.errors import KindedError
from llmgw.transport.link import Call, Link
from llmgw.transport.pipe import Unreachable

SKEW_TOLERATED = 2.0


class NodeSession:
    def __init__(self, node: Node, on_change: Callable[[], None]) -> None:
        self.node = node
        self.slurm: Json = {}  # what its agent is to look at in Slurm
        self.link: Link | None = None
        self.report: Json = {}
        self.changes = 0  # rises with every change that could alter a plan
        self.error: KindedError = Unreachable("it has not been tried yet")  # why it has no link, while it has none
        self.skew = 0.0  # to add to its times
        self.tried = self.dialling = False
        self.misses = 0  # tries in a row that brought no lasting link
        self.dialled_at = 0.0
        self.ping: Call | None = None
        self._order: Call | None = None
        self._on_change = on_change
        self._report_lock = threading.Lock()

    @property
    def name(self) -> str:
        return self.node.name

    @property
    def reachable(self) -> bool:
        return self.link is not None and not self.link.closed

    @property
    def weights(self) -> Json:
        """A site that has moved HF_HOME to a large disk means that disk for weights."""
        settings, home = self.node.weights, self.node.env.get("HF_HOME")
        path = settings.path or (f"{home}/llmgw" if isinstance(home, str) and home.startswith(("/", "~/")) else None)
        return {"path": path, "budget_bytes": int(settings.budget_gb * 1e9), "shared": settings.shared}

    @property
    def report_request(self) -> Json:
        return {"weights": self.weights, "slurm": self.slurm, "patience": self.node.ssh.timeout}

    def ask_for_report(self, link: Link) -> Call:
        return link.submit("report", **self.report_request)

    def attach(self, link: Link, report: Json) -> None:
        skew = time.time() - report["now"]
        with self._report_lock:
            self.skew = skew if abs(skew) > SKEW_TOLERATED else 0.0
            self.report, self.link, self.error = report, link, Unreachable("the connection was lost")
        link.on_report = lambda later: self.receive(later) if link is self.link else None
        link.on_close = lambda: self._lost(link)
        self._lost(link)

    def _lost(self, link: Link) -> None:
        if link.closed and link is self.link:
            self.error = Unreachable(link.closed)
            self.note_change()

    def note_change(self) -> None:
        self.changes += 1
        self._on_change()

    def receive(self, report: Json) -> None:
        with self._report_lock:
            if report["sequence"] > self.report["sequence"]:
                changed = _planning_inputs(report) != _planning_inputs(self.report)
                self.report = report
                self.changes += changed
        self._on_change()

    def wrote_record(self, stamp: str | None) -> None:
        """This controller's own write is no news to it."""
        with self._report_lock:
            self.report = {**self.report, "record": stamp}

    def require_link(self) -> Link:
        if not self.link or self.link.closed:
            raise Unreachable(f"{self.name} is unreachable: {self.error}")
        return self.link

    def change(self, op: str, **args: Any) -> Iterator[None]:
        """Yields until the agent has answered. Orders go one at a time, so that each has its own time-out."""
        while self._order and not self._order.done:
            yield
        link = self.require_link()
        call = self._order = link.submit(op, **args)
        call.on_reply = self._on_change
        while not call.done:
            yield
        report = call.result()
        if link is self.link:
            self.receive(report)

    def ask(self, op: str, **args: Any) -> Generator[None, None, Any]:
        """Yields until the agent has answered something that is no order."""
        call = self.require_link().submit(op, **args)
        call.on_reply = self._on_change
        while not call.done:
            yield
        return call.result()

    def serving(self) -> list[Json]:
        """Its replicas that take requests. Of one that spans nodes, only the first part does."""
        return [view for view in self.report["replicas"] if view["state"] == "ready" and not view["rank"]]

    def trainer(self, id: str) -> Json | None:
        return next((view for view in self.report.get("trainers", ()) if view["id"] == id), None)

    def replica(self, id: str) -> Json | None:
        return next((view for view in self.report.get("replicas", ()) if view["id"] == id), None)


def _planning_inputs(report: Json) -> object:
    """All but a download's progress and the like."""
    views = (*report["replicas"], *report["trainers"])
    states = [(view["id"], view["state"], *map(view.get, ("adapters", "loading", "gated"))) for view in views]
    return {**report, "replicas": states, "trainers": None, "sequence": None, "now": None}
