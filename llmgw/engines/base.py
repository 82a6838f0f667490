"""What an engine is: a placed profile in, a recipe out. No I/O happens here."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from llmgw.engines.memory import Estimate, Unknown
from llmgw.model.desired import EngineSettings, Node, Policy, Profile
from llmgw.model.lock import Pin
from llmgw.model.secret import Env
from llmgw.model.snapshot import Card
from llmgw.model.source import hub_source
from llmgw.model.training import Adapter

# A word of a command line: text, a list of words to join, or a need, which the agent meets and replaces by its path.
Word = str | list["Word"] | dict[str, Any]
Objection = tuple[str | tuple[str | int, ...], str]  # the profile's key, and what is wrong with it


@dataclass(frozen=True)
class Placed:
    """One node's part of a replica."""

    model: str
    profile: Profile
    node: Node
    cards: tuple[Card, ...] = ()
    rank: int = 0
    policy: Policy = field(default_factory=Policy)
    adapters: Mapping[str, Adapter] = field(default_factory=dict)
    lora_rank: int = 0  # of adapters that are to come

    @property
    def settings(self) -> EngineSettings:
        return self.profile.settings_on(self.node)

    @property
    def host(self) -> str:
        """The address to listen on. Its supervisor asks it on loopback either way."""
        return "0.0.0.0" if self.node.direct else "127.0.0.1"

    def key(self, variable: str) -> dict[str, Word]:
        return {variable: need("own", name="key")} if self.node.direct else {}

    @property
    def env(self) -> Env:
        return {**self.node.env, **self.profile.env}


@dataclass(frozen=True)
class Recipe:
    argv: list[Word]
    health: str | None  # a path that answers 200 when it is ready; None: it is ready once it runs
    env: Mapping[str, Word] = field(default_factory=dict)
    ports: tuple[str, ...] = ("http",)
    notes: Mapping[str, Any] = field(default_factory=dict)  # kept on the node, for whoever talks to the replica
    queue: Mapping[str, Any] | None = None  # where it lists jobs that hold no connection: {path, lists}
    keyed: bool = False  # the agent makes a key for it, and it may then be asked over the network
    facts: Mapping[str, Word] = field(default_factory=dict)  # for its supervisor, once they are known


class Engine(ABC):
    name: ClassVar[str]
    default_version: ClassVar[str]
    own_flags: ClassVar[Mapping[str, str]]  # what `args` may not hold, and what to use instead
    own_variables: ClassVar[frozenset[str]] = frozenset()
    context_flags: ClassVar[tuple[str, ...]] = ()  # its own only where the profile sets context_length
    abbreviates: ClassVar[bool] = False  # it takes the start of a flag for the flag
    installs_for_cpu: ClassVar[bool] = True
    spans_nodes: ClassVar[bool] = False
    chats: ClassVar[bool] = True  # and serves adapters
    hot_loads: ClassVar[bool] = False  # it loads adapters as it runs

    @abstractmethod
    def recipe(self, placed: Placed) -> Recipe: ...

    @abstractmethod
    def cuda_needed(self, version: str) -> float:
        """The oldest CUDA whose driver runs the build that llmgw installs."""

    def addressed(self, model: str, adapter: str | None, loaded: Mapping[str, str]) -> dict[str, Any]:
        """The fields of a request that ask a replica with these adapters for one of them, or for none."""
        return {"model": model}

    def loading(self, model: str, adapters: Mapping[str, Adapter]) -> dict[str, Any]:
        """For one that `hot_loads`: by adapter, its files and the requests that load and unload it."""
        return {}

    def estimate(self, profile: Profile, pin: Pin) -> Estimate:
        raise Unknown(f"llmgw cannot tell how much {self.name} needs; give a number of MiB")

    def version(self, settings: EngineSettings) -> str:
        return settings.version or self.default_version

    def objections(self, profile: Profile) -> Iterator[Objection]:
        if profile.nodes > 1 and not self.spans_nodes:
            yield "nodes", f"a {self.name} replica cannot span nodes"
        own = (
            {
                **self.own_flags,
                **dict.fromkeys(self.context_flags if profile.context_length else (), "it is context_length"),
            }
            if profile.args
            else {}
        )
        for index, word in enumerate(profile.args):
            flag = word.partition("=")[0].partition(" ")[0].replace("_", "-")
            shortens = self.abbreviates and len(flag) > 3 and flag.startswith("--")
            if fought := next((name for name in own if name == flag or (shortens and name.startswith(flag))), None):
                yield ("args", index), f"{flag} would fight llmgw's own setting: {own[fought]}"
            elif word.startswith("--") and " " in word.partition("=")[0]:
                yield ("args", index), f"each entry of args is one word; write [{word[:60].replace(' ', ', ', 1)}]"


def argument(profile: Profile, *flags: str) -> str | None:
    """The value that the profile's args give to one of these flags."""
    for word, following in zip(profile.args, (*profile.args[1:], ""), strict=False):
        flag, equals, value = word.partition("=")
        if flag.replace("_", "-") in flags:
            return value if equals else following
    return None


def need(kind: str, **arguments: Any) -> Word:
    return {"need": kind, **arguments}


def weights(source: str) -> Word:
    hub = hub_source(source)
    if hub:
        return need("hub", source=source, repo=hub.repo, file=hub.file, revision=hub.revision)
    return need("path", path=source)


def adapter_files(adapter: Adapter) -> Word:
    return weights(adapter.source) if adapter.source else need("shelf", item=adapter.id)


def on_node(text: str) -> Word:
    """A word that the user wrote for a node, where `~/` is the SSH user's home."""
    return need("expand", path=text) if text.startswith("~/") else text
