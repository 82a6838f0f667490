"""When weekly windows are open."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import datetime, time, timedelta
from typing import NamedTuple

from llmgw.model.slurm import Window

_WEEK = 7 * 86400


class Span(NamedTuple):
    opens: float
    closes: float | None  # None: the windows leave no gap
    reserve: bool


def spans(windows: Iterable[Window], now: float) -> dict[str, Span]:
    """By node, the span that is open now, or else the next. Windows that touch or overlap are one span."""
    by_node: dict[str, list[Window]] = defaultdict(list)
    for window in windows:
        for name in window.nodes:
            by_node[name].append(window)
    groups = {name: tuple(map(id, own)) for name, own in by_node.items()}
    found = {group: _span(by_node[name], now) for group, name in {v: k for k, v in groups.items()}.items()}
    return {name: found[group] for name, group in groups.items()}


def _span(windows: list[Window], now: float) -> Span:
    times = sorted((*opening, w.reserve) for w in windows for opening in _openings(w, now) if opening[1] > now)
    opens, closes, reserve = times[0]
    for later_opens, later_closes, later_reserve in times:
        if later_opens <= closes:
            closes, reserve = max(closes, later_closes), reserve or later_reserve
    return Span(opens, closes if closes < max(now, opens) + _WEEK + 7200 else None, reserve)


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
