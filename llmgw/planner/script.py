"""Writes the steps, and works out what each must wait for."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from hashlib import blake2s
from itertools import count
from typing import Any

from llmgw.engines import ENGINES
from llmgw.engines.memory import CUDA_CONTEXT_MIB
from llmgw.model.plan import Await, Start, Step, Stop, Wait
from llmgw.planner.board import Board, Claim, Host, Slot
from llmgw.planner.census import Census, Unit
from llmgw.planner.search import Placement
from llmgw.planner.training.adapters import Serving

Ids = tuple[int, ...]
_NO_ADAPTERS = Serving()


@dataclass(slots=True)
class _Timeline:
    """One card. A start that fits in what is free before any step need not wait; any other waits for every stop."""

    spare: int
    stops: Ids = ()


class Script:
    def __init__(self, board: Board, census: Census) -> None:
        self.steps: list[Step] = []
        self.waiting: list[Wait] = []
        self.warnings: list[str] = []
        self.starts: dict[str, list[int]] = defaultdict(list)  # by model
        self.stops: dict[Host, list[int]] = defaultdict(list)
        self.gates: dict[str, Ids] = {}  # by node, what must succeed before anything starts there
        self._census = census
        self._awaited: dict[Unit, list[int]] = {}
        self._free = [slot.free for slot in board.slots]
        self._timelines: dict[Slot, _Timeline] = {}
        self._names: dict[Placement, str] = {}

    def add(self, kind: type[Step], after: Iterable[int] = (), /, **fields: Any) -> int:
        self.steps.append(kind(id=len(self.steps) + 1, after=tuple(sorted(set(after))), **fields))
        return len(self.steps)

    def name(self, placement: Placement) -> str:
        """The same placement gets the same id in every plan, so a reviewed plan and its apply agree."""
        if placement not in self._names:
            host, slots = placement.spots[0]
            seed = (
                f"{self._census.digests.of(placement.profile, host.node)} {host.name} {slots and slots[0].card.index}"
            )
            for n in count():
                id = f"{placement.model}-{blake2s(f'{seed} {n}'.encode(), digest_size=3).hexdigest()}"
                if id not in self._census.ids:
                    break
            self._names[placement] = id
            self._census.ids.add(id)
        return self._names[placement]

    def start(self, placement: Placement, after: Ids = ()) -> Ids:
        want, profile, id = placement.want, placement.profile, self.name(placement)
        after += self.room_for(placement)
        workflow, failures = profile.workflow, want.herd.failures
        serving = (ENGINES[profile.engine].chats and want.herd.serving) or _NO_ADAPTERS
        steps = tuple(
            self.add(
                Start,
                after,
                node=host.name,
                reason=want.reason,
                model=placement.model,
                replica=id,
                profile=profile.placed_name(slots[0].kind.klass if slots else ""),
                gpus=tuple([slot.card.index for slot in slots]),
                source=profile.source,
                workflow=workflow and workflow.path,
                checkpoint=workflow and workflow.checkpoint,
                share_mib=placement.share,
                rank=rank,
                parts=len(placement.spots),
                digest=self._census.digests.of(profile, host.node),
                definition=want.herd.definition,
                replaces=want.replaces and want.replaces.id,
                attempt=failures.in_a_row + 1,
                crashes=failures.crashes,
                adapters=serving.adapters,
                lora_rank=serving.rank if ENGINES[profile.engine].hot_loads else 0,
            )
            for rank, (host, slots) in enumerate(placement.spots)
        )
        self.starts[placement.model] += steps
        if not (
            profile.need
            or ENGINES[profile.engine].installs_for_cpu
            or profile.settings_on(placement.spots[0][0].node).command
        ):
            advice = f'add "gpu: {{}}" to its profile, or set engines.{profile.engine}.command'
            self.warnings.append(
                f"{placement.model} will fail: the {profile.engine} that llmgw installs needs a card; {advice}"
            )
        if any(conflict.key in ("gpu_memory_mib", "gpu_class") for conflict in profile.conflicts):
            return steps  # the config's own warning says that it may not fit
        if profile.estimate and placement.slots:
            self._check_fit(placement, *profile.estimate)
        elif placement.share and placement.share < CUDA_CONTEXT_MIB:
            self.warnings.append(
                f"{placement.model} may not fit: its share is {placement.share} MiB, and CUDA alone takes more"
            )
        return steps

    def _check_fit(self, placement: Placement, needed: int, account: str) -> None:
        slot = min(placement.slots, key=lambda slot: slot.capacity)
        if placement.share and needed > placement.share:
            given = f"its share is {placement.share} MiB; raise gpu_memory_mib, or make it auto"
        elif needed > slot.capacity:
            given = f"it is given {slot.kind.klass} cards; raise min_memory_gb or gpus_per_node"
        else:
            return
        self.warnings.append(f"{placement.model} may not fit: it needs about {account} of each card, and {given}")

    def await_(self, units: list[Unit]) -> Ids:
        for unit in units:
            for host, part in unit.parts if unit not in self._awaited else ():
                step = self.add(
                    Await, node=host.name, reason="it is starting already", model=part.model, replica=unit.id
                )
                self._awaited.setdefault(unit, []).append(step)
        return tuple(step for unit in units for step in self._awaited[unit])

    def restore(self, unit: Unit, reason: str) -> None:
        after = self.room_for(unit.claim)
        for host, part in unit.parts:
            kept = {
                key: getattr(part, key) for key in ("model", "profile", "gpus", "share_mib", "rank", "parts", "digest")
            }
            self.add(Start, after, node=host.name, reason=reason, replica=unit.id, source=None, restored=True, **kept)

    def stop(
        self, unit: Unit, reason: str, after: Ids = (), room_for: Placement | None = None, standby: bool = False
    ) -> Ids:
        """Parts on unreachable nodes are left for when those return."""
        steps = []
        for (host, part), (_, slots) in zip(unit.parts, unit.claim.spots, strict=True):
            if host.seen.reachable:
                own = {"model": part.model, "replica": unit.id, "gpus": part.gpus, "standby": standby}
                steps.append(
                    self.add(
                        Stop, after, node=host.name, reason=reason, room_for=room_for and self.name(room_for), **own
                    )
                )
                self.frees(steps[-1], host, slots)
        return tuple(steps)

    def frees(self, step: int, host: Host, slots: tuple[Slot, ...]) -> None:
        self.stops[host].append(step)
        for slot in slots:
            self._timeline(slot).stops += (step,)

    def _timeline(self, slot: Slot) -> _Timeline:
        return self._timelines.get(slot) or self._timelines.setdefault(slot, _Timeline(self._free[slot.order]))

    def room_for(self, claim: Claim) -> Ids:
        after = tuple(id for host, _ in claim.spots for id in self.gates.get(host.name, ())) if self.gates else ()
        for slot in claim.slots:
            timeline, cost = self._timeline(slot), slot.cost(claim.share)
            if cost > timeline.spare:
                after += timeline.stops
            timeline.spare = max(0, timeline.spare - cost)
        return after
