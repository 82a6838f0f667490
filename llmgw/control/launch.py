"""From a start step to the launch that an agent stores and carries out."""

from collections.abc import Sequence
from functools import cache
from urllib.parse import urljoin

from llmgw.control.containers import container, env_outside
from llmgw.control.downloads import downloads, for_node, plain, references, stays_on_controller
from llmgw.engines import engine_named
from llmgw.engines.base import Placed, dependency
from llmgw.model.codec import encode
from llmgw.model.desired import Desired, Node
from llmgw.model.secret import Env, Secret
from llmgw.model.settings import launch_settings
from llmgw.model.snapshot import Snapshot
from llmgw.model.steps.replicas import Start
from llmgw.protocol.containers import DOCKER
from llmgw.protocol.downloads import SECRET_PREFIX
from llmgw.protocol.launch import Arg, Command, Launch, ReplicaLaunch, ReplicaSpec, WeightsSettings
from llmgw.protocol.readiness import Readiness


def placed(desired: Desired, snapshot: Snapshot, step: Start) -> Placed:
    profile = desired.model_named[step.model].profile(step.profile)
    assert profile
    node, seen = desired.node_named[step.node], snapshot.node_named[step.node]
    image = profile.settings_on(node).image
    gpus = tuple(gpu for gpu in seen.gpus if gpu.index in step.gpus)
    return Placed(
        step.model,
        profile,
        node,
        gpus,
        step.rank,
        desired.policy,
        step.adapters,
        step.lora_rank,
        seen.cuda,
        seen.arch,
        runtime=image and (seen.runtime_for(node, image) or node.container_runtime or DOCKER),
    )


def launch(step: Start, part: Placed, readiness: Readiness | None = None) -> ReplicaLaunch:
    engine = engine_named(part.profile.engine)
    recipe = engine.recipe(part)
    uuids = [gpu.uuid for gpu in part.gpus]
    visible: Arg = ",".join(uuids) if recipe.takes_uuids or not uuids else dependency("gpu_numbers", uuids=uuids)
    # By default CUDA numbers the fastest GPU first, which on a mixed node is not the order of NVML.
    env = {**recipe.env, "CUDA_VISIBLE_DEVICES": visible, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    command: Command = {"argv": recipe.argv, "env": env, "facts": recipe.facts}
    image, own = part.settings.image, {**part.settings.env, **part.profile.env}
    base = common(
        part.node,
        env_outside(image, part.node, own) if image and part.runtime else part.env,
        uuids,
        command,
        recipe.ports,
    )
    if part.runtime:
        base["container"] = container(part, recipe, engine)
    return {
        **base,
        "replica": _spec(step, part),
        "engine": part.profile.engine,
        "api": engine.api_with(part.settings),
        "loading": engine.adapter_calls(step.model, step.adapters),
        "keyed": recipe.keyed,
        "health": recipe.health,
        "readiness": readiness,
        "queue": recipe.queue,
        "notes": recipe.notes,
        "start_timeout": part.start_timeout,
        "start_timeout_setting": "the profile's start_timeout"
        if part.profile.start_timeout
        else "policy.start_timeout",
        "gated": step.parts > 1,
        "hung_after": part.policy.hung_after,
    }


def _spec(step: Start, part: Placed) -> ReplicaSpec:
    return {
        "id": step.replica,
        "model": step.model,
        "profile": step.profile,
        "gpus": step.gpus,
        "share_mib": step.share_mib,
        "rank": step.rank,
        "parts": step.parts,
        "digest": step.digest,
        "definition": step.definition,
        "replaces": step.replaces,
        "attempt": step.attempt,
        "crashes": step.crashes,
        "adapters": {name: adapter.id for name, adapter in step.adapters.items()},
        "lora_rank": step.lora_rank,
        "generation": step.generation,
        "version": step.version,
        "soak": step.soak,
        "baseline": encode(step.baseline) if step.baseline else None,
        "settings": launch_settings(part.profile, part.node),
    }


def common(node: Node, env: Env, gpus: Sequence[str], command: Command, port_names: Sequence[str]) -> Launch:
    """The fields that every launch has. They say where secrets come from, and hold no secret's value."""
    return {
        "command": command,
        "port_names": port_names,
        "weights": weights_settings(node),
        "cards": gpus,
        "reserve_mib": node.reserve_mib,
        "run_as": node.run_as,
        "env": plain(env),
        "secrets": references(for_node(node, env)),
        "downloads": downloads(node, env),
        "package_index": _package_index(),
    }


def weights_settings(node: Node) -> WeightsSettings:
    """If the node's env sets HF_HOME, weights go there by default, since that is usually the large disk."""
    settings, home = node.weights, node.env.get("HF_HOME")
    path = settings.path or (f"{home}/llmgw" if isinstance(home, str) and home.startswith(("/", "~/")) else None)
    return {"path": path, "budget_bytes": int(settings.budget_gb * 1e9), "shared": settings.shared}


def restored(stored: ReplicaLaunch, node: Node) -> ReplicaLaunch:
    """For a rollback: the launch that the node kept, with its count of failures begun anew, and no soak."""
    spec: ReplicaSpec = {**stored["replica"], "restored": True, "attempt": 1, "crashes": 0, "soak": 0}
    secrets = {name: source for name, source in stored["secrets"].items() if not stays_on_controller(node, name)}
    own = {name: Secret(**source) for name, source in secrets.items()}
    return {
        **stored,
        "replica": spec,
        "weights": weights_settings(node),
        "secrets": secrets,
        "downloads": downloads(node, own),
    }


def secrets_of(launch: Launch) -> dict[str, Secret]:
    for_downloads = launch["downloads"]["secrets"] if "downloads" in launch else {}
    named = {**launch["secrets"], **{SECRET_PREFIX + name: source for name, source in for_downloads.items()}}
    return {name: Secret(**reference) for name, reference in named.items()}


@cache
def _package_index() -> str:
    """PyPI's address as the PyPA's own library has it. PIP_INDEX_URL in a node's env overrides it."""
    from distlib.index import DEFAULT_INDEX

    return urljoin(str(DEFAULT_INDEX), "/simple")
