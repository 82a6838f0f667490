"""The engines. Each built-in engine is one module here that defines `ENGINE`; nothing else needs to know of it."""

from collections.abc import Iterable
from importlib import import_module
from pkgutil import iter_modules

from llmgw.engines.api import OPENAI
from llmgw.engines.base import Engine
from llmgw.engines.declared import DECLARED
from llmgw.engines.workflows import WorkflowEngine
from llmgw.model.desired import Node, Profile
from llmgw.protocol.launch import EngineApi
from llmgw.protocol.report import ReplicaView

_modules = (import_module(f"{__name__}.{module.name}") for module in iter_modules(__path__))
ENGINES: dict[str, Engine] = {module.ENGINE.name: module.ENGINE for module in _modules if hasattr(module, "ENGINE")}
WORKFLOW_ENGINES = {name: engine for name, engine in ENGINES.items() if isinstance(engine, WorkflowEngine)}


def engine_named(name: str) -> Engine:
    return ENGINES.get(name, DECLARED)


def apis_of(profile: Profile, nodes: Iterable[Node]) -> list[EngineApi]:
    """A declared engine's routes may differ between nodes."""
    if profile.engine in ENGINES:
        return [ENGINES[profile.engine].api]
    declared = {node.engines[profile.engine]: None for node in nodes if profile.engine in node.engines}
    return list(map(DECLARED.api_with, declared))


def api_of(view: ReplicaView) -> EngineApi:
    """A replica that an earlier release launched states less of its engine's API, or none, and has all of it."""
    engine, stated = ENGINES.get(view["engine"] or ""), view["api"]
    if engine and stated:
        return {**engine.api, **stated, "routes": tuple(dict.fromkeys([*engine.api["routes"], *stated["routes"]]))}
    return stated or (engine.api if engine else OPENAI)
