"""Reads the secrets that the config refers to. They go to an agent in a request, and nowhere else."""

import os
from collections.abc import Mapping
from pathlib import Path

from llmgw.model.errors import LlmgwError
from llmgw.model.secret import Secret
from llmgw.protocol.downloads import SECRET_PREFIX

MAX_BYTES = 2**16


class MissingSecret(LlmgwError):
    pass


def reveal(name: str, secret: Secret, root: str) -> str:
    name = name.removeprefix(SECRET_PREFIX)
    if secret.env:
        value = os.environ.get(secret.env)
        if not value:
            raise MissingSecret(
                f"{name} is to come from the variable {secret.env}, which is not set on this controller"
            )
        return value
    try:
        with Path(root, os.path.expanduser(secret.file or "")).open(encoding="utf-8-sig") as file:
            value = file.read(MAX_BYTES + 1).rstrip("\n")
    except (OSError, UnicodeError) as error:
        why = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise MissingSecret(f"{name} is to come from {secret.file}, which this controller cannot read: {why}") from None
    if not value or len(value) > MAX_BYTES or "\0" in value:
        raise MissingSecret(
            f"{name} is to come from {secret.file}, which must hold text of 1 to {MAX_BYTES} characters"
        )
    return value


def reveal_all(env: Mapping[str, str | Secret], root: str) -> dict[str, str]:
    return {name: reveal(name, value, root) for name, value in env.items() if isinstance(value, Secret)}
