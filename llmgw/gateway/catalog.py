"""What the gateway knows of the catalog: names, adapters, routes and fallbacks, and who may use what."""

from llmgw.engines import ENGINES, apis_of, engine_named
from llmgw.engines.api import paths
from llmgw.engines.declared import DEFAULT_ROUTES
from llmgw.model.desired import Desired, Model
from llmgw.model.gateway import ApiKey
from llmgw.model.upstream import Upstream, fallback_order
from llmgw.protocol.launch import EngineApi


class Catalog:
    def __init__(self, newest: Desired, target: Desired) -> None:
        """Models are as the target revision has them, and the newest commit adds those that only it defines.

        Upstreams and fallbacks are the newest commit's alone, so that prompts stop leaving as soon as a commit says so.
        """
        self.upstreams = {upstream.name: upstream for upstream in newest.upstreams}
        self.names: dict[str, str] = {}  # the entry that each name or alias stands for
        self.adapters: dict[str, set[str]] = {}
        self.apis: dict[str, list[EngineApi]] = {}  # by model, the API of each profile
        self.sleepers: set[str] = set()  # the models that scale to zero
        self.models: dict[str, Model] = {}
        self.slots: dict[tuple[str, str], int] = {}  # by model and profile. 0: it is not known
        self.teams = {team.name: team for team in newest.gateway.teams}
        self._aliases: dict[str, tuple[str, ...]] = {}
        self._fallbacks = newest.fallbacks
        for desired in newest, target:
            self._add_models(desired)
        for upstream in newest.upstreams:
            self._add_names(upstream)
        every_api = [
            *(engine.api for engine in ENGINES.values()),
            *(api for each in self.apis.values() for api in each),
        ]
        self.paths = {*DEFAULT_ROUTES, *(path for api in every_api for path in paths(api))}

    def _add_models(self, desired: Desired) -> None:
        by_engine: dict[str, list[EngineApi]] = {}
        for model in desired.models:
            self._add_names(model)
            self.models[model.name], self.adapters[model.name] = model, desired.adapter_names.get(model.name, set())
            for profile in model.profiles:
                self.slots[model.name, profile.name] = engine_named(profile.engine).slots(profile) or 0
                if profile.engine not in by_engine:
                    by_engine[profile.engine] = apis_of(profile, desired.nodes)
            self.apis[model.name] = [api for profile in model.profiles for api in by_engine[profile.engine]]
            (self.sleepers.add if model.min_replicas < 1 <= model.max_replicas else self.sleepers.discard)(model.name)

    def _add_names(self, entry: Model | Upstream) -> None:
        self.names |= dict.fromkeys(entry.names, entry.name)
        self._aliases[entry.name] = entry.aliases

    @property
    def aliased(self) -> dict[str, str]:
        return {name: model for name, model in self.names.items() if name != model and model not in self.upstreams}

    def allows(self, key: ApiKey, model: str, adapter: str | None = None) -> bool:
        """Both the API key and its team must allow it."""
        team = self.teams.get(key.team)
        return self._is_in(key.models, model, adapter) and (not team or self._is_in(team.models, model, adapter))

    def _is_in(self, allowed: tuple[str, ...] | None, model: str, adapter: str | None) -> bool:
        """A model counts with its adapters, and may be named by an alias, so that a list outlives its renaming."""
        names = model, *self._aliases.get(model, ())
        return allowed is None or any(name in allowed or (adapter and f"{name}:{adapter}" in allowed) for name in names)

    def answerers(self, name: str, key: ApiKey) -> list[str]:
        """The entry, then those of its fallbacks that the API key may use."""
        if name not in self._fallbacks:
            return [name]
        return fallback_order(name, self._fallbacks, lambda other: self.allows(key, other))
