"""The plan, as data. Rendering and carrying it out are elsewhere."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum

from llmgw.model.codec import Time, always

PLAN_FORMAT = 1


@dataclass(frozen=True, kw_only=True, slots=True)
class Step:
    id: int
    action: str
    node: str
    after: tuple[int, ...] = always(())  # steps that must have succeeded first; always earlier ones
    reason: str


@dataclass(frozen=True, kw_only=True, slots=True)
class Start(Step):
    """Starts one node's part of a replica, and succeeds when it is ready."""

    action: str = always("start")
    model: str
    replica: str
    profile: str
    gpus: tuple[int, ...]
    source: str | None
    workflow: str | None = None
    checkpoint: str | None = None
    share_mib: int | None = None
    rank: int = 0
    parts: int = 1
    digest: str | None = None
    definition: str | None = None
    replaces: str | None = None
    attempt: int = 1
    crashes: int = 0
    restored: bool = False  # started as the node last ran it, whatever the config says now


@dataclass(frozen=True, kw_only=True, slots=True)
class Stop(Step):
    """Lets open requests end, then ends one node's part of a replica."""

    action: str = always("stop")
    model: str
    replica: str
    gpus: tuple[int, ...]
    room_for: str | None = None  # a replica whose downloads must succeed before this one is stopped
    standby: bool = False  # keep its launch, so that it can be brought back


@dataclass(frozen=True, kw_only=True, slots=True)
class Await(Step):
    """Changes nothing: it succeeds when a replica that was starting already is ready."""

    action: str = always("await")
    model: str
    replica: str


@dataclass(frozen=True, kw_only=True, slots=True)
class Drain(Step):
    """Starts the node's `drain_grace` clock."""

    action: str = always("drain")


@dataclass(frozen=True, kw_only=True, slots=True)
class Undrain(Step):
    action: str = always("undrain")


STEP_KINDS: dict[str, type[Step]] = {"start": Start, "stop": Stop, "await": Await, "drain": Drain, "undrain": Undrain}


class Why(StrEnum):
    NO_FIT = "no_fit"
    BACKOFF = "backoff"
    PARKED = "parked"
    STARTING = "starting"
    HALTED = "halted"
    ROLLOUT = "rollout"
    UNREACHABLE = "unreachable"
    DRAIN_GRACE = "drain_grace"


@dataclass(frozen=True, slots=True)
class Wait:
    kind: str  # "model" or "node"
    name: str
    code: Why
    reason: str
    until: Time | None = always(None)


@dataclass(frozen=True, slots=True, order=True)
class Forget:
    """The record of an ended replica that has served its purpose. Removing it stops nothing, so it is no step."""

    node: str
    replica: str


@dataclass(frozen=True, kw_only=True)
class Plan:
    format: int = always(PLAN_FORMAT)
    commit: str | None = always(None)
    steps: tuple[Step, ...] = always(())
    waiting: tuple[Wait, ...] = always(())
    warnings: tuple[str, ...] = always(())
    forget: tuple[Forget, ...] = ()

    @property
    def settled(self) -> bool:
        """Whether all has been done that can be: no step is left, and no replica is about to start or be replaced."""
        pending = Why.STARTING, Why.BACKOFF, Why.ROLLOUT, Why.HALTED, Why.DRAIN_GRACE
        return not self.steps and not any(wait.code in pending for wait in self.waiting)

    @property
    def in_sync(self) -> bool:
        """Whether every model runs as the config asks."""
        return self.settled and all(wait.kind != "model" for wait in self.waiting)

    def needed_for(self, wanted: Callable[[Step], bool]) -> tuple[Step, ...]:
        """The wanted steps, with those that they wait for."""
        ids: set[int] = set()
        for step in reversed(self.steps):
            if step.id in ids or wanted(step):
                ids |= {step.id, *step.after}
        return tuple(step for step in self.steps if step.id in ids)
