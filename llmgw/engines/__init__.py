"""The engines. Each is one module here that defines `ENGINE`; nothing else needs to know of it."""

from importlib import import_module
from pkgutil import iter_modules

from llmgw.engines.api import OPENAI
from llmgw.engines.base import Engine
from llmgw.engines.workflows import WorkflowEngine
from llmgw.protocol.launch import EngineApi
from llmgw.protocol.report import ReplicaView

_modules = (import_module(f"{__name__}.{module.name}") for module in iter_modules(__path__))
ENGINES: dict[str, Engine] = {module.ENGINE.name: module.ENGINE for module in _modules if hasattr(module, "ENGINE")}
WORKFLOW_ENGINES = {name: engine for name, engine in ENGINES.items() if isinstance(engine, WorkflowEngine)}


def api_of(view: ReplicaView) -> EngineApi:
    """A replica that an earlier release launched does not state its API, so its engine's API is used."""
    engine = ENGINES.get(view["engine"] or "")
    return view["api"] or (engine.api if engine else OPENAI)
