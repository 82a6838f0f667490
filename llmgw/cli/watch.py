"""`llmgw status --watch`."""

import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from llmgw.cli import options
from llmgw.cli.render.gpumap import gpu_map
from llmgw.cli.render.output import show, styled, supports_color
from llmgw.control.fleet.connections import Fleet
from llmgw.control.fleet.lease import controller_holds, holder_of
from llmgw.control.fleet.observe import Observer
from llmgw.control.loop.poller import ConfigPoller
from llmgw.control.loop.target import with_own_fetch
from llmgw.model.desired import Desired
from llmgw.planner.plan import plan as make_plan
from llmgw.web.view import fleet_view

FETCH_EVERY, DRAW_EVERY = 10.0, 1.0


def watch(args: Namespace, desired: Desired) -> None:
    with suppress(KeyboardInterrupt):  # Ctrl-C is the normal way to end it
        (_redraw if supports_color(sys.stdout) else _print)(_views(args, desired))


def _views(args: Namespace, desired: Desired) -> Iterator[dict[str, Any]]:
    poller = ConfigPoller(options.origin(args), options.git_cache(), FETCH_EVERY)
    poller.start()
    with Fleet(desired, watch=True) as fleet:
        fleet.connect()
        observer = Observer(fleet)
        while True:
            began = time.monotonic()
            if (newest := poller.tip.desired) and newest is not desired and newest.name == desired.name:
                fleet.configure(desired := newest)
            fleet.redial()
            snapshot = observer.snapshot(store_last_seen=False)
            snapshot = with_own_fetch(snapshot, poller.tip, controlled=controller_holds(fleet))
            yield fleet_view(desired, snapshot, make_plan(desired, snapshot), unattended=not holder_of(fleet))
            time.sleep(max(DRAW_EVERY, time.monotonic() - began))


def _redraw(views: Iterator[dict[str, Any]]) -> None:
    from rich.console import Group
    from rich.live import Live

    with Live(screen=True, auto_refresh=False) as live:
        for view in views:
            texts = [styled(line) for line in gpu_map(view, *live.console.size)]
            for text in texts:
                text.no_wrap, text.overflow = True, "ellipsis"
            live.update(Group(*texts), refresh=True)


def _print(views: Iterator[dict[str, Any]]) -> None:
    """For a pipe: prints each view that differs from the previous one."""
    last = None
    for view in views:
        if (lines := gpu_map(view, 132, None)) != last:
            show([*lines, []])
            last = lines
