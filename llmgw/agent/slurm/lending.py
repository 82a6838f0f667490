"""Moving a node between llmgw and Slurm. Every function here is called under the node's lock, and asks Slurm anew."""

from __future__ import annotations

from contextlib import suppress

from llmgw.agent import claims
from llmgw.agent.slurm.watcher import SlurmWatcher
from llmgw.protocol.errors import ErrorKind, Refusal
from llmgw.protocol.slurm import SlurmNodeState


def require_free(watcher: SlurmWatcher) -> None:
    """Raises unless no Slurm job runs here, and none can start."""
    name = watcher.name
    if not name:
        return
    if not watcher.refresh().free:
        raise Refusal("Slurm has jobs on this node, or may start one", ErrorKind.MOVED)
    if watcher.slurmd_is_absent:
        with suppress(Refusal):  # slurmd may come back
            if _query_state(watcher, name).takes_jobs:
                _drain(watcher, name)


def _query_state(watcher: SlurmWatcher, name: str) -> SlurmNodeState:
    node = watcher.client.node(name)
    return SlurmNodeState(node["state"], node["reason"], node["jobs"])


def _drain(watcher: SlurmWatcher, name: str) -> None:
    watcher.mark(drained=True)
    watcher.client.drain(name)


def offer(watcher: SlurmWatcher) -> None:
    watcher.mark(offered_at=watcher.now())


def reclaim(watcher: SlurmWatcher, withdraw: bool, now: float) -> None:
    name, node_state = watcher.name, watcher.refresh()
    if name and node_state.takes_jobs:
        _drain(watcher, name)
    if name:
        with suppress(Refusal):  # the drain keeps jobs off anyway, and the next plan tries again
            _reserve(watcher, name, None, now)
    if withdraw:
        watcher.mark(offered_at=None, reclaimed_at=watcher.now())


def lend(watcher: SlurmWatcher, reserve_from: float | None, forget: bool, now: float) -> None:
    name = watcher.name
    if claims.anything_runs():
        raise Refusal("a replica or a training job still runs on this machine")
    if not name:
        raise Refusal("this node is not in Slurm")
    node_state = _query_state(watcher, name)
    _reserve(watcher, name, reserve_from, now)
    if node_state.ours or node_state.absent:
        watcher.client.control("update", f"NodeName={name}", "State=RESUME")
    watcher.mark(drained=None, reclaimed_at=None, requeued_at=None)
    if forget:
        watcher.forget()


def _reserve(watcher: SlurmWatcher, name: str, start: float | None, now: float) -> None:
    """Replaces llmgw's reservation. Its start is relative to now, since clocks and time zones may differ."""
    client, reservation = watcher.client, f"ReservationName=llmgw-{name}"
    if watcher.marks.get("reserved_from") is None and start is None:
        return
    if f"{reservation} " in client.ask("scontrol", "--oneliner", "show", "reservation"):
        client.control("delete", reservation)
    watcher.mark(reserved_from=start and 0.0)  # if this is interrupted, the next call looks for a reservation
    if start is not None:
        terms = [f"StartTime=now+{max(int(start - now), 1)}", "Duration=UNLIMITED", "Users=root", "Flags=IGNORE_JOBS"]
        client.control("create", "reservation", reservation, f"Nodes={name}", *terms)
        watcher.mark(reserved_from=start)


def requeue(watcher: SlurmWatcher) -> None:
    name = watcher.name
    if not name or _query_state(watcher, name).takes_jobs:
        raise Refusal("the node is not drained", ErrorKind.MOVED)
    watcher.mark(requeued_at=watcher.now())
    if jobs := watcher.client.jobs(name):
        try:
            watcher.client.control("requeue", ",".join(jobs))
        except Refusal as refusal:
            raise Refusal(f"{refusal}; a job that cannot be requeued is left to run") from None
