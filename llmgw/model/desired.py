"""What the config asks for, with every default and inheritance resolved."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from typing import Any, Protocol

from llmgw.model.codec import encode
from llmgw.model.engine_settings import EngineSettings
from llmgw.model.gateway import Gateway
from llmgw.model.gpus import GpuRequirement
from llmgw.model.images import Registry
from llmgw.model.lock import Pin
from llmgw.model.secret import Env
from llmgw.model.slurm import Slurm
from llmgw.model.training import Adapter, Job
from llmgw.model.upstream import Upstream

_DEFAULT_ENGINE = EngineSettings()


@dataclass(frozen=True)
class Ssh:
    user: str | None = None
    port: int | None = None
    identity_file: str | None = None
    known_hosts: str | None = None
    config_file: str | None = None
    timeout: float = 15
    client: str | None = None  # None: whichever reaches the host


@dataclass(frozen=True)
class Weights:
    """How a node gets weights, where it keeps them, and how much disk they may take."""

    path: str | None = None  # None: in the workdir
    budget_gb: float = 500
    shared: bool = False
    peers: bool = False
    fetch: str = "node"

    @property
    def by_controller(self) -> bool:
        return self.fetch == "controller"


class NodeState(StrEnum):
    READY = "ready"
    CORDONED = "cordoned"
    DRAINED = "drained"


@dataclass(frozen=True)
class Node:
    name: str
    host: str
    address: str | None = None
    local: bool = False
    ssh: Ssh = Ssh()
    workdir: str = "~/.llmgw"
    python: str | None = None
    run_as: str | None = None
    excluded: tuple[str, ...] = ()
    reserve_mib: int = 0
    labels: Mapping[str, str] = field(default_factory=dict)
    env: Env = field(default_factory=dict)
    engines: Mapping[str, EngineSettings] = field(default_factory=dict)
    weights: Weights = Weights()
    state: NodeState = NodeState.READY
    direct: bool = False  # its engines listen on the network, each with an API key of its own
    container_runtime: str | None = None  # None: the first that it has
    registries: Mapping[str, Registry] = field(default_factory=dict)  # by host
    download_env: Env = field(default_factory=dict)
    engines_budget_gb: float | None = None  # None: installed engines are never deleted
    max_jobs: int = 1  # training jobs at once

    def env_for_downloads(self, env: Env) -> Env:
        """`env` is that of a process on this node. What its profile or job sets outranks `download_env`."""
        own = {name: value for name, value in env.items() if value != self.env.get(name)}
        return {name: value for name, value in self.download_env.items() if name not in own}

    def excludes(self, index: int, uuid: str) -> bool:
        """Whether `gpus.exclude` names this GPU: by its index, its UUID or the start of its UUID."""
        return any(str(index) == entry if entry.isdigit() else uuid.startswith(entry) for entry in self.excluded)

    def matches(self, selector: Mapping[str, str]) -> bool:
        return selector.items() <= self.labels.items()


@dataclass(frozen=True)
class CustomNode:
    repo: str
    revision: str

    @property
    def folder(self) -> str:
        return self.repo.rstrip("/").replace(":", "/").rpartition("/")[2].removesuffix(".git")


@dataclass(frozen=True)
class Workflow:
    """The graph that a profile runs, if its engine makes images, meshes, audio or video."""

    path: str
    graph: Mapping[str, Any]
    checkpoint: str  # empty if the profile has no source
    output: str = "images"
    inputs: Mapping[str, str | list[str]] = field(default_factory=dict)  # by a request's field, each as "node.input"
    nodes: tuple[CustomNode, ...] = ()
    output_key: str | None = None
    files: Mapping[str, str] = field(default_factory=dict)  # the source of each, by its path among the engine's folders
    repo_files: Mapping[str, str] = field(default_factory=dict)  # likewise, the digests of those from the config repo
    contents: Mapping[str, str] = field(default_factory=dict, repr=False)  # of those, in base64

    @property
    def written(self) -> dict[str, Any]:
        return encode(replace(self, contents={}))

    def targets(self, name: str) -> list[str]:
        """The inputs that a request's field goes to."""
        found = self.inputs.get(name, [])
        return [found] if isinstance(found, str) else found


@dataclass(frozen=True)
class Conflict:
    """Something that a profile asks for and that its weights cannot do, as the lock file tells."""

    key: str  # the profile's setting that is at fault
    message: str
    fatal: bool = True  # the engine would not start
    where: str = ""  # the file and line

    def __str__(self) -> str:
        return f"{self.where}: {self.message}"


@dataclass(frozen=True)
class Profile:
    name: str
    engine: str
    source: str  # with the lock file's revision, if it has one. Empty: its engine needs no weights
    version: str | None = None
    priority: int = 0
    need: GpuRequirement | None = None  # None: it runs on the CPU
    gpus_per_node: int = 1
    nodes: int = 1
    tp: int = 1
    share_mib: int | None = None  # the VRAM limit on each GPU. None: it takes whole GPUs
    context_length: int | None = None
    args: tuple[str, ...] = ()
    env: Env = field(default_factory=dict)
    workflow: Workflow | None = None
    auto_share: bool = False  # the VRAM limit is llmgw's estimate
    locked_version: str | None = None
    estimate: tuple[int, str] | None = None  # the MiB that it needs on each GPU, and a breakdown of them
    dp: int = 1
    max_concurrent: int | None = None
    start_timeout: float | None = None  # None: the policy's
    packages: tuple[str, ...] | None = None  # None: the node's
    image: str | None = None  # these two override the node's too
    command: tuple[str, ...] = ()
    files: Mapping[str, str] = field(default_factory=dict)  # further sources, by the name of their placeholder
    # These follow from the rest and the lock file.
    pin: Pin | None = None
    oldest_gpu: tuple[float, str] | None = None  # the compute capability that it needs, and what needs it
    conflicts: tuple[Conflict, ...] = ()

    @property
    def fatal_conflict(self) -> Conflict | None:
        """The conflict that keeps this profile's replicas from starting, if there is one."""
        return next((conflict for conflict in self.conflicts if conflict.fatal), None) if self.conflicts else None

    def settings_on(self, node: Node) -> EngineSettings:
        """The profile's choice of a copy wins, then the node's, then the lock file's version."""
        settings = node.engines.get(self.engine) or _DEFAULT_ENGINE
        settings = settings.overridden(self.version, self.image, self.command, self.packages)
        if self.locked_version and settings.is_installed and not settings.version:
            return replace(settings, version=self.locked_version)
        return settings

    def env_on(self, node: Node) -> Env:
        return {**node.env, **node.engines.get(self.engine, _DEFAULT_ENGINE).env, **self.env}

    @property
    def sources(self) -> list[str]:
        of_workflow = self.workflow.files.values() if self.workflow else ()
        return [source for source in (self.source, *self.files.values(), *of_workflow) if source]

    def placed_name(self, gpu_class: str) -> str:
        """A profile that names no GPU class stands for one profile per class that meets its requirement."""
        return f"{self.name}@{gpu_class}" if self.need and not self.need.gpu_class else self.name


@dataclass(frozen=True)
class Check:
    """What each new replica must answer. It has either a prompt or a path."""

    name: str | None = None
    prompt: str | None = None
    max_tokens: int | None = None
    path: str | None = None
    body: Mapping[str, Any] | None = None  # None: it is a GET
    adapter: str | None = None
    contains: tuple[str, ...] = ()
    json: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Model:
    name: str
    profiles: tuple[Profile, ...]  # the preferred one first
    aliases: tuple[str, ...] = ()
    min_replicas: int = 1
    max_replicas: int = 1
    priority: int = 0
    node_selector: Mapping[str, str] = field(default_factory=dict)
    adapters: Mapping[str, Adapter] = field(default_factory=dict)  # trained elsewhere
    source: str = ""  # as it is written
    idle_after: float = 600
    requests_per_replica: int = 8
    kind: str | None = None  # None: its replicas find out
    checks: tuple[Check, ...] = ()
    soak: float = 0
    spread: bool = False  # no two of its replicas share a node
    fallback: tuple[str, ...] = ()  # models and upstreams, under their own names

    @property
    def names(self) -> tuple[str, ...]:
        """Its own name, then its aliases."""
        return self.name, *self.aliases

    def profile(self, placed_name: str) -> Profile | None:
        name = placed_name.partition("@")[0]
        return next((profile for profile in self.profiles if profile.name == name), None)


@dataclass(frozen=True)
class Policy:
    """Durations are in seconds."""

    drain_grace: float = 300
    lost_after: float = 120
    max_backoff: float = 300
    park_after: int = 5
    max_rollouts: int = 3
    start_timeout: float = 900
    hung_after: float = 60
    request_grace: float = 120
    lease_timeout: float = 30
    keepers: int = 3  # how many nodes store the cluster state
    checkpoint_grace: float = 300


@dataclass(frozen=True)
class Commit:
    sha: str
    subject: str = ""
    author: str = ""
    dirty: bool = False  # the folder differs from the commit


class Cluster(Protocol):
    """The part of the config that is needed to reach the nodes and hold the lease."""

    @property
    def name(self) -> str: ...
    @property
    def nodes(self) -> tuple[Node, ...]: ...
    @property
    def policy(self) -> Policy: ...
    @property
    def slurm(self) -> Slurm | None: ...


@dataclass(frozen=True)
class Desired:
    """The whole config, as one commit has it. Give a function only the part that it needs."""

    name: str
    nodes: tuple[Node, ...]  # sorted by name, as are the models
    models: tuple[Model, ...] = ()
    policy: Policy = Policy()
    commit: Commit | None = None
    warnings: tuple[str, ...] = ()
    root: str = field(default="", compare=False)  # the folder that it was read from
    slurm: Slurm | None = None
    shared_path: str | None = None
    jobs: tuple[Job, ...] = ()
    gateway: Gateway = field(default_factory=Gateway)
    upstreams: tuple[Upstream, ...] = ()
    download_bytes: Mapping[str, int] = field(default_factory=dict)  # by source, as far as the lock file tells

    @property
    def sha(self) -> str | None:
        """The commit's SHA, if the config has no uncommitted changes."""
        return self.commit.sha if self.commit and not self.commit.dirty else None

    @property
    def sources(self) -> dict[str, tuple[str, Env]]:
        """Every source of weights, with the model or job that names it and the environment for its download."""
        found: dict[str, tuple[str, Env]] = {
            job.base: (job.model or job.name, job.env) for job in self.jobs if job.base
        }
        for model in self.models:
            found |= {adapter.source: (model.name, {}) for adapter in model.adapters.values() if adapter.source}
            found |= {source: (model.name, profile.env) for profile in model.profiles for source in profile.sources}
        return found

    @property
    def fallbacks(self) -> Mapping[str, tuple[str, ...]]:
        """Of each model and upstream that has any."""
        entries: list[Model | Upstream] = [*self.models, *self.upstreams]
        return {entry.name: entry.fallback for entry in entries if entry.fallback}

    @cached_property
    def images(self) -> Mapping[str, set[str]]:
        """Every image that a model or a job may run in, with the names of those models, or else of the jobs."""
        found: dict[str, set[str]] = defaultdict(set)
        alike = {tuple(node.engines.items()): node for node in self.nodes}.values()
        nodes = [node for node in alike if any(settings.image for settings in node.engines.values())]
        for model in self.models:
            for profile in model.profiles:
                for image in filter(None, (profile.image, *(profile.settings_on(node).image for node in nodes))):
                    found[image].add(model.name)
        for job in self.jobs:
            if job.image:
                found[job.image].add(job.model or job.name)
        return dict(found)

    @cached_property
    def job_named(self) -> Mapping[str, Job]:
        return {job.name: job for job in self.jobs}

    @cached_property
    def node_named(self) -> Mapping[str, Node]:
        return {node.name: node for node in self.nodes}

    @cached_property
    def model_named(self) -> Mapping[str, Model]:
        return {model.name: model for model in self.models}

    @cached_property
    def adapter_names(self) -> dict[str, set[str]]:
        """By model: the adapters in the catalog, and those that jobs train to be served."""
        names = {model.name: set(model.adapters) for model in self.models if model.adapters}
        for job in self.jobs:
            if job.serve and job.model:
                names.setdefault(job.model, set()).add(job.name)
        return names

    @cached_property
    def aliased(self) -> Mapping[str, str]:
        return aliased(self.models)


def aliased(models: Iterable[Model]) -> dict[str, str]:
    """The model that each alias stands for. Replicas that run under an alias are from before a rename."""
    return {alias: model.name for model in models for alias in model.aliases}
