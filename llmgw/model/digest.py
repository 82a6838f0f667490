"""The digests by which a replica is known to be up to date.

Nodes store them, so what goes in is a released format: a change here would replace every replica of every site at its
next apply. They cover what the user wrote, and leave out every setting that has its default, so that neither a new
setting nor a new default alters them.
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from llmgw.model.codec import encode
from llmgw.model.desired import Desired, Model, Node, Profile, Ssh
from llmgw.model.gateway import Gateway
from llmgw.model.training import Job

_canonical = json.JSONEncoder(sort_keys=True, separators=(",", ":"), default=encode).encode


def digest(value: Any) -> str:
    return hashlib.sha256(_canonical(value).encode()).hexdigest()[:16]


def launch_digest(profile: Profile, node: Node) -> str:
    """Changes exactly when the engine would be started differently on this node."""
    return digest(written_launch(profile, node))


def written_launch(profile: Profile, node: Node) -> dict[str, Any]:
    settings, workflow = profile.settings_on(node), profile.workflow
    written = {
        "engine": profile.engine,
        "version": settings.version,
        "command": settings.command,
        "repository": settings.is_installed and settings.repository,
        "packages": settings.is_installed and settings.packages,
        "conda": settings.is_installed and settings.conda,
        "image": settings.image,
        "container_runtime": settings.image and node.container_runtime,
        "container_args": settings.image and settings.container_args,
        "port": settings.image and settings.port,
        "health": settings.health,
        "served_name": settings.served_name,
        "routes": settings.routes,
        "api_key_env": node.direct and settings.api_key_env,
        "files": profile.files,
        "source": profile.source,
        "cpu": profile.need is None,
        "gpus_per_node": profile.gpus_per_node > 1 and profile.gpus_per_node,
        "nodes": profile.nodes > 1 and profile.nodes,
        "tp": profile.tp != profile.gpus_per_node and profile.tp,
        "dp": profile.dp > 1 and profile.dp,
        "max_concurrent": profile.max_concurrent,
        "share_mib": "auto" if profile.auto_share else profile.share_mib,
        "context_length": profile.context_length,
        "args": profile.args,
        "env": profile.env_on(node),
        "run_as": node.run_as,
        "direct": node.direct and not workflow,
        "workflow": workflow and {**workflow.written, "path": None},
    }
    return {key: value for key, value in written.items() if value}


def definition_digest(model: Model) -> str:
    """Changes when there is reason to try a parked model again: it may be placed, awaited or checked differently."""
    choices = [(profile.name, profile.priority, profile.need) for profile in model.profiles]
    timeouts = [profile.start_timeout for profile in model.profiles if profile.start_timeout]
    gates = [model.kind, model.checks, model.soak]
    return digest([model.priority, model.node_selector, choices, *timeouts, *(gates if any(gates) else ())])


def run_id(job: Job, files: Mapping[str, str]) -> str:
    """Changes exactly when the job would make something else. Where it runs, and whether it is served, do not count."""
    fetched = {kind: [one.storage_uri, one.command, one.env] for kind, one in job.initializers.items()}
    written = {
        **{key: getattr(job, key) for key in ("base", "lora", "command", "args", "env", "packages")},
        "num_nodes": job.num_nodes > 1 and job.num_nodes,
        "torch": job.torch and job.num_proc_per_node,
        "initializers": fetched,
        "files": files,
        **{key: getattr(job, key) for key in ("image", "requirements", "datasets")},
        "reading": encode(job.reading),
    }
    return f"{job.name}-{digest({key: value for key, value in written.items() if value})[:12]}"


def config_digests(desired: Desired) -> dict[str, str]:
    """By a name for each part. How to log in is left out: it decides nothing, and differs between checkouts."""
    optional = {"slurm": desired.slurm, "shared_path": desired.shared_path}
    return {
        "the cluster's name": digest(desired.name),
        **{name: digest(value) for name, value in optional.items() if value},
        "the policy": digest(desired.policy),
        **{f"node {node.name}": digest(replace(node, ssh=Ssh())) for node in desired.nodes},
        **{f"model {model.name}": digest(_as_written(model)) for model in desired.models},
        **{f"upstream {upstream.name}": digest(replace(upstream, kind=None)) for upstream in desired.upstreams},
        **{
            f"job {job.name}": digest(replace(job, files={}, estimate=None, first_reading=None)) for job in desired.jobs
        },
    }


def _as_written(model: Model) -> Model:
    profiles = (replace(one, pin=None, oldest_gpu=None, conflicts=()) for one in model.profiles)
    return replace(model, source="", profiles=tuple(profiles))


def revision(desired: Desired) -> str:
    """The commit, or for a folder that is not exactly one, a name made from its content."""
    if desired.sha:
        return desired.sha
    gateway = {} if desired.gateway == Gateway() else {"gateway": encode(desired.gateway)}
    return f"folder-{digest(config_digests(desired) | gateway)}"
