"""Any HTTP server that cluster.yaml declares as an engine."""

import re
from collections.abc import Iterator, Mapping

from llmgw.engines.api import ANTHROPIC_ROUTES, AUDIO_ROUTES, OPENAI
from llmgw.engines.arguments import ProfileProblem
from llmgw.engines.base import Engine, Placed, Recipe, dependency, on_node, weights
from llmgw.engines.cuda import Requirement
from llmgw.engines.placeholders import filled
from llmgw.engines.vllm.sizing import gpu_memory_utilization
from llmgw.model.desired import Profile
from llmgw.model.engine_settings import EngineSettings
from llmgw.model.secret import Env
from llmgw.protocol.launch import Arg, EngineApi, Exchange

DEFAULT_HEALTH = "/health"
DEFAULT_ROUTES = (*OPENAI["routes"], "/v1/images/generations", "/v1/audio/speech", *AUDIO_ROUTES, *ANTHROPIC_ROUTES)
_PYTHON = "python 3.12.*"


class Declared(Engine):
    """One instance stands for all of them, since everything that tells them apart is in their settings."""

    name = "a declared engine"
    default_version = ""
    spans_nodes = True

    def api_with(self, settings: EngineSettings) -> EngineApi:
        return {"routes": settings.routes or DEFAULT_ROUTES, "workflows": {}}

    def recipe(self, placed: Placed) -> Recipe:
        profile, settings, values = placed.profile, placed.settings, _values(placed)
        argv = [filled(word, values) for word in (*settings.command, *profile.args)]
        if not settings.image:
            argv = [on_node(word) if isinstance(word, str) else word for word in argv]
        own = {name: text for name, text in settings.env.items() if isinstance(text, str) and name not in profile.env}
        env = {name: filled(text, values) for name, text in own.items()}
        if settings.is_installed:
            env["PATH"] = [_environment(profile.engine, settings), "/bin:", dependency("variable", name="PATH")]
        return Recipe(
            argv,
            None if placed.rank else settings.health or DEFAULT_HEALTH,
            env | (placed.key(settings.api_key_env) if settings.api_key_env else {}),
            ("http", "dist") if not placed.rank else ("http",),
            keyed=placed.node.direct and bool(settings.api_key_env),
            facts={"served_name": filled(settings.served_name, values)} if settings.served_name else {},
            takes_uuids=False,
        )

    def own_flags(self, profile: Profile) -> Mapping[str, str]:
        return {}

    def profile_problems(self, profile: Profile) -> Iterator[ProfileProblem]:
        yield from super().profile_problems(profile)
        if profile.version:
            yield "version", f'{profile.engine} has no "version": it is declared; set "packages" or "image" instead'

    def likely_kinds(self, profile: Profile, env: Env) -> list[str]:
        return [*super().likely_kinds(profile, env), "transcription"]

    def requirement(self, version: str) -> Requirement:
        return Requirement(0, 0)

    def trial_profile(self, profile: Profile) -> Profile:
        """No tiny model is known to suit it, so its trial only installs it."""
        return profile

    def trial_checks(self, placed: Placed) -> dict[str, list[Arg]]:
        return {}

    def trial_exchanges(self, model: str) -> list[Exchange]:
        return []


def _values(placed: Placed) -> dict[str, Arg]:
    profile, whose = placed.profile, "head" if placed.rank else "own"
    numbers = {"gpus": len(placed.gpus), "tp": profile.tp, "dp": profile.dp, "nodes": profile.nodes}
    numbers |= {"rank": placed.rank, "context_length": profile.context_length or 0}
    numbers |= {"max_concurrent": profile.max_concurrent or 0}
    values: dict[str, Arg] = {
        **{name: str(number) for name, number in numbers.items()},
        **placed.files,
        "model": placed.model,
        "weights": weights(profile.source),
        "host": placed.host if placed.settings.api_key_env else placed.loopback,
        "port": str(placed.fixed_port) if placed.fixed_port else dependency("own", name="http"),
        "scratch": dependency("scratch"),
        "head_address": dependency("ip", host=dependency(whose, name="address")) if profile.nodes > 1 else "127.0.0.1",
        "head_port": dependency(whose, name="dist"),
    }
    if placed.gpus:
        whole = min(gpu.memory_mib - gpu.foreign_mib for gpu in placed.gpus) - placed.node.reserve_mib
        values["gpu_memory_mib"] = str(profile.share_mib or whole)
        values["gpu_memory_fraction"] = f"{gpu_memory_utilization(placed):.4f}"
    return values


def _environment(name: str, settings: EngineSettings) -> Arg:
    if not settings.packages:
        return dependency("conda", title=name, specs=list(settings.conda))
    has_python = any(re.match(r"python(?![\w.-])", spec) for spec in settings.conda)
    specs = [*([] if has_python else [_PYTHON]), "pip", *settings.conda]
    return dependency("python", title=name, specs=specs, packages=list(settings.packages))


DECLARED = Declared()
