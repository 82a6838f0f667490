"""Leader election: the controller's side of the lease, which allows one writer and fences the others by an epoch."""

import getpass
import os
import socket
import time
import uuid
from typing import Self

from llmgw.control.fleet.connections import Fleet
from llmgw.control.fleet.session import NodeSession
from llmgw.model.errors import LlmgwError
from llmgw.protocol.agent import Agent
from llmgw.protocol.errors import ErrorKind
from llmgw.protocol.report import Holder, Report
from llmgw.transport.link import Refused
from llmgw.transport.pipe import Unreachable

RELEASE_TIMEOUT = 3.0  # on a node that takes longer, the lease runs out by itself


class Held(LlmgwError):
    """Another controller holds the fleet."""


def whoami() -> str:
    return f"{getpass.getuser()}@{socket.gethostname()}"


def holders(fleet: Fleet, other_than: str = "") -> list[Holder]:
    found = (session.report["lease"]["holder"] for session in fleet.reachable())
    return [holder for holder in found if holder and holder["id"] != other_than]


def holder_of(fleet: Fleet) -> str | None:
    return next((holder["name"] for holder in holders(fleet)), None)


def controller_holds(fleet: Fleet) -> bool:
    """Whether `llmgw run` holds the lease on any node, as opposed to a command that ends by itself."""
    return any(holder.get("command") == "run" for holder in holders(fleet))


class Lease:
    def __init__(self, fleet: Fleet, command: str) -> None:
        self.epoch = 0  # 0: it is not held
        self.taken_at = 0.0
        name = f"`llmgw {command}` of {whoami()} (pid {os.getpid()})"
        self.holder: Holder = {"id": uuid.uuid4().hex, "name": name, "command": command}
        self._fleet = fleet

    def __enter__(self) -> Self:
        self.take()
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    @property
    def intact(self) -> bool:
        """False once leadership is lost: another has had one of its nodes, or the lease has lapsed on all of them.

        A lease that has lapsed on some nodes only, as when a node's record of it is damaged, is taken there again.
        """
        if self._fleet.stalled_at > self.taken_at:  # the reports are from before, and may still show the lease
            return False
        leased = [session for session in self._fleet.reachable() if session.link in self._fleet.leased]
        lapsed = [session.report["lease"] for session in leased if not self._is_shown_by(session)]
        if any(lease["holder"] or lease["epoch"] > self.epoch for lease in lapsed):
            return False
        return not leased or len(lapsed) < len(leased)

    def _is_shown_by(self, session: NodeSession) -> bool:
        epoch, holder = session.report["lease"]["epoch"], session.report["lease"]["holder"]
        return epoch == self.epoch and holder is not None and holder["id"] == self.holder["id"]

    def take(self, *, by_force: bool = False) -> None:
        """Takes the lease on every reachable node that lacks it. If one refuses, releases all and raises Held.

        A controller that holds no node takes a live lease only `by_force`. When a partition heals, two controllers
        each hold a part of the fleet, and the one with the higher epoch wins.
        """
        fleet, outrank = self._fleet, by_force or bool(self.epoch)
        fleet.leased = {link for link in fleet.leased if not link.closed}
        sessions = [
            session
            for session in fleet.reachable()
            if session.link not in fleet.leased or not self._is_shown_by(session)
        ]
        if sessions and not self.epoch:
            self.epoch = 1 + max(session.report["lease"]["epoch"] for session in sessions)
            self.taken_at = time.monotonic()
        for session in sessions:
            session.disown_change()
        sessions = [session for session in sessions if session.reachable]
        self.holder = {**self.holder, "reach": fleet.reach}
        ttl = fleet.cluster.policy.lease_timeout
        # One node first: of two controllers that start together, one then gets all instead of each getting half.
        for batch in sessions[:1], sessions[1:]:
            answers = fleet.ask(batch, Agent.take_lease, epoch=self.epoch, holder=self.holder, ttl=ttl, outrank=outrank)
            refusals = [self._note(*answer) for answer in answers]
            if refusal := next(filter(None, refusals), None):
                self.release()
                raise Held(f"{refusal}. Wait for it, end it, or pause a running controller with `llmgw pause`")

    def _note(self, session: NodeSession, answer: Report | Refused) -> Refused | None:
        assert session.link
        if not isinstance(answer, Refused):
            session.receive(answer)
            self._fleet.leased.add(session.link)
        elif answer.kind in (ErrorKind.HELD, ErrorKind.FENCED):
            return answer
        else:
            session.link.close(why := f"the lease cannot be taken: {answer}")
            session.error = Unreachable(why, ErrorKind.WORKDIR)
        return None

    def release(self) -> None:
        held, self._fleet.leased, self.epoch = self._fleet.leased, set(), 0
        calls = [link.submit(Agent.release_lease) for link in held if not link.closed]
        deadline = time.monotonic() + RELEASE_TIMEOUT
        for call in calls:
            call.wait(deadline - time.monotonic())
