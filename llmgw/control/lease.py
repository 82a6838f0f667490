"""The controller's side of the lease: one writer, fenced by an epoch."""

import getpass
import os
import socket
import uuid
from typing import Self

from llmgw.control.fleet import Fleet, answers
from llmgw.control.member import Member
from llmgw.model.errors import LlmgwError
from llmgw.transport.link import Link, Refused

TTL = 30.0


class Held(LlmgwError):
    """Another controller holds the fleet."""


def whoami() -> str:
    return f"{getpass.getuser()}@{socket.gethostname()}"


class Lease:
    def __init__(self, fleet: Fleet, command: str) -> None:
        self.epoch = 0
        self.holder = {"id": uuid.uuid4().hex, "name": f"`llmgw {command}` of {whoami()} (pid {os.getpid()})"}
        self._fleet = fleet
        self._links: set[Link] = set()  # those on which it is held

    def __enter__(self) -> Self:
        self.take()
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def take(self) -> None:
        """On every reachable node that does not have it yet. Raises Held, having let go of all."""
        members = [member for member in self._fleet.reachable() if member.link not in self._links]
        self.epoch = self.epoch or 1 + max((member.report["lease"]["epoch"] for member in members), default=0)
        self._fleet.heartbeat = self._renew
        # One node first: of two controllers that start together, one then gets all instead of each getting half.
        for batch in members[:1], members[1:]:
            refusals = [
                self._note(*answer)
                for answer in self._fleet.ask(batch, "take_lease", epoch=self.epoch, holder=self.holder, ttl=TTL)
            ]
            if refusal := next(filter(None, refusals), None):
                self.release()
                raise Held(f"{refusal}. Its lease ends with its connection, so wait for it or end it")

    def _note(self, member: Member, answer: object) -> Refused | None:
        assert member.link
        if isinstance(answer, dict):
            self._links.add(member.link)
            member.hear(answer)
        elif isinstance(answer, Refused) and answer.code in ("held", "fenced"):
            return answer
        else:
            member.link.close(f"the lease cannot be taken: {answer}")
        return None

    def _renew(self) -> None:
        links = [(member, member.link) for member in self._fleet.reachable() if member.link]
        list(answers([(member, link.submit("ping", renew=link in self._links)) for member, link in links]))

    def release(self) -> None:
        held, self._links, self.epoch = self._links, set(), 0
        list(self._fleet.ask([member for member in self._fleet.reachable() if member.link in held], "release_lease"))
