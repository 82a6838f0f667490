"""Builds the launches of a job's trainers and initializers.

Nodes store them, so a run keeps the settings that it began with.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict, replace

from llmgw.control.containers import env_outside, in_image
from llmgw.control.launch import common
from llmgw.control.trainer_python import TrainerPython, sources
from llmgw.engines.base import dependency, on_node, weights
from llmgw.engines.memory import allocatable_mib
from llmgw.engines.training import adapter_converter
from llmgw.model.desired import Desired, Node
from llmgw.model.secret import Env, Secret
from llmgw.model.snapshot import SeenNode, Snapshot
from llmgw.model.source import hub_source
from llmgw.model.steps.jobs import Initialize, Train
from llmgw.model.training import HELD_OUT_FILE, MASTER_PORT, PAIRS_FILE, Job, Run
from llmgw.protocol.containers import DOCKER
from llmgw.protocol.downloads import EXAMPLES
from llmgw.protocol.launch import Arg, Command, Head, JobLaunch, Launch

_DATA_VARIABLES = {PAIRS_FILE: "LLMGW_DATA", HELD_OUT_FILE: "LLMGW_GATE_DATA"}
_MAIN = "import json, sys\nfrom llmgw.trainer.lora import main\nsys.exit(main(json.loads(sys.argv[1])))\n"


def shared_artifacts(desired: Desired) -> str | None:
    return desired.shared_path and f"{desired.shared_path}/llmgw/{desired.name}"


def trainer(desired: Desired, snapshot: Snapshot, step: Train, entry: Run, head: Head) -> JobLaunch:
    job, node = desired.job_named[step.job].as_run(step.run), desired.node_named[step.node]
    seen = snapshot.node_named[step.node]
    uuids, python = seen.uuids_of(step.gpus), TrainerPython(desired, job, node, seen)
    env = _folders(job, step.checkpoint) | {"CUDA_VISIBLE_DEVICES": ",".join(uuids), "PYTHONUNBUFFERED": "1"}
    env |= {
        f"LLMGW_{kind.upper()}_DIR": dependency("shelf", item=f"{job.run}.{kind}", expected=True)
        for kind in job.initializers
    }
    env |= {_DATA_VARIABLES[name]: _dataset(source, [EXAMPLES]) for name, source in job.datasets.items()}
    env |= {"LLMGW_RANK": str(step.rank), "LLMGW_GPU_MEMORY_MIB": str(job.share_mib or "")}
    facts = {"base_revision": dependency("revision", weights=weights(job.base))} if job.base else {}
    env |= {"LLMGW_BASE_DIR": weights(job.base), "LLMGW_BASE_REVISION": facts["base_revision"]} if job.base else {}
    env |= _torch(job, step.rank, node) | python.env()
    converts = job.lora and not (step.rank or job.image)  # otherwise a replica's node converts the adapter
    if converts and (converter := adapter_converter(desired.model_named[job.model or ""], node)):
        env["LLMGW_CONVERTER"] = converter
    argv = python.command(_built_in(job, python.program) if job.lora else [*_program(job.command, job), *job.args])
    # Trainers never get an initializer's secret: not from the cluster's env, nor by inheritance on a local node.
    hidden = {initializer.secret for initializer in job.initializers.values() if initializer.secret}
    node = replace(node, env={name: value for name, value in node.env.items() if value not in hidden})
    own = {name: value for name, value in job.env.items() if value not in hidden}
    command: Command = {"argv": argv, "env": env, "facts": facts}
    ports = ["dist"] if job.torch and not step.rank else []
    return {
        **_launch(job.image, node, seen, own, uuids, command, ports, by_entrypoint=not (job.lora or job.command)),
        "replica": {
            "id": step.trainer,
            "nodes": entry.nodes,
            "job": step.job,
            "run": step.run,
            "attempt": step.attempt,
            "turn": step.turn,
            "rank": step.rank,
            "gpus": step.gpus,
            "share_mib": step.share_mib,
        },
        "usual_ports": {"dist": MASTER_PORT},
        "address": seen.address_of(node) if job.num_nodes > 1 else "127.0.0.1",
        "head": head,
        "withheld": sorted(secret.env for secret in hidden if secret.env),
        "forms": job.is_gang,
        "gang_timeout": None,
        "timeout": job.timeout and max(job.timeout - entry.trained_for, 1),
        "max_jobs": node.max_jobs,
        "stops_by_file": bool(job.lora),
        "output": None if step.rank else job.run,
        "checkpoint": None if step.rank else f"{job.run}.checkpoint{step.turn}",
        "shared": None,
        "about": _about(desired.sha, job),
    }


def initializer(desired: Desired, snapshot: Snapshot, step: Initialize, entry: Run) -> JobLaunch:
    job = desired.job_named[step.job].as_run(step.run)
    node, seen, initializer = desired.node_named[step.node], snapshot.node_named[step.node], job.initializers[step.role]
    uri = initializer.storage_uri or ""
    own: dict[str, str | Secret] = {**initializer.env, "STORAGE_URI": uri}
    if initializer.secret:
        names = ("STORAGE_SECRET", initializer.secret.env) if initializer.command else ("HF_TOKEN",)
        own |= dict.fromkeys(filter(None, names), initializer.secret)
    command: Command = {"argv": [], "env": {}, "facts": {}}
    if initializer.command:
        python = TrainerPython(desired, job, node, seen)
        env = _folders(job, None) | (python.env() if job.packages or job.requirements else {})
        command |= {
            "argv": python.command(_program(initializer.command, job)),
            "env": env | {"CUDA_VISIBLE_DEVICES": ""},
        }
    else:
        command["facts"] = {"output": _dataset(uri) if step.role == "dataset" else weights(uri)}
    return {
        **_launch(job.image if initializer.command else None, node, seen, own, (), command, ()),
        "timeout": None,
        "max_jobs": node.max_jobs,
        "replica": {
            "id": step.trainer,
            "job": job.name,
            "run": job.run,
            "role": step.role,
            "gpus": [],
            "attempt": entry.attempt,
            "turn": entry.turn,
            "nodes": entry.nodes,
        },
        "forms": None,
        "gang_timeout": None,
        "stops_by_file": None,
        "checkpoint": None,
        "about": None,
        "output": f"{job.run}.{step.role}",
        "shared": shared_artifacts(desired),
    }


def _launch(
    image: str | None,
    node: Node,
    seen: SeenNode,
    own: Env,
    uuids: Sequence[str],
    command: Command,
    ports: Sequence[str],
    *,
    by_entrypoint: bool = False,
) -> Launch:
    if not image:
        return common(node, {**node.env, **own}, uuids, command, ports)
    runtime = seen.runtime_for(node, image) or node.container_runtime or DOCKER
    launch = common(node, env_outside(image, node, own), uuids, command, ports)
    launch["container"] = {**in_image(image, runtime, node, own), "entrypoint": by_entrypoint, "within": "work"}
    return launch


def _program(command: Sequence[str], job: Job) -> list[Arg]:
    return [*command] if job.image else [on_node(command[0]), *command[1:]]


def _dataset(source: str, parts: Sequence[str] = ()) -> Arg:
    if not (hub := hub_source(source)):
        return weights(source)
    where = {"repo": f"datasets/{hub.repo}", "file": hub.file, "revision": hub.revision}
    return dependency("hub", source=f"datasets:{source}", **where, **({"parts": parts} if parts else {}))


def _folders(job: Job, checkpoint: str | None) -> dict[str, Arg]:
    work = dependency("workspace", name="work", item=f"{job.run}.files" if job.files else None)
    return {
        "LLMGW_PROGRESS_FILE": [work, "/.progress"],
        "LLMGW_OUTPUT_DIR": dependency("workspace", name="output"),
        "LLMGW_CHECKPOINT_DIR": dependency("workspace", name="checkpoint", item=checkpoint),
    }


def _torch(job: Job, rank: int, node: Node) -> dict[str, Arg]:
    if not job.torch:
        return {}
    address, port = (dependency("head" if rank else "own", name=name) for name in ("address", "dist"))
    env: dict[str, Arg] = {
        **job.torch_env,
        "PET_NODE_RANK": str(rank),
        "PET_MASTER_ADDR": address,
        "PET_MASTER_PORT": port,
    }
    if "GLOO_SOCKET_IFNAME" not in {*node.env, *job.env}:
        env["GLOO_SOCKET_IFNAME"] = dependency("interface", towards=address)
    return env


def _built_in(job: Job, python: Arg) -> list[Arg]:
    assert job.lora and job.base
    hub = hub_source(job.base)
    settings = {
        "lora": asdict(job.lora),
        "reading": asdict(job.reading),
        "checkpoint_steps": job.checkpoint_steps,
        "checkpoint_seconds": job.checkpoint_seconds,
        "pairs": PAIRS_FILE if PAIRS_FILE in job.files else None,
        "held_out": HELD_OUT_FILE if HELD_OUT_FILE in job.files else None,
        "cuda": bool(job.gpu_count),
        "budget_mib": job.share_mib and int(allocatable_mib(job.share_mib)),
        "base_name": hub.repo if hub else job.base,
        "stop_file": "../stop",
    }
    script = dependency("scratch", files={"train.py": _MAIN, **sources()})
    launcher = ["-m", "torch.distributed.run"] if job.torch else []
    return [python, *launcher, [script, "/train.py"], json.dumps(settings)]


def _about(commit: str | None, job: Job) -> dict[str, object]:
    settings = asdict(job.lora) if job.lora else {key: getattr(job, key) for key in ("command", "args", "packages")}
    return {
        "format": 1,
        **{key: getattr(job, key) for key in ("run", "runtime", "model", "base", "data_digest", "num_nodes")},
        **{key: getattr(job, key) for key in ("datasets", "image", "requirements") if getattr(job, key)},
        "job": job.name,
        "commit": commit,
        "settings": settings,
    }
