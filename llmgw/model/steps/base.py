"""What all steps have in common, and the table of their predicted effects."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, TypeVar

from llmgw.model.changes import Change, Settings
from llmgw.model.codec import always
from llmgw.model.desired import Desired
from llmgw.model.snapshot import ClusterState, SeenNode


@dataclass(frozen=True, kw_only=True, slots=True)
class Step:
    past: ClassVar[str]  # for the summary of an apply, as in "2 started"
    sign: ClassVar[Literal["+", "-", ">"]] = ">"  # whether it adds a workload, removes one, or does neither

    id: int
    action: str
    node: str
    after: tuple[int, ...] = always(())  # steps that must have succeeded first; always earlier ones
    reason: str

    @property
    def subject(self) -> str:
        """The replica or job that it is about. Empty if it is about the node."""
        return ""

    @property
    def title(self) -> str:
        return f"{self.action} {self.subject} on {self.node}" if self.subject else f"{self.action} {self.node}"

    @property
    def place(self) -> str:
        """The plan's "where" column."""
        return self.node

    @property
    def detail(self) -> str:
        """The plan's "profile" column."""
        return ""

    @property
    def changed(self) -> Sequence[Change]:
        """The settings whose change is the reason for it."""
        return ()

    @property
    def key(self) -> Hashable:
        """Equal for the same step in two plans, where its id and reason may differ."""
        return self.action, self.node, self.subject

    def owner(self, aliased: Mapping[str, str]) -> Hashable:
        """The model or job that it changes, if any. A renamed model is the same one under its old name."""
        return None

    @property
    def group(self) -> Hashable:
        """Steps of one group run as one task, and succeed or fail together."""
        return self.id

    @property
    def purpose(self) -> Hashable:
        """If a later plan has this step with another purpose, the step is restarted."""
        return None


@dataclass
class Prediction:
    """The fleet as it will be, built up step by step."""

    desired: Desired
    steps: Sequence[Step]
    commit: str | None
    now: float
    nodes: dict[str, SeenNode]
    cluster_state: ClusterState
    launches: dict[str, Settings]

    def change(self, node: str, **fields: Any) -> None:
        """A node that cannot be reached stays as it was last seen."""
        if self.nodes[node].reachable:
            self.nodes[node] = replace(self.nodes[node], **fields)


S = TypeVar("S", bound=Step)
Effect = Callable[[Prediction, S], None]
EFFECTS: dict[type[Step], Effect[Any]] = {}


def predicts(kind: type[S]) -> Callable[[Effect[S]], Effect[S]]:
    """Registers what a step of this kind has changed once it has succeeded."""

    def register(effect: Effect[S]) -> Effect[S]:
        EFFECTS[kind] = effect
        return effect

    return register
