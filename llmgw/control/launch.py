"""From a start step to the launch that an agent stores and carries out."""

from functools import cache
from urllib.parse import urljoin

from llmgw.agent.wire import Json
from llmgw.engines import ENGINES
from llmgw.engines.base import Placed
from llmgw.model.codec import encode
from llmgw.model.desired import Desired, Secret
from llmgw.model.plan import Start
from llmgw.model.snapshot import Snapshot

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
    cards = tuple(card for card in seen.gpus if card.index in step.gpus)
    return Placed(step.model, profile, desired.node_named[step.node], cards, step.rank, desired.policy)


def launch(step: Start, part: Placed) -> Json:
    """It says where its secrets come from, and holds none."""
    recipe = ENGINES[part.profile.engine].recipe(part)
    env = part.env
    uuids = [card.uuid for card in part.cards]
    return {
        "replica": {"id": step.replica, **{key: getattr(step, key) for key in _KEPT_OF_THE_STEP}},
        # By UUID, since CUDA and NVML may number a mixed set of cards differently.
        "command": {"argv": recipe.argv, "env": {**recipe.env, "CUDA_VISIBLE_DEVICES": ",".join(uuids)}},
        "health": recipe.health,
        "queue": recipe.queue,
        "notes": recipe.notes,
        "port_names": recipe.ports,
        "cards": uuids,
        "reserve_mib": part.node.reserve_mib,
        "run_as": part.node.run_as,
        "env": {name: value for name, value in env.items() if isinstance(value, str)},
        "secrets": {name: encode(value) for name, value in env.items() if isinstance(value, Secret)},
        "start_timeout": part.policy.start_timeout,
        "hung_after": part.policy.hung_after,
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
