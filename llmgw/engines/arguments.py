"""Reading a profile's `args`, and finding the mistakes in them."""

import json
import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress

from llmgw.model.desired import Profile

ProfileProblem = tuple[str | tuple[str | int, ...], str]  # the profile's key, and what is wrong with it

_SEVERAL_ARGUMENTS = re.compile(r"--?[A-Za-z][\w.-]*(\s|=\S*\s+--?[A-Za-z])")
_MULTIPLES = {"": 1, "k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}
_PLAIN_IN_YAML = re.compile(r"-{0,2}[A-Za-z0-9][\w./=-]*")


def flag_of(argument: str) -> str:
    """Both vLLM and llama.cpp read `_` in a flag as `-`."""
    return argument.partition("=")[0].replace("_", "-")


def value_of(profile: Profile, *flags: str) -> str | None:
    """The value that `args` gives last to one of these flags, as the engines read it. None: it has none of them."""
    found = None
    for argument, following in zip(profile.args, (*profile.args[1:], ""), strict=False):
        if flag_of(argument) in flags:
            found = argument.partition("=")[2] if "=" in argument else following
    return found


def number_of(profile: Profile, *flags: str) -> int | None:
    """vLLM also takes `32k` for 32,000 and `32K` for 32,768."""
    found = re.fullmatch(r"(\d{1,9})([kKmM]?)", value_of(profile, *flags) or "")
    return int(found[1]) * _MULTIPLES[found[2]] if found else None


def has_flag(profile: Profile, *flags: str) -> bool:
    """A flag also counts with a dotted key after it, as in `--hf-overrides.max_position_embeddings`."""
    return any(flag_of(argument).partition(".")[0] in flags for argument in profile.args)


def argument_problems(profile: Profile, owned: Mapping[str, str], abbreviates: bool) -> Iterator[ProfileProblem]:
    """`owned` has the flags that llmgw sets itself, each with what to write instead."""
    entries = [_split(entry) for entry in profile.args]
    for index, arguments in enumerate(entries):
        for flag in map(flag_of, arguments):
            shortens = abbreviates and len(flag) > 3 and flag.startswith("--")
            if conflicting := next(
                (name for name in owned if name == flag or (shortens and name.startswith(flag))), None
            ):
                yield ("args", index), f"{flag} would fight llmgw's own setting: {owned[conflicting]}"
        if arguments != [profile.args[index]]:
            whole = ", ".join(_in_yaml(argument) for entry in entries for argument in entry)
            yield ("args", index), f"each entry of args is one argument; write args: [{whole}]"


def _split(entry: str) -> list[str]:
    """Splits as a shell would, except that unquoted JSON stays in one piece."""
    if not _SEVERAL_ARGUMENTS.match(entry):
        return [entry]
    for opening in re.finditer(r"(?<=[\s=])[\[{]", entry):
        with suppress(ValueError, RecursionError):
            end = json.JSONDecoder().raw_decode(entry, opening.start())[1]
            before = shlex.split(entry[: opening.start()])
            joined = before.pop() if entry[opening.start() - 1] == "=" else ""
            rest = entry[end:].strip()
            return [*before, joined + entry[opening.start() : end], *(_split(rest) if rest else [])]
    try:
        return shlex.split(entry)
    except ValueError:  # a quote that is never closed is an apostrophe
        return entry.split()


def _in_yaml(argument: str) -> str:
    plain = _PLAIN_IN_YAML.fullmatch(argument) and argument.lower() != "null"
    return argument if plain else json.dumps(argument, ensure_ascii=False)
