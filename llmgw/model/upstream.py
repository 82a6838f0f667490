"""Servers outside the fleet, and the order in which a model's fallbacks are asked."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from llmgw.model.secret import Secret


@dataclass(frozen=True)
class Upstream:
    """A catalog entry that an outside OpenAI-compatible server answers for."""

    name: str
    url: str  # which stands for `/v1`
    model: str  # as that server calls it
    api_key: Secret | None = None
    timeout: float = 600  # for so long it may send nothing
    aliases: tuple[str, ...] = ()
    fallback: tuple[str, ...] = ()
    kind: str | None = None

    @property
    def names(self) -> tuple[str, ...]:
        """Its own name, then its aliases."""
        return self.name, *self.aliases


def fallback_order(name: str, fallbacks: Mapping[str, Sequence[str]], allowed: Callable[[str], bool]) -> list[str]:
    """The name, then each of its fallbacks with their own. One that is not allowed is left out with all behind it."""
    order, waiting = {name: None}, [*reversed(fallbacks.get(name, ()))]
    while waiting:
        if (other := waiting.pop()) not in order and allowed(other):
            order[other] = None
            waiting += reversed(fallbacks.get(other, ()))
    return list(order)
