"""The settings that the cluster, its nodes and profiles have in common."""

import re

from llmgw.config.entry import Entry, seconds
from llmgw.config.files import Files
from llmgw.config.problems import ConfigError
from llmgw.engines import ENGINES
from llmgw.model.secret import Secret
from llmgw.model.text import did_you_mean

_SECRET_NAME = re.compile(r"HF_TOKEN|HUGGING_FACE_HUB_TOKEN|.*_(API_KEY|PASSWORD|SECRET|SECRET_ACCESS_KEY)")
_OWN_VARIABLES = {"CUDA_VISIBLE_DEVICES": "llmgw gives engines their GPUs; keep it off a GPU with gpus.exclude"}


def read_env(owner: Entry, files: Files) -> dict[str, str | Secret]:
    entry = owner.child("env")
    env: dict[str, str | Secret] = {}
    for name, value in entry.data.items():
        if name in _OWN_VARIABLES:
            entry.refuse(name, f"{name} cannot be set", _OWN_VARIABLES[name])
        elif any(name in engine.own_variables for engine in ENGINES.values()):
            entry.refuse(name, f"{name} cannot be set: it would fight llmgw's own settings", quote=False)
        elif isinstance(value, dict):
            if "file" in value:
                controller_path(entry.child(name), "file", files)
            env[name] = Secret(**value)
        elif value and _SECRET_NAME.fullmatch(name):
            hint = f"write {name}: {{env: {name}}} or {{file: PATH}}, and the controller reads it"
            entry.refuse(name, f"{name} is a secret, and a secret is never written in the config", hint, quote=False)
        else:
            env[name] = value
    return env


def controller_path(entry: Entry, key: str, files: Files) -> str:
    """A file of the controller: absolute, under `~`, or relative to the config and inside its repo."""
    path: str = entry[key]
    if path.startswith(("/", "~")):
        return path
    try:
        return files.path(path)
    except ConfigError as error:
        entry.refuse(key, f'"{path}" cannot be used: {error.problems[0].message}', "give an absolute path")
        return path


def known_engine(name: str, entry: Entry, key: str) -> bool:
    if name not in ENGINES:
        hint = did_you_mean(name, ENGINES) or f"the engines are {', '.join(ENGINES)}"
        entry.refuse(key, f'no engine named "{name[:60]}"', hint)
    return name in ENGINES


def duration(entry: Entry, key: str, shortest: int) -> float:
    value = seconds(entry[key])
    if value < shortest:
        entry.refuse(key, f'"{key}" must be at least {shortest}s')
    return value
