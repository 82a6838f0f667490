"""Builds the launches of a job's trainers and initializers.

Nodes store them, so a run keeps the settings that it began with.
"""

import json
from dataclasses import asdict
from importlib.resources import files

from llmgw.control.launch import common
from llmgw.engines.base import dependency, on_node, weights
from llmgw.engines.memory import CUDA_CONTEXT_MIB
from llmgw.engines.training import adapter_converter, trainer_python
from llmgw.model.desired import Desired, Node
from llmgw.model.errors import LlmgwError
from llmgw.model.secret import Secret
from llmgw.model.snapshot import SeenNode, Snapshot
from llmgw.model.source import FORM, hub_source
from llmgw.model.steps.jobs import Initialize, Train
from llmgw.model.training import HELD_OUT_FILE, MASTER_PORT, PAIRS_FILE, Job, Run
from llmgw.protocol.launch import Arg, Command, Head, JobLaunch


def _wheel(project: str, version: str, sha256: str) -> Arg:
    return dependency("pypi", project=project, file=f"{project}-{version}-py3-none-any.whl", sha256=sha256)


PEFT = _wheel("peft", "0.22.0", "397f09710e3e1b6ad730211468839aa271732b51a50e99d4f44f2a6e8d9a9f0b")
ACCELERATE = _wheel("accelerate", "1.16.0", "180885b6d7b05a19dc2dd6f722c5ce930f615e81e9e5f79d3ca910ddb9e6859e")
_PIP = _wheel("pip", "26.3.1", "5a08f47025d7d2502ca1434017098ba9ad26ab253cbfde8065aa4accc0d22afb")


def shared_artifacts(desired: Desired) -> str | None:
    return desired.shared_path and f"{desired.shared_path}/llmgw/{desired.name}"


def trainer(desired: Desired, snapshot: Snapshot, step: Train, nodes: tuple[str, ...], head: Head) -> JobLaunch:
    job, node = desired.job_named[step.job], desired.node_named[step.node]
    seen = snapshot.node_named[step.node]
    uuids = [gpu.uuid for gpu in seen.gpus if gpu.index in step.gpus]
    python = trainer_python(job, desired.model_named.get(job.model or ""), node, seen)
    env = _folders(job, step.checkpoint) | {"CUDA_VISIBLE_DEVICES": ",".join(uuids), "PYTHONUNBUFFERED": "1"}
    env |= {
        f"LLMGW_{kind.upper()}_DIR": dependency("shelf", item=f"{job.run}.{kind}", expected=True)
        for kind in job.initializers
    }
    env |= {"LLMGW_RANK": str(step.rank), "LLMGW_GPU_MEMORY_MIB": str(job.share_mib or "")}
    facts = {"base_revision": dependency("revision", weights=weights(job.base))} if job.base else {}
    env |= {"LLMGW_BASE_DIR": weights(job.base), "LLMGW_BASE_REVISION": facts["base_revision"]} if job.base else {}
    env |= _torch(job, step.rank, node) | (_python_env(job, python) if job.lora or job.torch or job.packages else {})
    if job.lora and not step.rank and (converter := adapter_converter(desired.model_named[job.model or ""], node)):
        env["LLMGW_CONVERTER"] = converter
    argv = _built_in(job, python) if job.lora else [on_node(job.command[0]), *job.command[1:], *job.args]
    # Trainers never get an initializer's secret: not from the cluster's env, nor by inheritance on a local node.
    hidden = {initializer.secret for initializer in job.initializers.values() if initializer.secret}
    own = {name: value for name, value in {**node.env, **job.env}.items() if value not in hidden}
    ports = ["dist"] if job.torch and not step.rank else []
    return {
        **common(node, own, uuids, {"argv": argv, "env": env, "facts": facts}, ports),
        "replica": {
            "id": step.trainer,
            "nodes": nodes,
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
        "gang_timeout": job.gang_timeout if job.is_gang else None,
        "stops_by_file": bool(job.lora),
        "output": None if step.rank else job.run,
        "checkpoint": None if step.rank else f"{job.run}.checkpoint{step.turn}",
        "shared": None,
        "about": _about(desired.sha, job),
    }


def initializer(desired: Desired, snapshot: Snapshot, step: Initialize, entry: Run) -> JobLaunch:
    job, node, seen = desired.job_named[step.job], desired.node_named[step.node], snapshot.node_named[step.node]
    initializer = job.initializers[step.role]
    own: dict[str, str | Secret] = {**node.env, **initializer.env, "STORAGE_URI": initializer.storage_uri or ""}
    if initializer.secret:
        names = ("STORAGE_SECRET", initializer.secret.env) if initializer.command else ("HF_TOKEN",)
        own |= dict.fromkeys(filter(None, names), initializer.secret)
    command: Command = {"argv": [], "env": {}, "facts": {}}
    if initializer.command:
        env = _folders(job, None) | (
            _python_env(job, trainer_python(job, desired.model_named.get(job.model or ""), node, seen))
            if job.packages
            else {}
        )
        command |= {
            "argv": [on_node(initializer.command[0]), *initializer.command[1:]],
            "env": env | {"CUDA_VISIBLE_DEVICES": ""},
        }
    else:
        command["facts"] = {"output": _fetched(step.role, initializer.storage_uri or "")}
    return {
        **common(node, own, [], command, []),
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


def python_of_job(desired: Desired, job: Job, node: Node, seen: SeenNode) -> list[Arg]:
    """All that the job would install on the node."""
    python = trainer_python(job, desired.model_named.get(job.model or ""), node, seen)
    return list(_python_env(job, python).values()) if job.lora or job.torch or job.packages else []


def _fetched(kind: str, uri: str) -> Arg:
    hub = hub_source(uri)
    if uri.startswith("hf://") and not hub:
        raise LlmgwError(f"{uri} is not of the form {FORM}")
    if hub and kind == "dataset":
        return dependency(
            "hub", source=f"datasets:{uri}", repo=f"datasets/{hub.repo}", file=hub.file, revision=hub.revision
        )
    return weights(uri)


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


def _python_env(job: Job, python: Arg) -> dict[str, Arg]:
    path: list[Arg] = [dependency("folder_of", path=python), ":", dependency("variable", name="PATH")]
    modules: list[Arg] = [PEFT, ":", ACCELERATE]
    if job.packages:
        packages = dependency("overlay", python=python, pip=[_PIP, "/pip"], packages=job.packages)
        path, modules = [packages, "/bin:", *path], [packages, ":", *modules]
    if isinstance(own := job.env.get("PYTHONPATH"), str):
        modules = [own, ":", *modules]
    return {"PATH": path, "PYTHONPATH": modules, "PYTHONNOUSERSITE": "1", "LLMGW_PYTHON": python}


def _built_in(job: Job, python: Arg) -> list[Arg]:
    assert job.lora and job.base
    hub = hub_source(job.base)
    settings = {
        "lora": asdict(job.lora),
        "pairs": PAIRS_FILE,
        "held_out": HELD_OUT_FILE if HELD_OUT_FILE in job.files else None,
        "cuda": bool(job.gpu_count),
        "budget_mib": job.share_mib and max(job.share_mib - CUDA_CONTEXT_MIB, job.share_mib // 2),
        "base_name": hub.repo if hub else job.base,
        "stop_file": "../stop",
    }
    script = dependency("scratch", files={"train.py": (files("llmgw.trainer") / "lora.py").read_text()})
    launcher = ["-m", "torch.distributed.run"] if job.torch else []
    return [python, *launcher, [script, "/train.py"], json.dumps(settings)]


def _about(commit: str | None, job: Job) -> dict[str, object]:
    settings = asdict(job.lora) if job.lora else {key: getattr(job, key) for key in ("command", "args", "packages")}
    return {
        "format": 1,
        **{key: getattr(job, key) for key in ("run", "runtime", "model", "base", "data_digest", "num_nodes")},
        "job": job.name,
        "commit": commit,
        "settings": settings,
    }
