"""Moving a node between llmgw and Slurm. Every function here is called under the node's lock, and asks Slurm anew."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress

from llmgw.agent import claims
from llmgw.agent.slurm import jobs
from llmgw.agent.slurm.watcher import SlurmWatcher
from llmgw.protocol.errors import ErrorKind, Refusal
from llmgw.protocol.slurm import NOT_RESPONDING, SlurmNodeState


def _query(watcher: SlurmWatcher) -> tuple[str, SlurmNodeState]:
    if not (name := watcher.name):
        raise Refusal("this node is not in Slurm")
    node = watcher.client.node(name)
    return name, SlurmNodeState(node["State"], node["Reason"], 0)


def drain_if_open(watcher: SlurmWatcher) -> None:
    name, node_state = _query(watcher)
    if node_state.powering_up:
        raise Refusal("Slurm is powering the node up for a job, which a drain would kill", ErrorKind.MOVED)
    if node_state.takes_jobs:
        watcher.mark(drained=True)
        watcher.client.drain(name)


def drain_for_slurmds_return(watcher: SlurmWatcher) -> None:
    """A node whose slurmd is down can serve, even while Slurm's controller is down too."""
    try:
        drain_if_open(watcher)
    except Refusal as refusal:
        if refusal.kind is ErrorKind.MOVED:
            raise


def offer(watcher: SlurmWatcher) -> None:
    watcher.mark(offered_at=watcher.now())


def reclaim(watcher: SlurmWatcher, withdraw: bool, fence: bool, now: float) -> None:
    if watcher.name and watcher.refresh().takes_jobs:
        drain_if_open(watcher)
    if fence:
        _reserve(watcher, now, now)
        watcher.mark(fenced=True)
    else:
        with suppress(Refusal):  # the drain keeps jobs off anyway, and the next plan tries again
            _reserve(watcher, None, now)
    watcher.mark(acquiring_at=None)
    if withdraw:
        watcher.mark(offered_at=None, reclaimed_at=watcher.now())


def lend(watcher: SlurmWatcher, reserve_from: float | None, forget: bool, now: float) -> None:
    if claims.anything_runs():
        raise Refusal("a replica or a training job still runs on this machine")
    if watcher.refresh().sharing:
        watcher.cancel_placeholders()
        watcher.stop_sharing()
    open_to_jobs(watcher, reserve_from, now)
    watcher.mark(reclaimed_at=None, requeued_at=None)
    if forget:
        watcher.forget()


def open_to_jobs(watcher: SlurmWatcher, reserve_from: float | None, now: float) -> None:
    """RESUME would also cancel a reboot that an administrator has asked for, so it is only for a node that is down."""
    name, node_state = _query(watcher)
    _reserve(watcher, reserve_from, now)
    if node_state.ours or node_state.absent:
        # From 23.11 on, a Slurm without accounting keeps a node's reason when it is resumed, and even when Slurm then
        # drains it for a fault. That drain would look like llmgw's. This is the one reason that Slurm replaces.
        state = f"State={'RESUME' if node_state.down else 'UNDRAIN'}"
        watcher.client.control("update", f"NodeName={name}", state, f"Reason={NOT_RESPONDING}")
    watcher.mark(drained=None)


def _reserve(watcher: SlurmWatcher, start: float | None, now: float) -> None:
    """Replaces llmgw's reservation. Its start is relative to now, since clocks and time zones may differ.

    With OVERLAP, it stands in the way of none of the site's own reservations, and none of those in its way.
    """
    client, reservation = watcher.client, f"ReservationName=llmgw-{watcher.name}"
    if watcher.marks.get("reserved_from") is None and start is None:
        return
    if f"{reservation} " in client.show("reservation"):
        client.control("delete", reservation)
    watcher.mark(reserved_from=start and 0.0, fenced=None)  # if this is interrupted, the next call looks for one
    if start is not None:
        terms = [f"StartTime=now+{max(int(start - now), 1)}", "Duration=UNLIMITED", "Users=root"]
        client.control(
            "create", "reservation", reservation, f"Nodes={watcher.name}", *terms, "Flags=IGNORE_JOBS,OVERLAP"
        )
        watcher.mark(reserved_from=start)


def requeue(watcher: SlurmWatcher, uuids: Collection[str]) -> None:
    """With `uuids`, only the jobs on those GPUs, which placeholder jobs are waiting for."""
    name, node_state, gpus = watcher.name, watcher.refresh(), watcher.gpus
    if not name or not (gpus and gpus["pending"] if uuids else node_state.known and not node_state.takes_jobs):
        raise Refusal("other jobs could take the place of those that are requeued", ErrorKind.MOVED)
    watcher.mark(requeued_at=watcher.now())
    indexes = {index for index, uuid in enumerate(gpus["known"] if gpus else ()) if uuid in uuids}
    ids = jobs.on_nodes(watcher.client, [name]).keys() - {each.id for each in watcher.placeholders}
    found = filter(None, (jobs.allocation(watcher.client, id, name) for id in ids))
    try:
        jobs.requeue(watcher.client, [each for each in found if not uuids or indexes.intersection(each.gpus)])
    except Refusal as refusal:
        raise Refusal(f"{refusal}; a job that cannot be requeued is left to run") from None
