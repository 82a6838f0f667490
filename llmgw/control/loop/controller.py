"""The controller: leader election, and one round of reconciling per call of `turn`.

The leader is the controller that holds the lease (control/fleet/lease.py). Its role is `active`. It has lost leadership
when another has taken one of its nodes or its lease has lapsed, and then steps down at the start of the next turn.
`_elect` decides whether a controller may lead.

There is no thread and no sleep here. The caller repeats `turn`, and keeps up the fleet's heartbeat apart from it, so
that neither a long plan nor a node that hangs costs the lease.
"""

import time
from collections.abc import Sequence
from dataclasses import replace
from enum import StrEnum
from typing import Protocol

from llmgw.control.fleet.connections import Fleet
from llmgw.control.fleet.lease import Held, Lease, holders
from llmgw.control.fleet.observe import Observer
from llmgw.control.loop.node_changes import NodeChanges
from llmgw.control.loop.poller import ConfigPoller, Tip
from llmgw.control.loop.target import Target, Verdict, choose_target, running_config, with_own_fetch
from llmgw.control.loop.work import Work
from llmgw.control.relay.relays import Relays
from llmgw.control.task import Outcome
from llmgw.model.desired import Desired
from llmgw.model.digest import revision
from llmgw.model.plan import Plan
from llmgw.model.snapshot import Fetched, Request, Snapshot
from llmgw.model.steps.base import Step
from llmgw.planner.mass_stop import mass_stop
from llmgw.planner.plan import plan as make_plan
from llmgw.protocol.errors import ErrorKind
from llmgw.protocol.report import Holder

PLAN_AT_LEAST_EVERY = 60.0
_TAKEOVER = 3  # the most that a takeover by a standby takes, in units of `lease_timeout`


class Role(StrEnum):
    ACTIVE = "active"
    STANDBY = "standby"
    PAUSED = "paused"
    BLOCKED = "blocked"


class Events(Protocol):
    """Receives everything that the controller does, for logs and metrics."""

    def role(self, role: Role, why: str) -> None: ...

    def chose(self, tip: Tip, target: Target) -> None: ...

    def planned(self, desired: Desired, snapshot: Snapshot, plan: Plan) -> None: ...

    def looked(self, desired: Desired, snapshot: Snapshot) -> None:
        """Instead of `planned`, while the controller changes nothing."""

    def began(self, step: Step) -> None: ...

    def ended(self, outcome: Outcome) -> None: ...


class Controller:
    def __init__(
        self, poller: ConfigPoller, fleet: Fleet, first: Desired, events: Events, *, allow_mass_stop: bool = False
    ) -> None:
        self.poller, self.fleet, self.observer = poller, fleet, Observer(fleet)
        self._onlooker = Observer(fleet)  # what this one notes is never written to the nodes
        self.lease = Lease(fleet, "run")
        self.work = Work(self.observer, events.began, events.ended)
        self._relays = Relays(fleet)
        self.due_at = 0.0  # when to plan again if nothing happens, by the monotonic clock
        self._events, self._allow_mass_stop = events, allow_mass_stop
        self._config = first  # the config that it last reconciled
        self._remembered: str | None = None
        self._recorded: tuple[str | None, float] = None, 0.0  # the stored target revision, and when it was read
        self._blocked: tuple[object, str] | None = None
        self._node_changes = NodeChanges(fleet, first)
        self._minority_since: float | None = None  # it reaches less than half of the nodes
        self._reaches_more_since: float | None = None
        self._known: object = None
        self._observed_at = 0.0
        self._tip = poller.tip

    def turn(self) -> None:
        self._tip = self.poller.tip  # fixed for the whole turn, since its nodes must be dialled before it is judged
        if self._node_changes.follow(self._config, self._tip.desired):
            self.due_at = 0
        self.fleet.redial()
        self._count_reach()
        if self._has_lost_leadership():
            self._step_down("the lease was lost")
        self._relays.follow(self._config)
        moved = self.work.advance()
        sessions = self.fleet.sessions.values()
        known = self.fleet.changes, self._node_changes.changes, len(sessions), self._tip
        due = moved or known != self._known or time.monotonic() >= self.due_at
        if due and all(session.tried for session in sessions):
            self._known, self.due_at = known, time.monotonic() + PLAN_AT_LEAST_EVERY
            role, why = self._elect()
            self._events.role(role, why)
            if role is Role.ACTIVE:
                self._reconcile()
            else:
                self._step_down(why)
                self._look(controlled=role is Role.STANDBY)

    def close(self) -> None:
        """Releases the lease. Engines keep running."""
        self._step_down("the controller was stopped")

    def _count_reach(self) -> None:
        """Counts the newest commit's nodes, so that controllers agree, and also those that cannot store a lease."""
        nodes = (self._tip.desired or self._config).node_named
        sessions = [session for session in self.fleet.sessions.values() if session.name in nodes]
        self.fleet.reach = sum(session.reachable or session.error.kind is ErrorKind.WORKDIR for session in sessions)
        is_minority = 2 * self.fleet.reach < len(nodes)
        self._minority_since = (self._minority_since or time.monotonic()) if is_minority else None

    def _has_lost_leadership(self) -> bool:
        """Whether a lease that this controller took has expired, or has gone to another controller, on any node."""
        return bool(self.lease.epoch) and not self.lease.intact

    def _elect(self) -> tuple[Role, str]:
        """Takes the lease if this controller may lead. Returns its role, and the reason for that role."""
        reached_more_since, self._reaches_more_since = self._reaches_more_since, None
        if not self.fleet.reachable():
            return Role.BLOCKED, self.fleet.rivals() or "no node is reachable"
        self.observer.cluster_state.read()
        if pause := self.observer.cluster_state.value("pause", Request):
            return Role.PAUSED, f"it was paused by {pause.by}"
        if self._blocked and self._blocked[0] == self._unblockers():
            return Role.BLOCKED, self._blocked[1]
        was_leader, self._blocked = self.lease.epoch, None
        others = [] if was_leader else holders(self.fleet, other_than=self.lease.holder["id"])
        if others and not self._may_take_over(others, reached_more_since):
            return Role.STANDBY, f"{others[0]['name']} holds the fleet"
        try:
            self.lease.take(by_force=bool(others))
        except Held as held:
            self.due_at = time.monotonic() + 1
            return Role.STANDBY, str(held)
        if not was_leader:
            # Time without an active controller does not count towards a node's `lost_after`.
            self.observer.watching_since = time.monotonic()
            self.poller.wake()
        # A controller that reaches few nodes may be the one that is cut off. A standby gets time to take over first.
        policy = self._config.policy
        if self._minority_since and (extra := _TAKEOVER * policy.lease_timeout - policy.lost_after) > 0:
            self.observer.watching_since = max(self.observer.watching_since, self._minority_since + extra)
        return Role.ACTIVE, f"it holds the fleet, with epoch {self.lease.epoch}"

    def _may_take_over(self, others: Sequence[Holder], since: float | None) -> bool:
        """Whether this controller has reached more nodes than the leader does, for a whole `lease_timeout`."""
        if not all((reach := holder.get("reach")) is not None and reach < (self.fleet.reach or 0) for holder in others):
            return False
        self._reaches_more_since = time.monotonic() if since is None else since
        takeover_at = self._reaches_more_since + self._config.policy.lease_timeout
        self.due_at = min(self.due_at, takeover_at)
        return time.monotonic() >= takeover_at

    def _step_down(self, why: str) -> None:
        self.work.abandon(why)
        self._relays.close()
        self.lease.release()

    def _look(self, *, controlled: bool) -> None:
        """Keeps the fleet's health up to date while this controller changes nothing."""
        snapshot = self._onlooker.snapshot(store_last_seen=False)
        attempted = snapshot.cluster_state.attempted
        desired = running_config(
            self.poller, attempted.revision if attempted else None, self._config, self._tip.desired
        )
        if desired and desired is not self._config:
            self._switch_to(desired)
        else:
            blocked = self._blocked[1] if self._blocked else None
            self._events.looked(self._config, with_own_fetch(snapshot, self._tip, controlled, blocked))

    def _switch_to(self, desired: Desired) -> None:
        """The next turn connects to the config's nodes before it plans."""
        self._config = desired
        self.fleet.changed.set()

    def _reconcile(self) -> None:
        snapshot, cluster_state, tip = self.observer.snapshot(), self.observer.cluster_state, self._tip
        self._observed_at = time.monotonic()
        recorded = snapshot.cluster_state.attempted.revision if snapshot.cluster_state.attempted else None
        if recorded != self._recorded[0]:
            self._recorded = recorded, time.monotonic()
            if recorded != tip.revision:
                self.poller.wake()
        since = max(self.lease.taken_at, self._recorded[1])
        target = choose_target(self.poller, tip, self._config.name, snapshot, since, self._judge)
        if tip.fetched_at or tip.fetch_error:
            self._events.chose(tip, target)
            cluster_state.note_fetched(
                Fetched(tip.revision, tip.fetch_error, target.rejected, target.awaiting_approval, target.blocked)
            )
        desired = target.desired
        if not desired:
            self.work.withdraw_pending()
            self._events.looked(self._config, replace(snapshot, cluster_state=cluster_state.view()))
        elif desired is not self._config and revision(desired) != revision(self._config):
            self._switch_to(desired)
        else:
            self._plan_and_begin(desired, snapshot)
        cluster_state.write()
        if target.blocked:
            self._blocked = self._unblockers(), target.blocked
            self.due_at = 0

    def _judge(self, newest: Desired, snapshot: Snapshot) -> Verdict:
        fetched, name = snapshot.cluster_state.fetched, revision(newest)
        approved = self._allow_mass_stop or name in snapshot.cluster_state.approved
        if not approved and fetched and fetched.revision == name and fetched.awaiting_approval:
            return Verdict(fetched.awaiting_approval)
        harm = None if approved else mass_stop(newest, self._node_changes.as_newest_sees_it(snapshot))
        return Verdict(harm, self._node_changes.lockout(newest), final=self._node_changes.all_tried)

    def _unblockers(self) -> object:
        """What must change before a blocked controller tries to take the lease again."""
        tip, cluster_state = self._tip, self.observer.cluster_state.view()
        return tip.revision, tip.fetch_error is None, cluster_state.attempted, cluster_state.approved

    def _plan_and_begin(self, desired: Desired, snapshot: Snapshot) -> None:
        cluster_state = self.observer.cluster_state
        if self._remembered != revision(desired):
            self._remembered = revision(desired)
            self.poller.remember(desired)
        fetched_at = self._tip.fetched_at if desired is self._tip.desired else None
        newest_at = 0 if fetched_at is None else time.time() - (time.monotonic() - fetched_at)
        self.observer.note_target(desired, newest_at)
        plan = make_plan(desired, snapshot)
        if plan.settled:
            cluster_state.note("applied", desired, newest_at)
        # The target revision is stored before any step, so that a successor cannot return to an older commit.
        if plan.steps and not cluster_state.write():
            self.due_at = time.monotonic() + 1
        elif plan.steps and self._is_overruled(desired):
            self.due_at = 0
        else:
            self.work.follow(desired, snapshot, plan)
            if self.work.advance():
                self.due_at = 0
        timers = [self._observed_at + due - snapshot.taken_at + 0.01 for due in plan.timers]
        self.due_at = min([self.due_at, *timers, *self.work.retry_at.values()])
        self._events.planned(desired, replace(snapshot, cluster_state=cluster_state.view()), plan)

    def _is_overruled(self, desired: Desired) -> bool:
        """Whether a pause, or another controller's target revision, has arrived while the plan was made.

        It is asked after the write, whose answers show an entry that a node has not reported yet.
        """
        self.observer.cluster_state.read()
        state = self.observer.cluster_state.view()
        return bool(state.pause or (state.attempted and state.attempted.revision != revision(desired)))
