"""Training: the jobs that the config asks for, their runs in the cluster state, and their processes on nodes."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from math import inf

from llmgw.model.codec import Time, always
from llmgw.model.gpus import GpuRequirement
from llmgw.model.secret import Env, Secret

LORA = "lora"  # the built-in runtime
MASTER_PORT = 29500
INITIALIZERS = ("dataset", "model")
PAIRS_FILE, HELD_OUT_FILE = "pairs.jsonl", "held-out.jsonl"


@dataclass(frozen=True)
class Lora:
    rank: int = 8
    alpha: float = 16
    epochs: int = 3
    learning_rate: float = 2e-4
    batch_size: int = 8
    dropout: float = 0
    seed: int = 0
    target_modules: tuple[str, ...] = ()  # none: every linear layer
    max_length: int | None = None  # None: the model's own limit
    quantize: str | None = None
    gradient_accumulation: int = 1
    warmup: float = 0  # steps, or below 1 a part of all steps
    schedule: str = "constant"


@dataclass(frozen=True)
class Reading:
    """How a job's training data is read."""

    columns: Mapping[str, str] = field(default_factory=dict)
    ignore_fields: tuple[str, ...] = ()
    skip_invalid: bool = False


@dataclass(frozen=True)
class FirstReading:
    """A job's run as the first release made it, which dropped fields and indents that now count."""

    run: str
    data_digest: str | None
    difference: str  # the first place that reads differently now
    files: Mapping[str, bytes] = field(repr=False)


@dataclass(frozen=True)
class Resources:
    cpu: float = 0
    memory_mib: int = 0
    gpus: int = 0


@dataclass(frozen=True)
class Initializer:
    storage_uri: str | None = None
    command: tuple[str, ...] = ()
    env: Env = field(default_factory=dict)
    secret: Secret | None = None
    resources: Resources = Resources()


@dataclass(frozen=True)
class Job:
    """A job with its runtime merged in. Nothing looks at a runtime afterwards."""

    name: str
    run: str = ""  # its name, and the digest of what decides its result
    runtime: str = LORA
    model: str | None = None
    base: str | None = None  # with the lock file's revision, if it has one
    data_digest: str | None = None
    lora: Lora | None = None  # None: the job uses a runtime that the user wrote
    max_loss: float | None = None
    serve: bool = False
    suspend: bool = False
    node: str | None = None  # of rank 0
    share_mib: int | None = None
    num_nodes: int = 1
    num_proc_per_node: str = "1"
    torch: bool = False
    gang_timeout: float | None = None
    command: tuple[str, ...] = ()
    args: tuple[str, ...] = ()
    env: Env = field(default_factory=dict)
    resources: Resources = Resources()
    packages: tuple[str, ...] = ()
    labels: Mapping[str, str] = field(default_factory=dict)
    annotations: Mapping[str, str] = field(default_factory=dict)
    initializers: Mapping[str, Initializer] = field(default_factory=dict)
    # The files that each trainer gets, including training examples from the repo.
    files: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    need: GpuRequirement | None = None
    node_selector: Mapping[str, str] = field(default_factory=dict)
    priority: int = 0  # among jobs
    timeout: float | None = None
    image: str | None = None
    requirements: tuple[str, ...] = ()
    datasets: Mapping[str, str] = field(default_factory=dict)  # instead of such a file, its source: by the file's name
    reading: Reading = field(default_factory=Reading)
    checkpoint_steps: int | None = None
    checkpoint_seconds: float | None = None
    estimate: tuple[int, str] | None = None  # of its VRAM on each GPU: the MiB, and how they come about
    refusal: str | None = None  # why its data cannot be trained on, though the first release took it
    first_reading: FirstReading | None = None  # if that gave another run

    @property
    def gpu_count(self) -> int:
        return self.resources.gpus or int(bool(self.share_mib or self.need))

    @property
    def uses_python(self) -> bool:
        """Whether llmgw provides its Python, or lays packages over that of its image."""
        return bool(self.lora or self.packages or self.requirements or (self.torch and not self.image))

    @property
    def is_first_reading(self) -> bool:
        return self.first_reading is not None and self.first_reading.run == self.run

    def as_run(self, run: str) -> "Job":
        """The job as it stands for this run, which is its own or that of its first reading."""
        first = self.first_reading
        if not first or first.run != run:
            return self
        return replace(self, run=run, data_digest=first.data_digest, files=first.files, refusal=None)

    @property
    def is_gang(self) -> bool:
        """Whether its trainers wait for each other, or for an initializer."""
        return self.num_nodes > 1 or bool(self.initializers)

    def needs(self, rank: int) -> Resources:
        """The resources needed on the node of this rank. The initializers run on rank 0's node."""
        parts = [self.resources, *(initializer.resources for initializer in self.initializers.values() if not rank)]
        return Resources(sum(part.cpu for part in parts), sum(part.memory_mib for part in parts), self.gpu_count)

    @property
    def torch_env(self) -> dict[str, str]:
        """What is known of torchrun's variables before the job is placed."""
        sizes = {"PET_NNODES": str(self.num_nodes), "PET_NPROC_PER_NODE": self.num_proc_per_node}
        return sizes if self.torch else {}


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter that a model serves: trained elsewhere and named by its source, or made by a run."""

    id: str  # changes with its weights
    source: str | None = None  # None: it is the artifact of the run with this id
    rank: int | None = None


class JobState(StrEnum):
    QUEUED = "queued"
    STARTING = "starting"
    RUNNING = "running"
    DONE = "done"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def ended(self) -> bool:
        return self in (JobState.DONE, JobState.FAILED, JobState.CANCELLED)


@dataclass(frozen=True, slots=True)
class Progress:
    step: int = 0
    steps: int = 0
    loss: float | None = None
    held_out_loss: float | None = None
    peak_mib: int | None = None
    curve: tuple[tuple[float, ...], ...] = ()  # (step, loss), downsampled
    examples: int | None = None
    tokens: int | None = None  # in one epoch
    trained_tokens: int | None = None  # those of them that get loss


@dataclass(frozen=True)
class Run:
    """A job's entry in the cluster state."""

    job: str
    state: JobState = always(JobState.QUEUED)
    attempt: int = 1  # rises with `train retry`
    turn: int = 1  # rises whenever the run goes back to the queue; trainers of earlier turns no longer count
    at: Time | None = None
    nodes: tuple[str, ...] = ()  # by rank
    message: str = ""
    model: str | None = None
    base: str | None = None
    rank: int | None = None
    commit: str | None = None
    progress: Progress | None = None
    trained_for: float = 0  # seconds, in this attempt's earlier turns
    interruptions: int = 0  # how often a node's failure has sent this attempt back to the queue


class Stage(StrEnum):
    STARTING = "starting"
    WAITING = "waiting"  # for the rest of its gang
    RUNNING = "running"
    STOPPING = "draining"
    DONE = "done"
    FAILED = "failed"
    STOPPED = "stopped"


@dataclass(frozen=True, slots=True)
class SeenTrainer:
    """One node's process of a run, or an initializer's."""

    id: str
    job: str
    run: str
    state: Stage = always(Stage.RUNNING)
    attempt: int = 1
    turn: int = 1
    role: str = "trainer"  # or the initializer's kind
    rank: int = 0
    nodes: tuple[str, ...] = ()
    gpus: tuple[int, ...] = ()
    share_mib: int | None = None
    pid: int | None = None
    since: Time | None = None
    message: str = ""
    training: Progress | None = None
    by_node: bool = False  # it has failed by its node's fault, as in a reboot

    @property
    def live(self) -> bool:
        return self.state not in (Stage.DONE, Stage.FAILED, Stage.STOPPED)


def trainer_id(run: str, turn: int, role: str = "trainer") -> str:
    return f"{run}.{turn}" + ("" if role == "trainer" else f".{role}")


def checkpoint_order(artifact: str) -> tuple[int, float] | None:
    """Its turn and its step, or None if it is no checkpoint. That of a trainer that was stopped is its turn's last."""
    found = re.fullmatch(r".+\.checkpoint(\d+)(?:-(\d+))?", artifact)
    return (int(found[1]), int(found[2]) if found[2] else inf) if found else None
