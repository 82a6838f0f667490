"""Which GPU each of Slurm's indexes stands for. Slurm tells only indexes, which follow from gres.conf."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from llmgw.agent import nvml
from llmgw.agent.slurm import fields, machine
from llmgw.agent.slurm.fields import Fields
from llmgw.protocol.errors import Refusal

_MOST_INCLUDES = 8  # deep


def config_folder(config: Fields) -> Path:
    """Where this node's slurmd has its files."""
    if (machine.CACHED_CONFIG / "slurm.conf").exists():
        return machine.CACHED_CONFIG
    return Path(os.environ.get("SLURM_CONF") or config.get("SLURM_CONF") or machine.CONFIG / "slurm.conf").parent


def uuids_by_index(node: Fields, folder: Path, gpus: Sequence[nvml.Gpu]) -> list[str]:
    """Raises Refusal unless the order is certain.

    slurmd takes the lines of gres.conf type by type, in the order of the node's `Gres`. With AutoDetect it sorts the
    devices instead: as NVML counts them, or else by their number.
    """
    name, declared = node["NodeName"], fields.gpu_counts(node.get("Gres", ""))
    if not (total := sum(number for _, number in declared)):
        raise Refusal(f"Slurm declares no GPU on {name}", fix="give the node its Gres in slurm.conf and gres.conf")
    path, kinds = folder / "gres.conf", [kind for kind, _ in declared]
    lines = [line for line in _lines(path) if name in fields.hosts(line.get("nodename", name))]
    detect = [
        line["autodetect"].lower()
        for line in sorted(lines, key=lambda line: "nodename" in line)
        if "autodetect" in line
    ]
    devices = [
        (_minor(file), line.get("type", "").lower())
        for line in lines
        if line.get("name") == "gpu"
        for file in fields.hosts(line.get("file", ""))
    ]
    by_minor = {gpu.index if gpu.minor is None else gpu.minor: gpu for gpu in gpus}
    if detect[-1:] not in ([], ["off"]):
        devices = sorted(devices or [(minor, "") for minor in by_minor])
        if detect[-1] == "nvml":
            devices.sort(key=lambda device: by_minor[device[0]].index if device[0] in by_minor else -1)
    else:
        devices.sort(key=lambda device: kinds.index(device[1]) if device[1] in kinds else 0)
    if len(devices) != total or not all(minor in by_minor for minor, _ in devices):
        fix = "list each of Slurm's GPUs there as File=/dev/nvidiaN; a GPU that MIG divides cannot be lent by itself"
        raise Refusal(f"{path} does not tell which of the GPUs here are the {total} that Slurm has", fix=fix)
    _check_types([kind for _, kind in devices], fields.gpu_indexes(node.get("GresUsed", "")), path)
    return [by_minor[minor].uuid for minor, _ in devices]


def _check_types(kinds: Sequence[str], allocated: Mapping[int, str], path: Path) -> None:
    for index, kind in allocated.items():
        if index >= len(kinds) or not (kinds[index] in kind or kind in kinds[index]):
            raise Refusal(f"Slurm does not count the GPUs as {path} lists them", fix="restart slurmd there")


def _minor(file: str) -> int:
    found = re.fullmatch(r"/dev/nvidia(\d+)", os.path.realpath(file))
    return int(found[1]) if found else -1


def _lines(path: Path, depth: int = 0) -> Iterator[Fields]:
    try:
        text = path.read_text(errors="replace")
    except OSError as error:
        raise Refusal(f"{path} cannot be read: {error.strerror}", fix="let the SSH user read it") from None
    for line in re.sub(r"#.*", "", text).replace("\\\n", "").splitlines():
        included = re.fullmatch(r"\s*include\s+(\S+)\s*", line, re.IGNORECASE)
        if included and depth < _MOST_INCLUDES:
            yield from _lines(path.parent / included[1], depth + 1)
        else:
            yield {key.lower(): word.strip('"') for key, word in re.findall(r"(\w+)\s*=\s*(\S+)", line)}
