"""A look at the real fleet, for the commands that change nothing."""

from collections.abc import Iterator
from contextlib import contextmanager

from llmgw.control.fleet import Fleet
from llmgw.control.observe import Observer
from llmgw.model.desired import Desired
from llmgw.model.snapshot import Snapshot


@contextmanager
def connected(desired: Desired) -> Iterator[Fleet]:
    with Fleet(desired) as fleet:
        fleet.connect()
        yield fleet


def observe(desired: Desired) -> Snapshot:
    with connected(desired) as fleet:
        return Observer(fleet).snapshot()
