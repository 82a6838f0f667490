"""Which profiles and jobs a node cannot run, for lack of software or for the age of a GPU or its driver.

Only an engine that llmgw installs is judged by age, since nothing is known of a command or an image.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from llmgw.engines import ENGINES, engine_named
from llmgw.engines.training import torch_requirement
from llmgw.model.desired import Model, Node, Profile
from llmgw.model.gpus import gpu_class_of, shortfall
from llmgw.model.images import is_file
from llmgw.model.snapshot import SeenGpu, SeenNode
from llmgw.model.training import Job
from llmgw.protocol.admission import Vram
from llmgw.protocol.containers import APPTAINER, DOCKER

Build = tuple[object, ...]  # the same for profiles that run the same copy of an engine on every node


class Obstacle(NamedTuple):
    cause: str
    fix: str

    def __str__(self) -> str:
        return f"{self.cause}: {self.fix}"


Unfit = tuple[tuple[Build, Obstacle], ...]


def build(profile: Profile) -> Build:
    return profile.engine, profile.version, profile.oldest_gpu, profile.image, profile.command, profile.packages


def job_build(job: Job) -> Build:
    return "job", job.model, job.image, job.uses_python, bool(job.gpu_count), job.lora and job.lora.quantize


class Drivers:
    def __init__(self, models: Sequence[Model], jobs: Iterable[Job] = ()) -> None:
        self._jobs = {job_build(job): job for job in jobs}
        self._models = {model.name: model for model in models} if self._jobs else {}
        profiles = [profile for model in models for profile in model.profiles]
        self._all = {build(profile): profile for profile in profiles}
        self._profiles = {build(profile): profile for profile in profiles if profile.need}
        self._known: dict[object, Unfit] = {}

    def lacking(self, node: Node, seen: SeenNode) -> Unfit:
        key = seen.container_runtimes, node.container_runtime, tuple(node.engines.items())
        if key not in self._known:
            reasons = [(name, lack(profile, node, seen)) for name, profile in self._all.items()]
            reasons += [(name, _no_runtime(job.image, node, seen)) for name, job in self._jobs.items() if job.image]
            self._known[key] = tuple((name, reason) for name, reason in reasons if reason)
        return self._known[key]

    def unfit(self, node: Node, seen: SeenNode, gpu: SeenGpu) -> Unfit:
        if not seen.cuda:
            return ()
        key = seen.cuda, gpu.compute_capability, *node.engines.items()
        if key not in self._known:
            reasons = [(name, too_old(profile, node, seen.cuda, gpu)) for name, profile in self._profiles.items()]
            reasons += [(name, self._too_old_for(job, node, seen.cuda, gpu)) for name, job in self._jobs.items()]
            self._known[key] = tuple((name, reason) for name, reason in reasons if reason)
        return self._known[key]

    def _too_old_for(self, job: Job, node: Node, cuda: str, gpu: SeenGpu) -> Obstacle | None:
        needed = torch_requirement(job, self._models.get(job.model or ""), node) if job.gpu_count else None
        if not needed or needed.fits(cuda, gpu):
            return None
        fix = "give the job an image, or name a Python that runs there in the node's engines"
        if not needed.fits_gpu(gpu):
            return Obstacle(f"the job's torch has no code for compute capability {gpu.compute_capability}", fix)
        return Obstacle(
            f"the driver runs CUDA {cuda} and the job's torch needs {needed.cuda}", f"upgrade the driver, or {fix}"
        )


def lack(profile: Profile, node: Node, seen: SeenNode) -> Obstacle | None:
    """What the node lacks to run the profile. The cause completes the sentence "the node has ..."."""
    if profile.engine not in ENGINES and profile.engine not in node.engines:
        return Obstacle(f"no engine {profile.engine}", "declare it for that node in cluster.yaml")
    settings = profile.settings_on(node)
    if not settings.image:
        return None
    if seen.runtime_for(node, settings.image) == APPTAINER and settings.port:
        fix = f"set container_runtime to docker or podman, or pass {{port}} to {profile.engine}"
        return Obstacle("only apptainer, which cannot map an image's own port", fix)
    return _no_runtime(settings.image, node, seen)


def _no_runtime(image: str, node: Node, seen: SeenNode) -> Obstacle | None:
    if seen.runtime_for(node, image):
        return None
    if is_file(image):
        return Obstacle("no apptainer for its image file", "install it there, and let container_runtime allow it")
    wanted = node.container_runtime
    fix = f"install {wanted or 'docker, podman or apptainer'} there, on the SSH user's PATH or on that under env"
    fix += "; docker must be running, and that user be in its group" * (wanted in (None, DOCKER))
    return Obstacle(f"no {wanted or 'container runtime'} for its image", fix)


def too_old(profile: Profile, node: Node, cuda: str | None, gpu: SeenGpu) -> Obstacle | None:
    """Why the profile cannot run on this GPU, or None if it can."""
    engine, settings = engine_named(profile.engine), profile.settings_on(node)
    if profile.engine not in ENGINES or not settings.is_installed:
        return None
    if profile.oldest_gpu and gpu.compute_capability and float(gpu.compute_capability) < profile.oldest_gpu[0]:
        capability, what = profile.oldest_gpu
        reason = f"{what} needs compute capability {capability}, and the GPU has {gpu.compute_capability}"
        return Obstacle(reason, "add a profile that does without it")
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
        return Obstacle(f"{engine.name} {version} has no code for compute capability {gpu.compute_capability}", fix)
    return Obstacle(
        f"the driver runs CUDA {cuda} and {engine.name} {version} needs {needed.cuda}", f"upgrade the driver, or {fix}"
    )


def usable_gpus(profile: Profile, node: Node, seen: SeenNode) -> list[SeenGpu]:
    """The node's GPUs that the profile could run on, whatever holds them now."""
    if not profile.need or lack(profile, node, seen):
        return []
    return [
        gpu
        for gpu in seen.gpus
        if not (gpu.error or node.excludes(gpu.index, gpu.uuid) or too_old(profile, node, seen.cuda, gpu))
        and not shortfall(profile.need, gpu_class_of(gpu.name, gpu.memory_mib), gpu.compute_capability)
        and Vram(gpu.memory_mib, 0, node.reserve_mib).fits(profile.share_mib)
    ]
