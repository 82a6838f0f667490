"""Works out llmgw.lock, from the metadata of the hub and of registries alone."""

import json
import os
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from llmgw.agent.prepare.hub import Hub
from llmgw.agent.prepare.selection import choose, is_projector
from llmgw.agent.web import Web
from llmgw.control import geometry
from llmgw.control.downloads import on_controller
from llmgw.control.registry import digest_of
from llmgw.control.secrets import reveal
from llmgw.control.slurm_pins import Pins, pin_tools
from llmgw.engines import ENGINES, engine_named
from llmgw.model.desired import Desired
from llmgw.model.errors import LlmgwError
from llmgw.model.images import Registry, can_be_pinned, in_registry
from llmgw.model.lock import Lock, Pin
from llmgw.model.secret import Env, Secret
from llmgw.model.source import hub_source
from llmgw.model.text import count, size
from llmgw.protocol.downloads import EXAMPLES, PROJECTOR, WEIGHTS
from llmgw.protocol.errors import Refusal

_TENSORS = (".safetensors", ".gguf", ".bin", ".ckpt", ".pt", ".pth")
_PARALLEL_REQUESTS = 8
_BLOCK = 2**20


def relock(desired: Desired, old: Lock, update: Collection[str] | None, report: Callable[[str], None]) -> Lock:
    """Keeps existing pins, except for the models in `update`. An empty `update` means all models and engines."""

    def moves(*models: str) -> bool:
        return update is not None and (not update or any(model in update for model in models))

    images = sorted(filter(can_be_pinned, desired.images))
    sources = {source: user for source, user in desired.sources.items() if hub_source(source)}
    stale = {source for model in desired.models if moves(model.name) for p in model.profiles for source in p.sources}
    stale |= {source for source, (name, _) in sources.items() if moves(name)}
    wanted: dict[str, str | None] = {}  # with the revision to stay at
    for source in sorted(sources):
        pin = old.sources.get(source)
        if source in stale or not pin:
            wanted[source] = None
        elif pin.geometry and not pin.geometry.complete:
            wanted[source] = pin.revision
    pins, digests, errors = dict(old.sources), dict(old.images), []

    def pin_of(source: str) -> Pin:
        return _pin(desired, source, hub_for(desired, sources[source][1], report), wanted[source])

    with ThreadPoolExecutor(_PARALLEL_REQUESTS) as pool:
        futures = {source: pool.submit(pin_of, source) for source in wanted}
        for source, future in futures.items():
            try:
                pins[source] = future.result()
                report(
                    f"{source} is at {pins[source].revision[:12]}, with {pins[source].bytes / 1e9:.2f} GB of weights"
                )
            except (Refusal, LlmgwError) as error:
                if not wanted[source]:  # otherwise the existing pin is still valid
                    errors.append(f"{source}: {error}")
    for image in images:
        if image not in digests or moves(*desired.images[image]):
            try:
                digests[image] = _digest(desired, image)
                report(f"{image} is at {digests[image][:19]}")
            except (Refusal, LlmgwError) as error:
                errors.append(f"{image}: {error}")
    datasets = {}
    for job in desired.jobs:
        for source in filter(hub_source, job.datasets.values()):
            try:
                known = None if moves(job.name, job.model or "") else old.datasets.get(source)
                datasets[source] = known or _commit_of_dataset(source, hub_for(desired, job.env, report), report)
            except (Refusal, LlmgwError) as error:
                errors.append(f"{source}: {error}")
    tools: Pins = {}
    try:
        if desired.slurm and desired.slurm.containers:
            web = Web(_env(desired, {}), report)
            tools = pin_tools(desired.slurm.containers, {} if moves() else old.slurm, web, report)
    except LlmgwError as error:
        errors.append(str(error))
    if errors:
        raise LlmgwError("\nerror: ".join(errors) + "\nllmgw.lock was left as it was")
    kept = old.engines if update is None or update else {}
    engines = sorted({profile.engine for model in desired.models for profile in model.profiles} & ENGINES.keys())
    return Lock(
        engines={name: kept.get(name, ENGINES[name].default_version) for name in engines},
        sources={source: pins[source] for source in sorted(sources)},
        images={image: digests[image] for image in images},
        datasets=dict(sorted(datasets.items())),
        slurm=tools,
    )


def _commit_of_dataset(written: str, hub: Hub, report: Callable[[str], None]) -> str:
    source = hub_source(written)
    assert source
    repo = f"datasets/{source.repo}"
    commit = hub.commit(repo, source.revision)
    files, _ = choose(hub.files(repo, commit), repo, source.file, partial(hub.read, repo, commit), [EXAMPLES])
    report(
        f"{written} is at {commit[:12]}, with {count(len(files), 'file')} of {size(sum(file.size for file in files))}"
    )
    return commit


def _digest(desired: Desired, written: str) -> str:
    image = in_registry(written)
    assert image
    known = (node.registries[image.registry] for node in desired.nodes if image.registry in node.registries)
    registry, login = next(known, Registry()), None
    if registry.username and registry.password:
        login = registry.username, reveal(f"the password for {image.registry}", registry.password, desired.root)
    return digest_of(image, login, registry.insecure)


def _env(desired: Desired, own: Env) -> dict[str, str]:
    """The nodes' proxy is used only where this machine is the one that fetches for them."""
    node = next((node for node in desired.nodes if node.weights.by_controller), None)
    return on_controller(desired, node, own) if node else dict(os.environ)


def hub_for(desired: Desired, own: Env, report: Callable[[str], None]) -> Hub:
    """A hub client with the token and endpoint that the nodes would use, or else those of this shell."""
    env = _env(desired, own)
    for name in "HF_TOKEN", "HF_ENDPOINT":
        found = (node.download_env.get(name) or node.env.get(name) for node in desired.nodes)
        if value := own.get(name) or next(filter(None, found), None):
            env[name] = reveal(name, value, desired.root) if isinstance(value, Secret) else value
    return Hub(env, Web(env, report))


def _parts(desired: Desired, source: str) -> list[str]:
    """What the engine of the source's first profile reads."""
    profiles = (profile for model in desired.models for profile in model.profiles if profile.source == source)
    parts = next((engine_named(profile.engine).parts(profile, profile.env) for profile in profiles), [WEIGHTS])
    return [*(part for part in parts if part != PROJECTOR), PROJECTOR]


def _pin(desired: Desired, written: str, hub: Hub, revision: str | None) -> Pin:
    source = hub_source(written)
    assert source
    repo, commit = source.repo, revision or hub.commit(source.repo, source.revision)
    read = partial(hub.read, repo, commit)
    files, path = choose(hub.files(repo, commit), repo, source.file, read, _parts(desired, written))
    projector = sum(file.size for file in files if is_projector(file.path) and file.path != path)
    total = sum(file.size for file in files if file.path.endswith(_TENSORS) or file.path == path) - projector
    if not total:
        raise LlmgwError("the hub gives no size for its weights")
    config = next((file for file in files if file.path == f"{path}/config.json".lstrip("/")), None)

    def read_at(start: int) -> bytes:
        return hub.read_part(repo, commit, files[0], start, _BLOCK) if start < files[0].size else b""

    try:
        if path.endswith(".gguf"):
            return Pin(commit, total, None, geometry.of_gguf(read_at), projector_bytes=projector)
        if config:
            settings = json.loads(read(config))
            kind = geometry.model_type_of(settings), geometry.quantization_of(settings)
            return Pin(commit, total, geometry.dtype_of(settings), geometry.of_config(settings), *kind)
    except (ValueError, TypeError, AttributeError, OverflowError) as error:
        raise LlmgwError(f"its metadata cannot be read: {error}") from None
    return Pin(commit, total)
