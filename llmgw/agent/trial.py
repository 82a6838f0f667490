"""The trial of an engine, for `llmgw doctor --engines`: it is installed, checked, started, asked and stopped.

A prefetch is a trial that ends once all is downloaded and installed.

A trial has records of its own beside the cluster's, so no plan sees it as a replica. It ends by itself.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import nullcontext

from llmgw.agent import claims, replicas
from llmgw.agent.folder import Folder
from llmgw.agent.home import TRIALS, Home
from llmgw.agent.supervisor.trial import lines_of_stage
from llmgw.protocol.agent import Secrets
from llmgw.protocol.doctor import StageFailed, TrialUpdate
from llmgw.protocol.errors import ErrorKind, Refusal
from llmgw.protocol.launch import TrialLaunch
from llmgw.protocol.report import ENDED

_KEPT_FOR = 24 * 3600


def follow(cluster: Home, node: str, launch: TrialLaunch, secrets: Secrets) -> Iterator[TrialUpdate]:
    """Starts the trial, or joins it if it runs. Yields what it is doing, and at last its `stages`."""
    home = Home.open(str(cluster.workdir), cluster.cluster + TRIALS)
    folder = Folder(home, launch["replica"]["id"])
    with claims.wait_for(home, folder.id) or nullcontext():
        with home.lock():
            _remove_old_prefetches(home)
            replicas.start(home, node, launch, secrets)
        yield from _until_ended(home, node, folder)
        if launch["trial"].get("prefetch") and folder.state() != "failed":
            with home.lock():
                folder.remove()


def _remove_old_prefetches(home: Home) -> None:
    """Each has an id of its own. One that has failed is kept for a while, for its log."""
    for folder in Folder.all(home):
        launch, status = folder.launch(), folder.status()
        is_old = status and status["state"] in ENDED and home.clock.now() > status["since"] + _KEPT_FOR
        if is_old and launch and "trial" in launch and launch["trial"].get("prefetch"):
            folder.remove()


def _until_ended(home: Home, node: str, folder: Folder) -> Iterator[TrialUpdate]:
    last = None
    while True:
        with home.lock():
            replicas.listing(home, node)  # it records the end of a supervisor that was killed
            status = folder.status()
        if not status:
            raise Refusal(f"the records of the trial in {folder.path} are damaged or deleted")
        if status["state"] in ENDED:
            break
        if status.get("message") and last != (status["message"], status.get("progress")):
            last = status["message"], status.get("progress")
            yield {"doing": last[0], "progress": last[1]}
        time.sleep(0.2)
    stages = dict(status.get("stages", {}))
    if status["state"] == "failed":
        failure: StageFailed = {
            "error": status["message"],
            "kind": status.get("kind", ErrorKind.NODE),
            "lines": lines_of_stage(folder),
        }
        stages[status.get("stage", "install")] = failure
    yield {"stages": stages, "log": str(folder.log)}
