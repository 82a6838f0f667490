"""References to secrets. The config never holds a secret's value."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Secret:
    """Where the controller finds a secret: in an environment variable, or in a file on its machine."""

    env: str | None = None
    file: str | None = None


Env = Mapping[str, str | Secret]
