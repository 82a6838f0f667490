"""The engines. Each is one module here that defines `ENGINE`; nothing else needs to know of it."""

from importlib import import_module
from pkgutil import iter_modules

from llmgw.engines.base import Engine

_modules = (import_module(f"{__name__}.{module.name}") for module in iter_modules(__path__))
ENGINES: dict[str, Engine] = {module.ENGINE.name: module.ENGINE for module in _modules if hasattr(module, "ENGINE")}
