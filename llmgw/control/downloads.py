"""The variables that downloads get, on a node and on the controller."""

import os
import uuid
from typing import cast

from llmgw.control.secrets import reveal_all
from llmgw.model.codec import encode
from llmgw.model.desired import Desired, Node
from llmgw.model.secret import Env, Secret
from llmgw.model.source import hub_source
from llmgw.protocol.downloads import LEASE_HOLDER, Downloads, SecretSource, with_both_cases

THIS_COMMAND = uuid.uuid4().hex[:12]  # as the owner of relays, so that its trials are fetched for by its own config
_TOKENS = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")
_ROUTE = ("HF_TOKEN", "HF_ENDPOINT", "SSL_CERT_FILE", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")


def plain(env: Env) -> dict[str, str]:
    return {name: value for name, value in env.items() if isinstance(value, str)}


def references(env: Env) -> dict[str, SecretSource]:
    return {name: cast(SecretSource, encode(value)) for name, value in env.items() if isinstance(value, Secret)}


def stays_on_controller(node: Node, name: str) -> bool:
    return node.weights.by_controller and name in _TOKENS


def for_node(node: Node, env: Env) -> Env:
    return {name: value for name, value in env.items() if not stays_on_controller(node, name)}


def downloads(node: Node, env: Env, relay: str = LEASE_HOLDER) -> Downloads:
    """For the launch of a process that has `env`."""
    own = for_node(node, node.env_for_downloads(env))
    return {
        "env": plain(own),
        "secrets": references(own),
        "peers": node.weights.peers,
        "by_controller": node.weights.by_controller,
        "relay": relay,
    }


def on_controller(desired: Desired, node: Node, own: Env) -> dict[str, str]:
    """For what the controller fetches in the node's place: the config's settings, and else those of this process."""
    layers = (with_both_cases(layer) for layer in (node.env, node.download_env, own))
    env = {name: value for layer in layers for name, value in layer.items() if name.upper() in _ROUTE}
    return {**os.environ, **plain(env), **reveal_all(env, desired.root)}


def env_of_repo(desired: Desired, repo: str) -> Env:
    """What the profile or the job that names this repo of the hub sets for it."""
    named = [(source, "", env) for source, (_, env) in desired.sources.items()]
    for job in desired.jobs:
        named += [(source, "datasets/", job.env) for source in job.datasets.values()]
        for kind, one in job.initializers.items():
            token = {"HF_TOKEN": one.secret} if one.secret and not one.command else {}
            named.append((one.storage_uri or "", "datasets/" * (kind == "dataset"), {**one.env, **token}))
    found: dict[str, str | Secret] = {}
    for source, prefix, env in named:
        if (hub := hub_source(source)) and prefix + hub.repo == repo:
            found.update(env)
    return found
