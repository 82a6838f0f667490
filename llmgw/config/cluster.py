"""cluster.yaml to nodes and policy."""

from dataclasses import replace
from typing import Any

from llmgw.config.entry import Entry, Names
from llmgw.config.files import Files
from llmgw.config.gateway import read_gateway
from llmgw.config.settings import controller_path, duration, known_engine, read_env
from llmgw.config.slurm import read_slurm
from llmgw.engines import ENGINES
from llmgw.engines.base import Engine
from llmgw.model.desired import Desired, EngineSettings, Node, NodeState, Policy, Ssh

_INHERITED = ("workdir", "python", "run_as")
_SHORTEST = {"start_timeout": 1, "hung_after": 1, "max_backoff": 1, "lease_timeout": 3}


def read_cluster(cluster: Entry, files: Files) -> Desired:
    gateway = cluster.child("gateway")
    defaults = _with_settings(Node("", "", direct=gateway.get("direct", False)), cluster, files)
    names = Names("a node")
    nodes = []
    for entry in cluster.children("nodes"):
        names.claim(entry["name"], entry, "name")
        nodes.append(_node(entry, defaults, files))
    nodes.sort(key=lambda node: node.name)
    named = {node.name: node for node in nodes}
    return Desired(
        cluster["name"],
        tuple(nodes),
        policy=_policy(cluster.child("policy")),
        slurm=read_slurm(cluster.child("slurm"), named) if "slurm" in cluster else None,
        gateway=read_gateway(gateway, files),
        shared_path=cluster.get("shared_path"),
    )


def _node(entry: Entry, defaults: Node, files: Files) -> Node:
    if entry.get("local"):
        for key in ("host", "ssh"):
            if key in entry:
                entry.refuse(key, f'a local node has no "{key}"', 'remove it, or remove "local: true"')
    gpus = entry.get("gpus", {})
    return _with_settings(
        defaults,
        entry,
        files,
        name=entry["name"],
        host=entry.get("host", entry["name"]),
        address=entry.get("address"),
        local=entry.get("local", False),
        excluded=tuple(gpus.get("exclude", ())),
        reserve_mib=gpus.get("reserve_mib", 0),
        labels=entry.get("labels", {}),
        state=NodeState(entry.get("state", "ready")),
    )


def _with_settings(base: Node, entry: Entry, files: Files, **own: Any) -> Node:
    """Lays the settings that both the cluster and a node can have over those of `base`."""
    own |= {key: entry[key] for key in entry.data.keys() & _INHERITED}
    if "ssh" in entry:
        own["ssh"] = _ssh(base.ssh, entry.child("ssh"), files)
    if "weights" in entry:
        own["weights"] = replace(base.weights, **entry["weights"])
    if "env" in entry:
        own["env"] = {**base.env, **read_env(entry, files)}
    if "engines" in entry:
        engines = entry.child("engines")
        known = [name for name in engines.data if known_engine(name, engines, name)]
        own["engines"] = {**base.engines, **{name: _engine(base, name, engines.child(name)) for name in known}}
    return Node(**vars(base) | own)  # as `replace` does, in half the time


def _ssh(base: Ssh, entry: Entry, files: Files) -> Ssh:
    values = dict(entry.data)
    for key in values.keys() & {"identity_file", "known_hosts", "config_file"}:
        values[key] = controller_path(entry, key, files)
    if "timeout" in values:
        values["timeout"] = duration(entry, "timeout", shortest=1)
    return replace(base, **values)


def _engine(base: Node, name: str, entry: Entry) -> EngineSettings:
    if "version" in entry and "command" in entry:
        entry.refuse("version", '"version" is what llmgw installs, and "command" is used instead of installing')
    own_copy = ENGINES.get(name, Engine).own_python_key
    if entry.get("packages") and own_copy in entry:
        entry.refuse("packages", f'"packages" adds to what llmgw installs, and "{own_copy}" is used instead of that')
    settings = base.engines.get(name) or EngineSettings()
    if "version" in entry or "command" in entry:
        settings = replace(settings, version=entry.get("version"), command=tuple(entry.get("command", ())))
    if "packages" in entry:
        settings = replace(settings, packages=tuple(entry["packages"]))
    return replace(settings, **{key: entry[key] for key in ("python", "repository") if key in entry})


def _policy(entry: Entry) -> Policy:
    values = {
        key: duration(entry, key, _SHORTEST.get(key, 0)) if isinstance(value, str) else value
        for key, value in entry.data.items()
    }
    return Policy(**values)  # type: ignore[arg-type]
