"""The settings that the cluster, its nodes and profiles have in common."""

import re

from llmgw.config.entry import Entry, seconds
from llmgw.config.files import Files
from llmgw.config.problems import ConfigError
from llmgw.engines import ENGINES
from llmgw.model.secret import Secret

_SECRET_NAME = re.compile(r"HF_TOKEN|HUGGING_FACE_HUB_TOKEN|.*_(API_KEY|PASSWORD|SECRET|SECRET_ACCESS_KEY)")
_OWN_VARIABLES = {"CUDA_VISIBLE_DEVICES": "llmgw gives engines their GPUs; keep it off a GPU with gpus.exclude"}


def read_env(owner: Entry, files: Files, key: str = "env") -> dict[str, str | Secret]:
    entry = owner.child(key)
    env: dict[str, str | Secret] = {}
    for name, value in entry.data.items():
        if name in _OWN_VARIABLES:
            entry.refuse(name, f"{name} cannot be set", _OWN_VARIABLES[name])
        elif any(name in engine.own_variables for engine in ENGINES.values()):
            entry.refuse(name, f"{name} cannot be set: it would fight llmgw's own settings", quote=False)
        elif isinstance(value, dict):
            env[name] = read_secret(entry, name, files)
        elif value and _SECRET_NAME.fullmatch(name):
            _refuse_as_secret(entry, name, name, "the controller")
        else:
            env[name] = value
    return env


def read_secret(entry: Entry, key: str, files: Files, reader: str = "the controller") -> Secret:
    if not isinstance(entry[key], dict):
        _refuse_as_secret(entry, key, "NAME", reader)
        return Secret()
    if "file" in entry[key]:
        check_secret_file(entry.child(key), files)
    return Secret(**entry[key])


def check_secret_file(secret: Entry, files: Files) -> None:
    """A secret is read when it is used, by the path as it is written."""
    path = controller_path(secret, "file", files)
    if path != secret["file"] and path != files.path(secret["file"]):
        secret.refuse(
            "file", f'"{secret["file"]}" is in Git LFS, where a secret cannot be kept', "give an absolute path"
        )


def _refuse_as_secret(entry: Entry, key: str, variable: str, reader: str) -> None:
    hint = f"write {key}: {{env: {variable}}} or {{file: PATH}}, and {reader} reads it"
    entry.refuse(key, f"{key} is a secret, and a secret is never written in the config", hint, quote=False)


def controller_path(entry: Entry, key: str, files: Files) -> str:
    """A file of the controller: absolute, under `~`, or relative to the config and inside its repo."""
    path: str = entry[key]
    if path.startswith(("/", "~")):
        return path
    try:
        return files.content_path(path)
    except ConfigError as error:
        entry.refuse(key, f'"{path}" cannot be used: {error.problems[0].message}', "give an absolute path")
        return path


def duration(entry: Entry, key: str, shortest: int) -> float:
    value = seconds(entry[key])
    if value < shortest:
        entry.refuse(key, f'"{key}" must be at least {shortest}s')
    return value
