"""From a start step to the launch that an agent stores and carries out."""

from functools import cache
from urllib.parse import urljoin

from llmgw.agent.wire import Json
from llmgw.engines import ENGINES
from llmgw.engines.base import Arg, Placed, dependency
from llmgw.model.codec import encode
from llmgw.model.desired import Desired, Node
from llmgw.model.secret import Env, Secret
from llmgw.model.snapshot import Snapshot
from llmgw.model.steps.replicas import Start

_KEPT_OF_THE_STEP = (
    "model",
    "profile",
    "gpus",
    "share_mib",
    "rank",
    "parts",
    "digest",
    "definition",
    "replaces",
    "attempt",
    "crashes",
)


def placed(desired: Desired, snapshot: Snapshot, step: Start) -> Placed:
    profile = desired.model_named[step.model].profile(step.profile)
    assert profile
    seen = snapshot.node_named[step.node]
    gpus = tuple(gpu for gpu in seen.gpus if gpu.index in step.gpus)
    return Placed(
        step.model,
        profile,
        desired.node_named[step.node],
        gpus,
        step.rank,
        desired.policy,
        step.adapters,
        step.lora_rank,
        seen.cuda,
        seen.arch,
    )


def launch(step: Start, part: Placed) -> Json:
    engine = ENGINES[part.profile.engine]
    recipe = engine.recipe(part)
    uuids = [gpu.uuid for gpu in part.gpus]
    adapters = {"adapters": {name: one.id for name, one in step.adapters.items()}, "lora_rank": step.lora_rank}
    visible: Arg = ",".join(uuids) if recipe.takes_uuids or not uuids else dependency("gpu_numbers", uuids=uuids)
    # Left to itself CUDA numbers the fastest GPU first, which on a mixed node is not the order of NVML.
    env = {**recipe.env, "CUDA_VISIBLE_DEVICES": visible, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    return {
        **common(part.node, part.env, uuids),
        "replica": {"id": step.replica, **{key: getattr(step, key) for key in _KEPT_OF_THE_STEP}, **adapters},
        "engine": engine.name,
        "command": {"argv": recipe.argv, "env": env, "facts": recipe.facts},
        "loading": engine.loading(step.model, step.adapters),
        "keyed": recipe.keyed,
        "health": recipe.health,
        "queue": recipe.queue,
        "notes": recipe.notes,
        "port_names": recipe.ports,
        "start_timeout": part.start_timeout,
        "start_timeout_setting": "the profile's start_timeout"
        if part.profile.start_timeout
        else "policy.start_timeout",
        "gated": step.parts > 1,
        "hung_after": part.policy.hung_after,
    }


def common(node: Node, env: Env, gpus: list[str]) -> Json:
    """What any launch has. It says where its secrets come from, and holds none."""
    return {
        "cards": gpus,
        "reserve_mib": node.reserve_mib,
        "run_as": node.run_as,
        "env": {name: value for name, value in env.items() if isinstance(value, str)},
        "secrets": {name: encode(value) for name, value in env.items() if isinstance(value, Secret)},
        "package_index": _package_index(),
    }


def restored(stored: Json) -> Json:
    return {**stored, "replica": {**stored["replica"], "restored": True, "attempt": 1, "crashes": 0}}


def secrets_of(launch: Json) -> dict[str, Secret]:
    return {name: Secret(**reference) for name, reference in launch["secrets"].items()}


@cache
def _package_index() -> str:
    """PyPI's address as the PyPA's own library has it. PIP_INDEX_URL in a node's env overrides it."""
    from distlib.index import DEFAULT_INDEX

    return urljoin(str(DEFAULT_INDEX), "/simple")
