"""A setting whose value differs between two configs."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from llmgw.model.text import some

Settings = Mapping[str, Any]  # JSON values by their names, as in `comfyui.checkpoint`
ADDED, REMOVED, CHANGED = "is added", "is removed", "is changed"
_SHOWN = 200  # characters of a value


@dataclass(frozen=True, kw_only=True, slots=True)
class Change:
    kind: str = ""  # of its subject, such as "model" or "api_key". Empty: it is about its step's replica
    name: str = ""
    field: str = ""  # empty: it is about the subject as a whole
    old: Any = None  # None: not set
    new: Any = None
    note: str = ""  # said instead of the values, if those are hidden or unknown

    @property
    def text(self) -> str:
        if self.note:
            return f"{self.field} {self.note}".lstrip()
        old, new = _shown(self.old), _shown(self.new)
        return f"{self.field}: " + " -> ".join((_clipped(old, new), _clipped(new, old)))


def hidden(fingerprint: str) -> dict[str, str]:
    """Stands for a value that may be compared, and is never shown."""
    return {"hidden": fingerprint[:8]}


def differences(old: Settings, new: Settings, kind: str = "", name: str = "") -> Iterator[Change]:
    for field in sorted(old.keys() | new.keys()):
        before, after = old.get(field), new.get(field)
        if before == after:
            continue
        if any(isinstance(value, dict) and "hidden" in value for value in (before, after)):
            note = ADDED if before is None else REMOVED if after is None else CHANGED
            yield Change(kind=kind, name=name, field=field, note=note)
        else:
            yield Change(kind=kind, name=name, field=field, old=before, new=after)


def _shown(value: Any) -> str:
    if value is None:
        return "(not set)"
    return value if isinstance(value, str) and value.isprintable() and value else json.dumps(value, ensure_ascii=False)


def _clipped(text: str, other: str) -> str:
    """Of a long value, the part in which it begins to differ from the other."""
    if max(len(text), len(other)) <= _SHOWN:
        return text
    same = next((at for at, pair in enumerate(zip(text, other, strict=False)) if pair[0] != pair[1]), None)
    start = max(0, (min(len(text), len(other)) if same is None else same) - _SHOWN // 4)
    return "..." * bool(start) + text[start : start + _SHOWN] + "..." * (len(text) > start + _SHOWN)


def grouped(changes: Iterable[Change]) -> list[tuple[str, str]]:
    """Each change as its subject and its text. The same change to many nodes or models is one line."""
    names: dict[tuple[str, str], list[str]] = defaultdict(list)
    for change in changes:
        # An API key is always named, however many change alike.
        kind = f'API key "{change.name}"' if change.kind == "api_key" else change.kind
        names[kind, change.text] += [change.name] if change.name and change.kind != "api_key" else []
    return [(f"{kind} {some(found)}".rstrip(), text) for (kind, text), found in names.items()]
