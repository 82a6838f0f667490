"""Where a model's weights come from."""

import re
from dataclasses import dataclass

_PART = r"[A-Za-z0-9_][A-Za-z0-9_.+=-]*"
_HUB = re.compile(
    rf"hf://(?P<repo>{_PART}/{_PART})(?:/(?P<file>{_PART}(?:/{_PART})*))?(?:@(?P<revision>{_PART}(?:/{_PART})*))?"
)


@dataclass(frozen=True)
class HubSource:
    repo: str
    file: str | None
    revision: str | None


def hub_source(source: str) -> HubSource | None:
    """The parts of `hf://org/repo[/file][@revision]`, or None for anything else. No part can be `..` or a flag."""
    match = _HUB.fullmatch(source)
    return HubSource(**match.groupdict()) if match else None


def pinned(source: str, revision: str) -> str:
    return f"{source.partition('@')[0]}@{revision}"
