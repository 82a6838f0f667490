"""Lending some of a node's GPUs, while placeholder jobs hold the others. It all runs under the node's lock.

Slurm chooses a job's GPU itself. To get certain GPUs, `acquire` therefore asks for all that are free, and `settle` then
gives back those that are not wanted.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from llmgw.agent.slurm import lending
from llmgw.agent.slurm.placeholders import Placeholder
from llmgw.agent.slurm.watcher import SlurmWatcher
from llmgw.protocol.errors import ErrorKind, Refusal
from llmgw.protocol.slurm import GpusView, HoldRequest


def acquire(watcher: SlurmWatcher, request: HoldRequest, now: float) -> None:
    """With no GPU to hold, it ends the placeholder jobs of a node that llmgw has back."""
    node_state, wanted = watcher.refresh(), set(request["gpus"])
    if not wanted:
        if not node_state.free:
            raise Refusal("Slurm has jobs on this node, or may start one", ErrorKind.MOVED)
        watcher.mark(sharing=True, acquiring_at=None)
        watcher.cancel_placeholders()
        return
    gpus, in_use = _seen(watcher)
    if not node_state.known or node_state.theirs or gpus["refusal"] or in_use - wanted - set(gpus["held"]):
        raise Refusal("the node has changed since the plan was made", ErrorKind.MOVED)
    missing, free = wanted - set(gpus["held"]), set(gpus["known"]).difference(gpus["held"], gpus["taken"])
    needed = len(missing | free if missing & free else missing)
    ids = [each.id for each in watcher.placeholders if each.state == "PENDING"]
    running = [each.id for each in watcher.placeholders if each.gpus]
    watcher.mark(sharing=True, acquiring_at=watcher.now(), preempted=None, hold_failed=None, placeholders=running + ids)
    try:
        watcher.holder.cancel([each.id for each in watcher.placeholders if each.state == "SUSPENDED"])
        while len(ids) < needed:
            ids.append(watcher.holder.submit(request["args"]))
            watcher.mark(placeholders=running + ids)
        watcher.guard()
        watcher.holder.begin(ids)
        lending.open_to_jobs(watcher, request["reserve_from"], now)
    except Refusal as refusal:
        raise _give_up(watcher, request, ids, str(refusal)) from None


def settle(watcher: SlurmWatcher, request: HoldRequest) -> None:
    node_state, wanted = watcher.refresh(), set(request["gpus"])
    if not wanted:
        # A placeholder job that is still ending would look like anybody's job.
        if node_state.free and not any(each.is_live for each in watcher.placeholders):
            watcher.stop_sharing()
        return
    if watcher.marks.get("acquiring_at") is None:
        return  # a later step has lent the node, or taken it back
    gpus, in_use = _seen(watcher)
    running = [each for each in watcher.placeholders if each.gpus]
    pending = [each.id for each in watcher.placeholders if each.state == "PENDING"]
    spare = [each for each in running if not (wanted | in_use).intersection(_uuids(each, gpus))]
    missing = len(wanted - set(gpus["held"]))
    short = max(missing - len(spare), 0)  # a spare one stands in for a GPU that was wanted and is not to be had
    watcher.holder.lift_limits([each.id for each in running if each.limited and each not in spare[missing:]])
    watcher.holder.cancel([*pending[short:], *(each.id for each in spare[missing:])])
    if any(len(each.gpus) > 1 for each in running):
        raise _give_up(watcher, request, pending, "Slurm gives a placeholder job the whole node")
    if in_use - set(gpus["held"]) or (short and not node_state.busy):
        raise _give_up(watcher, request, pending, f"Slurm did not start a placeholder job ({gpus['why_pending']})")
    watcher.mark(acquiring_at=None, short_since=(watcher.marks.get("short_since") or watcher.now()) if short else None)


def _seen(watcher: SlurmWatcher) -> tuple[GpusView, set[str]]:
    gpus, in_use = watcher.gpus, watcher.gpus_in_use()
    if not gpus:
        raise Refusal("Slurm has not said who has the node's GPUs", ErrorKind.MOVED)
    if in_use is None:
        raise Refusal("something of llmgw's runs here whose GPUs are unknown, such as another cluster's replica")
    return gpus, in_use.intersection(gpus["known"])


def _uuids(placeholder: Placeholder, gpus: GpusView) -> list[str]:
    return [uuid for index, uuid in enumerate(gpus["known"]) if index in placeholder.gpus]


def _give_up(watcher: SlurmWatcher, request: HoldRequest, pending: Collection[str], why: str) -> Refusal:
    """The drain keeps jobs off the GPUs that no placeholder job holds."""
    watcher.mark(acquiring_at=None, hold_failed={"digest": request["digest"], "at": watcher.now(), "message": why})
    lending.drain_if_open(watcher)
    watcher.holder.cancel(pending)
    return Refusal(why)


def _require_held(watcher: SlurmWatcher, uuids: Sequence[str]) -> None:
    """Raises unless no Slurm job has these GPUs, or can get them.

    It asks again once the Prolog refuses them, since a placeholder job may end at any moment.
    """
    _check(watcher, uuids)
    watcher.guard(also=uuids)
    watcher.refresh()
    _check(watcher, uuids)


def _check(watcher: SlurmWatcher, uuids: Sequence[str]) -> None:
    held = watcher.gpus["held"] if watcher.gpus else ()
    if not (watcher.node_state.usable or (held and set(uuids) <= set(held))):
        raise Refusal("llmgw does not hold these GPUs in Slurm", ErrorKind.MOVED)


def require_free(watcher: SlurmWatcher, uuids: Sequence[str]) -> None:
    """Raises unless something of llmgw's may start on these GPUs."""
    if not watcher.name:
        return
    node_state = watcher.refresh()
    if node_state.sharing:
        _require_held(watcher, uuids)
    elif not node_state.usable:
        raise Refusal("Slurm has jobs on this node, or may start one", ErrorKind.MOVED)
    if watcher.slurmd_is_absent:
        lending.drain_for_slurmds_return(watcher)
