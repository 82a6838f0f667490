"""A secret is only ever referred to."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Secret:
    """Where the controller finds a secret: in one of its variables, or in one of its files."""

    env: str | None = None
    file: str | None = None


Env = Mapping[str, str | Secret]
