"""Moving a node between llmgw and Slurm. Every function here is called under the node's lock, and asks Slurm anew."""

from __future__ import annotations

import time
from contextlib import suppress

from llmgw.agent import claims
from llmgw.agent.rules import Standing
from llmgw.agent.slurm.lookout import Lookout
from llmgw.agent.wire import MOVED, Refusal


def admit(lookout: Lookout) -> None:
    """Raises unless no Slurm job runs here, and none can start."""
    name = lookout.name
    if not name:
        return
    if not lookout.look().free:
        raise Refusal("Slurm has jobs on this node, or may start one", MOVED)
    if lookout.slurmd_is_away:
        with suppress(Refusal):  # it may come back
            if _asked(lookout, name).takes_jobs:
                _drain(lookout, name)


def _asked(lookout: Lookout, name: str) -> Standing:
    node = lookout.client.node(name)
    return Standing(node["state"], node["reason"], node["jobs"])


def _drain(lookout: Lookout, name: str) -> None:
    lookout.mark(drained=True)
    lookout.client.drain(name)


def offer(lookout: Lookout) -> None:
    lookout.mark(offered_at=time.time())


def reclaim(lookout: Lookout, withdraw: bool, now: float) -> None:
    name, standing = lookout.name, lookout.look()
    if name and standing.takes_jobs:
        _drain(lookout, name)
    if name:
        with suppress(Refusal):  # it keeps jobs off no more than the drain does, and the next plan tries again
            _reserve(lookout, name, None, now)
    if withdraw:
        lookout.mark(offered_at=None, reclaimed_at=time.time())


def lend(lookout: Lookout, reserve_from: float | None, now: float) -> None:
    name = lookout.name
    if claims.anything_runs():
        raise Refusal("a replica or a training job still runs on this machine")
    if not name:
        raise Refusal("this node is not in Slurm")
    standing = _asked(lookout, name)
    _reserve(lookout, name, reserve_from, now)
    if standing.ours or standing.absent:
        lookout.client.control("update", f"NodeName={name}", "State=RESUME")
    lookout.mark(drained=None, reclaimed_at=None, requeued_at=None)


def _reserve(lookout: Lookout, name: str, start: float | None, now: float) -> None:
    """The start is given as a distance, since the two clocks and their time zones may differ."""
    client, reservation = lookout.client, f"ReservationName=llmgw-{name}"
    if lookout.marks.get("reserved_from") is None and start is None:
        return
    if f"{reservation} " in client.ask("scontrol", "--oneliner", "show", "reservation"):
        client.control("delete", reservation)
    lookout.mark(reserved_from=start and 0.0)  # so that one is looked for, should this be cut short
    if start is not None:
        terms = [f"StartTime=now+{max(int(start - now), 1)}", "Duration=UNLIMITED", "Users=root", "Flags=IGNORE_JOBS"]
        client.control("create", "reservation", reservation, f"Nodes={name}", *terms)
        lookout.mark(reserved_from=start)


def requeue(lookout: Lookout) -> None:
    name = lookout.name
    if not name or _asked(lookout, name).takes_jobs:
        raise Refusal("the node is not drained", MOVED)
    lookout.mark(requeued_at=time.time())
    if jobs := lookout.client.jobs(name):
        try:
            lookout.client.control("requeue", ",".join(jobs))
        except Refusal as refusal:
            raise Refusal(f"{refusal}; a job that cannot be requeued is left to run") from None
