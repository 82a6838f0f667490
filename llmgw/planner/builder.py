"""Writes the steps, and works out what each must wait for."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from hashlib import blake2s
from itertools import count
from typing import Any

from llmgw.engines import ENGINES
from llmgw.engines.memory import CUDA_CONTEXT_MIB
from llmgw.model.plan import Wait
from llmgw.model.steps.base import Step
from llmgw.model.steps.replicas import Await, Start, Stop
from llmgw.planner.jobs.adapters import Serving
from llmgw.planner.placement.search import Placement
from llmgw.planner.state.capacity import Allocation, Capacity, Gpu, Host
from llmgw.planner.state.classification import Classifier, Replica

Ids = tuple[int, ...]
_NO_ADAPTERS = Serving()


@dataclass(slots=True)
class _Timeline:
    """One GPU. A start that fits in what is free before any step need not wait; any other waits for every stop."""

    spare: int
    stops: Ids = ()


class PlanBuilder:
    def __init__(self, capacity: Capacity, classifier: Classifier) -> None:
        self.steps: list[Step] = []
        self.waiting: list[Wait] = []
        self.warnings: list[str] = []
        self.starts: dict[str, list[int]] = defaultdict(list)  # by model
        self.stops: dict[Host, list[int]] = defaultdict(list)
        self.gates: dict[str, Ids] = {}  # by node, what must succeed before anything starts there
        self._classifier = classifier
        self._awaited: dict[Replica, list[int]] = {}
        self._free = [gpu.free for gpu in capacity.gpus]
        self._timelines: dict[Gpu, _Timeline] = {}
        self._names: dict[Placement, str] = {}

    def add(self, kind: type[Step], after: Iterable[int] = (), /, **fields: Any) -> int:
        self.steps.append(kind(id=len(self.steps) + 1, after=tuple(sorted(set(after))), **fields))
        return len(self.steps)

    def name(self, placement: Placement) -> str:
        """The same placement gets the same id in every plan, so a reviewed plan and its apply agree."""
        if placement not in self._names:
            host, gpus = placement.spots[0]
            seed = (
                f"{self._classifier.digests.of(placement.profile, host.node)} {host.name} {gpus and gpus[0].seen.index}"
            )
            for n in count():
                id = f"{placement.model}-{blake2s(f'{seed} {n}'.encode(), digest_size=3).hexdigest()}"
                if id not in self._classifier.ids:
                    break
            self._names[placement] = id
            self._classifier.ids.add(id)
        return self._names[placement]

    def start(self, placement: Placement, after: Ids = ()) -> Ids:
        request, profile, id = placement.request, placement.profile, self.name(placement)
        after += self.room_for(placement)
        workflow, failures = profile.workflow, request.replica_set.failures
        serving = (ENGINES[profile.engine].serves_adapters and request.replica_set.serving) or _NO_ADAPTERS
        steps = tuple(
            self.add(
                Start,
                after,
                node=host.name,
                reason=request.reason,
                model=placement.model,
                replica=id,
                profile=profile.placed_name(gpus[0].kind.gpu_class if gpus else ""),
                gpus=tuple([gpu.seen.index for gpu in gpus]),
                source=profile.source,
                workflow=workflow and workflow.path,
                checkpoint=workflow and workflow.checkpoint,
                share_mib=placement.limit_mib,
                rank=rank,
                parts=len(placement.spots),
                digest=self._classifier.digests.of(profile, host.node),
                definition=request.replica_set.definition,
                replaces=request.replaces and request.replaces.id,
                attempt=failures.in_a_row + 1,
                crashes=failures.crashes,
                adapters=serving.adapters,
                lora_rank=serving.rank if ENGINES[profile.engine].hot_loads else 0,
            )
            for rank, (host, gpus) in enumerate(placement.spots)
        )
        self.starts[placement.model] += steps
        if not (
            profile.need
            or ENGINES[profile.engine].installs_for_cpu
            or profile.settings_on(placement.spots[0][0].node).command
        ):
            advice = f'add "gpu: {{}}" to its profile, or set engines.{profile.engine}.command'
            self.warnings.append(
                f"{placement.model} will fail: the {profile.engine} that llmgw installs needs a GPU; {advice}"
            )
        if any(conflict.key in ("gpu_memory_mib", "gpu_class") for conflict in profile.conflicts):
            return steps  # the config's own warning says that it may not fit
        if profile.estimate and placement.gpus:
            self._check_fit(placement, *profile.estimate)
        elif placement.limit_mib and placement.limit_mib < CUDA_CONTEXT_MIB:
            self.warnings.append(
                f"{placement.model} may not fit: its VRAM limit is {placement.limit_mib} MiB, and CUDA alone takes more"
            )
        return steps

    def _check_fit(self, placement: Placement, needed: int, account: str) -> None:
        gpu = min(placement.gpus, key=lambda gpu: gpu.usable_mib)
        if placement.limit_mib and needed > placement.limit_mib:
            given = f"its VRAM limit is {placement.limit_mib} MiB; raise gpu_memory_mib, or make it auto"
        elif needed > gpu.usable_mib:
            given = f"it is given {gpu.kind.gpu_class} GPUs; raise min_memory_gb or gpus_per_node"
        else:
            return
        self.warnings.append(f"{placement.model} may not fit: it needs about {account} of each GPU, and {given}")

    def await_(self, replicas: list[Replica]) -> Ids:
        for replica in replicas:
            for host, part in replica.parts if replica not in self._awaited else ():
                step = self.add(
                    Await, node=host.name, reason="it is starting already", model=part.model, replica=replica.id
                )
                self._awaited.setdefault(replica, []).append(step)
        return tuple(step for replica in replicas for step in self._awaited[replica])

    def restore(self, replica: Replica, reason: str) -> None:
        after = self.room_for(replica.allocation)
        for host, part in replica.parts:
            kept = {
                key: getattr(part, key) for key in ("model", "profile", "gpus", "share_mib", "rank", "parts", "digest")
            }
            self.add(
                Start, after, node=host.name, reason=reason, replica=replica.id, source=None, restored=True, **kept
            )

    def stop(
        self, replica: Replica, reason: str, after: Ids = (), room_for: Placement | None = None, standby: bool = False
    ) -> Ids:
        """Parts on unreachable nodes are left for when those return."""
        steps = []
        for (host, part), (_, gpus) in zip(replica.parts, replica.allocation.spots, strict=True):
            if host.seen.reachable:
                own = {"model": part.model, "replica": replica.id, "gpus": part.gpus, "standby": standby}
                steps.append(
                    self.add(
                        Stop, after, node=host.name, reason=reason, room_for=room_for and self.name(room_for), **own
                    )
                )
                self.frees(steps[-1], host, gpus)
        return tuple(steps)

    def frees(self, step: int, host: Host, gpus: tuple[Gpu, ...]) -> None:
        self.stops[host].append(step)
        for gpu in gpus:
            self._timeline(gpu).stops += (step,)

    def _timeline(self, gpu: Gpu) -> _Timeline:
        return self._timelines.get(gpu) or self._timelines.setdefault(gpu, _Timeline(self._free[gpu.order]))

    def room_for(self, allocation: Allocation) -> Ids:
        after = tuple(id for host, _ in allocation.spots for id in self.gates.get(host.name, ())) if self.gates else ()
        for gpu in allocation.gpus:
            timeline, cost = self._timeline(gpu), gpu.cost(allocation.limit_mib)
            if cost > timeline.spare:
                after += timeline.stops
            timeline.spare = max(0, timeline.spare - cost)
        return after
