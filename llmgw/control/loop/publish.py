"""Publishes the controller's snapshot, for dry runs that have no way to the nodes."""

import json
import logging
import time
from dataclasses import replace
from pathlib import Path

from llmgw.control.loop.monitor import Monitor
from llmgw.model.codec import encode
from llmgw.model.errors import LlmgwError
from llmgw.source.mirror import Mirror

BRANCH = "llmgw-snapshot"
AT_LEAST_EVERY = 600.0

log = logging.getLogger("llmgw")


class Publisher:
    """It publishes when the replicas or the nodes have changed, and now and then to show that it is current."""

    def __init__(self, monitor: Monitor, file: Path | None, mirror: Mirror | None) -> None:
        self._monitor, self._file, self._mirror = monitor, file, mirror
        self._published: tuple[float, object] = (0, None)

    def publish(self) -> None:
        snapshot = self._monitor.snapshot
        if not snapshot:
            return
        summary = (
            replace(snapshot.cluster_state, demand={}),
            [(n.name, n.reachable, [(r.id, r.state) for r in n.replicas]) for n in snapshot.nodes],
        )
        if summary == self._published[1] and time.monotonic() < self._published[0] + AT_LEAST_EVERY:
            return
        text = json.dumps(encode(snapshot)) + "\n"
        try:
            if self._file:
                staging = self._file.with_name(f".{self._file.name}.new")
                staging.write_text(text)
                staging.replace(self._file)
            if self._mirror:
                self._mirror.push_file(BRANCH, "snapshot.json", text)
            self._published = time.monotonic(), summary
        except (OSError, LlmgwError) as error:
            log.warning("the snapshot was not published: %s", error)
