"""One node as the controller knows it: its link, and the latest that its agent said."""

import threading
import time
from collections.abc import Callable
from typing import Any

from llmgw.agent.wire import Json
from llmgw.model.desired import Node
from llmgw.transport.link import Link
from llmgw.transport.pipe import Unreachable

SKEW_TOLERATED = 2.0


class Member:
    def __init__(self, node: Node, on_change: Callable[[], None]) -> None:
        self.node = node
        self.link: Link | None = None
        self.report: Json = {}
        self.error = "it has not been tried yet"  # why it has no link
        self.rival = False  # the error is that the cluster runs there under another user or workdir
        self.skew = 0.0  # to add to its times
        self._on_change = on_change
        self._changed = threading.Condition()
        self._changing = threading.Lock()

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

    def attach(self, link: Link, report: Json) -> None:
        skew = time.time() - report["now"]
        with self._changed:
            self.skew = skew if abs(skew) > SKEW_TOLERATED else 0.0
            self.report, self.link, self.error, self.rival = report, link, "", False
        link.on_report = self.hear
        link.on_close = lambda: self._lost(link)
        self._lost(link)
        self._on_change()

    def _lost(self, link: Link) -> None:
        if link.closed and link is self.link:
            with self._changed:
                self.error = link.closed
                self._changed.notify_all()
            self._on_change()

    def hear(self, report: Json) -> None:
        with self._changed:
            if report["sequence"] > self.report["sequence"]:
                self.report = report
                self._changed.notify_all()
        self._on_change()

    def require_link(self) -> Link:
        if not self.link or self.link.closed:
            raise Unreachable(f"{self.name} is unreachable: {self.error}")
        return self.link

    def change(self, op: str, **args: Any) -> None:
        """One at a time, since the agent takes them so and each has its own time-out."""
        with self._changing:
            self.hear(self.require_link().call(op, **args))

    def replica(self, id: str) -> Json | None:
        return next((view for view in self.report.get("replicas", ()) if view["id"] == id), None)

    def await_news(self, seen: Json, timeout: float) -> None:
        """Returns when there is a later report than `seen`, or after the time-out."""
        with self._changed:
            self._changed.wait_for(lambda: self.report is not seen or not self.reachable, timeout)
        self.require_link()
