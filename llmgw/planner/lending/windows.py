"""When weekly windows are open."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import datetime, time, timedelta
from math import inf
from typing import NamedTuple

from llmgw.model.slurm import Window

_WEEK = 7 * 86400


class Span(NamedTuple):
    opens: float
    closes: float | None  # None: the windows leave no gap
    reserve: bool
    gpus: int | None = None  # how many it lends now, or at first. None: the whole node
    changes_at: float | None = None  # when that number next changes, while it is open


def spans(windows: Iterable[Window], now: float) -> dict[str, Span]:
    """By node, the span that is open now, or else the next. Windows that touch or overlap are one span."""
    by_node: dict[str, list[Window]] = defaultdict(list)
    for window in windows:
        for name in window.nodes:
            by_node[name].append(window)
    groups = {name: tuple((id(each), each.gpus.get(name)) for each in own) for name, own in by_node.items()}
    found = {group: _span(by_node[name], name, now) for group, name in {v: k for k, v in groups.items()}.items()}
    return {name: found[group] for name, group in groups.items()}


def _span(windows: list[Window], name: str, now: float) -> Span:
    """Of windows that are open at once, the one that lends most counts."""
    times = sorted(
        (*opening, each.reserve, each.gpus.get(name, inf))
        for each in windows
        for opening in _openings(each, now)
        if opening[1] > now
    )
    opens, closes, reserve, _ = times[0]
    for later_opens, later_closes, later_reserve, _ in times:
        if later_opens <= closes:
            closes, reserve = max(closes, later_closes), reserve or later_reserve

    def lent_at(moment: float) -> float:
        return max((gpus for start, end, _, gpus in times if start <= moment < end), default=0)

    gpus = lent_at(since := max(now, opens))
    edges = sorted(edge for each in times for edge in each[:2] if since < edge < closes)
    changes_at = next((edge for edge in edges if lent_at(edge) != gpus), None)
    ends = closes if closes < since + _WEEK + 7200 else None
    return Span(opens, ends, reserve, None if gpus == inf else int(gpus), changes_at)


def _openings(window: Window, now: float) -> Iterator[tuple[float, float]]:
    """By the wall clock: a time that spring skips comes an hour later, and one that comes twice is the first."""
    from zoneinfo import ZoneInfo  # most fleets have no window, and are spared loading it

    zone = ZoneInfo(window.timezone)
    today = datetime.combine(datetime.fromtimestamp(now, zone).date(), time(), zone)
    for day in (today + timedelta(days) for days in range(-8, 16)):
        if day.weekday() in window.days:
            period = 1 if window.closing_day is None else 7
            days = 0 if window.closing_day is None else (window.closing_day - day.weekday()) % 7
            days += period if not days and window.closes <= window.opens else 0
            opens, closes = day + timedelta(minutes=window.opens), day + timedelta(days, minutes=window.closes)
            if opens.timestamp() < closes.timestamp():
                yield opens.timestamp(), closes.timestamp()
