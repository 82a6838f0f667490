"""Which of the catalog's engines a card's driver is too old for. One given by `command` is the site's own affair."""

from llmgw.engines import ENGINES
from llmgw.engines.base import Engine
from llmgw.model.desired import Desired, Node, Profile
from llmgw.model.snapshot import Card, SeenNode

Build = tuple[str, str | None]  # an engine, and the version that a profile names
Unfit = tuple[tuple[Build, str], ...]  # with the reason

_CUDA_13_CAPABILITY = 7.5  # CUDA 13 dropped Maxwell, Pascal and Volta


def build(profile: Profile) -> Build:
    return profile.engine, profile.version


class Drivers:
    def __init__(self, desired: Desired) -> None:
        self._profiles = {build(p): p for model in desired.models for p in model.profiles if p.need}
        self._known: dict[object, Unfit] = {}

    def unfit(self, node: Node, seen: SeenNode, card: Card) -> Unfit:
        if not seen.cuda:
            return ()
        key = seen.cuda, card.compute_capability, *node.engines.items()
        if key not in self._known:
            reasons = ((name, _reason(profile, node, seen.cuda, card)) for name, profile in self._profiles.items())
            self._known[key] = tuple((name, reason) for name, reason in reasons if reason)
        return self._known[key]


def _reason(profile: Profile, node: Node, cuda: str, card: Card) -> str:
    engine, settings = ENGINES[profile.engine], profile.settings_on(node)
    return "" if settings.command else too_old(engine, engine.version(settings), cuda, card)


def too_old(engine: Engine, version: str, cuda: str, card: Card) -> str:
    needed = engine.cuda_needed(version)
    advice = f"set engines.{engine.name}.version or command for it"
    if float(cuda) < needed:
        return (
            f"the driver runs CUDA {cuda} and {engine.name} {version} needs {needed}: upgrade the driver, or {advice}"
        )
    if needed >= 13 and float(card.compute_capability or _CUDA_13_CAPABILITY) < _CUDA_13_CAPABILITY:
        dropped = f"which has dropped compute capability {card.compute_capability}"
        return f"{engine.name} {version} is built for CUDA 13, {dropped}: {advice}"
    return ""
