"""Fetches what a start would need, and starts nothing.

A prefetch is a trial, so it needs no lease. It ends with the connection that asked for it.
"""

import uuid
from collections.abc import Iterable, Iterator
from dataclasses import replace

from llmgw.control import launch as launches
from llmgw.control.candidates import candidates
from llmgw.control.downloads import THIS_COMMAND, downloads
from llmgw.control.fleet.session import NodeSession
from llmgw.control.secrets import reveal_all
from llmgw.engines import engine_named
from llmgw.engines.base import Placed, weights
from llmgw.model.desired import Desired, Model, Node
from llmgw.model.errors import LlmgwError
from llmgw.model.secret import Env
from llmgw.model.snapshot import SeenNode
from llmgw.model.steps.replicas import Start
from llmgw.protocol.agent import Agent
from llmgw.protocol.doctor import TrialUpdate
from llmgw.protocol.downloads import LEASE_HOLDER
from llmgw.protocol.launch import Command, ReplicaLaunch, TrialLaunch
from llmgw.transport.link import Call


def of_model(desired: Desired, model: Model, node: Node, seen: SeenNode) -> Iterator[tuple[Placed, TrialLaunch]]:
    """One for each way in which the model could run on the node."""
    for profile in (profile for profile in model.profiles if not profile.fatal_conflict):
        adapters = model.adapters if engine_named(profile.engine).serves_adapters else {}
        for placed in candidates(model, profile, node, seen, desired.policy):
            about = {"model": model.name, "profile": profile.name, "source": profile.source}
            step = Start(id=1, node=node.name, reason="", replica="", gpus=(), **about)  # type: ignore[arg-type]
            launch = launches.launch(step, replace(placed, adapters=adapters))
            yield placed, _as_trial(launch, launch["command"], node, placed.env, THIS_COMMAND)


def of_sources(sources: Iterable[str], stored: ReplicaLaunch, node: Node, env: Env) -> TrialLaunch:
    """For a replica that runs. Its own launch has the download settings of the time when it was started."""
    command: Command = {"argv": [weights(source) for source in sources], "env": {}}
    launch: ReplicaLaunch = {**stored, **launches.common(node, env, [], command, [])}
    launch.pop("container", None)
    return _as_trial(launch, command, node, env, LEASE_HOLDER)


def _as_trial(launch: ReplicaLaunch, command: Command, node: Node, env: Env, relay: str) -> TrialLaunch:
    spec, id = launch["replica"], f"prefetch-{uuid.uuid4().hex[:12]}"
    return {
        **launch,
        "replica": {**spec, "id": id, "gpus": (), "share_mib": None, "lora_rank": 0},
        "command": {**command, "env": {**command["env"], "CUDA_VISIBLE_DEVICES": ""}},
        "cards": [],
        "address": "127.0.0.1",
        "loading": {},
        "downloads": downloads(node, env, relay),
        "trial": {"checks": {}, "exchanges": [], "prefetch": True},
    }


def begin(session: NodeSession, launch: TrialLaunch, config_root: str) -> Call[Iterator[TrialUpdate]]:
    secrets = reveal_all(launches.secrets_of(launch), config_root)
    return session.require_link().submit(Agent.trial, launch=launch, secrets=secrets)


def check(update: TrialUpdate) -> None:
    """Raises if the update is the last of a prefetch that has failed."""
    for result in update.get("stages", {}).values():
        if "error" in result:
            raise LlmgwError(f"{result['error']} (its log on the node: {update['log']})")
