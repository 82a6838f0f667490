"""YAML text to a tree that remembers its lines.

It is built from the parser's events, without recursion, so that the limits hold before anything deep or large exists.
An unquoted scalar stays text here: only the schema knows whether `no` or `3.10` was meant as text.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import yaml
from yaml import AliasEvent, MappingEndEvent, MappingStartEvent, ScalarEvent, SequenceEndEvent, SequenceStartEvent

from llmgw.config.files import File
from llmgw.config.problems import ConfigError, Location, Problem, shortened

MAX_DEPTH = 32
MAX_VALUES = 500_000  # in one file, with every alias expanded
MAX_EXPANDED_CHARACTERS = 32 * 2**20
_TOO_DEEP = f"this is nested deeper than the limit of {MAX_DEPTH} levels"


class Plain(str):
    """A scalar written without quotes."""

    __slots__ = ()


class Map(dict[str, Any]):
    __slots__ = ("lines",)
    lines: dict[str, int]


class Items(list[Any]):
    __slots__ = ("lines",)
    lines: list[int]


@dataclass(frozen=True)
class Document:
    file: File
    line: int
    root: Any

    def line_of(self, location: Location) -> int:
        """The line of a key or an item, or of its nearest parent that was written."""
        line, value = self.line, self.root
        for part in location:
            if not isinstance(value, Map | Items) or (isinstance(value, Map) and part not in value):
                break
            line, value = value.lines[part], value[part]  # type: ignore[index]
        return line

    def problem(self, location: Location, message: str, hint: str = "") -> Problem:
        return self.file.problem(self.line_of(location), message, hint)


def documents(file: File, problems: list[Problem]) -> list[Document]:
    """The file's documents, less the empty ones. Raises ConfigError where reading cannot go on."""
    try:
        return list(_Builder(file, problems).build())
    except yaml.MarkedYAMLError as error:
        raise ConfigError([_syntax_problem(file, error)]) from None
    except yaml.reader.ReaderError as error:
        line = file.text.encode().count(b"\n", 0, error.position) + 1
        raise ConfigError([file.problem(line, f"this is not YAML: {error.reason}")]) from None


def _syntax_problem(file: File, error: yaml.MarkedYAMLError) -> Problem:
    line = error.problem_mark.line + 1 if error.problem_mark else 0
    begun = error.context_mark.line + 1 if error.context_mark else line
    if error.context in ("while scanning a simple key", "while scanning a quoted scalar"):
        line = begun  # the parser notices only on a later line
    if "nesting depth" in str(error.problem):  # libyaml looks ahead, and has a limit of its own
        return file.problem(line, _TOO_DEEP)
    text, hint = file.problem(line, "").text, ""
    if text.startswith(("<<<<<<<", "=======", ">>>>>>>")):
        hint = "the file holds an unresolved merge conflict"
    elif "\t" in text[: len(text) - len(text.lstrip())]:
        hint = "indent with spaces, not tabs"
    elif "\N{NO-BREAK SPACE}" in text + file.problem(line - 1, "").text:
        hint = "this line or the one before has a no-break space; type it again with plain spaces"
    elif file.text.lstrip().startswith("```"):
        hint = "remove the ``` lines, which are Markdown's"
    elif begun != line:
        hint = f"{error.context} that begins on line {begun}"
    return file.problem(line, f"this is not YAML: {error.problem}", hint)


class _Open:
    """A mapping or list whose end has not come yet."""

    __slots__ = ("anchor", "characters", "height", "key", "key_line", "line", "merges", "value", "values")

    def __init__(self, value: Map | Items, anchor: str | None, line: int, values: int, characters: int) -> None:
        self.value, self.anchor, self.line = value, anchor, line
        self.values, self.characters = values, characters  # the file's counts when it began
        self.height = 1
        self.key: str | None = None
        self.key_line = 0
        self.merges: list[Map] = []


class _Builder:
    def __init__(self, file: File, problems: list[Problem]) -> None:
        self.file, self.problems = file, problems
        self.open: list[_Open] = []
        self.anchors: dict[str, tuple[Any, int, int, int]] = {}  # value, height, values, characters
        self.values = self.characters = 0

    def build(self) -> Iterator[Document]:
        """Runs once for every event of every file, so an ordinary scalar and an ordinary pair are handled in place."""
        event: Any
        parent: _Open | None = None
        for event in iter(yaml.CBaseLoader(self.file.text).get_event, None):
            kind = type(event)
            if kind is ScalarEvent:
                line, height, value = event.start_mark.line + 1, 0, event.value
                if event.tag or event.anchor:
                    value = self._marked_scalar(event, line)
                elif not event.style:
                    value = Plain(value)
                self.values += 1
                self.characters += len(value)
            elif kind is MappingStartEvent or kind is SequenceStartEvent:
                parent = self._begin(event, event.start_mark.line + 1)
                continue
            elif kind is MappingEndEvent or kind is SequenceEndEvent:
                value, line, height = self._end()
                parent = self.open[-1] if self.open else None
            elif kind is AliasEvent:
                line = event.start_mark.line + 1
                value, height = self._alias(event.anchor, line)
            else:
                continue
            if self.values > MAX_VALUES or self.characters > MAX_EXPANDED_CHARACTERS:
                limit = f"{MAX_VALUES} values or {MAX_EXPANDED_CHARACTERS // 2**20} MiB"
                raise self._fatal(line, f"with its aliases expanded, the file passes the limit of {limit}")
            if parent is None:
                if not (type(value) is Plain and value in ("", "~", "null")):
                    yield Document(self.file, line, value)
                continue
            if height >= parent.height:
                parent.height = height + 1
            container, key = parent.value, parent.key
            if isinstance(container, Items):
                container.append(value)
                container.lines.append(line)
            elif key is None:
                if height:
                    raise self._fatal(line, "a key must be text", 'quote a value that begins with "{" or "["')
                parent.key, parent.key_line = value, line
            else:
                parent.key = None
                if key in container or (key == "<<" and type(key) is Plain):
                    self._merge_or_refuse(parent, container, key, value)
                else:
                    key = str(key)
                    container[key], container.lines[key] = value, parent.key_line

    def _marked_scalar(self, event: Any, line: int) -> Any:
        """A scalar with a tag or an anchor."""
        if event.tag not in (None, "tag:yaml.org,2002:str"):
            raise self._tagged(event.tag, line)
        value = event.value if event.style or event.tag else Plain(event.value)
        if event.anchor:
            self.anchors[event.anchor] = value, 0, 1, len(value)
        return value

    def _begin(self, event: Any, line: int) -> _Open:
        if event.tag not in (None, "tag:yaml.org,2002:map", "tag:yaml.org,2002:seq"):
            raise self._tagged(event.tag, line)
        if len(self.open) >= MAX_DEPTH:
            raise self._fatal(line, _TOO_DEEP)
        value: Map | Items
        if type(event) is MappingStartEvent:
            value = Map()
            value.lines = {}
        else:
            value = Items()
            value.lines = []
        begun = _Open(value, event.anchor, line, self.values, self.characters)
        self.open.append(begun)
        self.values += 1
        return begun

    def _end(self) -> tuple[Any, int, int]:
        ended = self.open.pop()
        if ended.merges and isinstance(ended.value, Map):
            for merged in ended.merges:
                for key in merged.keys() - ended.value.keys():
                    ended.value[key], ended.value.lines[key] = merged[key], merged.lines[key]
        if ended.anchor:
            size = self.values - ended.values, self.characters - ended.characters
            self.anchors[ended.anchor] = ended.value, ended.height, *size
        return ended.value, ended.line, ended.height

    def _alias(self, anchor: str, line: int) -> tuple[Any, int]:
        if anchor not in self.anchors:
            raise self._fatal(line, f'no anchor "&{shortened(anchor)}" ends before this alias, in this file')
        value, height, values, characters = self.anchors[anchor]
        if len(self.open) + height > MAX_DEPTH:
            raise self._fatal(line, _TOO_DEEP)
        self.values += values
        self.characters += characters
        return value, height

    def _merge_or_refuse(self, parent: _Open, mapping: Map, key: str, value: Any) -> None:
        """For the merge key, and for a key that the mapping has already."""
        if key == "<<" and type(key) is Plain:
            merges = value if isinstance(value, Items) else [value]
            if not all(isinstance(merged, Map) for merged in merges):
                raise self._fatal(parent.key_line, '"<<" merges a mapping, or a list of them')
            parent.merges += merges
        else:
            message = f'"{shortened(key)}" is set twice; the first is on line {mapping.lines[key]}'
            hint = 'put "---" between two models' if key == "name" and len(self.open) == 1 else ""
            self.problems.append(self.file.problem(parent.key_line, message, hint))

    def _tagged(self, tag: str, line: int) -> ConfigError:
        return self._fatal(line, f'the tag "{shortened(tag)}" is not supported', 'quote text that begins with "!"')

    def _fatal(self, line: int, message: str, hint: str = "") -> ConfigError:
        return ConfigError([self.file.problem(line, message, hint)])
