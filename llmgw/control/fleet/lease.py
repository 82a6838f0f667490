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


class Held(LlmgwError):
    """Another controller holds the fleet."""


def whoami() -> str:
    return f"{getpass.getuser()}@{socket.gethostname()}"


def holder_of(fleet: Fleet, other_than: str = "") -> str | None:
    holders = (session.report["lease"]["holder"] for session in fleet.reachable())
    return next((holder["name"] for holder in holders if holder and holder["id"] != other_than), None)


def controller_holds(fleet: Fleet) -> bool:
    """Whether `llmgw run` holds the lease on any node, as opposed to a command that ends by itself."""
    holders = (session.report["lease"]["holder"] for session in fleet.reachable())
    return any(holder and holder.get("command") == "run" for holder in holders)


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
        """False once leadership is lost: a node that was leased now reports another holder, or none."""
        leased = (session for session in self._fleet.reachable() if session.link in self._fleet.leased)
        return all(session.report["lease"] == {"epoch": self.epoch, "holder": self.holder} for session in leased)

    def take(self) -> None:
        """Takes the lease on every reachable node that lacks it. If one refuses, releases all and raises Held.

        A controller that holds no node never takes a live lease. When a partition heals, two controllers each hold a
        part of the fleet, and the one with the higher epoch wins.
        """
        fleet, outrank = self._fleet, bool(self.epoch)
        fleet.leased = {link for link in fleet.leased if not link.closed}
        sessions = [session for session in fleet.reachable() if session.link not in fleet.leased]
        if sessions and not self.epoch:
            self.epoch = 1 + max(session.report["lease"]["epoch"] for session in sessions)
            self.taken_at = time.monotonic()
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
            session.link.close(f"the lease cannot be taken: {answer}")
        return None

    def release(self) -> None:
        held, self._fleet.leased, self.epoch = self._fleet.leased, set(), 0
        list(
            self._fleet.ask(
                [session for session in self._fleet.reachable() if session.link in held], Agent.release_lease
            )
        )
