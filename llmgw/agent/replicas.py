"""Starting, stopping and listing a node's replicas. Every function here is called under the node's lock."""

from __future__ import annotations

import os
import signal
import socket
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

from llmgw.agent import claims, discovery, hardware, nvml, procs, records, sockets
from llmgw.agent.folder import Folder
from llmgw.agent.formats import Fault, LoadRequest, Since, Status, StopRequest
from llmgw.agent.home import Home
from llmgw.agent.messages import Handover
from llmgw.agent.views import orphan_view, replica_view, trainer_view
from llmgw.protocol.admission import admit
from llmgw.protocol.agent import Secrets
from llmgw.protocol.errors import ErrorKind, Refusal
from llmgw.protocol.framing import frame
from llmgw.protocol.launch import AdapterCalls, AnyLaunch, Assigned, StoredLaunch, is_beside_slurm, is_detached
from llmgw.protocol.readiness import EngineCheck
from llmgw.protocol.report import ENDED, GpuSurvey, ProcessState, ReplicaView, TrainerView

WAKE = signal.SIGURG  # ignored by default, so it cannot kill a supervisor that has not set its handler yet


RESTORE_TIMEOUT = 2.0


def listing(home: Home, node: str, *, search: bool = False) -> tuple[list[ReplicaView], list[TrainerView]]:
    """Every replica and trainer, after fixing what a crash left half done. No engine that runs is touched.

    With `search`, it also looks through all processes for those whose folder is gone.
    """
    if search:
        for id in discovery.by_replica(home):
            Folder(home, id).path.mkdir(exist_ok=True)
    folders = Folder.all(home)
    found = _read_records(folders)
    replicas, trainers = [], []
    for folder in folders:
        (launch, status), stop = found[folder], folder.stop_request()
        if not (launch and status) and folder.processes():
            replicas.append(orphan_view(folder.id, _orphaned_at(folder)))
            continue
        with suppress(OSError):
            (folder.path / "orphan").unlink()
        status = _recover_status(folder, status, stop, node) if launch else None
        if not launch or not status or _can_be_removed(launch, status, stop):
            folder.remove()
        elif "output" in launch:
            trainers.append(trainer_view(launch, status, stop))
        else:
            replicas.append(replica_view(folder, launch, status, stop))
    return replicas, trainers


def _read_records(folders: Iterable[Folder]) -> dict[Folder, tuple[StoredLaunch | None, Status | None]]:
    """Gives supervisors a moment to restore what is damaged. If one does not, its replica is an orphan until it has."""
    found = {folder: (folder.launch(), folder.status()) for folder in folders}
    damaged = [folder for folder in found if not all(found[folder]) and not (folder.path / "orphan").exists()]
    deadline = time.monotonic() + RESTORE_TIMEOUT
    while (damaged := list(filter(_wake, damaged))) and time.monotonic() < deadline:
        time.sleep(0.05)
        found |= {folder: (folder.launch(), folder.status()) for folder in damaged}
        damaged = [folder for folder in damaged if not all(found[folder])]
    return found


def _is_intact(folder: Folder) -> bool:
    return bool(folder.launch() and folder.status())


def _orphaned_at(folder: Folder) -> float:
    path = folder.path / "orphan"
    record = records.read(path, Since) or Since(since=folder.home.clock.now())
    with suppress(OSError):
        if not records.holds(path, record):
            records.write(path, record)
    return record["since"]


def _supervisor(folder: Folder) -> procs.Process | None:
    found = discovery.by_replica(folder.home).get(folder.id, ())
    return next((process for process in found if discovery.supervised_id(folder.home, process)), None)


def _can_be_removed(launch: StoredLaunch, status: Status, stop: StopRequest | None) -> bool:
    """Whether the process was stopped on request, and its record is no longer needed."""
    if launch.get("prepare_only") and status["state"] == "stopped":
        return True
    return status["state"] in ENDED and stop is not None and not stop["standby"]


def _recover_status(folder: Folder, status: Status | None, stop: StopRequest | None, node: str) -> Status:
    """If the supervisor is gone, this starts another for an engine that still runs, or else records the end."""
    if status and status["state"] in ENDED:
        return status
    if status and (watcher := procs.recorded(status, "supervisor") or _supervisor(folder)):
        watcher.signal(signal.SIGCONT)  # a supervisor that was stopped would notice no crash, and carry out no stop
        return status if stop else _as_it_is(status)
    status = folder.status()  # the supervisor may have written its end just before it exited
    if status and status["state"] in ENDED:
        return status
    if status and procs.recorded(status, "engine"):
        return _start_supervisor(folder, node, status, {}, [])
    procs.kill_all(folder.processes, timeout=1)
    _remove_container(folder.require())
    supervisor = status.get("supervisor") if status else None
    if not status:
        message = "it has no process and no status: its start was cut off, or its record is damaged"
    elif supervisor and supervisor[2] != procs.boot_id():
        message = "the node restarted"
    else:
        message = "its processes are gone, its supervisor too"
    state: ProcessState = "stopped" if stop else "failed"
    end: Status = {"state": state, "since": folder.home.clock.now(), "message": message, "progress": None}
    status = {**(status or end), **end, "cause": "node"}
    with suppress(OSError):
        folder.write("status", status)
    return status


def _remove_container(launch: StoredLaunch) -> None:
    """For a container that its supervisor could not remove, as after a reboot or while the daemon was down."""
    if is_detached(launch):
        from llmgw.agent.runtimes.named import detached_runtime_of

        detached_runtime_of(launch).remove_later(launch["mark"])


def _as_it_is(status: Status) -> Status:
    """A replica whose engine has ended is not ready, even if its supervisor is too stalled to record that."""
    if status["state"] == "ready" and not procs.recorded(status, "engine"):
        return {**status, "state": "starting", "message": "the engine has ended, and its supervisor has not said why"}
    return status


def _start_supervisor(folder: Folder, node: str, status: Status, secrets: Secrets, held: list[socket.socket]) -> Status:
    """Starts a supervisor, which does nothing until it is named in status.json and has read its handover."""
    import subprocess

    launch = folder.require()
    held = [
        *held,
        *filter(None, (claims.presence(folder.home, node), None if is_beside_slurm(launch) else claims.busy())),
    ]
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
            child.stdin.write(frame(Handover(secrets=secrets, claims=descriptors)))
    finally:
        threading.Thread(target=child.wait, daemon=True).start()
        for claim in held:
            claim.close()
    return status


def gpu_report(home: Home) -> GpuSurvey:
    """The GPUs, with what this cluster's engines hold left out of `foreign_mib`."""
    live = list(_live(home)) if nvml.is_installed() else []
    roots = [procs.recorded(status, role) for _, status in live for role in ("supervisor", "engine")]
    own = {process.pid for process in procs.family(roots, [launch["mark"] for launch, _ in live])} if live else set()
    return hardware.read_gpus(own, _booked(launch for launch, status in live if status.get("engine")))


def gpus_in_use(home: Home) -> set[str] | None:
    """None if that cannot be told, since a record is damaged or something of another home's runs."""
    folders = Folder.all(home)
    running = sum(folder.state() not in ENDED for folder in folders)
    if not all(map(_is_intact, folders)) or len(sockets.held("busy:")) > running:
        return None
    return {uuid for launch, _ in _live(home) for uuid in launch["cards"]}


def _live(home: Home) -> Iterable[tuple[StoredLaunch, Status]]:
    for folder in Folder.all(home):
        launch, status = folder.launch(), folder.status()
        if launch and status and status["state"] not in ENDED and not launch.get("prepare_only"):
            yield launch, status


def _booked(launches: Iterable[StoredLaunch]) -> dict[str, int | None]:
    booked: dict[str, int | None] = {}
    for launch in launches:
        limit = launch["replica"].get("share_mib")
        for uuid in launch["cards"]:
            booked[uuid] = limit and limit + (booked.get(uuid) or 0)
    return booked


def start(home: Home, node: str, launch: AnyLaunch, secrets: Secrets) -> None:
    """Starts a replica or a trainer, unless it is running already.

    Raises Refusal if it does not fit in VRAM, as `admit` decides.
    """
    from llmgw.agent.account import Account

    folder = Folder(home, launch["replica"]["id"])
    listing(home, node, search=True)
    if folder.path.exists() and not _is_intact(folder):
        raise Refusal(f"{folder.id} still runs, and its records are lost", ErrorKind.MOVED)
    existing = folder.launch()
    if existing and folder.state() not in ENDED:
        if folder.stop_request():
            raise Refusal(f"{folder.id} is still stopping")
        if not existing.get("prepare_only") or launch.get("prepare_only"):
            return
        # An earlier apply left this downloading. Downloads resume, so the start can take over.
        procs.kill_all(folder.processes, timeout=5)

    Account(launch["run_as"], home.workdir).check_workdir_access()
    admit(launch, [other for other, _ in _live(home)], lambda: gpu_report(home))

    ports = {name: claims.free_port(launch.get("usual_ports", {}).get(name)) for name in launch["port_names"]}
    assigned: Assigned = {
        "ports": {name: port for name, (port, _) in ports.items()},
        "mark": discovery.new_mark(home, folder.id),
        "started_at": home.clock.now(),
        "key": os.urandom(24).hex() if launch.get("keyed") else None,
    }
    folder.remove()
    folder.path.mkdir()
    folder.write("launch", {**launch, **assigned})
    if launch.get("loading") or launch["replica"].get("lora_rank"):
        folder.write("load", {"adapters": launch.get("loading"), "number": 0})
    status: Status = {"state": "starting", "since": assigned["started_at"]}
    _start_supervisor(folder, node, status, secrets, [claim for _, claim in ports.values()])


def stop(home: Home, id: str, grace: float, standby: bool) -> None:
    folder = Folder(home, id)
    with suppress(OSError):
        (folder.path / "orphan").unlink()  # its supervisor gets a last chance to end it in good order
    if not all(_read_records([folder])[folder]):
        from llmgw.agent.runtimes.named import remove_containers_of

        remove_containers_of(folder.processes())
        if not procs.kill_all(folder.processes, timeout=5):
            folder.remove()
        return
    request = folder.stop_request() or StopRequest(at=home.clock.now(), grace=grace, standby=standby)
    request["standby"] = standby or request["standby"]
    folder.write("stop", request)
    _wake(folder)


def _wake(folder: Folder) -> bool:
    """Says whether it has a supervisor."""
    if supervisor := procs.recorded(folder.status(), "supervisor") or _supervisor(folder):
        supervisor.signal(signal.SIGCONT)
        supervisor.signal(WAKE)
    return supervisor is not None


def release(home: Home, id: str) -> None:
    folder = Folder(home, id)
    folder.require()
    folder.write("go", {})
    _wake(folder)


def load(home: Home, id: str, adapters: Mapping[str, AdapterCalls], checks: Sequence[EngineCheck]) -> None:
    folder = Folder(home, id)
    folder.require()
    earlier, status = folder.load_request(), folder.status()
    number = 1 + max(earlier["number"] if earlier else 0, status.get("followed", 0) if status else 0)
    folder.write("load", LoadRequest(adapters=adapters, checks=checks, number=number))
    _wake(folder)


def withdraw(home: Home, id: str, pid: int | None, why: str, grace: float) -> None:
    folder, now = Folder(home, id), home.clock.now()
    soak, status = folder.require_replica()["replica"].get("soak", 0), folder.status()
    if not status or status["state"] != "ready" or status["engine"][0] != pid or folder.fault():
        return
    if now < status["ready_at"] + soak:
        folder.write("fault", Fault(message=why, since=now, grace=grace))
        _wake(folder)


def forget(home: Home, id: str) -> None:
    folder = Folder(home, id)
    if folder.state() in ENDED:
        if launch := folder.launch():
            _remove_container(launch)
        folder.remove()
