"""cluster.yaml to nodes and policy."""

from dataclasses import replace
from typing import Any

from llmgw.config.engines import read_engine, read_registries
from llmgw.config.entry import Entry, Names
from llmgw.config.files import Files
from llmgw.config.gateway import read_gateway
from llmgw.config.settings import controller_path, duration, read_env
from llmgw.config.slurm import read_slurm
from llmgw.model.desired import Desired, Node, NodeState, Policy, Ssh
from llmgw.model.lock import Lock

_INHERITED = ("workdir", "python", "run_as", "container_runtime", "engines_budget_gb", "max_jobs")
_SHORTEST = {"start_timeout": 1, "hung_after": 1, "max_backoff": 1, "lease_timeout": 3}


def read_cluster(cluster: Entry, files: Files, lock: Lock) -> Desired:
    gateway = cluster.child("gateway")
    defaults = _with_settings(Node("", "", direct=gateway.get("direct", False)), cluster, files, lock)
    names = Names("a node")
    nodes = []
    for entry in cluster.children("nodes"):
        names.claim(entry["name"], entry, "name")
        nodes.append(_node(entry, defaults, files, lock))
    nodes.sort(key=lambda node: node.name)
    named = {node.name: node for node in nodes}
    return Desired(
        cluster["name"],
        tuple(nodes),
        policy=_policy(cluster.child("policy")),
        slurm=read_slurm(cluster.child("slurm"), named, lock) if "slurm" in cluster else None,
        gateway=read_gateway(gateway, files),
        shared_path=cluster.get("shared_path"),
    )


def _node(entry: Entry, defaults: Node, files: Files, lock: Lock) -> Node:
    if entry.get("local"):
        for key in ("host", "ssh"):
            if key in entry:
                entry.refuse(key, f'a local node has no "{key}"', 'remove it, or remove "local: true"')
    gpus = entry.get("gpus", {})
    return _with_settings(
        defaults,
        entry,
        files,
        lock,
        name=entry["name"],
        host=entry.get("host", entry["name"]),
        address=entry.get("address"),
        local=entry.get("local", False),
        excluded=tuple(gpus.get("exclude", ())),
        reserve_mib=gpus.get("reserve_mib", 0),
        labels=entry.get("labels", {}),
        state=NodeState(entry.get("state", "ready")),
    )


def _with_settings(base: Node, entry: Entry, files: Files, lock: Lock, **own: Any) -> Node:
    """Lays the settings that both the cluster and a node can have over those of `base`."""
    own |= {key: entry[key] for key in entry.data.keys() & _INHERITED}
    if "ssh" in entry:
        own["ssh"] = _ssh(base.ssh, entry.child("ssh"), files)
    if "weights" in entry:
        own["weights"] = replace(base.weights, **entry["weights"])
    for key in entry.data.keys() & {"env", "download_env"}:
        own[key] = {**getattr(base, key), **read_env(entry, files, key)}
    if "engines" in entry:
        engines = entry.child("engines")
        named = {name: read_engine(engines, name, base.engines.get(name), files, lock) for name in engines.data}
        own["engines"] = {**base.engines, **named}
    if "registries" in entry:
        own["registries"] = {**base.registries, **dict(read_registries(entry.child("registries"), files))}
    return Node(**vars(base) | own)  # as `replace` does, in half the time


def _ssh(base: Ssh, entry: Entry, files: Files) -> Ssh:
    values = dict(entry.data)
    for key in values.keys() & {"identity_file", "known_hosts", "config_file"}:
        values[key] = controller_path(entry, key, files)
    if "timeout" in values:
        values["timeout"] = duration(entry, "timeout", shortest=1)
    return replace(base, **values)


def _policy(entry: Entry) -> Policy:
    values = {
        key: duration(entry, key, _SHORTEST.get(key, 0)) if isinstance(value, str) else value
        for key, value in entry.data.items()
    }
    return Policy(**values)  # type: ignore[arg-type]
