"""Writes a first config from what existing machines report, for `llmgw init`."""

import json
import re
from collections import Counter
from urllib.parse import urlsplit

from llmgw.control.fleet.connections import Fleet
from llmgw.control.fleet.observe import Observer
from llmgw.engines import starter
from llmgw.model.desired import Desired, Node, Ssh
from llmgw.model.errors import LlmgwError
from llmgw.model.gpus import gib, gpu_class_of
from llmgw.model.snapshot import SeenNode
from llmgw.protocol.admission import is_idle

# Open models that need no token, each with the GiB of VRAM that it needs at this context length. Largest first.
CONTEXT_LENGTH = 8192
_CHAT_MODELS = (
    ("Qwen/Qwen3-32B", 80),
    ("Qwen/Qwen3-14B", 40),
    ("Qwen/Qwen3-8B", 22),
    ("Qwen/Qwen3-4B", 14),
    ("Qwen/Qwen3-0.6B", 6),
)
_SCHEMA = "# yaml-language-server: $schema=../.schemas/model.schema.json"


def nodes_of(hosts: list[str]) -> list[Node]:
    """Each host is `[USER@]HOST[:PORT]`, or `local`."""
    nodes: list[Node] = []
    for text in hosts:
        try:
            parts = urlsplit(f"ssh://{text}")
            ssh, host = Ssh(parts.username, parts.port), re.sub(r":\d+$", "", text.rpartition("@")[2]).strip("[]")
        except ValueError:
            host = ""
        if not re.fullmatch(r"[A-Za-z0-9_:][A-Za-z0-9._:%-]*", host):
            raise LlmgwError(f'--node: "{text}" is not [USER@]HOST[:PORT]')
        name = (
            re.sub(r"[^A-Za-z0-9]+", "-", host if host[0].isdigit() else host.partition(".")[0]).strip("-")[:55]
            or "node"
        )
        taken = sum(node.name.partition(".")[0] == name for node in nodes)
        nodes.append(Node(f"{name}.{taken + 1}" if taken else name, host, local=text == "local", ssh=ssh))
    return nodes


def observe_nodes(cluster: str, nodes: list[Node]) -> dict[str, SeenNode]:
    with Fleet(Desired(cluster, tuple(nodes))) as fleet:
        fleet.connect()
        seen = Observer(fleet).snapshot(store_last_seen=False).node_named
    if unreachable := [f"  {node.name}: {seen[node.name].error}" for node in nodes if not seen[node.name].reachable]:
        raise LlmgwError("\n".join(["nothing was written, since not every machine answers:", *unreachable]))
    return dict(seen)


def node_lines(node: Node, seen: SeenNode) -> list[str]:
    classes = Counter(gpu_class_of(gpu.name, gpu.memory_mib) for gpu in seen.gpus if gpu.name)
    gpus = ", ".join(f"{number} x {name}" for name, number in classes.items()) or seen.driver_error or "no GPU"
    facts = f"{seen.cpus} CPUs, {gib(seen.memory_mib)} GiB, {gpus}" + (f", CUDA {seen.cuda}" if seen.cuda else "")
    ssh = {key: value for key, value in (("user", node.ssh.user), ("port", node.ssh.port)) if value}
    lines = [f"  # {facts}", f"  - name: {node.name}"]
    lines += ["    local: true"] if node.local else [f"    host: {json.dumps(node.host)}"] * (node.host != node.name)
    lines += [f"    ssh: {json.dumps(ssh)}"] if ssh else []
    for gpu in seen.gpus:
        if gpu.error or not is_idle(gpu.foreign_mib):
            why = gpu.error or f"{gpu.foreign_mib} MiB are in use"
            lines.append(f"    # gpus: {{exclude: [{gpu.index}]}}   # to leave GPU {gpu.index} alone: {why}")
    return [" ".join(line.splitlines()) for line in lines]


def chat_model(nodes: list[SeenNode]) -> str | None:
    """A catalog file for the largest model that fits a free GPU.

    It has a profile for each engine that is needed to use all such GPUs.
    """
    free = [
        (gib(gpu.memory_mib), engine)
        for seen in nodes
        for gpu in seen.gpus
        if not gpu.error and is_idle(gpu.foreign_mib) and (engine := starter.for_gpu(seen.cuda, gpu))
    ]
    repo, least = next(
        ((repo, least) for repo, least in _CHAT_MODELS if any(size >= least for size, _ in free)), (None, 0)
    )
    if not repo:
        return None
    engines = Counter(engine for size, engine in free if size >= least)
    lines = [_SCHEMA, "# The largest of its family that the free GPUs take.", "name: chat"]
    lines += [f"source: hf://{repo}", f"replicas: 1                 # there is room for {engines.total()}", "profiles:"]
    for engine in sorted(engines, reverse=True):
        why = "" if engine == starter.PREFERRED else f"        # {starter.WHY_NOT_PREFERRED}"
        lines += [
            f"  - name: {engine}",
            f"    engine: {engine}{why}",
            f"    priority: {int(engine == starter.PREFERRED)}",
        ]
        lines += [f"    gpu: {{min_memory_gb: {least}}}", f"    context_length: {CONTEXT_LENGTH}"]
    return "\n".join(lines) + "\n"
