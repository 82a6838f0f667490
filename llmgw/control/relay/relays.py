"""Starts a relay on each node that asks for one, and ends them all once no node does."""

import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from llmgw.control.downloads import THIS_COMMAND
from llmgw.control.fleet.connections import Fleet
from llmgw.control.fleet.session import NodeSession
from llmgw.model.desired import Desired
from llmgw.protocol.downloads import LEASE_HOLDER

if TYPE_CHECKING:
    from llmgw.control.relay.round import Round

LINGER = 15.0  # a preparer asks anew for each thing that it fetches


class Relays:
    def __init__(self, fleet: Fleet, owner: str = LEASE_HOLDER) -> None:
        self._fleet, self._owner = fleet, owner
        self._round: Round | None = None
        self._wanted_at = 0.0

    def follow(self, desired: Desired) -> None:
        """Never waits."""
        if wanting := [session for session in self._own_sessions() if self._owner in session.report["relays_wanted"]]:
            from llmgw.control.relay.round import Round  # most fleets never need it

            self._round = self._round or Round(self._fleet, self._owner, desired)
            self._round.desired, self._wanted_at = desired, time.monotonic()
            for session in wanting:
                self._round.relay_on(session)
        elif time.monotonic() > self._wanted_at + LINGER:
            self.close()

    def _own_sessions(self) -> Iterable[NodeSession]:
        fleet = self._fleet
        return (session for session in fleet.reachable() if self._owner != LEASE_HOLDER or session.link in fleet.leased)

    def close(self) -> None:
        if self._round:
            self._round.close()
            self._round = None


@contextmanager
def relaying_trials(fleet: Fleet, desired: Desired) -> Iterator[None]:
    """For a command that waits for trials. The fleet must `watch`."""
    relays, ended = Relays(fleet, THIS_COMMAND), threading.Event()

    def follow() -> None:
        while not ended.wait(0.05):
            relays.follow(desired)
        relays.close()

    (thread := threading.Thread(target=follow, daemon=True)).start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
