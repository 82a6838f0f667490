"""How times, sizes and lists are written for people."""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

DAYS = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")


def iso(time: float) -> str:
    moment = datetime.fromtimestamp(round(time, 3), UTC)
    return moment.isoformat(timespec="milliseconds" if moment.microsecond else "seconds").replace("+00:00", "Z")


def clock(time: float) -> str:
    return datetime.fromtimestamp(time, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")


def span(seconds: float) -> str:
    for unit, size in ("d", 86400), ("h", 3600), ("m", 60):
        if seconds >= size:
            return f"{seconds // size:.0f}{unit}"
    return f"{max(seconds, 0):.0f}s"


def duration(seconds: float) -> str:
    """Exactly, as the config would have it, where `span` rounds."""
    for unit, size in ("d", 86400), ("h", 3600), ("m", 60):
        if seconds and not seconds % size:
            return f"{seconds // size:.0f}{unit}"
    return f"{seconds:.10g}s"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def some(names: Sequence[str], most: int = 4) -> str:
    """A list that stays short when the fleet is large."""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def gpu_list(indexes: Sequence[int]) -> str:
    if not indexes:
        return "CPU"
    return ("GPU " if len(indexes) == 1 else "GPUs ") + ",".join(map(str, indexes))


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """The question to put under an error, or nothing if no choice is close."""
    from difflib import get_close_matches  # only a mistake needs it

    close = get_close_matches(word[:100].lower(), list(choices), n=1)
    return f'did you mean "{close[0]}"?' if close else ""


def no_node(name: str, nodes: Iterable[str]) -> tuple[str, str]:
    return f'there is no node named "{name[:100]}"', did_you_mean(name, nodes)


def no_job(name: str, jobs: Iterable[str]) -> str:
    return f'there is no job named "{name[:100]}"; {did_you_mean(name, jobs) or "jobs are read from training/"}'


def short(revision: str) -> str:
    return revision[:14] if revision.startswith("folder-") else revision[:7]


def size(number: int) -> str:
    """Of bytes, in the decimal units that the hub shows."""
    units = (10**12, "TB"), (10**9, "GB"), (10**6, "MB"), (10**3, "kB")
    unit, name = next(((unit, name) for unit, name in units if number >= unit), (1, "bytes"))
    return f"{number / unit:.{0 if unit == 1 or number >= 100 * unit else 1}f} {name}"
