"""The usage sheets on the nodes. They go to the state nodes, but not into the cluster state, which must stay small."""

import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from llmgw.control.fleet.connections import Fleet
from llmgw.control.fleet.session import NodeSession
from llmgw.model.errors import LlmgwError
from llmgw.protocol.agent import Agent
from llmgw.protocol.usage import Sheet
from llmgw.transport.link import Call, Operation, P, R

Index = Mapping[str, int]  # the sequence of each sheet, by its name
_SHEETS_AT_A_TIME = 50


class UsageStore:
    def __init__(self, fleet: Fleet, patience: float) -> None:
        """A node that takes longer than `patience` is passed over until it has answered. It keeps its link."""
        self._fleet, self._patience = fleet, patience
        self._late: dict[NodeSession, Call[Any]] = {}
        self._refused_at: dict[NodeSession, float] = {}

    def state_nodes(self) -> list[NodeSession]:
        """The next node stands in for one that is unreachable, late or has just refused."""
        self._late = {session: call for session, call in self._late.items() if not call.answered}
        self._refused_at = {session: at for session, at in self._refused_at.items() if at > time.monotonic() - 60}
        usable = [each for each in self._fleet.in_storage_order() if each.reachable and each not in self._late]
        return sorted(usable, key=self._refused_at.__contains__)[: self._fleet.cluster.policy.keepers]

    def write(self, sheets: Sequence[Sheet]) -> bool:
        """Says whether any node has stored them."""
        return bool(self._ask(self.state_nodes(), Agent.write_usage, sheets=sheets))

    def indexes(self, sessions: Iterable[NodeSession], since: str) -> dict[NodeSession, Index]:
        return self._ask(sessions, Agent.usage_index, since=since)

    def damaged(self, sessions: Iterable[NodeSession], since: str) -> dict[NodeSession, Index]:
        return self._ask(sessions, Agent.damaged_usage, since=since)

    def newest(self, indexes: Mapping[NodeSession, Index], wanted: Collection[str]) -> Iterator[Sheet]:
        """The latest copy of each of these sheets that can be read."""
        holders: dict[str, list[NodeSession]] = {}
        for name in wanted:
            copies = {session: index[name] for session, index in indexes.items() if name in index}
            holders[name] = sorted(copies, key=copies.__getitem__)
        while holders := {name: left for name, left in holders.items() if left}:
            session = next(iter(holders.values()))[-1]
            names = [name for name, left in holders.items() if left[-1] is session][:_SHEETS_AT_A_TIME]
            for name in names:
                holders[name].pop()
            for sheet in self._ask([session], Agent.read_usage, names=names).get(session, ()):
                holders.pop(sheet["name"], None)
                yield sheet

    def replicate(self) -> None:
        """Gives the state nodes every sheet that any node has, so that usage outlives a change of nodes."""
        indexes = self.indexes(self._fleet.reachable(), since="")
        latest = latest_of(indexes)
        targets = [indexes[session] for session in self.state_nodes() if session in indexes]
        lacking = [name for name, sequence in latest.items() if any(each.get(name, 0) < sequence for each in targets)]
        for sheet in self.newest(indexes, lacking):
            self.write([sheet])

    def _ask(
        self, sessions: Iterable[NodeSession], op: Operation[P, R], /, *_: P.args, **args: P.kwargs
    ) -> dict[NodeSession, R]:
        calls = {session: link.submit(op, *_, **args) for session in sessions if (link := session.link)}
        deadline, answers = time.monotonic() + self._patience, {}
        for session, call in calls.items():
            call.wait(deadline - time.monotonic())
            if not call.answered:
                self._late[session] = call
                continue
            with suppress(LlmgwError):
                answers[session] = call.result()
            if session not in answers:
                self._refused_at[session] = time.monotonic()
        return answers


def latest_of(indexes: Mapping[NodeSession, Index]) -> dict[str, int]:
    return dict(sorted(item for index in indexes.values() for item in index.items()))
