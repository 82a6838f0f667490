"""What an engine is: a placed profile in, a recipe out. No I/O happens here."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from llmgw.model.desired import EngineSettings, Node, Policy, Profile
from llmgw.model.snapshot import Card
from llmgw.model.source import hub_source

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

    @property
    def settings(self) -> EngineSettings:
        return self.profile.settings_on(self.node)


@dataclass(frozen=True)
class Recipe:
    argv: list[Word]
    health: str | None  # a path that answers 200 when it is ready; None: it is ready once it runs
    env: Mapping[str, Word] = field(default_factory=dict)
    ports: tuple[str, ...] = ("http",)
    queue: Mapping[str, Any] | None = None  # where it lists jobs that hold no connection: {path, lists}


class Engine(ABC):
    name: ClassVar[str]
    default_version: ClassVar[str]
    own_flags: ClassVar[Mapping[str, str]]  # what `args` may not hold, and what to use instead
    own_variables: ClassVar[frozenset[str]] = frozenset()
    spans_nodes: ClassVar[bool] = False
    chats: ClassVar[bool] = True

    @abstractmethod
    def recipe(self, placed: Placed) -> Recipe: ...

    def version(self, settings: EngineSettings) -> str:
        return settings.version or self.default_version

    def objections(self, profile: Profile) -> Iterator[Objection]:
        if profile.nodes > 1 and not self.spans_nodes:
            yield "nodes", f"a {self.name} replica cannot span nodes"
        for index, word in enumerate(profile.args):
            flag = word.partition("=")[0].partition(" ")[0].replace("_", "-")
            if own := self.own_flag(flag):
                yield ("args", index), f"{flag} would fight llmgw's own setting: {self.own_flags[own]}"
            elif word.startswith("--") and " " in word.partition("=")[0]:
                yield ("args", index), f"each entry of args is one word; write [{word[:60].replace(' ', ', ', 1)}]"

    def own_flag(self, flag: str) -> str | None:
        return flag if flag in self.own_flags else None


def need(kind: str, **arguments: Any) -> Word:
    return {"need": kind, **arguments}


def weights(source: str) -> Word:
    hub = hub_source(source)
    if hub:
        return need("hub", source=source, repo=hub.repo, file=hub.file, revision=hub.revision)
    return need("path", path=source)


def on_node(text: str) -> Word:
    """A word that the user wrote for a node, where `~/` is the SSH user's home."""
    return need("expand", path=text) if text.startswith("~/") else text
