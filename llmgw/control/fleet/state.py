"""The cluster state: what must outlive any one node. It is copied to `policy.keepers` nodes, the state nodes.

| key                    | value                                             | the entry that wins                    |
|------------------------|---------------------------------------------------|----------------------------------------|
| `node/<name>`          | what was last seen of the node                    | the later seen                         |
| `silence/<name>`       | when it was first unreachable after that          | the later seen, then the first missed  |
| `refused/<node>/<id>`  | a start that the node refused                     | the later                              |
| `attempted`, `applied` | a target revision, and who reconciled it          | the later fetched                      |
| `fetched`              | the newest revision, and why it is not the target | the later                              |
| `pause`,               | an operator's request; null once withdrawn        | the later                              |
| `drain/<node>`,        |                                                   |                                        |
| `retry/<model>`,       |                                                   |                                        |
| `approved/<revision>`, |                                                   |                                        |
| `revoked/<key's hash>` |                                                   |                                        |
| `demand/<model>/<who>` | one gateway's demand                              | the later                              |
| `run/<run>`            | a job's state, nodes and result                   | the later attempt, then the first      |
|                        |                                                   | ending, then the later turn            |
| `served/<job>`         | the run whose adapter is served                   | the later                              |
| `collected/<run>`      | that a controller has downloaded the artifact     | the later                              |
| `plan/<id>`            | when a saved plan was applied                     | the later                              |

Keys that this release does not know are kept and passed on.
"""

import hashlib
import time
from collections.abc import Iterator
from typing import Any

from llmgw.control.fleet.connections import Fleet, answers
from llmgw.control.fleet.lease import whoami
from llmgw.control.fleet.session import NodeSession
from llmgw.model.codec import decode, encode
from llmgw.model.desired import Desired
from llmgw.model.digest import revision
from llmgw.model.errors import LlmgwError
from llmgw.model.snapshot import ClusterState, Fetched, Request, Revision
from llmgw.model.training import JobState, Run
from llmgw.protocol.agent import Agent
from llmgw.protocol.cluster_state import Entries, Entry, newer, unexpired

KEPT_FOR = 30 * 86400.0  # how long an entry that nobody renews is kept


class ReplicatedState:
    def __init__(self, fleet: Fleet) -> None:
        self.entries: dict[str, Entry] = {}
        self._fleet = fleet
        self._copies: dict[NodeSession, tuple[str | None, Entries]] = {}  # what each node is known to have, by stamp

    def get(self, key: str) -> Any:
        return self.entries[key]["value"] if key in self.entries else None

    def rank_of(self, key: str) -> float:
        """The first element of the entry's rank, which for most keys is when it was written. 0 if there is none."""
        return self.entries[key]["rank"][0] if key in self.entries else 0

    def under(self, prefix: str) -> Iterator[tuple[str, Any]]:
        keys = sorted(key for key in self.entries if key.startswith(f"{prefix}/"))
        return ((key.partition("/")[2], self.get(key)) for key in keys if self.get(key) is not None)

    def put(self, key: str, value: Any, rank: list[float] | None = None, *, lasting: bool = False) -> None:
        """With no rank, it outranks the entry that it replaces, even if that came from a clock that is ahead."""
        now = round(time.time(), 3)
        rank = rank or [max(now, self.rank_of(key) + 0.001)]
        entry: Entry = {"rank": rank, "value": value}
        if not lasting:
            entry["expires"] = now + KEPT_FOR
        self.entries |= newer({key: entry}, self.entries)

    def note(self, key: str, desired: Desired, newest_at: float | None = None) -> None:
        """Records the revision as `attempted` or `applied`, ranked by when it was last known to be the newest.

        That keeps a controller with an old fetch, on its side of a partition, from outranking the other side's.
        """
        name, now = revision(desired), round(time.time(), 3)
        if (self.get(key) or {}).get("revision") != name:
            value = Revision(name, now, whoami(), desired.commit.subject[:200] if desired.commit else "")
            before = self.rank_of(key)
            self.put(key, encode(value), [max(now if newest_at is None else newest_at, before + 0.001)], lasting=True)

    def note_fetched(self, fetched: Fetched) -> None:
        value = {key: text[:2000] for key, text in encode(fetched).items()}
        if value != self.get("fetched"):
            self.put("fetched", value, lasting=True)

    def note_run(self, id: str, run: Run) -> bool:
        """Returns False if the run has an entry that outranks this one, such as an earlier ending."""
        begun = run.state is not JobState.QUEUED
        rank = [run.attempt, 1, -time.time()] if run.state.ended else [run.attempt, 0, run.turn, begun, -time.time()]
        self.put(f"run/{id}", encode(run), rank, lasting=True)
        self._write_or_raise()
        return bool(self.entries[f"run/{id}"]["rank"] == rank)

    def put_lasting(self, key: str, value: object) -> None:
        self.put(key, value, lasting=True)
        self._write_or_raise()

    def request(self, key: str, reason: str = "") -> None:
        lasting = key.partition("/")[0] in ("pause", "drain", "revoked")
        self.put(key, encode(Request(round(time.time(), 3), whoami(), reason[:500])), lasting=lasting)
        self._write_or_raise()

    def withdraw(self, key: str) -> None:
        """The withdrawal never expires, or a state node that was away for long would bring the request back."""
        self.put_lasting(key, None)

    def view(self) -> ClusterState:
        single = {key: self.get(key) for key in ("fetched", "attempted", "applied", "pause")}
        prefixes = {"retries": "retry", "drains": "drain", "approved": "approved", "runs": "run", "served": "served"}
        single["collected"] = [id for id, _ in self.under("collected")]
        single["demand"] = {}
        for key, demand in self.under("demand"):
            single["demand"].setdefault(key.partition("/")[0], []).append(demand)
        single["partial"] = not any(
            session.reachable for session in self._in_storage_order()[: self._fleet.cluster.policy.keepers]
        )
        return decode(ClusterState, single | {field: dict(self.under(prefix)) for field, prefix in prefixes.items()})

    def read(self) -> None:
        """Reads every node that has a copy, since the state nodes change with the list of nodes."""
        reachable = self._fleet.reachable()
        self._copies = {
            session: self._copies[session]
            for session in reachable
            if session.report["state_stamp"] and session in self._copies
        }
        changed = [
            session for session in reachable if session.report["state_stamp"] != self._copies.get(session, (None,))[0]
        ]
        for session, copy in self._fleet.ask(changed, Agent.read_state):
            if isinstance(copy, Exception):
                raise LlmgwError(f"{session.name}: {copy}")
            self._copies[session] = copy["stamp"], copy["entries"]
            self.entries |= newer(copy["entries"], self.entries)
        self.entries = unexpired(self.entries, time.time())

    def write(self) -> int:
        """Returns how many nodes now have every entry. The next node stands in for an unreachable state node."""
        ordered = self._in_storage_order()
        number = self._fleet.cluster.policy.keepers
        targets = [session for session in ordered if session.reachable][:number]
        news = {session: newer(self.entries, self._copies.get(session, (None, {}))[1]) for session in targets}
        stored = {session for session in targets if not news[session]}
        calls = [
            (session, session.link.submit(Agent.merge_state, entries=news[session], now=time.time()))
            for session in targets
            if news[session] and session.link
        ]
        for session, stamps in answers(calls):
            if not isinstance(stamps, Exception):
                stored.add(session)
                in_step = stamps["before"] == self._copies.get(session, (None,))[0]
                self._copies[session] = stamps["after"] if in_step else "", dict(self.entries)
                session.wrote_state(stamps["after"])
        if stored == set(ordered[:number]):
            for session in [session for session in self._copies if session not in stored and session.reachable]:
                list(self._fleet.ask([session], Agent.discard_state, stamp=self._copies.pop(session)[0]))
        return len(stored)

    def _in_storage_order(self) -> list[NodeSession]:
        """By the hash of their names, so that every controller picks the same state nodes."""
        return sorted(self._fleet.sessions.values(), key=lambda session: hashlib.sha256(session.name.encode()).digest())

    def _write_or_raise(self) -> None:
        if not self.write():
            raise LlmgwError("the request was not recorded: no node could store it")
