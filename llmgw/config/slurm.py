"""The `slurm` settings of cluster.yaml."""

from collections.abc import Mapping
from dataclasses import replace

from llmgw.config.entry import Entry, seconds
from llmgw.model.desired import Node
from llmgw.model.lock import Lock
from llmgw.model.slurm import Containers, Release, Slurm, Window
from llmgw.model.text import DAYS, did_you_mean, no_node

_ONLY_MANAGED = ("containers", "enroot", "pyxis", "nvidia_repository", "settings", "cgroup", "partition")
_ONLY_THE_SITES = ("names", "bin")
_OWN_SETTINGS = {
    *("authtype", "clustername", "include", "nodename", "partitionname", "plugstackconfig", "slurmuser", "nodes"),
    *("slurmctldhost", "slurmctldport", "slurmdspooldir", "statesavelocation"),
}


def read_slurm(entry: Entry, nodes: Mapping[str, Node], lock: Lock) -> Slurm:
    """Settings are checked even while Slurm is off, but for the nodes that they name, which may have left."""
    managed = entry["managed"]
    for key in _ONLY_THE_SITES if managed else _ONLY_MANAGED:
        if entry.get(key):
            entry.refuse(key, f'"{key}" does nothing with "managed: {str(managed).lower()}"')
    for part in map(entry.child, ("settings", "partition")):
        for key in part.data:
            if key.lower() in _OWN_SETTINGS:
                part.refuse(key, f"{key} cannot be set: it would fight llmgw's own settings")
    requeue_after = seconds(entry["requeue_after"]) if "requeue_after" in entry else None
    off = Slurm(managed, requeue_after=requeue_after, bin=entry.get("bin"))
    if not entry.get("enabled", True):
        return off
    members = _named(entry, "nodes", nodes, nodes)
    controller, pool = entry.get("controller"), entry.child("on_demand")
    if controller is None and managed:
        entry.refuse("managed", '"controller" is missing', "name the node that runs slurmctld")
    elif controller is not None and controller not in nodes:
        entry.refuse("controller", *no_node(controller, nodes))
    elif managed:
        _check_addresses(entry, [nodes[name] for name in {*members, controller}])
    lent, lent_gpus = _lent(entry, "lent", nodes, members)
    pooled, pool_gpus = _lent(pool, "nodes", nodes, members)
    return replace(
        off,
        controller=controller,
        nodes=_names(entry.child("names"), members),
        lent=lent,
        lent_gpus=lent_gpus,
        windows=tuple(_window(window, nodes, members) for window in entry.children("windows")),
        pool=pooled,
        pool_gpus=pool_gpus,
        placeholder_args=tuple(entry.get("placeholder_args", ())),
        min_stay=seconds(pool.get("min_stay", "30m")),
        containers=_containers(entry, lock) if entry.get("containers") else None,
        abandon_queue_of=entry.get("abandon_queue_of"),
        **{key: entry.get(key, {}) for key in ("settings", "cgroup", "partition")},
    )


def _named(
    entry: Entry, key: str, nodes: Mapping[str, Node], allowed: Mapping[str, Node] | tuple[str, ...]
) -> tuple[str, ...]:
    names, within = entry.get(key, ()), set(allowed)
    if names == "all":
        return tuple(sorted(within))
    names = [item if isinstance(item, str) else item["node"] for item in names]
    for index, name in enumerate(names):
        if name not in nodes:
            entry.refuse((key, index), *no_node(name, nodes))
        elif name not in within:
            entry.refuse((key, index), f"{name} is not in slurm.nodes", "only a node of Slurm's can be lent to it")
    return tuple(sorted(within.intersection(names)))


def _lent(
    entry: Entry, key: str, nodes: Mapping[str, Node], members: tuple[str, ...]
) -> tuple[tuple[str, ...], dict[str, int]]:
    """The nodes, and how many GPUs of each that is not lent whole."""
    amounts: dict[str, int | None] = {}
    for index, item in enumerate(items if isinstance(items := entry.get(key), list) else ()):
        name, gpus = (item, None) if isinstance(item, str) else (item["node"], item.get("gpus"))
        if amounts.setdefault(name, gpus) != gpus:
            entry.refuse((key, index), f"{name} is listed twice, with different numbers of GPUs")
    return _named(entry, key, nodes, members), {name: int(gpus) for name, gpus in sorted(amounts.items()) if gpus}


def _names(entry: Entry, members: tuple[str, ...]) -> dict[str, str]:
    names = {name: entry.get(name, name) for name in members}
    for name, theirs in entry.data.items():
        if name not in names:
            entry.refuse(name, f"{name} is not in slurm.nodes", did_you_mean(name, names))
        elif list(names.values()).count(theirs) > 1:
            entry.refuse(name, f'two nodes would be "{theirs}" in Slurm')
    return names


def _check_addresses(entry: Entry, machines: list[Node]) -> None:
    for node in machines:
        if len(machines) > 1 and node.local and not node.address:
            entry.refuse("nodes", f"Slurm's other machines cannot reach {node.name}", 'give that node an "address"')


def _window(entry: Entry, nodes: Mapping[str, Node], members: tuple[str, ...]) -> Window:
    from zoneinfo import ZoneInfo, available_timezones

    zone = entry["timezone"]
    try:
        ZoneInfo(zone)
    except (KeyError, ValueError, OSError):
        hint = did_you_mean(zone, available_timezones()) or "a time zone is named as in Europe/Berlin, or UTC"
        entry.refuse("timezone", f'there is no time zone named "{zone[:60]}"', hint)
    day, _, closes = entry["to"].rpartition(" ")
    lent, gpus = _lent(entry, "nodes", nodes, members)
    return Window(
        nodes=lent,
        gpus=gpus,
        days=tuple(sorted({DAYS.index(name) for name in entry.get("days", DAYS)})),
        opens=_minutes(entry["from"]),
        closes=_minutes(closes),
        timezone=zone,
        closing_day=DAYS.index(day) if day else None,
        reserve=entry.get("reserve", False),
    )


def _minutes(time: str) -> int:
    hours, minutes = time.split(":")
    return 60 * int(hours) + int(minutes)


def _containers(entry: Entry, lock: Lock) -> Containers:
    def release(name: str, usual: Release) -> Release:
        own = entry.child(name)
        version = own.get("version", usual.version)
        digests = own.get("sha256") or lock.slurm.get(f"{name} {version}", {}).values()
        return Release(version, own.get("url", usual.url).rstrip("/"), tuple(sorted(digests)))

    usual = Containers()
    return Containers(
        release("enroot", usual.enroot),
        release("pyxis", usual.pyxis),
        entry.get("nvidia_repository", usual.nvidia_repository).rstrip("/"),
    )
