"""Says why a replica or a job fits nowhere: what it needs, how many nodes fail for which cause, and the nearest."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from llmgw.model.desired import Model, Profile
from llmgw.model.text import count, some
from llmgw.planner.placement.feasibility import (
    Cause,
    Nearness,
    Requirements,
    Verb,
    Verdict,
    judge,
    profile_requirements,
)
from llmgw.planner.state.hosts import Gpu, GpuKind, Host, SizeRank

_HAS_ROOM = Cause(Verb.HAVE, "room for a part")
_TAKEN = Cause(Verb.HAVE, "a replica of it already (spread: node)")


class _MissRank(NamedTuple):
    """The highest is the nearest miss."""

    nearness: Nearness
    room: int
    gpu_size: SizeRank
    earliness: int  # minus the host's order


class Explainer:
    """It remembers its answers, so the hosts' bookings must not change while it is in use."""

    def __init__(self, hosts: Sequence[Host]) -> None:
        self._hosts = hosts
        self._said: dict[Requirements, str] = {}
        self._roomiest: dict[object, Host] = {}

    @cached_property
    def _alike(self) -> list[list[Host]]:
        """Hosts that get the same verdict for any replica are judged once, which keeps a large fleet cheap."""
        groups = defaultdict(list)
        for host in self._hosts:
            gpus = tuple((gpu.kind, gpu.usable, gpu.withheld) for gpu in host.gpus.values())
            groups[host.group, host.closed, gpus, host.node.reserve_mib].append(host)
        return list(groups.values())

    def why_model(self, model: Model, taken: frozenset[Host] = frozenset()) -> str:
        """`taken` has the hosts that `spread` keeps it from."""
        if len(model.profiles) == 1:
            return self._why_profile(model, model.profiles[0], taken)
        return ". ".join(f"Profile {each.name} {self._why_profile(model, each, taken)}" for each in model.profiles)

    def _why_profile(self, model: Model, profile: Profile, taken: frozenset[Host]) -> str:
        if profile.fatal_conflict:
            return f"cannot start: {profile.fatal_conflict}"
        requirements = profile_requirements(profile, tuple(sorted(model.node_selector.items())))
        if not taken:
            return self.why(requirements)
        others = [host for host in self._hosts if host not in taken]
        causes = [_tally(len(taken), _TAKEN), *([Explainer(others)._causes(requirements)] if others else [])]
        return f"needs {_need(requirements, None)}: {', '.join(causes)}"

    def why(self, requirements: Requirements, pinned_to: str | None = None) -> str:
        if requirements not in self._said:
            self._said[requirements] = self._causes(requirements)
        return f"needs {_need(requirements, pinned_to)}: {self._said[requirements]}"

    def _causes(self, requirements: Requirements) -> str:
        causes: Counter[Cause] = Counter()
        misses = []
        for hosts in [[host] for host in self._hosts] if requirements.is_job else self._alike:
            verdict = judge(requirements, hosts[0])
            host, room, with_room = hosts[0], 0, 0
            if verdict.nearness is Nearness.FEASIBLE and verdict.kind:
                host = self._roomiest_of(hosts, verdict.kind, requirements)
                room, needed = _room(host, verdict.kind, requirements), requirements.limit_mib or requirements.width
                if room >= needed:
                    with_room = sum(_room(other, verdict.kind, requirements) >= needed for other in hosts)
            elif verdict.nearness is Nearness.FEASIBLE:
                with_room = len(hosts)
            if with_room:
                causes[_HAS_ROOM] += with_room
            causes[verdict.cause] += len(hosts) - with_room
            misses.append((_MissRank(verdict.nearness, room, verdict.size_rank, -host.order), host, verdict))
        counts = ", ".join(_tally(number, cause) for cause, number in causes.most_common() if number)
        _, host, verdict = max(misses, key=lambda miss: miss[0])
        nearest = _nearest(host, verdict, requirements)
        return f"{counts}; nearest is {nearest}" if nearest else counts

    def _roomiest_of(self, hosts: list[Host], kind: GpuKind, requirements: Requirements) -> Host:
        key = hosts[0], len(hosts), kind, requirements.limit_mib and requirements.width
        if key not in self._roomiest:
            self._roomiest[key] = max(hosts, key=lambda host: _room(host, kind, requirements))
        return self._roomiest[key]


def _room(host: Host, kind: GpuKind, requirements: Requirements) -> int:
    """With a VRAM limit, the MiB that enough of the host's GPUs have free. Without one, its whole GPUs."""
    gpus = host.by_kind[kind]
    if requirements.limit_mib:
        return sorted(gpu.free for gpu in gpus)[-requirements.width]
    return sum(gpu.whole for gpu in gpus)


def _tally(number: int, cause: Cause) -> str:
    singular, plural = cause.verb.value
    return f"{count(number, 'node')} {singular if number == 1 else plural} {cause.text}"


def _need(requirements: Requirements, pinned_to: str | None) -> str:
    parts = [_gpu_need(requirements)] if requirements.need else []
    parts += [f"{requirements.cpus:g} CPUs"] if requirements.cpus else []
    parts += [f"{requirements.memory_mib} MiB of memory"] if requirements.memory_mib else []
    text = " and ".join(parts) or "a CPU"
    if requirements.nodes > 1:
        text += f" on each of {requirements.nodes} nodes"
    elif pinned_to:
        text += f" on {pinned_to}"
    if requirements.selector:
        text += f" where {', '.join(f'{key}={value}' for key, value in requirements.selector)}"
    return text


def _gpu_need(requirements: Requirements) -> str:
    need, width = requirements.need, requirements.width
    assert need
    title = f"{need.gpu_class} GPU" if need.gpu_class else "GPU"
    if not requirements.limit_mib:
        text = count(width, f"whole {title}")
    else:
        text = f"{requirements.limit_mib} MiB on " + (f"each of {width} {title}s" if width > 1 else f"one {title}")
    minimums = [f"{need.min_memory_gb:g} GB"] if need.min_memory_gb else []
    minimums += [f"compute capability {need.min_compute_capability}"] if need.min_compute_capability else []
    return f"{text} with at least {' and '.join(minimums)}" if minimums else text


def _nearest(host: Host, verdict: Verdict, requirements: Requirements) -> str | None:
    """None if there is nothing to add to the counts."""
    nearness, _, kind = verdict
    if nearness is Nearness.CLOSED:
        return f"{host.name}, which is {verdict.cause.text}"
    if nearness is Nearness.TRAINING:
        return f"{host.name}, which is training {some(sorted(name for name, _ in host.jobs.values()))}"
    if nearness is Nearness.TOO_SMALL:
        return None
    if nearness is Nearness.NO_SOFTWARE:
        assert requirements.build
        return f"{host.name}: {dict(host.lacking)[requirements.build].fix}"
    if not kind:
        return f"{host.name}: {host.seen.driver_error}" if host.seen.driver_error else None
    gpus = [gpu for gpu in host.gpus.values() if gpu.kind is kind and (gpu.usable or gpu.withheld)]
    if not gpus:
        seen = next(gpu.seen for gpu in host.gpus.values() if gpu.kind is kind)
        return f"{host.name}, whose GPU {seen.index} cannot be used: {seen.error or 'it is excluded'}"
    if nearness is Nearness.OLD_DRIVER:
        assert requirements.build
        return f"{host.name}, where {kind.unfit[requirements.build]}"
    if nearness is not Nearness.FEASIBLE:
        some_gpus = count(len(gpus), f"{kind.gpu_class} GPU")
        return f"{host.name}, with {some_gpus} of compute capability {kind.capability or 'unknown'}"
    gpus = host.by_kind[kind]
    full = [gpu for gpu in gpus if not gpu.fits(requirements.limit_mib)]
    if len(gpus) - len(full) >= requirements.width:
        return None
    return f"{host.name}, whose {_why_full(max(full, key=lambda gpu: gpu.free))}"


def _why_full(gpu: Gpu) -> str:
    seen, reserve_mib = gpu.seen, gpu.host.node.reserve_mib
    owners = sorted({allocation.owner for allocation in gpu.allocations})
    causes = [f"is taken by {some(owners)}"] if owners else []
    if seen.foreign_mib and (gpu.free > 0 or not owners):
        causes.append(f"has {seen.foreign_mib} MiB used by {some(seen.foreign_processes) or 'other processes'}")
    if reserve_mib and (gpu.free > 0 or not causes):
        causes.append(f"has {reserve_mib} MiB reserved")
    left = f", which leaves {gpu.free} MiB" if gpu.free > 0 else ""
    return f"GPU {seen.index} {' and '.join(causes) or 'is too small'}{left}"
