"""Says why a replica fits nowhere: what it needs, how many nodes fell to which cause, and the nearest miss."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from llmgw.model.desired import Model, Profile
from llmgw.model.gpus import shortfall
from llmgw.model.text import count, some
from llmgw.planner.state.capacity import Capacity, Gpu, GpuKind, Host
from llmgw.planner.state.drivers import build

# How near a miss each cause is. The first are about what a node is, the last about how it is used now.
_SELECTOR, _NO_GPU, _GPUS, _TOO_FEW, _DRIVER, _CLOSED, _FULL = range(7)
Verdict = tuple[int, str, GpuKind | None]  # how near, the cause in the plural, and the GPUs it is about
_SINGULAR = {"have": "has", "are": "is", "do": "does"}


class Explainer:
    """For the board as the plan leaves it. Nodes that are alike are judged once, so it is cheap for a large fleet."""

    def __init__(self, capacity: Capacity) -> None:
        self._groups: dict[object, list[Host]] = defaultdict(list)
        for host in capacity.hosts:
            gpus = tuple((gpu.kind, gpu.usable) for gpu in host.gpus.values())
            self._groups[host.labels, host.closed, gpus, host.node.reserve_mib].append(host)
        self._said: dict[object, str] = {}
        self._roomiest: dict[object, tuple[int, Host]] = {}

    def why(self, model: Model) -> str:
        selector = model.node_selector
        if len(model.profiles) == 1:
            return self._profile(model.profiles[0], selector)
        return ". ".join(f"Profile {profile.name} {self._profile(profile, selector)}" for profile in model.profiles)

    def _profile(self, profile: Profile, selector: Mapping[str, str]) -> str:
        if profile.obstacle:
            return f"cannot start: {profile.obstacle}"
        key = (
            profile.need,
            profile.gpus_per_node,
            profile.nodes,
            profile.share_mib,
            build(profile),
            *sorted(selector.items()),
        )
        if key not in self._said:
            verdicts = [(_judge(hosts[0], profile, selector), hosts) for hosts in self._groups.values()]
            causes: Counter[str] = Counter()
            misses = []
            for (nearness, cause, kind), hosts in verdicts:
                room, host = self._roomiest_of(hosts, kind, profile) if kind and nearness == _FULL else (0, hosts[0])
                if nearness == _FULL and (not kind or room >= (profile.share_mib or profile.gpus_per_node)):
                    fitting = sum(
                        not kind or _room(other, kind, profile) >= (profile.share_mib or profile.gpus_per_node)
                        for other in hosts
                    )
                    causes["have room for a part"] += fitting
                    causes[cause] += len(hosts) - fitting
                else:
                    causes[cause] += len(hosts)
                misses.append(((nearness, room, kind.size_rank[:2] if kind else (0, 0), -host.order), host, kind))
            counts = ", ".join(tally(number, cause) for cause, number in causes.most_common() if number)
            (nearness, *_), host, kind = max(misses, key=lambda miss: miss[0])
            nearest = _miss(nearness, host, kind, profile)
            self._said[key] = f"needs {_need(profile, selector)}: {counts}" + (
                f"; nearest is {nearest}" if nearest else ""
            )
        return self._said[key]

    def _roomiest_of(self, hosts: list[Host], kind: GpuKind, profile: Profile) -> tuple[int, Host]:
        key = hosts[0], kind, profile.share_mib and profile.gpus_per_node
        if key not in self._roomiest:
            host = max(hosts, key=lambda host: _room(host, kind, profile))
            self._roomiest[key] = _room(host, kind, profile), host
        return self._roomiest[key]


def _room(host: Host, kind: GpuKind, profile: Profile) -> int:
    """For a share, the MiB that enough of its GPUs have free; else its whole GPUs."""
    gpus = host.by_kind[kind]
    if profile.share_mib:
        return sorted(gpu.free for gpu in gpus)[-profile.gpus_per_node]
    return sum(gpu.whole for gpu in gpus)


def _judge(host: Host, profile: Profile, selector: Mapping[str, str]) -> Verdict:
    if not host.node.matches(selector):
        return _SELECTOR, "do not match the node_selector", None
    if host.closed and (not profile.need or not (host.gpus or host.seen.reachable)):
        return _CLOSED if not profile.need else _NO_GPU, f"are {host.closed}", None
    if not profile.need:
        return _FULL, "", None
    verdicts: list[Verdict] = [(_NO_GPU, "have no GPU", None)]
    for kind in dict.fromkeys(gpu.kind for gpu in host.gpus.values()):
        usable = host.by_kind.get(kind, [])
        if not usable:
            verdicts.append((_GPUS, "have GPUs that are excluded or faulty", kind))
        elif short := shortfall(profile.need, kind.gpu_class, kind.capability):
            verdicts.append((_GPUS, f"have {short}", kind))
        elif usable[0].seen.memory_mib - host.node.reserve_mib < (profile.share_mib or 1):
            verdicts.append((_GPUS, "have smaller GPUs", kind))
        elif build(profile) in dict(kind.unfit):
            verdicts.append((_DRIVER, "have a driver or GPUs too old for the engine", kind))
        elif len(usable) < profile.gpus_per_node:
            verdicts.append((_TOO_FEW, "have too few such GPUs", kind))
        else:
            verdicts.append((_CLOSED, f"are {host.closed}", kind) if host.closed else (_FULL, "are full", kind))
    return max(verdicts, key=lambda verdict: (verdict[0], verdict[2].size_rank[:2] if verdict[2] else (0, 0)))


def tally(number: int, cause: str) -> str:
    verb, _, rest = cause.partition(" ")
    return f"{count(number, 'node')} {_SINGULAR[verb] if number == 1 else verb} {rest}"


def _need(profile: Profile, selector: Mapping[str, str]) -> str:
    need, width = profile.need, profile.gpus_per_node
    words = "a CPU"
    if need:
        title = f"{need.gpu_class} GPU" if need.gpu_class else "GPU"
        if profile.share_mib:
            words = (
                f"{profile.share_mib} MiB on {f'each of {width}' if width > 1 else 'one'} {title}{'s' * (width > 1)}"
            )
        else:
            words = count(width, f"whole {title}")
        limits = [f"{need.min_memory_gb:g} GB"] if need.min_memory_gb else []
        limits += [f"compute capability {need.min_compute_capability}"] if need.min_compute_capability else []
        words += f" with at least {' and '.join(limits)}" if limits else ""
    words += f" on each of {profile.nodes} nodes" if profile.nodes > 1 else ""
    return words + (f" where {', '.join(f'{k}={v}' for k, v in sorted(selector.items()))}" if selector else "")


def _miss(nearness: int, host: Host, kind: GpuKind | None, profile: Profile) -> str:
    if nearness == _CLOSED:
        return f"{host.name}, which is {host.closed}"
    if not kind:
        return f"{host.name}: {host.seen.driver_error}" if host.seen.driver_error else ""
    gpus = host.by_kind.get(kind)
    if not gpus:
        seen_gpu = next(gpu.seen for gpu in host.gpus.values() if gpu.kind is kind)
        return f"{host.name}, whose GPU {seen_gpu.index} cannot be used: {seen_gpu.error or 'it is excluded'}"
    if nearness == _DRIVER:
        return f"{host.name}, where {dict(kind.unfit)[build(profile)]}"
    if nearness < _FULL:
        some_gpus = count(len(gpus), f"{kind.gpu_class} GPU")
        return f"{host.name}, with {some_gpus} of compute capability {kind.capability or 'unknown'}"
    taken = [gpu for gpu in gpus if not gpu.fits(profile.share_mib)]
    if len(gpus) - len(taken) >= profile.gpus_per_node:
        return ""
    return f"{host.name}, whose {blocked(max(taken, key=lambda gpu: gpu.free))}"


def blocked(gpu: Gpu) -> str:
    seen_gpu = gpu.seen
    causes = (
        [f"is taken by {some(sorted({allocation.model for allocation in gpu.allocations}))}"] if gpu.allocations else []
    )
    if seen_gpu.foreign_mib and (gpu.free > 0 or not gpu.allocations):
        causes.append(f"has {seen_gpu.foreign_mib} MiB used by {some(seen_gpu.foreign_processes) or 'other processes'}")
    if gpu.host.node.reserve_mib and (gpu.free > 0 or not causes):
        causes.append(f"has {gpu.host.node.reserve_mib} MiB reserved")
    left = f", which leaves {gpu.free} MiB" if gpu.free > 0 else ""
    return f"GPU {seen_gpu.index} {' and '.join(causes) or 'is too small'}{left}"
