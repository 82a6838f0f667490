"""Which of the catalog's profiles a GPU or its driver is too old for. An engine given by `command` is not judged."""

from collections.abc import Iterable
from typing import NamedTuple

from llmgw.engines import ENGINES
from llmgw.model.desired import Model, Node, Profile
from llmgw.model.gpus import gpu_class_of, shortfall
from llmgw.model.snapshot import SeenGpu, SeenNode
from llmgw.protocol.admission import Vram

Build = tuple[str, str | None, tuple[float, str] | None]  # an engine, a profile's version, and its oldest GPU


class TooOld(NamedTuple):
    cause: str
    fix: str

    def __str__(self) -> str:
        return f"{self.cause}: {self.fix}"


Unfit = tuple[tuple[Build, TooOld], ...]


def build(profile: Profile) -> Build:
    return profile.engine, profile.version, profile.oldest_gpu


class Drivers:
    def __init__(self, models: Iterable[Model]) -> None:
        self._profiles = {build(p): p for model in models for p in model.profiles if p.need}
        self._known: dict[object, Unfit] = {}

    def unfit(self, node: Node, seen: SeenNode, gpu: SeenGpu) -> Unfit:
        if not seen.cuda:
            return ()
        key = seen.cuda, gpu.compute_capability, *node.engines.items()
        if key not in self._known:
            reasons = ((name, too_old(profile, node, seen.cuda, gpu)) for name, profile in self._profiles.items())
            self._known[key] = tuple((name, reason) for name, reason in reasons if reason)
        return self._known[key]


def too_old(profile: Profile, node: Node, cuda: str | None, gpu: SeenGpu) -> TooOld | None:
    """Why the profile cannot run on this GPU, or None if it can."""
    engine, settings = ENGINES[profile.engine], profile.settings_on(node)
    if settings.command:
        return None
    if profile.oldest_gpu and gpu.compute_capability and float(gpu.compute_capability) < profile.oldest_gpu[0]:
        capability, what = profile.oldest_gpu
        reason = f"{what} needs compute capability {capability}, and the GPU has {gpu.compute_capability}"
        return TooOld(reason, "add a profile that does without it")
    version, older = engine.version(settings), engine.older_version
    needed = engine.requirement(version)
    if needed.fits(cuda, gpu):
        return None
    if not (older and engine.requirement(older).fits(cuda, gpu)):
        fix = f"set engines.{engine.name}.command to a build that runs there"
    elif profile.version:
        fix = f"write `version: {older}` on the profile"
    else:
        fix = f"write `engines: {{{engine.name}: {{version: {older}}}}}` under that node in cluster.yaml"
    if not needed.fits_gpu(gpu):
        return TooOld(f"{engine.name} {version} has no code for compute capability {gpu.compute_capability}", fix)
    return TooOld(
        f"the driver runs CUDA {cuda} and {engine.name} {version} needs {needed.cuda}", f"upgrade the driver, or {fix}"
    )


def usable_gpus(profile: Profile, node: Node, seen: SeenNode) -> list[SeenGpu]:
    """The node's GPUs that the profile could run on, whatever holds them now."""
    if not profile.need:
        return []
    return [
        gpu
        for gpu in seen.gpus
        if not (gpu.error or node.excludes(gpu.index, gpu.uuid) or too_old(profile, node, seen.cuda, gpu))
        and not shortfall(profile.need, gpu_class_of(gpu.name, gpu.memory_mib), gpu.compute_capability)
        and Vram(gpu.memory_mib, 0, node.reserve_mib).fits(profile.share_mib)
    ]
