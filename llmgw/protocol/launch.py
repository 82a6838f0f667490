"""A launch: everything that a node needs to prepare, start and supervise one process of a replica or a job.

The node stores it as launch.json, so its keys are a released format. A key that an earlier release did not write must
be `NotRequired`. A launch says where its secrets come from, and never holds their values.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Optional, TypedDict, Union, final

from llmgw.protocol.check import NotRequired
from llmgw.protocol.containers import APPTAINER, Container
from llmgw.protocol.downloads import Downloads, SecretSource
from llmgw.protocol.readiness import Readiness

# One argument of a command. It is text, or a list of parts to join, or a dependency such as `{"need": "hub", ...}`,
# which the node downloads or installs and then replaces by its path. agent/prepare/dependencies.py has the kinds.
Arg = Union[str, list[Any], dict[str, Any]]


class Command(TypedDict):
    argv: Sequence[Arg]
    env: dict[str, Arg]
    facts: NotRequired[Mapping[str, Arg]]  # resolved like the rest, and read by the supervisor


class WeightsSettings(TypedDict):
    path: Optional[str]  # of the weights cache; None: in the workdir
    budget_bytes: int
    shared: bool


class EnginesNeeded(TypedDict):
    """What a cluster's catalog could install on a node. The node stores it, for other clusters' sake too."""

    arguments: Sequence[Arg]
    images: Mapping[str, str]  # each with the reference that is pulled for it


Head = Mapping[str, Union[int, str, None]]  # of a launch on several nodes: the first part's "address", and its ports


class Launch(TypedDict):
    """What the launches of replicas and of jobs have in common."""

    command: Command
    cards: Sequence[str]  # the UUIDs of its GPUs
    reserve_mib: int
    run_as: Optional[str]
    env: Mapping[str, str]
    secrets: Mapping[str, SecretSource]  # by the name of the variable
    withheld: NotRequired[Sequence[str]]  # variables that it must not inherit from the agent
    package_index: str
    weights: WeightsSettings
    downloads: NotRequired[Downloads]
    port_names: Sequence[str]  # the node picks a free port for each
    usual_ports: NotRequired[Mapping[str, int]]  # preferred ports, used if they are free
    address: NotRequired[Optional[str]]  # the address at which the other parts reach this part
    head: NotRequired[Head]
    prepare_only: NotRequired[bool]  # only download and install, which takes no GPU
    container: NotRequired[Container]


class ReplicaSpec(TypedDict):
    """Which replica a launch is. The node only repeats this in its reports; `SeenReplica` explains the fields."""

    id: str
    model: str
    profile: str
    gpus: Sequence[int]
    share_mib: Optional[int]
    rank: int
    parts: int
    digest: Optional[str]
    definition: Optional[str]
    replaces: Optional[str]
    attempt: int
    crashes: int
    restored: NotRequired[bool]
    adapters: NotRequired[Mapping[str, str]]
    lora_rank: NotRequired[int]
    generation: NotRequired[int]
    version: NotRequired[Optional[str]]
    soak: NotRequired[float]
    baseline: NotRequired[Optional[Mapping[str, Any]]]
    settings: NotRequired[Mapping[str, Any]]  # what `digest` covers, for a plan to say what has changed


class EngineApi(TypedDict):
    """How clients' requests reach an engine. The gateway reads this, so it needs no code for each engine."""

    routes: Sequence[str]  # paths that are passed on to it as they are
    workflows: Mapping[str, str]  # paths that run its workflow, each with the kind of output that it returns
    served_name: NotRequired[str]  # the `model` that it wants, if not the model's name. The supervisor fills it in
    adapter_model: NotRequired[str]  # the `model` that asks for an adapter, made of "{model}" and the adapter's "{id}"
    adapter_scales: NotRequired[str]  # the field of a request that gives each loaded adapter's scale
    unscaled_routes: NotRequired[Sequence[str]]  # the routes on which it ignores that field
    counts_streams: NotRequired[bool]  # a stream ends with its token counts, even if the request did not ask for them


def addressed(api: EngineApi, model: str, adapter: Optional[str], loaded: Mapping[str, str]) -> dict[str, Any]:
    """The fields of a request that ask a replica for one of its `loaded` adapters, or for the base model."""
    fields: dict[str, Any] = {"model": api.get("served_name", model)}
    if adapter and "adapter_model" in api:
        fields["model"] = api["adapter_model"].format(model=model, id=loaded[adapter])
    if loaded and "adapter_scales" in api:
        # Every scale is given, zeros too, or the prompt cache would leak an adapter into another's answers.
        scales = [{"id": id, "scale": int(name == adapter)} for id, name in enumerate(sorted(loaded))]
        fields[api["adapter_scales"]] = scales
    return fields


class JobQueue(TypedDict):
    """Where an engine lists accepted work that holds no connection open."""

    path: str
    lists: Sequence[str]  # the keys of the answer that hold such work
    submit: NotRequired[str]  # the path that takes such work, if the engine loads its weights only for the first


class AdapterCalls(TypedDict):
    """How to give an adapter to an engine that is running, and how to take it away."""

    id: str
    files: Arg
    load: Sequence[Any]  # a path, and the body to POST to it
    unload: Sequence[Any]


class Exchange(TypedDict):
    """A request to an engine, and the text expected in its answer.

    With no body it is a GET, which is repeated until that text appears.
    """

    path: str
    body: Optional[Mapping[str, Any]]
    expected: str


class Trial(TypedDict):
    checks: Mapping[str, Sequence[Arg]]  # commands that must succeed, by name
    exchanges: Sequence[Exchange]
    install: NotRequired[bool]  # its engine is installed or pulled, though no check needs that
    prefetch: NotRequired[bool]  # all that its command needs is fetched, and nothing is run


class ReplicaLaunch(Launch):
    replica: ReplicaSpec
    engine: NotRequired[str]
    api: NotRequired[EngineApi]
    health: Optional[str]  # a path that answers 200 once it has loaded; None: it is ready once it runs
    readiness: NotRequired[Optional[Readiness]]  # what it must answer after that
    queue: Optional[JobQueue]
    notes: Mapping[str, Any]  # for whoever talks to the replica; the node only keeps them
    loading: NotRequired[Mapping[str, AdapterCalls]]  # adapters to load once it is up, by name
    keyed: NotRequired[bool]  # the node makes an API key for it
    gated: NotRequired[bool]  # once prepared, it waits for `release`, so that all its parts begin together
    start_timeout: float
    start_timeout_setting: NotRequired[str]  # where that is configured, for the error message
    hung_after: float


class TrialLaunch(ReplicaLaunch):
    """For `llmgw doctor --engines`, and for fetching ahead of a start."""

    trial: Trial


class TrainerSpec(TypedDict):
    """Which process of which run a launch is. `SeenTrainer` explains the fields."""

    id: str
    job: str
    run: str
    attempt: int
    turn: int
    nodes: Sequence[str]
    gpus: Sequence[int]
    role: NotRequired[str]  # set only for an initializer
    rank: NotRequired[int]  # set only for a trainer, as is share_mib
    share_mib: NotRequired[Optional[int]]


class JobLaunch(Launch):
    replica: TrainerSpec
    forms: Optional[bool]  # once prepared, it waits for `release`, so that the gang begins together
    gang_timeout: Optional[float]  # only in the launches of earlier releases; the planner times a gang now
    timeout: NotRequired[Optional[float]]  # how long it may train
    max_jobs: NotRequired[int]  # how many jobs may train on the node at once
    stops_by_file: Optional[bool]  # rather than by SIGTERM
    output: Optional[str]  # the name of the artifact that its output becomes
    checkpoint: Optional[str]  # the name of the artifact that its checkpoint becomes, if it is stopped
    shared: Optional[str]  # a folder on shared storage to put the artifact in
    about: Optional[Mapping[str, Any]]  # written into the artifact as llmgw.json


class Assigned(TypedDict):
    """What the node adds to a launch when it accepts it."""

    ports: Mapping[str, int]
    mark: str  # in the environment of each of its processes, by which they are found again
    started_at: float
    key: NotRequired[Optional[str]]  # the engine's API key


@final
class StoredReplica(ReplicaLaunch, Assigned):
    trial: NotRequired[Trial]


@final
class StoredJob(JobLaunch, Assigned):
    pass


AnyLaunch = Union[ReplicaLaunch, JobLaunch]
StoredLaunch = Union[StoredReplica, StoredJob]


def is_beside_slurm(launch: StoredLaunch) -> bool:
    """Whether it may run on a node that is lent, as a trial does that takes no GPU."""
    return "trial" in launch and not launch["cards"]


def is_detached(launch: Launch) -> bool:
    """Whether it runs in a container that is no child of its supervisor."""
    return "container" in launch and launch["container"]["runtime"] != APPTAINER
