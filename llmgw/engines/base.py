"""The interface of an engine: it turns a placed profile into a `Recipe`, its command line. No I/O happens here."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

from llmgw.engines.api import OPENAI
from llmgw.engines.arguments import ProfileProblem, argument_problems
from llmgw.engines.cuda import Requirement
from llmgw.engines.kinds import SMALL_REQUESTS
from llmgw.engines.memory import Estimate, NoEstimate
from llmgw.engines.placeholders import FILES, ONLY_FILES, filled
from llmgw.model.desired import Conflict, Node, Policy, Profile
from llmgw.model.engine_settings import EngineSettings
from llmgw.model.lock import Pin
from llmgw.model.secret import Env
from llmgw.model.snapshot import SeenGpu
from llmgw.model.source import hub_source
from llmgw.model.training import Adapter
from llmgw.protocol.downloads import WEIGHTS
from llmgw.protocol.launch import AdapterCalls, Arg, EngineApi, Exchange, JobQueue
from llmgw.protocol.readiness import EngineCheck


@dataclass(frozen=True)
class Placed:
    """One node's part of a replica."""

    model: str
    profile: Profile
    node: Node
    gpus: tuple[SeenGpu, ...] = ()
    rank: int = 0
    policy: Policy = field(default_factory=Policy)
    adapters: Mapping[str, Adapter] = field(default_factory=dict)
    lora_rank: int = 0  # the largest rank among the adapters that will be loaded later
    cuda: str | None = None  # the newest CUDA that the node's driver runs
    arch: str | None = None
    runtime: str | None = None  # for its image, if it has one

    @cached_property
    def settings(self) -> EngineSettings:
        return self.profile.settings_on(self.node)

    @property
    def host(self) -> Arg:
        """The address to listen on, for an engine that takes an API key. The supervisor connects on loopback."""
        return "0.0.0.0" if self.node.direct else self.loopback

    @property
    def loopback(self) -> Arg:
        """The address to listen on, so as to be reached only on the node's loopback."""
        return dependency("loopback") if self.settings.image else "127.0.0.1"

    @property
    def fixed_port(self) -> int | None:
        return self.settings.port if self.settings.image else None

    @property
    def command(self) -> list[Arg]:
        """A built-in engine's `command`."""
        return [word if self.settings.image else on_node(word) for word in self.settings.command]

    @property
    def files(self) -> dict[str, Arg]:
        return {f"{FILES}{name}": weights(source) for name, source in self.profile.files.items()}

    def with_files(self, arguments: Iterable[str]) -> list[Arg]:
        """A built-in engine's `args`."""
        return [filled(argument, self.files, ONLY_FILES) for argument in arguments]

    def key(self, variable: str) -> dict[str, Arg]:
        return {variable: dependency("own", name="key")} if self.node.direct else {}

    @property
    def env(self) -> Env:
        return self.profile.env_on(self.node)

    @property
    def start_timeout(self) -> float:
        return self.profile.start_timeout or self.policy.start_timeout


@dataclass(frozen=True)
class Recipe:
    """How to start an engine: its command line and environment, and how to tell that it has loaded."""

    argv: list[Arg]
    health: str | None  # a path that answers 200 once it has loaded; None: it is ready once it runs
    env: Mapping[str, Arg] = field(default_factory=dict)
    ports: tuple[str, ...] = ("http",)
    notes: Mapping[str, Any] = field(default_factory=dict)  # kept on the node, for whoever talks to the replica
    queue: JobQueue | None = None
    keyed: bool = False  # the agent makes an API key for the engine, which may then be reached over the network
    facts: Mapping[str, Arg] = field(default_factory=dict)  # values for the supervisor, resolved on the node
    takes_uuids: bool = True  # in CUDA_VISIBLE_DEVICES; otherwise it gets its GPUs by number
    needs_scratch: bool = False  # as its working directory, even in a container


class Engine(ABC):
    name: ClassVar[str]
    default_version: ClassVar[str]
    older_version: ClassVar[str | None] = None  # the newest for the drivers and GPUs that the default has dropped
    own_variables: ClassVar[frozenset[str]] = frozenset()
    abbreviates: ClassVar[bool] = False  # the engine accepts a prefix of a flag as that flag
    installs_for_cpu: ClassVar[bool] = True
    spans_nodes: ClassVar[bool] = False
    api: ClassVar[EngineApi] = OPENAI
    own_python_key: ClassVar[str] = "command"  # with this setting, llmgw installs no Python to add `packages` to
    hot_loads: ClassVar[bool] = False  # it loads adapters as it runs
    program: ClassVar[str | None] = None  # its name in an image. None: the image's entrypoint is run

    def api_with(self, settings: EngineSettings) -> EngineApi:
        return self.api

    @property
    def serves_adapters(self) -> bool:
        return "adapter_model" in self.api or "adapter_scales" in self.api

    @abstractmethod
    def recipe(self, placed: Placed) -> Recipe: ...

    @abstractmethod
    def own_flags(self, profile: Profile) -> Mapping[str, str]:
        """What this profile's `args` may not hold, and what to use instead."""

    @abstractmethod
    def requirement(self, version: str) -> Requirement:
        """What the build that llmgw installs needs of a node."""

    @abstractmethod
    def trial_profile(self, profile: Profile) -> Profile:
        """For `doctor --engines`: a profile with a tiny model, which installs the same environment as this one."""

    @abstractmethod
    def trial_checks(self, placed: Placed) -> dict[str, list[Arg]]:
        """Commands that prove what llmgw installed, by the names `imports`, `gpu` and `kernels`."""

    @abstractmethod
    def trial_exchanges(self, model: str) -> list[Exchange]:
        """What proves that the trial profile's replica works."""

    def small_request(self, profile: Profile, kind: str) -> EngineCheck | None:
        """What shows that a replica serves this kind of model. None: no request is known for it."""
        return SMALL_REQUESTS.get(kind)

    def likely_kinds(self, profile: Profile, env: Env) -> list[str]:
        """The kinds to try on a model that names none, the likeliest first."""
        usual = set(OPENAI["routes"]).intersection(self.api["routes"])
        return [kind for kind, request in SMALL_REQUESTS.items() if request["path"] in usual]

    def parts(self, profile: Profile, env: Env) -> list[str]:
        """What its loader reads of a repo on the hub."""
        return [WEIGHTS]

    def slots(self, profile: Profile) -> int | None:
        """How many requests a replica works on at once, if the profile says."""
        return profile.max_concurrent

    def adapter_calls(self, model: str, adapters: Mapping[str, Adapter]) -> dict[str, AdapterCalls]:
        """For an engine that `hot_loads`: by adapter, its files and the requests that load and unload it."""
        return {}

    def estimate(self, profile: Profile, pin: Pin) -> Estimate:
        raise NoEstimate(f"llmgw cannot tell how much {self.name} needs; give a number of MiB")

    def conflicts(self, profile: Profile, pin: Pin, nodes: Sequence[Node]) -> Iterator[Conflict]:
        """Where the profile asks for what these weights cannot do."""
        return iter(())

    def oldest_gpu(self, profile: Profile) -> tuple[float, str] | None:
        """The compute capability that the profile's weights or arguments need, and which of them does."""
        return None

    def version(self, settings: EngineSettings) -> str:
        return settings.version or self.default_version

    def profile_problems(self, profile: Profile) -> Iterator[ProfileProblem]:
        if not self.spans_nodes:
            if profile.nodes > 1:
                yield "nodes", f"a {self.name} replica cannot span nodes"
            if profile.dp > 1:
                yield "dp", f'{self.name} has no "dp"; raise the model\'s replicas instead'
            elif profile.tp != profile.gpus_per_node:
                yield "tp", f'{self.name} has no "tp": it uses all of gpus_per_node'
        if profile.args:
            yield from argument_problems(profile, self.own_flags(profile), self.abbreviates)


def dependency(kind: str, **arguments: Any) -> Arg:
    """An argument that the node resolves before the start, such as a download, an install or a free port."""
    return {"need": kind, **arguments}


def weights(source: str, parts: Sequence[str] = (WEIGHTS,)) -> Arg:
    hub = hub_source(source)
    if hub:
        # An adapter may be fetched by the supervisor of an earlier release, which knows no parts.
        own = {} if [*parts] == [WEIGHTS] else {"parts": [*parts]}
        return dependency("hub", source=source, repo=hub.repo, file=hub.file, revision=hub.revision, **own)
    return dependency("path", path=source)


def adapter_files(adapter: Adapter) -> Arg:
    return weights(adapter.source) if adapter.source else dependency("shelf", item=adapter.id)


def on_node(text: str) -> Arg:
    """An argument that the user wrote for a node, where `~/` is the SSH user's home."""
    return dependency("expand", path=text) if text.startswith("~/") else text
