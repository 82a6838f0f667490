"""The controller's side of the lease: one writer, fenced by an epoch."""

import getpass
import os
import socket
import time
import uuid
from typing import Self

from llmgw.control.fleet import Fleet
from llmgw.control.member import Member
from llmgw.model.errors import LlmgwError
from llmgw.transport.link import Refused


class Held(LlmgwError):
    """Another controller holds the fleet."""


def whoami() -> str:
    return f"{getpass.getuser()}@{socket.gethostname()}"


def holder_of(fleet: Fleet, other_than: str = "") -> str | None:
    holders = (member.report["lease"]["holder"] for member in fleet.reachable())
    return next((holder["name"] for holder in holders if holder and holder["id"] != other_than), None)


class Lease:
    def __init__(self, fleet: Fleet, command: str) -> None:
        self.epoch = 0  # 0: it is not held
        self.taken_at = 0.0
        self.holder = {"id": uuid.uuid4().hex, "name": f"`llmgw {command}` of {whoami()} (pid {os.getpid()})"}
        self._fleet = fleet

    def __enter__(self) -> Self:
        self.take()
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    @property
    def intact(self) -> bool:
        """Whether every node on which it was taken still says so."""
        leased = (member for member in self._fleet.reachable() if member.link in self._fleet.leased)
        return all(member.report["lease"] == {"epoch": self.epoch, "holder": self.holder} for member in leased)

    def take(self) -> None:
        """On every reachable node that does not have it yet. Raises Held, having let go of all.

        A controller that holds nothing never takes a live lease. One that holds a part of the fleet meets the holder
        of the rest as a partition heals, and then the higher epoch wins.
        """
        fleet, outrank = self._fleet, bool(self.epoch)
        fleet.leased = {link for link in fleet.leased if not link.closed}
        members = [member for member in fleet.reachable() if member.link not in fleet.leased]
        if members and not self.epoch:
            self.epoch = 1 + max(member.report["lease"]["epoch"] for member in members)
            self.taken_at = time.monotonic()
        terms = {"epoch": self.epoch, "holder": self.holder, "ttl": fleet.desired.policy.lease_timeout}
        # One node first: of two controllers that start together, one then gets all instead of each getting half.
        for batch in members[:1], members[1:]:
            refusals = [self._note(*answer) for answer in fleet.ask(batch, "take_lease", outrank=outrank, **terms)]
            if refusal := next(filter(None, refusals), None):
                self.release()
                raise Held(f"{refusal}. Wait for it, end it, or make a loop let go with `llmgw pause`")

    def _note(self, member: Member, answer: object) -> Refused | None:
        assert member.link
        if isinstance(answer, dict):
            member.hear(answer)
            self._fleet.leased.add(member.link)
        elif isinstance(answer, Refused) and answer.code in ("held", "fenced"):
            return answer
        else:
            member.link.close(f"the lease cannot be taken: {answer}")
        return None

    def release(self) -> None:
        held, self._fleet.leased, self.epoch = self._fleet.leased, set(), 0
        list(self._fleet.ask([member for member in self._fleet.reachable() if member.link in held], "release_lease"))
