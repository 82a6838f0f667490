"""Which of the catalog's profiles a GPU or its driver is too old for. An engine given by `command` is not judged."""

from llmgw.engines import ENGINES
from llmgw.model.cards import card_class, shortfall
from llmgw.model.desired import Desired, Node, Profile
from llmgw.model.snapshot import Card, SeenNode

Build = tuple[str, str | None, tuple[float, str] | None]  # an engine, a profile's version, and its oldest GPU
Unfit = tuple[tuple[Build, str], ...]  # with the reason, and after a colon the fix


def build(profile: Profile) -> Build:
    return profile.engine, profile.version, profile.oldest_gpu


class Drivers:
    def __init__(self, desired: Desired) -> None:
        self._profiles = {build(p): p for model in desired.models for p in model.profiles if p.need}
        self._known: dict[object, Unfit] = {}

    def unfit(self, node: Node, seen: SeenNode, card: Card) -> Unfit:
        if not seen.cuda:
            return ()
        key = seen.cuda, card.compute_capability, *node.engines.items()
        if key not in self._known:
            reasons = ((name, too_old(profile, node, seen.cuda, card)) for name, profile in self._profiles.items())
            self._known[key] = tuple((name, reason) for name, reason in reasons if reason)
        return self._known[key]


def too_old(profile: Profile, node: Node, cuda: str | None, card: Card) -> str:
    """Why the profile cannot run on this GPU, or "" if it can."""
    engine, settings = ENGINES[profile.engine], profile.settings_on(node)
    if settings.command:
        return ""
    if profile.oldest_gpu and card.compute_capability and float(card.compute_capability) < profile.oldest_gpu[0]:
        capability, what = profile.oldest_gpu
        reason = f"{what} needs compute capability {capability}, and the GPU has {card.compute_capability}"
        return f"{reason}: add a profile that does without it"
    version, older = engine.version(settings), engine.older_version
    needed = engine.requirement(version)
    if needed.fits(cuda, card):
        return ""
    if not (older and engine.requirement(older).fits(cuda, card)):
        fix = f"set engines.{engine.name}.command to a build that runs there"
    elif profile.version:
        fix = f"write `version: {older}` on the profile"
    else:
        fix = f"write `engines: {{{engine.name}: {{version: {older}}}}}` under that node in cluster.yaml"
    if not needed.fits_gpu(card):
        return f"{engine.name} {version} has no code for compute capability {card.compute_capability}: {fix}"
    return f"the driver runs CUDA {cuda} and {engine.name} {version} needs {needed.cuda}: upgrade the driver, or {fix}"


def usable_gpus(profile: Profile, node: Node, seen: SeenNode) -> list[Card]:
    """The node's GPUs that the profile could run on, whatever holds them now."""
    if not profile.need:
        return []
    return [
        card
        for card in seen.gpus
        if not (card.error or node.excludes(card.index, card.uuid) or too_old(profile, node, seen.cuda, card))
        and not shortfall(profile.need, card_class(card.name, card.memory_mib), card.compute_capability)
        and card.memory_mib - node.reserve_mib >= (profile.share_mib or 1)
    ]
