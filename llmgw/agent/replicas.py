"""Starting, stopping and listing a node's replicas. Every function here is called under the node's lock."""

from __future__ import annotations

import os
import signal
import socket
import threading
import time
from collections.abc import Iterable
from contextlib import suppress

from llmgw.agent import claims, hardware, nvml, procs
from llmgw.agent.home import Home
from llmgw.agent.replica import ENDED, Folder, ended
from llmgw.agent.wire import Json, frame
from llmgw.protocol.admission import IDLE_GPU_MIB
from llmgw.protocol.errors import ErrorKind, Refusal

WAKE = signal.SIGURG  # ignored by default, so it cannot kill a supervisor that has not set its handler yet
_SHOWN = ("state", "since", "message", "ready_at", "cause", "progress", "tail")
_IF_KNOWN = ("training", "adapters", "lora_rank", "ranks", "refused")


def listing(home: Home, node: str) -> list[Json]:
    """Every replica as it truly is, after fixing what a crash left half done. No serving engine is touched."""
    views = (_view(folder, node) for folder in Folder.all(home))
    return [view for view in views if view]


def _view(folder: Folder, node: str) -> Json | None:
    launch, stop = folder.read("launch"), folder.read("stop")
    status = _settled(folder, launch, stop, node) if launch else {}
    if not launch or (status["state"] in ENDED and stop and not stop["standby"]):
        folder.remove()
        return None
    if launch.get("prepare_only") and status["state"] == "stopped":
        folder.remove()
        return None
    view = {**launch["replica"], **{key: status.get(key) for key in _SHOWN}}
    view.update({key: status[key] for key in _IF_KNOWN if key in status})
    if status["state"] == "starting" and status.get("gated") and not folder.read("go"):
        view["gated"] = True
    if status["state"] == "ready" and "followed" in status and status["followed"] != folder.read("load").get("number"):
        view["loading"] = True
    view.update(engine=launch.get("engine"), key=launch.get("key"))
    view.update(started_at=launch["started_at"], ports=launch["ports"], prepare_only=launch.get("prepare_only"))
    if status["state"] not in ENDED:
        view.update(pid=status.get("engine", [None])[0], port=launch["ports"].get("http"))
    if stop:
        view.update(state="stopped" if status["state"] in ENDED else "draining", since=stop["at"])
    return view


def _settled(folder: Folder, launch: Json, stop: Json, node: str) -> Json:
    status = folder.read("status")
    if status.get("state") in ENDED or procs.recorded(status, "supervisor"):
        return status
    status = folder.read("status")  # its last words may have come between the two looks
    if status.get("state") in ENDED:
        return status
    if procs.recorded(status, "engine"):
        return _supervise(folder, node, status, {"adopt": True}, [])
    procs.kill_all(folder.processes, patience=1)
    rebooted = status.get("supervisor") and status["supervisor"][2] != procs.boot_id()
    message = "the node restarted" if rebooted else "its processes are gone, its supervisor too"
    status = ended(
        status, "stopped" if stop else "failed", message if status else "its start was cut off", cause="node"
    )
    with suppress(OSError):
        folder.write("status", status)
    return status


def _supervise(folder: Folder, node: str, status: Json, handover: Json, held: list[socket.socket]) -> Json:
    """Starts a supervisor, which does nothing until it is on record and has read its handover."""
    import subprocess

    launch = folder.require()
    beside_slurm = "trial" in launch and not launch["cards"]  # it may run on a lent node
    held = [*held, *filter(None, (claims.presence(folder.home, node), None if beside_slurm else claims.busy()))]
    descriptors = [claim.fileno() for claim in held]
    with (folder.path / "supervisor.err").open("ab") as errors:
        child = subprocess.Popen(
            procs.own_program("supervise", str(folder.home.folder), folder.id),
            stdin=subprocess.PIPE,
            stdout=errors,
            stderr=errors,
            cwd="/",
            start_new_session=True,
            pass_fds=descriptors,
        )
    assert child.stdin
    try:
        with child.stdin:
            status = {**status, "supervisor": procs.find(child.pid)}
            folder.write("status", status)
            child.stdin.write(frame({**handover, "claims": descriptors}))
    finally:
        threading.Thread(target=child.wait, daemon=True).start()
        for claim in held:
            claim.close()
    return status


def gpu_report(home: Home) -> Json:
    """The GPUs, with what this cluster's engines hold left out of `foreign_mib`."""
    live = list(_live(home)) if nvml.is_installed() else []
    roots = [procs.recorded(status, role) for _, status in live for role in ("supervisor", "engine")]
    own = {process.pid for process in procs.family(roots, [launch["mark"] for launch, _ in live])} if live else set()
    found = hardware.read_gpus(own, _booked(launch for launch, status in live if status.get("engine")))
    return {**found, "gpus": [{**gpu, "own_mib": None} for gpu in found["gpus"]]}  # it would be news at every look


def _live(home: Home) -> Iterable[tuple[Json, Json]]:
    for folder in Folder.all(home):
        launch, status = folder.read("launch"), folder.read("status")
        if launch and status and status["state"] not in ENDED and not launch.get("prepare_only"):
            yield launch, status


def _booked(launches: Iterable[Json]) -> dict[str, int | None]:
    booked: dict[str, int | None] = {}
    for launch in launches:
        share = launch["replica"].get("share_mib")
        for uuid in launch["cards"]:
            booked[uuid] = share and share + (booked.get(uuid) or 0)
    return booked


def _check_room(home: Home, launch: Json) -> None:
    report = gpu_report(home)
    present = {gpu.get("uuid"): gpu for gpu in report["gpus"]}
    booked = _booked(other for other, _ in _live(home))
    share = launch["replica"].get("share_mib")
    for uuid in launch["cards"]:
        gpu = present.get(uuid)
        if not gpu or gpu.get("error"):
            raise Refusal(
                f"GPU {uuid} cannot be used: {(gpu or {}).get('error') or report.get('driver_error', 'it is gone')}"
            )
        holders = ", ".join(gpu["foreign_processes"]) or "other processes"
        if uuid in booked and not (share and booked[uuid]):
            raise Refusal(f"GPU {gpu['index']} is no longer free: a replica or a job is on it")
        if not share and gpu["foreign_mib"] > IDLE_GPU_MIB:
            raise Refusal(f"GPU {gpu['index']} is no longer free: {gpu['foreign_mib']} MiB are used by {holders}")
        free = gpu["memory_mib"] - gpu["foreign_mib"] - launch["reserve_mib"] - (booked.get(uuid) or 0)
        if share and share > free:
            foreign = f"; {gpu['foreign_mib']} MiB are used by {holders}" if gpu["foreign_mib"] else ""
            raise Refusal(f"GPU {gpu['index']} has {max(free, 0)} MiB free now, and {share} are needed{foreign}")


def start(home: Home, node: str, launch: Json, secrets: dict[str, str]) -> None:
    """Asking again for a replica that runs changes nothing."""
    from llmgw.agent.account import Account

    folder = Folder(home, launch["replica"]["id"])
    views, run = listing(home, node), launch["replica"].get("run")
    if run and any(view.get("run", run) != run and view["state"] not in ENDED for view in views):
        raise Refusal("another job trains on this node", ErrorKind.MOVED)
    existing = next((view for view in views if view["id"] == folder.id), None)
    if existing and existing["state"] not in ENDED:
        if existing["state"] == "draining":
            raise Refusal(f"{folder.id} is still stopping")
        if not existing["prepare_only"] or launch.get("prepare_only"):
            return
        # An earlier apply left this downloading. Downloads resume, so the start can take over.
        _end_now(folder)
    Account(launch["run_as"], home.workdir).check_reach()
    if launch["cards"] and not launch.get("prepare_only"):
        _check_room(home, launch)
    ports = {name: claims.free_port(launch.get("usual_ports", {}).get(name)) for name in launch["port_names"]}
    now = time.time()
    folder.remove()
    folder.path.mkdir()
    own = {"ports": {name: port for name, (port, _) in ports.items()}, "mark": os.urandom(12).hex(), "started_at": now}
    folder.write("launch", {**launch, **own, "key": os.urandom(24).hex() if launch.get("keyed") else None})
    status = {"state": "starting", "since": now}
    if launch.get("loading") or launch["replica"].get("lora_rank"):
        folder.write("load", {"adapters": launch["loading"], "number": 0})
    _supervise(folder, node, status, {"secrets": secrets}, [claim for _, claim in ports.values()])


def _end_now(folder: Folder) -> None:
    supervisor = procs.recorded(folder.read("status"), "supervisor")
    procs.kill_all(lambda: procs.family([supervisor], [folder.require()["mark"]]), patience=5)


def stop(home: Home, id: str, grace: float, standby: bool) -> None:
    folder = Folder(home, id)
    if folder.read("launch"):
        earlier = folder.read("stop")
        folder.write(
            "stop", {"at": time.time(), "grace": grace, **earlier, "standby": standby or earlier.get("standby")}
        )
        _wake(folder)


def _wake(folder: Folder) -> None:
    if supervisor := procs.recorded(folder.read("status"), "supervisor"):
        supervisor.signal(WAKE)


def tell(home: Home, id: str, name: str, order: Json) -> None:
    """Leaves an order for the supervisor, numbered so that it can say which it has followed."""
    folder = Folder(home, id)
    folder.require()
    folder.write(name, {**order, "number": folder.read(name).get("number", 0) + 1})
    _wake(folder)


def forget(home: Home, id: str) -> None:
    folder = Folder(home, id)
    if folder.read("status").get("state") in ENDED:
        folder.remove()
