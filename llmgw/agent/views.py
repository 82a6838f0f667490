"""From the files in a replica's or a trainer's folder to what the node reports of it."""

from __future__ import annotations

from llmgw.agent.folder import Folder
from llmgw.agent.formats import Status, StopRequest
from llmgw.protocol.launch import StoredJob, StoredLaunch, StoredReplica
from llmgw.protocol.report import ENDED, ProcessView, ReplicaView, TrainerView


def replica_view(folder: Folder, launch: StoredReplica, status: Status, stop: StopRequest | None) -> ReplicaView:
    spec, state = launch["replica"], status["state"]
    load = folder.load_request() if state == "ready" and "followed" in status else None
    if fault := folder.fault() if state in ("ready", "failed") else None:
        # Until its engine has ended, it holds its GPUs and takes no new request, like a replica that is starting.
        status = {
            **status,
            "state": "starting" if state == "ready" else state,
            "message": fault["message"],
            "since": fault.get("since", status["since"]),
        }
    return {
        **_process_view(launch, status, stop),
        "model": spec["model"],
        "profile": spec["profile"],
        "parts": spec["parts"],
        "digest": spec["digest"],
        "definition": spec["definition"],
        "replaces": spec["replaces"],
        "crashes": spec["crashes"],
        "restored": spec.get("restored", False),
        "ready_at": status.get("ready_at"),
        "gated": state == "starting" and status.get("gated", False) and not folder.is_released(),
        "prepare_only": launch.get("prepare_only", False),
        "engine": launch.get("engine"),
        "api": launch.get("api"),
        "port": None if state in ENDED else launch["ports"].get("http"),
        "key": launch.get("key"),
        "adapters": status.get("adapters", spec.get("adapters", {})),
        "lora_rank": status.get("lora_rank", spec.get("lora_rank", 0)),
        "ranks": status.get("ranks", {}),
        "refused": status.get("refused"),
        "generation": spec.get("generation", 0),
        "version": spec.get("version"),
        "soak": spec.get("soak", 0),
        "baseline": spec.get("baseline"),
        "settings": spec.get("settings"),
        "proof": status.get("proof"),
        "orphan": False,
        "loading": load is not None and load["number"] != status["followed"],
    }


def orphan_view(id: str, since: float) -> ReplicaView:
    """Processes whose records are lost. Only the id is known, which begins with the name of the model or the job."""
    return {
        "id": id,
        "model": id.rpartition("-")[0] or id,
        "orphan": True,
        "state": "starting",
        "since": since,
        "started_at": since,
        "message": "its records on the node are damaged or deleted",
        "profile": "",
        "gpus": (),
        "ports": {},
        "adapters": {},
        "ranks": {},
        "tail": (),
        "rank": 0,
        "parts": 1,
        "attempt": 1,
        "crashes": 0,
        "lora_rank": 0,
        "restored": False,
        "gated": False,
        "prepare_only": False,
        "loading": False,
        "progress": None,
        "cause": None,
        "pid": None,
        "share_mib": None,
        "digest": None,
        "definition": None,
        "replaces": None,
        "ready_at": None,
        "engine": None,
        "api": None,
        "port": None,
        "key": None,
        "refused": None,
        "generation": 0,
        "version": None,
        "soak": 0,
        "baseline": None,
        "settings": None,
        "proof": None,
    }


def trainer_view(launch: StoredJob, status: Status, stop: StopRequest | None) -> TrainerView:
    spec = launch["replica"]
    return {
        **_process_view(launch, status, stop),
        "job": spec["job"],
        "run": spec["run"],
        "turn": spec["turn"],
        "role": spec.get("role", "trainer"),
        "nodes": spec["nodes"],
        "training": status.get("training"),
    }


def _process_view(launch: StoredLaunch, status: Status, stop: StopRequest | None) -> ProcessView:
    spec, has_ended = launch["replica"], status["state"] in ENDED
    return {
        "id": spec["id"],
        "state": ("stopped" if has_ended else "draining") if stop else status["state"],
        "since": stop["at"] if stop else status["since"],
        "started_at": launch["started_at"],
        "message": status.get("message", ""),
        "progress": status.get("progress"),
        "cause": status.get("cause"),
        "tail": status.get("tail", ()),
        "pid": status["engine"][0] if "engine" in status and not has_ended else None,
        "ports": launch["ports"],
        "gpus": spec["gpus"],
        "share_mib": spec.get("share_mib"),
        "rank": spec.get("rank", 0),
        "attempt": spec["attempt"],
    }
