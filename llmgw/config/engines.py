"""The `engines` and `registries` of cluster.yaml, and what a profile must give the engine that it names."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from typing import Any

from llmgw.config.entry import Entry
from llmgw.config.files import Files
from llmgw.config.settings import read_env, read_secret
from llmgw.engines import ENGINES, WORKFLOW_ENGINES
from llmgw.engines.placeholders import ANY, FILES, NEEDS_SETTING, OF_EVERY_PROFILE, ONLY_FILES, names_in
from llmgw.model.desired import Node, Profile
from llmgw.model.engine_settings import EngineSettings
from llmgw.model.gateway import is_own_path
from llmgw.model.images import Registry
from llmgw.model.lock import Lock
from llmgw.model.text import did_you_mean

Key = tuple[str | int, ...]
_ONLY_DECLARED = ("conda", "health", "served_name", "routes", "port", "api_key_env")
_ONLY_BUILT_IN = ("version", "python", "repository")
_RUNNABLE = ("command", "image")
_PLACEHOLDERS = (*OF_EVERY_PROFILE, *NEEDS_SETTING)


def read_engine(engines: Entry, name: str, base: EngineSettings | None, files: Files, lock: Lock) -> EngineSettings:
    """Lays the entry over `base`. The settings that choose a copy of the engine are replaced together."""
    entry = engines.child(name)
    if name in ENGINES:
        _check_built_in(entry, name)
        choice: dict[str, Any] = {"version": None, "command": (), "image": None}
    else:
        _check_declared(engines, name, base)
        choice = {"packages": (), "conda": (), "image": None}
    own: dict[str, Any] = {key: tuple(value) if isinstance(value, list) else value for key, value in entry.data.items()}
    base = base or EngineSettings(declared=name not in ENGINES)
    own["env"] = {**base.env, **read_env(entry, files)}
    if "image" in own:
        own["image"] = lock.pin_image(own["image"])
    return replace(base, **(choice | own if choice.keys() & own else own))


def _check_built_in(entry: Entry, name: str) -> None:
    for instead in "command", "image":
        if "version" in entry and instead in entry:
            entry.refuse("version", f'"version" is what llmgw installs, and "{instead}" is used instead of installing')
    own_copy = ENGINES[name].own_python_key
    for instead in (own_copy, "image") if own_copy == "command" else (own_copy,):
        if entry.get("packages") and instead in entry:
            entry.refuse("packages", f'"packages" adds to what llmgw installs, and "{instead}" is used instead of that')
    for key in entry.data.keys() & _ONLY_DECLARED:
        entry.refuse(key, f'"{key}" is for declared engines, and {name} is built in', "declare it under another name")


def _check_declared(engines: Entry, name: str, base: EngineSettings | None) -> None:
    entry, similar = engines.child(name), did_you_mean(name, ENGINES)
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}", name):
        engines.refuse(name, 'an engine\'s name has up to 63 letters, digits, ".", "_" and "-"')
    is_typo = similar and "image" not in entry and not any("{" in word for word in entry.get("command", ()))
    if not base and (is_typo or not entry.data.keys() & _RUNNABLE):
        hint = similar or 'to declare it, give it a "command" or an "image"'
        engines.refuse(name, f'no engine named "{name[:60]}" is built in', hint)
        return
    if base and not base.command and entry.data.keys() & {"packages", "conda"} and not entry.data.keys() & _RUNNABLE:
        engines.refuse(name, f'{name} has no "command" to run without its image')
    _check_program(entry)
    for key in entry.data.keys() & _ONLY_BUILT_IN:
        entry.refuse(key, f'"{key}" is for built-in engines', 'use "packages", "conda" or "image"')
    for key in ("packages", "conda") if "image" in entry else ():
        if entry.get(key):
            entry.refuse(key, f'"{key}" is what llmgw installs, and "image" is used instead of installing')
    for index, route in enumerate(entry.get("routes", ())):
        if is_own_path(route):
            entry.refuse(("routes", index), f"{route} is the gateway's own route")
    words: list[tuple[Key, Any]] = [*_words(entry, "command"), (("served_name",), entry.get("served_name"))]
    for key, text in words + [(("env", variable), value) for variable, value in entry.get("env", {}).items()]:
        if isinstance(text, str):
            _refuse_unknown(entry, key, text)


def _check_program(entry: Entry) -> None:
    if len(command := entry.get("command", ())) == 1 and " " in command[0] and "{" in command[0]:
        entry.refuse("command", 'each entry of "command" is one argument', f"write {json.dumps(command[0].split())}")


def _words(entry: Entry, *keys: str) -> Iterator[tuple[Key, str]]:
    return (((key, index), word) for key in keys for index, word in enumerate(entry.get(key, ())))


def _refuse_unknown(entry: Entry, key: Key, text: str) -> None:
    for name in names_in(text):
        if name not in _PLACEHOLDERS and not name.startswith(FILES):
            hint = did_you_mean(name, _PLACEHOLDERS) or f"the placeholders are {', '.join(_PLACEHOLDERS)}, files.NAME"
            written = f"{{{name[:60]}}}"
            entry.refuse(key, f"there is no placeholder {written}", f"{hint}\n  for that text, write {{{written}}}")


def read_registries(registries: Entry, files: Files) -> Iterator[tuple[str, Registry]]:
    for host in registries.data:
        entry = registries.child(host)
        if ("username" in entry) != ("password" in entry):
            registries.refuse(host, 'a login has both "username" and "password"', quote=False)
        password = read_secret(entry, "password", files) if "password" in entry else None
        yield host, Registry(entry.get("username"), password, entry.get("insecure", False))


class KnownEngines:
    """Checks profiles against the engines that are built in, or that some node declares."""

    def __init__(self, nodes: Collection[Node]) -> None:
        """With no nodes, cluster.yaml was refused. It may declare any engine."""
        self._is_complete = bool(nodes)
        self._declaring: dict[str, dict[EngineSettings, Node]] = defaultdict(dict)
        for node in nodes:
            for name in node.engines.keys() - ENGINES.keys():
                self._declaring[name][node.engines[name]] = node

    def check(self, profile: Profile, entry: Entry) -> bool:
        """Says whether the profile's engine is known."""
        name = profile.engine
        if name in ENGINES:
            _check_for_built_in(profile, entry)
        elif name in self._declaring:
            for key, word in _words(entry, "command", "args"):
                _refuse_unknown(entry, key, word)
            _check_program(entry)
            for node in self._declaring[name].values():
                _check_for_declared(profile, profile.settings_on(node), entry)
        else:
            known = [*ENGINES, *self._declaring]
            hint = did_you_mean(name, known) or f"the engines are {', '.join(known)}; cluster.yaml can declare more"
            if self._is_complete:
                entry.refuse("engine", f'no engine named "{name[:60]}"', hint)
            return False
        return True


def _check_for_built_in(profile: Profile, entry: Entry) -> None:
    if not (profile.source or profile.engine in WORKFLOW_ENGINES):
        _refuse_no_weights(profile, entry)
    if profile.version and (profile.image or profile.command):
        entry.refuse("version", '"version" is what llmgw installs, and "image" or "command" is used instead of that')
    if profile.args or profile.files:
        _check_files(profile, entry, _placeholders(_words(entry, "args"), ONLY_FILES))


def _check_for_declared(profile: Profile, settings: EngineSettings, entry: Entry) -> None:
    of_engine = [*(() if profile.command else settings.command), settings.served_name, *settings.env.values()]
    words = [*_words(entry, "command", "args"), *((("engine",), word) for word in of_engine if isinstance(word, str))]
    used = _placeholders(words, ANY)
    if not (settings.command or settings.image):
        if profile.packages:  # otherwise the engine has been refused itself
            entry.refuse("packages", f'{profile.engine} has no "command" to run without its image')
    elif "port" not in used and not (settings.image and settings.port):
        hint = "put {port} in its command or env"
        hint += '. If its image always listens on one port, give that as "port"' * bool(settings.image)
        entry.refuse("engine", f"nothing tells {profile.engine} which port to listen on", hint)
    if profile.image and profile.packages:
        entry.refuse("packages", '"packages" is what llmgw installs, and "image" is used instead of installing')
    if "weights" in used and not profile.source:
        _refuse_no_weights(profile, entry)
    given = {"source": True, "gpu": profile.need, "context_length": profile.context_length}
    given["max_concurrent"] = profile.max_concurrent
    for name in used.keys() & NEEDS_SETTING.keys():
        if not given[NEEDS_SETTING[name]]:
            entry.refuse(used[name], f'{{{name}}} has no value, since the profile has no "{NEEDS_SETTING[name]}"')
    for key, name in ("nodes", "rank"), ("dp", "dp"), *((key, key) for key in ("context_length", "max_concurrent")):
        if entry.get(key, 1) > 1 and name not in used:
            entry.refuse(key, f'"{key}" does not reach {profile.engine}', f"pass {{{name}}} to it in args")
    _check_files(profile, entry, used)


def _placeholders(words: Iterable[tuple[Key, str]], pattern: re.Pattern[str]) -> dict[str, Key]:
    return {name: key for key, word in words for name in names_in(word, pattern)}


def _check_files(profile: Profile, entry: Entry, used: dict[str, Key]) -> None:
    named = {name.removeprefix(FILES): key for name, key in used.items() if name.startswith(FILES)}
    for name in named.keys() - profile.files.keys():
        message = f'{{{FILES}{name[:60]}}} has no value, since the profile has no such entry in "files"'
        entry.refuse(named[name], message, did_you_mean(name, profile.files))
    if named.keys() <= profile.files.keys():
        for name in profile.files.keys() - named.keys():
            entry.refuse(("files", name), f'the file "{name}" is not used', f'pass it in args, as "{{{FILES}{name}}}"')


def _refuse_no_weights(profile: Profile, entry: Entry) -> None:
    entry.refuse("name", f'profile "{profile.name}" has no weights', 'set "source" on it or on the model')
