"""The cluster state: what must outlive any one node. It is copied to `policy.keepers` nodes, the state nodes.

| key                    | value                                             | the entry that wins                    |
|------------------------|---------------------------------------------------|----------------------------------------|
| `node/<name>`          | what was last seen of the node                    | the later seen                         |
| `silence/<name>`       | when it was first unreachable after that          | the later seen, then the first missed  |
| `refused/<node>/<id>`  | a start that the node refused                     | the later                              |
| `attempted`, `applied` | a target revision, and who reconciled it          | the later fetched                      |
| `target/<revision>`    | when it was the newest; null once it is replaced  | the later                              |
| `settings`             | the target revision's settings, to compare with   | the later                              |
| `fetched`              | the newest revision, and why it is not the target | the later                              |
| `pause`,               | an operator's request; null once withdrawn        | the later                              |
| `drain/<node>`,        |                                                   |                                        |
| `retry/<model>`,       |                                                   |                                        |
| `restart/<model>`,     |                                                   |                                        |
| `approved/<revision>`, |                                                   |                                        |
| `revoked/<key's hash>` |                                                   |                                        |
| `demand/<model>/<who>` | one gateway's demand                              | the later                              |
| `failing/<id>/<pid>`   | how a ready replica fails; null once it serves    | the later                              |
| `silent/<id>/<pid>`    | likewise, that it answers nothing                 | the later                              |
| `run/<run>`            | a job's state, nodes and result                   | the later attempt, then the first      |
|                        |                                                   | ending, then the later turn            |
| `served/<job>`         | the run whose adapter is served                   | the later                              |
| `reading/<run>`        | the run that one of the first release stands for  | the first                              |
| `collected/<run>`      | that a controller has downloaded the artifact     | the later                              |
| `plan/<id>`            | when a saved plan was applied                     | the later                              |

Keys that this release does not know are kept and passed on. Times in a value are by its writer's clock, and `value` and
`view` move them to this machine's clock.
"""

import time
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import is_dataclass
from math import inf
from typing import Any, TypeVar, cast

from llmgw.control.fleet.clocks import SKEW_TOLERATED, Offset
from llmgw.control.fleet.connections import Fleet, answers
from llmgw.control.fleet.lease import whoami
from llmgw.control.fleet.session import NodeSession
from llmgw.model.codec import decode, decode_checked, encode, shifted
from llmgw.model.desired import Desired
from llmgw.model.digest import revision
from llmgw.model.errors import LlmgwError
from llmgw.model.gateway import Demand
from llmgw.model.settings import config_settings
from llmgw.model.snapshot import (
    ClusterState,
    Fetched,
    RecordedSettings,
    Request,
    Restart,
    Revision,
    SeenNode,
    SeenReplica,
)
from llmgw.model.training import JobState, Run
from llmgw.protocol.agent import Agent
from llmgw.protocol.cluster_state import KEPT_FOR, Copy, Entries, Entry, Stamps, newer
from llmgw.transport.link import Call, Refused

T = TypeVar("T")

STRAGGLER_AFTER = 3.0  # how long a write waits for one node, before the next node stands in for it
_TYPES: dict[str, type] = {  # of the values, by the first part of the key
    **dict.fromkeys(("attempted", "applied", "target"), Revision),
    **dict.fromkeys(("pause", "drain", "retry", "approved"), Request),
    **dict.fromkeys(("silence", "plan"), float),
    "node": SeenNode,
    "refused": SeenReplica,
    "fetched": Fetched,
    "settings": RecordedSettings,
    "restart": Restart,
    "demand": Demand,
    "run": Run,
    **dict.fromkeys(("served", "failing", "silent", "reading"), str),
}


def is_sound(key: str, entry: Entry) -> bool:
    kind, value = _TYPES.get(key.partition("/")[0]), entry["value"]
    if not entry["rank"] or kind is None or value is None:
        return bool(entry["rank"])
    if not is_dataclass(kind):
        return isinstance(value, int | float if kind is float else kind)
    with suppress(ValueError):
        return bool(decode_checked(kind, value))
    return False


def _or_now(at: float | None) -> float:
    return round(time.time() if at is None else at, 3)


def _revision(desired: Desired, at: float) -> Revision:
    return Revision(revision(desired), at, whoami(), desired.commit.subject[:200] if desired.commit else "")


class ReplicatedState:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet, self._copy = fleet, Copy()  # its clock is the monotonic clock
        self._known: dict[NodeSession, tuple[str | None, Entries]] = {}  # what each node has, and the stamp of that
        self._stragglers: dict[NodeSession, Call[Stamps]] = {}
        self._wall_clock = Offset()
        self._sorted: tuple[Entries, list[str]] = {}, []  # the entries, and their keys in order
        self._decoded: dict[str, tuple[Entry, float, Any]] = {}  # by key: an entry, its skew, and its value

    @property
    def entries(self) -> Entries:
        return self._copy.entries

    def get(self, key: str) -> Any:
        """The value as it is stored."""
        return self.entries[key]["value"] if key in self.entries else None

    def value(self, key: str, kind: type[T]) -> T | None:
        """The value, with its times by this machine's clock."""
        entry = self.entries.get(key)
        if entry is None or entry["value"] is None:
            return None
        known, skew = self._decoded.get(key), self.skew(key)
        if not known or known[0] is not entry or known[1] != skew:
            known = self._decoded[key] = entry, skew, shifted(decode(kind, entry["value"]), skew)
        return cast(T, known[2])

    def values(self, prefix: str, kind: type[T]) -> dict[str, T]:
        return {name: value for name, _ in self.under(prefix) if (value := self.value(f"{prefix}/{name}", kind))}

    def age(self, key: str) -> float:
        return time.monotonic() - self._copy.written.get(key, -inf)

    def skew(self, key: str) -> float:
        """What to add to a time in this entry, whose writer's clock may differ from this machine's."""
        written_at = self._copy.written[key] + self._wall_clock.follow(time.time() - time.monotonic())
        skew = written_at - self.entries[key].get("at", written_at)
        return round(skew, 3) if abs(skew) > SKEW_TOLERATED else 0

    def rank_of(self, key: str) -> float:
        """The first element of the entry's rank. 0 if there is no entry."""
        return self.entries[key]["rank"][0] if key in self.entries else 0

    def under(self, prefix: str) -> Iterator[tuple[str, Any]]:
        start, entries = f"{prefix}/", self.entries
        if self._sorted[0] is not entries or len(self._sorted[1]) != len(entries):  # only `expire` drops keys
            self._sorted = entries, sorted(entries)
        ordered = self._sorted[1]
        keys = ordered[bisect_left(ordered, start) : bisect_left(ordered, f"{prefix}0")]  # "0" follows "/"
        return ((key[len(start) :], value) for key in keys if (value := entries[key]["value"]) is not None)

    def put(self, key: str, value: Any, rank: list[float] | None = None, *, lasting: bool = False) -> None:
        """With no rank, it outranks the entry that it replaces, even if that came from a clock that is ahead."""
        now = round(time.time(), 3)
        entry: Entry = {"rank": rank or [max(now, self.rank_of(key) + 0.001)], "value": value, "at": now}
        if not lasting:
            entry["expires"] = now + KEPT_FOR
        self._copy.merge({key: entry}, {}, time.monotonic())

    def put_first(self, key: str, value: Any, rank: list[float], *, lasting: bool = False) -> bool:
        """Of entries with this rank, the first stands. Says whether that is this one.

        Clocks decide which was first only between two writers that did not see each other's entry.
        """
        if key in self.entries and self.entries[key]["rank"][: len(rank)] >= rank:
            return False
        self.put(key, value, [*rank, -time.time()], lasting=lasting)
        return True

    def note(self, key: str, desired: Desired, newest_at: float | None = None) -> None:
        """Records the revision as `attempted` or `applied`, ranked by when it was last known to be the newest.

        That keeps a controller with an old fetch, on its side of a partition, from outranking the other side's.
        """
        if (self.get(key) or {}).get("revision") != revision(desired):
            rank = max(_or_now(newest_at), self.rank_of(key) + 0.001)
            self.put(key, encode(_revision(desired, _or_now(None))), [rank], lasting=True)

    def note_target(self, desired: Desired, newest_at: float | None = None) -> None:
        """Records the target revision, and that it replaces every one that this controller knows of."""
        self.note("attempted", desired, newest_at)
        name, known = revision(desired), dict(self.under("target"))
        if name not in known:
            self.put(f"target/{name}", encode(_revision(desired, _or_now(newest_at))), lasting=True)
        for replaced in sorted(known.keys() - {name}):
            self.put(f"target/{replaced}", None)
        if (self.get("settings") or {}).get("revision") != name:
            self.put("settings", encode(config_settings(desired)), lasting=True)
        for job in desired.jobs:
            # An edit to a field that the first reading dropped changes only `job.run`, and is noticed by this entry.
            if (first := job.first_reading) and f"run/{first.run}" in self.entries:
                self.put_first(f"reading/{first.run}", job.run, [0], lasting=True)

    def _target(self) -> Revision | None:
        """After a partition, each side may have a target revision that the other never replaced.

        Their ranks come from two controllers' clocks, so the entries' ages decide which was fetched later.
        """
        attempted, rivals = self.value("attempted", Revision), self.values("target", Revision)
        if attempted and attempted.revision in rivals:  # else it is from a release that does not write `target/`
            latest = max(rivals.values(), key=lambda rival: rival.at)
            return latest if latest.at > rivals[attempted.revision].at else attempted
        return attempted

    def note_fetched(self, fetched: Fetched) -> None:
        value = {key: text[:2000] for key, text in encode(fetched).items()}
        if value != self.get("fetched"):
            self.put("fetched", value, lasting=True)

    def note_run(self, id: str, run: Run) -> bool:
        """Returns False if the run has an entry that outranks this one, such as an earlier ending."""
        begun = run.state is not JobState.QUEUED
        rank: list[float] = [run.attempt, 1] if run.state.ended else [run.attempt, 0, run.turn, begun]
        stands = self.put_first(f"run/{id}", encode(run), rank, lasting=True)
        self._write_or_raise()
        return stands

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
        demand: dict[str, tuple[Demand, ...]] = {}
        for key, one in self.values("demand", Demand).items():
            model = key.partition("/")[0]
            demand[model] = (*demand.get(model, ()), one)
        state_nodes = self._fleet.in_storage_order()[: self._fleet.cluster.policy.keepers]
        return ClusterState(
            fetched=self.value("fetched", Fetched),
            attempted=self._target(),
            applied=self.value("applied", Revision),
            pause=self.value("pause", Request),
            retries=self.values("retry", Request),
            restarts=self.values("restart", Restart),
            drains=self.values("drain", Request),
            approved=self.values("approved", Request),
            runs=self.values("run", Run),
            served=dict(self.under("served")),
            readings=dict(self.under("reading")),
            collected=tuple(id for id, _ in self.under("collected")),
            demand=demand,
            failing=dict(self.under("failing")),
            silent=dict(self.under("silent")),
            settings=self.value("settings", RecordedSettings),
            partial=not any(session.reachable for session in state_nodes),
        )

    def read(self) -> None:
        """Reads every node that has a copy, since the state nodes change with the list of nodes.

        A node whose copy cannot be read counts as having none, and an entry that is damaged is passed over.
        """
        stamps = {session: session.report["state_stamp"] for session in self._fleet.reachable()}
        self._known = {session: known for session, known in self._known.items() if stamps.get(session)}
        changed = [session for session, stamp in stamps.items() if stamp != self._stamp_of(session)]
        for session, copy in self._fleet.ask(changed, Agent.read_state):
            if isinstance(copy, Refused):
                self._known[session] = stamps[session], {}
                continue
            self._known[session] = copy["stamp"], copy["entries"]
            sound = {key: entry for key, entry in newer(copy["entries"], self.entries).items() if is_sound(key, entry)}
            self._copy.merge(sound, copy["ages"], time.monotonic())
        if self._copy.expire(time.monotonic()):
            self._decoded.clear()

    def write(self) -> int:
        """Returns how many nodes now have every entry. The next node stands in for a state node that fails or hangs."""
        ordered, wanted = self._fleet.in_storage_order(), self._fleet.cluster.policy.keepers
        for session in [session for session, call in self._stragglers.items() if call.done]:
            with suppress(LlmgwError):
                self._stragglers.pop(session).result()  # drops the link if it has timed out
        candidates = [s for s in ordered if s.reachable and s not in self._stragglers][: 3 * wanted]
        stored: set[NodeSession] = set()
        while candidates and (missing := wanted - len(stored)):
            stored |= self._write_to(candidates[:missing], last_resort=not stored and len(candidates) <= missing)
            del candidates[:missing]
        if stored == set(ordered[:wanted]):
            for session in [session for session in self._known if session not in stored and session.reachable]:
                session.require_link().submit(Agent.discard_state, stamp=self._known.pop(session)[0])
        return len(stored)

    def _write_to(self, sessions: Sequence[NodeSession], last_resort: bool) -> set[NodeSession]:
        stored, calls = set(), []
        for session in sessions:
            news = newer(self.entries, self._known.get(session, (None, {}))[1])
            if not news:
                stored.add(session)
            elif session.link:
                ages = self._copy.ages(news, time.monotonic())
                calls.append((session, session.link.submit(Agent.merge_state, entries=news, ages=ages)))
        deadline = time.monotonic() + STRAGGLER_AFTER
        prompt = [(session, call) for session, call in calls if call.wait(deadline - time.monotonic())]
        awaited = calls if last_resort and not (prompt or stored) else prompt
        self._stragglers.update(set(calls) - set(awaited))
        for session, stamps in answers(awaited):
            if not isinstance(stamps, Refused):
                stored.add(session)
                in_step = stamps["before"] == self._stamp_of(session)
                self._known[session] = stamps["after"] if in_step else "", dict(self.entries)
                session.wrote_state(stamps, in_step=in_step)
        return stored

    def _stamp_of(self, session: NodeSession) -> str | None:
        return self._known[session][0] if session in self._known else None

    def _write_or_raise(self) -> None:
        if not self.write():
            raise LlmgwError("the request was not recorded: no node could store it")
