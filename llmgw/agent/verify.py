"""Tries a replica that a gateway suspects with a small request of llmgw's own, and ends its engine if that fails.

No client's request must be able to restart a model. So the time that the small request spends behind clients' requests
does not count, however long they take.
"""

from __future__ import annotations

import select
import signal
import time
from collections.abc import Mapping
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from typing import Any

from llmgw.agent import probe, procs
from llmgw.agent.folder import Folder
from llmgw.agent.formats import Fault
from llmgw.protocol.check_body import encoded
from llmgw.protocol.errors import Refusal
from llmgw.protocol.readiness import EngineCheck

TRIES, TRY_EVERY = 3, 1.0
_POLL_EVERY = 0.25


class _Hung(Exception):
    pass


def verify(folder: Folder, request: EngineCheck, addressing: Mapping[str, Any], peer_passed: bool) -> bool:
    engine, path = procs.recorded(folder.status(), "engine"), request["path"]
    try:
        for _ in range(TRIES):
            error = _error_of(folder, engine, path, *encoded(request, addressing))
            if not error or not peer_passed:
                return True
            time.sleep(TRY_EVERY)
        fault = f"the engine failed requests that another replica served, and then llmgw's own: {path} {error}"
    except _Hung as hung:
        fault = str(hung)
    _require_ready(folder, engine)
    assert engine
    folder.write("fault", Fault(message=fault))
    engine.signal(signal.SIGKILL)  # its supervisor ends the rest, and records the failure
    return False


def _require_ready(folder: Folder, engine: procs.Process | None) -> None:
    if not (engine and engine.alive()) or folder.state() != "ready" or folder.stop_request():
        raise Refusal(f"{folder.id} is not ready")


def _error_of(folder: Folder, engine: procs.Process | None, path: str, body: bytes, content_type: str) -> str | None:
    """None if the engine served the request, or refused it in good order."""
    _require_ready(folder, engine)
    launch = folder.require_replica()
    port, limit = launch["ports"]["http"], launch["hung_after"]
    ahead, waiting_since = probe.connections(port), time.monotonic()
    try:
        with closing(HTTPConnection("127.0.0.1", port, timeout=limit)) as connection:
            headers = {"Content-Type": content_type, **probe.auth_header(launch)}
            connection.request("POST", path, body, headers)
            while not select.select([connection.sock], [], [], _POLL_EVERY)[0]:
                _require_ready(folder, engine)
                if ahead := ahead & probe.connections(port):
                    waiting_since = time.monotonic()
                elif time.monotonic() > waiting_since + limit:
                    raise _Hung(f"the engine hung: for {limit:.0f}s (policy.hung_after) {path} does not answer")
            status = connection.getresponse().status
            return f"answers {status}" if status >= 500 and status != 501 else None
    except (OSError, HTTPException) as error:
        return f"does not answer ({error})"
