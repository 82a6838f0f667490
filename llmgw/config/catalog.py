"""catalog/ to models and upstreams."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from llmgw.config.checks import read_checks, read_kind
from llmgw.config.engines import KnownEngines
from llmgw.config.entry import Entry, Names, seconds
from llmgw.config.files import Files
from llmgw.config.lock import locked
from llmgw.config.settings import duration, read_env
from llmgw.config.sources import check_source
from llmgw.config.upstreams import read_fallbacks, read_upstream
from llmgw.config.workflow import read_workflow
from llmgw.engines import WORKFLOW_ENGINES, engine_named
from llmgw.model.desired import Model, Node, Profile
from llmgw.model.digest import digest
from llmgw.model.gpus import GpuRequirement
from llmgw.model.lock import Lock
from llmgw.model.text import did_you_mean
from llmgw.model.training import Adapter
from llmgw.model.upstream import Upstream

T = TypeVar("T", Model, Upstream)


class Catalog:
    """With no lock at all, as when one is being made, `gpu_memory_mib: auto` is left open."""

    def __init__(self, entries: Iterable[Entry], files: Files, lock: Lock | None, nodes: Sequence[Node]) -> None:
        self._models: list[Model] = []
        self._upstreams: list[Upstream] = []
        self._names: dict[str, str] = {}
        # Only the entries that are needed again are kept, since all of a large catalog's would take much memory.
        self._with_fallback: list[Entry] = []
        self._with_colon: list[tuple[Entry, int]] = []  # each alias that could be read as MODEL:ADAPTER
        self.with_checks: list[Entry] = []
        names, engines = Names("a model"), KnownEngines(nodes)
        for entry in entries:
            names.claim(entry["name"], entry, "name")
            for index, alias in enumerate(entry.get("aliases", ())):
                names.claim(alias, entry, "aliases", index)
                self._with_colon += [(entry, index)] if ":" in alias else []
            self._names |= dict.fromkeys((entry["name"], *entry.get("aliases", ())), entry["name"])
            self._with_fallback += [entry] if "fallback" in entry else []
            if "upstream" in entry:
                self._upstreams.append(read_upstream(entry, files))
            elif "profiles" in entry:
                self.with_checks += [entry] if "checks" in entry else []
                self._models.append(_model(entry, files, lock, nodes, engines))
            elif not did_you_mean("profiles", entry.document.root):  # a misspelt key has been reported as that
                entry.refuse((), '"profiles" is missing', 'an outside server has "upstream" instead')

    def refuse_ambiguous_aliases(self, adapters: Mapping[str, Collection[str]]) -> None:
        """`adapters` has their names by model."""
        for entry, index in self._with_colon:
            name, _, adapter = entry["aliases"][index].rpartition(":")
            if adapter in adapters.get(self._names.get(name, name), ()):
                message = f'"{name}:{adapter}" is also how clients ask {name} for its adapter {adapter}'
                entry.refuse(("aliases", index), message, "rename one of the two")

    def linked(self) -> tuple[tuple[Model, ...], tuple[Upstream, ...]]:
        """The models and the upstreams, each with its fallbacks."""
        fallbacks = read_fallbacks(self._with_fallback, self._names)
        return _with_fallbacks(self._models, fallbacks), _with_fallbacks(self._upstreams, fallbacks)


def _with_fallbacks(entries: list[T], fallbacks: Mapping[str, tuple[str, ...]]) -> tuple[T, ...]:
    linked = (replace(each, fallback=fallbacks[each.name]) if each.name in fallbacks else each for each in entries)
    return tuple(sorted(linked, key=lambda each: each.name))


def _model(entry: Entry, files: Files, lock: Lock | None, nodes: Sequence[Node], engines: KnownEngines) -> Model:
    check_source(entry)
    replicas = entry.get("replicas", 1)
    scale: dict[str, Any] = replicas if isinstance(replicas, dict) else {"min": replicas, "max": replicas}
    least, most = scale["min"], scale["max"] if "max" in scale else max(scale["min"], 1)
    if least > most:
        entry.refuse("replicas", f'"min" ({least}) is more than "max" ({most})')
    for name in WORKFLOW_ENGINES:
        if name in entry and not any(profile["engine"] == name for profile in entry["profiles"]):
            entry.refuse(name, f'"{name}" settings need a profile whose engine is {name}')
    names = Names("a profile of this model")
    profiles = []
    for child in entry.children("profiles"):
        names.claim(child["name"], child, "name")
        profile = _profile(child, entry, files)
        if engines.check(profile, child):
            for key, message in engine_named(profile.engine).profile_problems(profile):
                child.refuse(key, message)
            profile = locked(profile, child, lock, nodes) if lock else profile
        profiles.append(profile)
    ordered = tuple(sorted(profiles, key=lambda profile: (-profile.priority, profile.need is None, profile.name)))
    written = next(each.get("source", "") for each in entry["profiles"] if each["name"] == ordered[0].name)
    return Model(
        name=entry["name"],
        profiles=ordered,
        aliases=tuple(entry.get("aliases", ())),
        min_replicas=least,
        max_replicas=most,
        priority=entry.get("priority", 0),
        node_selector=entry.get("node_selector", {}),
        adapters=_adapters(entry, lock or Lock()) if "adapters" in entry else {},
        source=entry.get("source", written),
        idle_after=seconds(scale["idle_after"]) if "idle_after" in scale else Model.idle_after,
        requests_per_replica=scale.get("requests_per_replica", Model.requests_per_replica),
        kind=read_kind(entry),
        checks=read_checks(entry) if "checks" in entry else (),
        soak=seconds(entry["rollout"].get("soak", "0s")) if "rollout" in entry else 0,
        spread="spread" in entry,
    )


def _adapters(model: Entry, lock: Lock) -> dict[str, Adapter]:
    if not any(engine_named(profile["engine"]).serves_adapters for profile in model["profiles"]):
        model.refuse("adapters", f"{model['name']} runs on an engine that serves no adapters")
    names, adapters = Names("an adapter of this model"), {}
    for entry in model.children("adapters"):
        names.claim(entry["name"], entry, "name")
        check_source(entry)
        source = lock.pin(entry["source"])
        adapters[entry["name"]] = Adapter(f"{entry['name']}-{digest(source)[:12]}", source)
    return adapters


def _profile(entry: Entry, model: Entry, files: Files) -> Profile:
    check_source(entry)
    source = entry.get("source") or model.get("source", "")
    for name in entry.get("files", ()):
        check_source(entry.child("files"), name)
    for name in WORKFLOW_ENGINES:
        if name in entry and entry["engine"] != name:
            entry.refuse(name, f'"{name}" settings do nothing for the engine {entry["engine"][:60]}')
    workflow_engine = WORKFLOW_ENGINES.get(entry["engine"])
    width, share = entry.get("gpus_per_node", 1), entry.get("gpu_memory_mib")
    nodes, dp = entry.get("nodes", 1), entry.get("dp", 1)
    return Profile(
        name=entry["name"],
        engine=entry["engine"],
        source=source,
        version=entry.get("version"),
        priority=entry.get("priority", 0),
        need=_need(entry),
        gpus_per_node=width,
        nodes=nodes,
        tp=entry.get("tp", min(width, max(1, width * nodes // dp))),
        dp=dp,
        max_concurrent=entry.get("max_concurrent"),
        start_timeout=duration(entry, "start_timeout", shortest=1) if "start_timeout" in entry else None,
        packages=tuple(entry["packages"]) if "packages" in entry else None,
        image=entry.get("image"),
        command=tuple(entry.get("command", ())),
        files=entry.get("files", {}),
        share_mib=None if share == "auto" else share,
        auto_share=share == "auto",
        context_length=entry.get("context_length"),
        args=tuple(entry.get("args", ())),
        env=read_env(entry, files) if "env" in entry else {},
        workflow=read_workflow(workflow_engine, entry, model, source, files) if workflow_engine else None,
    )


def gpu_requirement(entry: Entry) -> GpuRequirement | None:
    """What a profile or a job says of its GPUs, if anything."""
    if "gpu_class" in entry and "gpu" in entry:
        entry.refuse("gpu_class", 'give "gpu_class" or "gpu", not both', "a class already fixes the GPU")
    if "gpu_class" in entry:
        return GpuRequirement(gpu_class=entry["gpu_class"])
    if "gpu" in entry:
        capability, memory = map(entry["gpu"].get, ("min_compute_capability", "min_memory_gb"))
        return GpuRequirement(None, capability and float(capability), memory and float(memory))
    return None


def _need(entry: Entry) -> GpuRequirement | None:
    if need := gpu_requirement(entry):
        return need
    for key in ("gpus_per_node", "gpu_memory_mib"):
        if key in entry:
            entry.refuse(key, f'"{key}" is set, but the profile runs on the CPU', 'add "gpu: {}" for any GPU')
    return None
