"""The files of llmgw's own Slurm."""

import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping

from llmgw.model.desired import Node
from llmgw.model.gpus import gres_type
from llmgw.model.slurm import Slurm
from llmgw.model.snapshot import SeenNode

PORT = 6817
PLUGSTACK = "required /usr/local/lib/slurm/spank_pyxis.so\n"
MEMORY_PERCENT = 97  # a kernel update can cost some memory, and Slurm refuses a node with less than declared
# slurmctld does not start with no node at all.
_PLACEHOLDER = "NodeName=llmgw-placeholder NodeAddr=127.0.0.1 Port=1 State=FUTURE"
_TOPOLOGY = re.compile(r"\b(?:CPUs|Boards|SocketsPerBoard|CoresPerSocket|ThreadsPerCore)=\d+")
_SETTINGS = {
    "AuthType": "auth/munge",
    "SlurmUser": "slurm",
    "SlurmctldPort": str(PORT),
    "StateSaveLocation": "/var/lib/llmgw-slurm/state",
    "SlurmdSpoolDir": "/var/lib/llmgw-slurm/spool",
    "SlurmctldPidFile": "/run/slurmctld.pid",
    "SlurmdPidFile": "/run/slurmd.pid",
    "ProctrackType": "proctrack/cgroup",
    "TaskPlugin": "task/cgroup,task/affinity",
    "SchedulerType": "sched/backfill",
    "SelectType": "select/cons_tres",
    "SelectTypeParameters": "CR_Core",
    "GresTypes": "gpu",
    "MpiDefault": "none",
    "ReturnToService": "1",  # with 2, a node that an administrator set down would come back by itself
    "Prolog": "/var/lib/llmgw-slurm/guard",
}
_NEEDED = {"SlurmctldParameters": "enable_configless", "SchedulerParameters": "nohold_on_prolog_fail"}
_CGROUP = {"ConstrainCores": "yes", "ConstrainDevices": "yes"}
_PARTITION = {"Default": "YES", "MaxTime": "INFINITE", "State": "UP"}


def node_lines(node: Node, seen: SeenNode) -> list[str]:
    """The node's line of slurm.conf, then its lines of gres.conf. Empty until its hardware is known."""
    hardware = (seen.slurm.hardware if seen.slurm else None) or ""
    memory = re.search(r"\bRealMemory=(\d+)", hardware)
    if not memory or seen.driver_error:
        return []
    gpus = [gpu for gpu in seen.gpus if not gpu.error and not node.excludes(gpu.index, gpu.uuid)]
    devices = sorted((gpu.index if gpu.minor is None else gpu.minor, gres_type(gpu.name)) for gpu in gpus)
    gres = ",".join(f"gpu:{kind}:{number}" for kind, number in Counter(kind for _, kind in devices).items())
    settings = [f"NodeName={node.name}", f"NodeAddr={seen.address_of(node)}", *_TOPOLOGY.findall(hardware)]
    settings += [f"RealMemory={int(memory[1]) * MEMORY_PERCENT // 100}", *([f"Gres={gres}"] if gres else [])]
    return [
        " ".join(settings),
        *(f"{settings[0]} Name=gpu Type={kind} File=/dev/nvidia{minor}" for minor, kind in devices),
    ]


def by_node(lines: Iterable[str]) -> dict[str, list[str]]:
    found = defaultdict(list)
    for line in lines:
        if line != _PLACEHOLDER:
            found[line.partition(" ")[0].partition("=")[2]].append(line)
    return dict(found)


def controller_files(cluster: str, slurm: Slurm, host: str, nodes: Mapping[str, list[str]]) -> dict[str, str]:
    lines = [line for name in sorted(nodes) for line in nodes[name]]
    own = {key.lower(): value for key, value in slurm.settings.items()}
    needed = {key: ",".join(filter(None, (word, own.get(key.lower())))) for key, word in _NEEDED.items()}
    settings = {"ClusterName": cluster.lower(), "SlurmctldHost": host, **_SETTINGS}
    if slurm.lends_gpus:
        settings |= _memory_settings(lines, own)
    partition = _merged({"PartitionName": "llmgw", "Nodes": "ALL", **_PARTITION}, slurm.partition)
    return {
        "slurm.conf": _text(
            *_merged(settings, slurm.settings, needed),
            *([line for line in lines if " Name=gpu " not in line] or [_PLACEHOLDER]),
            " ".join(partition),
        ),
        "gres.conf": _text(*(line for line in lines if " Name=gpu " in line)),
        "cgroup.conf": _text(*_merged(_CGROUP, slurm.cgroup)),
    }


def _memory_settings(lines: Iterable[str], own: Container[str]) -> dict[str, str]:
    """Placeholder jobs keep memory only if Slurm allocates it. A job that names none would then take a whole node's."""
    sizes = filter(None, (re.search(r" CPUs=(\d+) .*RealMemory=(\d+)", line) for line in lines))
    per_cpu = min((int(size[2]) // int(size[1]) for size in sizes), default=0)
    default = {"DefMemPerCPU": str(per_cpu)} if per_cpu and "defmempernode" not in own else {}
    return {"SelectTypeParameters": "CR_Core_Memory", **default}


def _merged(*layers: Mapping[str, str]) -> list[str]:
    """Slurm's keys are case-insensitive. An empty value removes a setting."""
    pairs = {key.lower(): (key, value) for layer in layers for key, value in layer.items()}
    return [f"{key}={value}" for key, value in pairs.values() if value]


def _text(*lines: str) -> str:
    return "\n".join(["# Written by llmgw, which puts back what is changed here. Edit cluster.yaml.", *lines, ""])
