"""Where a model's weights come from."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from urllib.parse import unquote

FORM = "hf://org/repo[/file][@revision]"
_PART = r"[A-Za-z0-9_][A-Za-z0-9_.+=-]*"
_PATH = rf"{_PART}(?:/{_PART})*"
_REPO = rf"hf://(?P<repo>{_PART}/{_PART})"
_HUB = re.compile(rf"{_REPO}(?:/(?=\w)|(?=[:@]|$))(?P<file>(?<=/){_PATH}|:{_PART})?(?:@(?P<revision>{_PATH}))?")
# The hub's own client puts the revision first. A branch may have slashes too, so this holds only where it is no branch.
_REVISION_FIRST = re.compile(
    rf"{_REPO}@(?P<revision>main|[0-9a-f]{{40}}|refs/pr/\d+|{_PART}(?=/.*\.(?:gguf|safetensors|ckpt|bin|pth?)$))"
    rf"/(?P<file>{_PATH})"
)
_LOOSELY = re.compile(
    r"(?i:hf:/*|huggingface://)?(?i:(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/)?(?:(?<=/)models/)?"
    rf"(?P<repo>{_PART}/{_PART}?)(?:\.git)?(?:/(?:discussions|commits?|settings)\b[^?#]*)?"
    r"(?:/(?:tree|blob|resolve)/(?P<revision>[^/?#]+)|@(?P<before_tag>[^:]+)(?=:))?(?P<rest>[/:@][^?#]*?)?/?"
    r"(?:\?show_file_info=(?P<shown>[^&#]+).*|[?#].*)?"
)
# Parts of an address on the hub's site, which would otherwise pass for the name of a repo or a folder.
_OF_THE_SITE = re.compile(rf"hf://((huggingface|hf)\.co/|models/{_PART}/|{_PART}/{_PART}/(tree|blob|resolve)/main\b)")


@dataclass(frozen=True)
class HubSource:
    repo: str
    file: str | None  # or a folder, or the GGUF file of one quantization, as ":Q4_K_M"
    revision: str | None

    @property
    def is_gguf(self) -> bool:
        return bool(self.file and (self.file.startswith(":") or self.file.endswith(".gguf")))

    def __str__(self) -> str:
        file = self.file if not self.file or self.file.startswith(":") else f"/{self.file}"
        return f"hf://{self.repo}{file or ''}" + (f"@{self.revision}" if self.revision else "")


def hub_source(source: str) -> HubSource | None:
    """The parts of a source on the hub, or None for anything else. No part can be `..` or a flag."""
    match = _REVISION_FIRST.fullmatch(source) or _HUB.fullmatch(source)
    return HubSource(**match.groupdict()) if match and not _OF_THE_SITE.match(source) else None


def names_gguf(source: str) -> bool:
    hub = hub_source(source)
    return hub.is_gguf if hub else source.endswith(".gguf")


@lru_cache(maxsize=2**14)  # every snapshot asks for every download on every node
def pinned(source: str, revision: str) -> str:
    hub = hub_source(source)
    return str(HubSource(hub.repo, hub.file, revision)) if hub else source


def pinned_sources(commits: Mapping[str, str]) -> set[str]:
    return {pinned(source, commit) for source, commit in commits.items()}


def respelt(text: str) -> str | None:
    """The source that is meant by a repo's bare name, or by an address on the hub's site."""
    if len(text) > 1000 or not (match := _LOOSELY.fullmatch(text.strip())):
        return None
    named = match["revision"] or match["before_tag"]
    revision = f"@{unquote(named)}" if named not in (None, "main") else ""
    rest = f"/{match['shown']}" if match["shown"] else match["rest"] or ""
    source = f"hf://{match['repo']}{unquote(rest).rstrip('/')}{revision}"
    is_a_file = match["repo"].endswith((".gguf", ".safetensors", ".ckpt"))  # as in a relative path
    return source if hub_source(source) and not is_a_file else None
