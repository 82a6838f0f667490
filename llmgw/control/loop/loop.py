"""One controller's turn after turn. It has no thread and does not sleep: its caller does."""

import time
from dataclasses import replace
from enum import StrEnum
from typing import Protocol

from llmgw.control.fleet import Fleet
from llmgw.control.lease import Held, Lease, holder_of
from llmgw.control.loop.choice import Choice, choose
from llmgw.control.loop.feed import Feed, Tip
from llmgw.control.loop.work import Work
from llmgw.control.observe import Observer
from llmgw.control.task import Outcome
from llmgw.model.desired import Desired
from llmgw.model.digest import revision
from llmgw.model.plan import Plan, Step
from llmgw.model.snapshot import Fetched, Snapshot
from llmgw.planner.plan import plan as make_plan

PLAN_AT_LEAST_EVERY = 60.0


class Role(StrEnum):
    ACTIVE = "active"
    STANDBY = "standby"
    PAUSED = "paused"
    BLOCKED = "blocked"


class Witness(Protocol):
    """Told of all that the loop does."""

    def role(self, role: Role, why: str) -> None: ...

    def chose(self, tip: Tip, choice: Choice) -> None: ...

    def planned(self, desired: Desired, snapshot: Snapshot, plan: Plan) -> None: ...

    def began(self, step: Step) -> None: ...

    def ended(self, outcome: Outcome) -> None: ...


class Loop:
    def __init__(self, feed: Feed, fleet: Fleet, witness: Witness, *, allow_mass_stop: bool = False) -> None:
        self.feed, self.fleet, self.observer = feed, fleet, Observer(fleet)
        self.lease = Lease(fleet, "run")
        self.work = Work(self.observer, witness.began, witness.ended)
        self.due_at = 0.0  # when to plan again if nothing happens, by the monotonic clock
        self._witness, self._allow_mass_stop = witness, allow_mass_stop
        self._config = fleet.desired  # what it last went by
        self._remembered: str | None = None
        self._recorded: tuple[str | None, float] = None, 0.0  # the fleet's revision, and when that was learnt
        self._stuck: tuple[object, str] | None = None
        self._configured: object = None
        self._known: object = None
        self._tip = feed.tip

    def turn(self) -> None:
        self._tip = self.feed.tip  # one for the whole turn: a tip is judged only once its nodes have been tried
        self._configure()
        self.fleet.redial()
        self.fleet.beat()
        if self.lease.epoch and not self.lease.intact:
            self._let_go("the lease was lost")
        moved = self.work.advance()
        members = self.fleet.members.values()
        known = self.fleet.news, len(members), self._tip
        if (moved or known != self._known or time.monotonic() >= self.due_at) and all(m.tried for m in members):
            self._known, self.due_at = known, time.monotonic() + PLAN_AT_LEAST_EVERY
            role, why = self._take_role()
            self._witness.role(role, why)
            if role is Role.ACTIVE:
                self._reconcile()
            else:
                self._let_go(why)

    def close(self) -> None:
        """Engines go on as they are."""
        self._let_go("the loop was stopped")

    def _configure(self) -> None:
        """The tip's new nodes are needed to judge it. So is its way to a node that the present config cannot reach."""
        tip = self._tip.desired
        newer = tip.nodes if tip and tip.name == self._config.name and tip is not self._config else ()
        members, nodes = self.fleet.members, dict(self._config.node_named)
        for node in newer:
            member = members.get(node.name)
            if node.name not in nodes or (member and (member.node is node or (member.tried and not member.reachable))):
                nodes[node.name] = node
        wanted = id(self._config), *map(id, nodes.values())
        if wanted != self._configured:
            self._configured = wanted
            self.fleet.configure(replace(self._config, nodes=tuple(nodes[name] for name in sorted(nodes))))
            self.due_at = 0

    def _take_role(self) -> tuple[Role, str]:
        if trouble := self.fleet.rivals() or ("" if self.fleet.reachable() else "no node is reachable"):
            return Role.BLOCKED, trouble
        self.observer.record.read()
        if pause := self.observer.record.view().pause:
            return Role.PAUSED, f"it was paused by {pause.by}"
        if self._stuck and self._stuck[0] == self._hope():
            return Role.BLOCKED, self._stuck[1]
        had, self._stuck = self.lease.epoch, None
        if not had and (other := holder_of(self.fleet, other_than=self.lease.holder["id"])):
            return Role.STANDBY, f"{other} holds the fleet"
        try:
            self.lease.take()
        except Held as held:
            self.due_at = time.monotonic() + 1
            return Role.STANDBY, str(held)
        if not had:
            # Its own absence is not the nodes' silence.
            self.observer.attentive_since = time.time()
            self.feed.wake()
        return Role.ACTIVE, f"it holds the fleet, with epoch {self.lease.epoch}"

    def _let_go(self, why: str) -> None:
        self.work.abandon(why)
        self.lease.release()

    def _reconcile(self) -> None:
        snapshot, record, tip = self.observer.snapshot(), self.observer.record, self._tip
        recorded = snapshot.record.attempted.revision if snapshot.record.attempted else None
        if recorded != self._recorded[0]:
            self._recorded = recorded, time.monotonic()
            if recorded != tip.revision:
                self.feed.wake()
        since = max(self.lease.taken_at, self._recorded[1])
        choice = choose(self.feed, tip, self._config.name, snapshot, since, self._allow_mass_stop)
        if tip.fetched_at or tip.fetch_error:
            self._witness.chose(tip, choice)
            record.note_fetched(Fetched(tip.revision, tip.fetch_error, choice.rejected, choice.held, choice.standstill))
        desired = choice.desired
        if not desired:
            self.work.hold_back()
        elif desired is not self._config and revision(desired) != revision(self._config):
            self._config = desired
            self.fleet.changed.set()  # its nodes come first
        else:
            self._follow(desired, snapshot)
        record.write()
        if choice.standstill:
            self._stuck = self._hope(), choice.standstill
            self.due_at = 0

    def _hope(self) -> object:
        """What must change before a loop that stood still is worth the lease again."""
        tip, record = self._tip, self.observer.record.view()
        return tip.revision, tip.fetch_error is None, record.attempted, record.approved

    def _follow(self, desired: Desired, snapshot: Snapshot) -> None:
        record = self.observer.record
        if self._remembered != revision(desired):
            self._remembered = revision(desired)
            self.feed.remember(desired)
        fetched_at = self._tip.fetched_at if desired is self._tip.desired else None
        newest_at = 0 if fetched_at is None else time.time() - (time.monotonic() - fetched_at)
        record.note("attempted", desired, newest_at)
        plan = make_plan(desired, snapshot)
        if plan.settled:
            record.note("applied", desired, newest_at)
        if plan.steps and not record.write():  # before any step, or a successor could go back behind this commit
            self.due_at = time.monotonic() + 1
            return
        self.work.follow(desired, snapshot, plan)
        if self.work.advance():
            self.due_at = 0
        timers = [time.monotonic() + due - time.time() + 0.01 for due in plan.timers]
        self.due_at = min([self.due_at, *timers, *self.work.retry_at.values()])
        self._witness.planned(desired, replace(snapshot, record=record.view()), plan)
