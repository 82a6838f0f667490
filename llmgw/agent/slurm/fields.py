"""The text that Slurm's commands print: records of KEY=VALUE, host lists, GRES and times."""

from __future__ import annotations

import re
import time
from contextlib import suppress
from functools import lru_cache

Fields = dict[str, str]
_NOTHING = ("(null)", "N/A")
# A type may be all digits, as 3090 is, and is then followed by a number.
_GPUS = re.compile(r"(?:^|,)(?:gres[:/])?gpu\b(?::(?!\d+(?:[,(]|$))([^:=,(]+|\(null\)))?(?:[:=](\d+))?(?:\(([^)]*)\))?")


def value(text: str) -> str:
    return "" if text in _NOTHING else text


def records(text: str, first_key: str) -> list[str]:
    return re.split(rf"^(?={first_key}=)", text, flags=re.MULTILINE)[1:]


def fields(record: str) -> Fields:
    """Each key's first word. Free text, such as a comment, comes late in a record, and so replaces no field."""
    pairs = re.findall(r"(?:^|\s)(\w+)=(\S*)", record)
    return {key: value(word) for key, word in reversed(pairs)}


def settings(text: str) -> Fields:
    """What `scontrol show config` prints. The values of a key that is numbered, as `Prolog[0]` is, are joined."""
    found: Fields = {}
    for key, setting in re.findall(r"^(\w+)(?:\[\d+])? *= *(.*?) *$", text, re.MULTILINE):
        found[key] = ",".join(filter(None, (found.get(key), value(setting))))
    return found


def words(text: str) -> list[str]:
    return [word for word in text.split(",") if word]


@lru_cache(maxsize=4096)
def hosts(text: str) -> tuple[str, ...]:
    """The names that a list such as `gpu[01-03,07],head` stands for, in its order. Lists of devices read the same."""
    names: list[str] = []
    for item in re.findall(r"(?:[^,[]|\[[^]]*])+", text):
        if found := re.fullmatch(r"([^[]*)\[([\d,-]+)](.*)", item):
            names += [found[1] + number + rest for number in numbers(found[2]) for rest in hosts(found[3]) or ("",)]
        else:
            names.append(item)
    return tuple(names)


def numbers(text: str) -> list[str]:
    ranges = re.findall(r"(\d+)(?:-(\d+))?", text)
    return [f"{number:0{len(low)}}" for low, high in ranges for number in range(int(low), int(high or low) + 1)]


def gpu_counts(gres: str) -> list[tuple[str, int]]:
    """The type and number of each entry for GPUs, as in `gpu:a100:4(S:0-1)`. The type is empty if it is any."""
    return [(value(kind).lower(), int(number or 1)) for kind, number, _ in _GPUS.findall(gres)]


def gpu_indexes(gres: str) -> dict[int, str]:
    """Slurm's own index of each GPU that is allocated, with its type, from an entry such as `gpu:a100:2(IDX:0,3)`."""
    entries = ((kind, detail) for kind, _, detail in _GPUS.findall(gres) if detail.startswith("IDX:"))
    return {int(index): value(kind).lower() for kind, detail in entries for index in numbers(detail)}


def mib(size: str) -> float:
    found = re.fullmatch(r"([\d.]+)([MGT]?)", size)
    return float(found[1]) * 1024.0 ** "MGT".index(found[2]) if found else 0


def moment(text: str) -> float | None:
    """Under sudo, Slurm's commands do not get the variable that makes them print seconds."""
    with suppress(ValueError):
        return int(text) if text.isdigit() else time.mktime(time.strptime(text, "%Y-%m-%dT%H:%M:%S"))
    return None
