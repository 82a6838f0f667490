"""`llmgw status --watch`."""

import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from llmgw.cli import options
from llmgw.cli.render.cardmap import card_map
from llmgw.cli.render.output import is_fancy, show, styled
from llmgw.control.fleet import Fleet
from llmgw.control.loop.feed import Feed
from llmgw.control.observe import Observer
from llmgw.model.desired import Desired
from llmgw.planner.plan import plan as make_plan
from llmgw.web.picture import picture

FETCH_EVERY, DRAW_EVERY = 10.0, 1.0


def watch(args: Namespace, first: Desired) -> None:
    with suppress(KeyboardInterrupt):  # the way to end it
        (_redraw if is_fancy(sys.stdout) else _print)(_pictures(args, first))


def _pictures(args: Namespace, desired: Desired) -> Iterator[dict[str, Any]]:
    feed = Feed(options.origin(args), options.git_cache(), FETCH_EVERY)
    feed.start()
    with Fleet(desired, watch=True) as fleet:
        fleet.connect()
        observer = Observer(fleet)
        while True:
            began = time.monotonic()
            if (newest := feed.tip.desired) and newest is not desired and newest.name == desired.name:
                fleet.configure(desired := newest)
            fleet.redial()
            snapshot = observer.snapshot(leave_sightings=False)
            yield picture(desired, snapshot, make_plan(desired, snapshot))
            time.sleep(max(DRAW_EVERY, time.monotonic() - began))


def _redraw(pictures: Iterator[dict[str, Any]]) -> None:
    from rich.console import Group
    from rich.live import Live

    with Live(screen=True, auto_refresh=False) as live:
        for one in pictures:
            texts = [styled(line) for line in card_map(one, *live.console.size)]
            for text in texts:
                text.no_wrap, text.overflow = True, "ellipsis"
            live.update(Group(*texts), refresh=True)


def _print(pictures: Iterator[dict[str, Any]]) -> None:
    """Into a pipe, each picture that differs from the last."""
    last = None
    for one in pictures:
        if (lines := card_map(one, 132, None)) != last:
            show([*lines, []])
            last = lines
