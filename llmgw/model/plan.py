"""The plan, as data. Rendering and carrying it out are elsewhere."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from llmgw.model.codec import Time, always
from llmgw.model.slurm import SlurmOutlook
from llmgw.model.training import Adapter, Run

PLAN_FORMAT = 1


@dataclass(frozen=True, kw_only=True, slots=True)
class Step:
    id: int
    action: str
    node: str
    after: tuple[int, ...] = always(())  # steps that must have succeeded first; always earlier ones
    reason: str

    @property
    def subject(self) -> str:
        """What it is about, if not the node."""
        return str(getattr(self, "replica", None) or getattr(self, "job", ""))

    @property
    def title(self) -> str:
        return f"{self.action} {self.subject} on {self.node}" if self.subject else f"{self.action} {self.node}"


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
    adapters: Mapping[str, Adapter] = field(default_factory=dict)
    lora_rank: int = 0  # it is to be able to load adapters of this rank later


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
    """Succeeds when a replica that was starting already is ready. It lets parts begin once they have all downloaded."""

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


@dataclass(frozen=True, kw_only=True, slots=True)
class SlurmConfigure(Step):
    """Gives a machine its whole part in llmgw's own Slurm. With no daemon to run, it stops those that it ran."""

    action: str = always("slurm_configure")
    controller: bool
    slurmd: bool
    containers: bool
    conf_server: str | None = always(None)
    files: Mapping[str, str] = field(default_factory=dict, metadata={"always": True})
    head: str | None = None
    key_from: str | None = None  # the node whose munge key it gets. None: it makes one, if it runs a daemon
    digest: str


@dataclass(frozen=True, kw_only=True, slots=True)
class Lend(Step):
    """Lifts llmgw's drain."""

    action: str = always("lend")
    reserve_from: Time | None = None  # Slurm starts no job that would run past this
    forget: bool = False  # llmgw has done with the node


@dataclass(frozen=True, kw_only=True, slots=True)
class Reclaim(Step):
    """Drains the node in Slurm."""

    action: str = always("reclaim")
    withdraw: bool = True  # it is not about to be lent either


@dataclass(frozen=True, kw_only=True, slots=True)
class Offer(Step):
    """Marks a node of the pool as the one to lend, so that later plans choose the same."""

    action: str = always("offer")


@dataclass(frozen=True, kw_only=True, slots=True)
class Requeue(Step):
    action: str = always("requeue")


@dataclass(frozen=True, kw_only=True, slots=True)
class Load(Step):
    """Makes a running replica serve exactly these adapters."""

    action: str = always("load")
    model: str
    replica: str
    adapters: Mapping[str, Adapter]


@dataclass(frozen=True, kw_only=True, slots=True)
class JobStep(Step):
    job: str


@dataclass(frozen=True, kw_only=True, slots=True)
class Train(JobStep):
    """Starts one node's trainer, and succeeds once the node has the order."""

    action: str = always("train")
    run: str
    trainer: str
    rank: int
    gpus: tuple[int, ...]
    share_mib: int | None = None
    attempt: int = 1
    turn: int = 1
    checkpoint: str | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class Initialize(JobStep):
    action: str = always("initialize")
    run: str
    trainer: str
    role: str


@dataclass(frozen=True, kw_only=True, slots=True)
class Release(JobStep):
    """Brings what the initializers fetched to every trainer, and lets them all begin."""

    action: str = always("release")
    run: str
    trainer: str


@dataclass(frozen=True, kw_only=True, slots=True)
class Cancel(JobStep):
    """Stops a trainer or an initializer."""

    action: str = always("cancel")
    trainer: str
    gpus: tuple[int, ...]
    checkpoint: bool = False  # it gets time to write one


@dataclass(frozen=True, kw_only=True, slots=True)
class Conclude(JobStep):
    """Writes the end of a run, or of its turn, into the cluster state. It needs nothing of the node."""

    action: str = always("conclude")
    run: str
    outcome: Run


@dataclass(frozen=True, kw_only=True, slots=True)
class Collect(JobStep):
    """Copies a run's artifact to the store, and to this node."""

    action: str = always("collect")
    run: str


@dataclass(frozen=True, kw_only=True, slots=True)
class Promote(JobStep):
    """Writes into the cluster state that this run's adapter is the job's."""

    action: str = always("promote")
    run: str


STEP_KINDS: dict[str, type[Step]] = {
    kind.__dataclass_fields__["action"].default: kind  # type: ignore[misc]
    for kind in (
        Start,
        Stop,
        Await,
        Drain,
        Undrain,
        SlurmConfigure,
        Lend,
        Reclaim,
        Offer,
        Requeue,
        Load,
        Train,
        Initialize,
        Release,
        Cancel,
        Conclude,
        Collect,
        Promote,
    )
}


class Why(StrEnum):
    NO_FIT = "no_fit"
    BACKOFF = "backoff"
    PARKED = "parked"
    STARTING = "starting"
    HALTED = "halted"
    ROLLOUT = "rollout"
    UNREACHABLE = "unreachable"
    DRAIN_GRACE = "drain_grace"
    TURN = "turn"
    NO_HARDWARE = "no_hardware"
    NO_CONTAINERS = "no_containers"
    SLURM_JOBS = "slurm_jobs"
    SLURM_UNKNOWN = "slurm_unknown"
    SLURM_DRAINED = "slurm_drained"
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
    """An ended replica's or trainer's record, or a job's spent input. Removing it stops nothing, so it is no step."""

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
    slurm: SlurmOutlook = field(default_factory=SlurmOutlook, metadata={"always": True})

    @property
    def timers(self) -> list[float]:
        """The times at which the same snapshot may give another plan."""
        times = [*(wait.until for wait in self.waiting), *(loan.changes_at for loan in self.slurm.nodes.values())]
        return [time for time in times if time]

    @property
    def settled(self) -> bool:
        """Whether all has been done that can be: no step is left, and no replica is about to start or be replaced."""
        pending = Why.STARTING, Why.BACKOFF, Why.ROLLOUT, Why.HALTED, Why.DRAIN_GRACE, Why.SLURM_KEY, Why.SLURM_QUEUE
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
