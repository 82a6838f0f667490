"""The plan, as data. Rendering and carrying it out are elsewhere."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from llmgw.model.changes import Change
from llmgw.model.codec import Time, always
from llmgw.model.slurm import SlurmOutlook
from llmgw.model.steps.base import Step

PLAN_FORMAT = 1


class Why(StrEnum):
    """Why something has to wait. docs/reference/plans.md explains each code."""

    NO_FIT = "no_fit"
    BACKOFF = "backoff"
    PARKED = "parked"
    STARTING = "starting"
    HALTED = "halted"
    ROLLOUT = "rollout"
    SOAK = "soak"
    UNREACHABLE = "unreachable"
    DRAIN_GRACE = "drain_grace"
    TURN = "turn"
    NO_HARDWARE = "no_hardware"
    NO_CONTAINERS = "no_containers"
    SLURM_JOBS = "slurm_jobs"
    SLURM_UNKNOWN = "slurm_unknown"
    SLURM_DRAINED = "slurm_drained"
    SLURM_GPUS = "slurm_gpus"
    SLURM_VERSION = "slurm_version"
    SLURM_KEY = "slurm_key"
    SLURM_QUEUE = "slurm_queue"
    NODE_BUSY = "node_busy"
    SUSPENDED = "suspended"
    FORMING = "forming"
    TRAINING = "training"
    GATED = "gated"
    FAILED = "failed"
    CANCELLED = "cancelled"


@dataclass(frozen=True, slots=True)
class Wait:
    kind: str  # "model", "node" or "job"
    name: str
    code: Why
    reason: str
    until: Time | None = always(None)


@dataclass(frozen=True, slots=True, order=True)
class Forget:
    """An ended replica's or trainer's record, or a job's used input, to delete.

    That stops nothing, so it is not a step.
    """

    node: str
    replica: str


@dataclass(frozen=True, kw_only=True)
class Plan:
    format: int = always(PLAN_FORMAT)
    commit: str | None = always(None)
    steps: tuple[Step, ...] = always(())
    waiting: tuple[Wait, ...] = always(())
    warnings: tuple[str, ...] = always(())
    unwakeable: Mapping[str, str] = field(default_factory=dict)  # by model at zero, why no request could start it
    changes: tuple[Change, ...] = ()  # to settings, that no step shows. Only a plan for people has them
    forget: tuple[Forget, ...] = ()
    slurm: SlurmOutlook = field(default_factory=SlurmOutlook, metadata={"always": True})

    @property
    def timers(self) -> list[float]:
        """The times at which the same snapshot may give another plan."""
        times = [*(wait.until for wait in self.waiting), *(loan.changes_at for loan in self.slurm.nodes.values())]
        return [time for time in times if time]

    @property
    def settled(self) -> bool:
        """Whether all has been done that can be: no step is left, and no replica is about to start or be replaced."""
        rolling = Why.STARTING, Why.BACKOFF, Why.ROLLOUT, Why.SOAK, Why.HALTED
        pending = *rolling, Why.DRAIN_GRACE, Why.SLURM_KEY, Why.SLURM_QUEUE
        joining = Why.NO_HARDWARE, Why.SLURM_UNKNOWN
        return not self.steps and not any(w.code in pending or (w.code in joining and w.until) for w in self.waiting)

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
