"""The real controller, and a gateway's real measure of demand, on machines whose clocks and git may be wrong."""

import time
from collections import Counter, defaultdict
from dataclasses import replace
from functools import cached_property

from llmgw.control.fleet.connections import Fleet
from llmgw.control.fleet.state import ReplicatedState
from llmgw.control.loop.controller import Controller as RealController
from llmgw.control.loop.poller import Tip
from llmgw.gateway.demand import Usage, should_publish
from llmgw.model.codec import encode
from llmgw.model.gateway import Demand
from llmgw.planner import health
from llmgw.planner.plan import plan as make_plan
from tests.simulation.agents import Dialer


def number(revision):
    return int(revision[1:])


class ConfigPoller:
    """Commit `cN` is the Nth of one line of history. A commit that is not valid is None."""

    def __init__(self, controller):
        self._controller, self.tip, self.woken = controller, Tip(), True

    def wake(self):
        self.woken = True

    def fetch(self):
        world, store = self._controller.world, self._controller.store
        self.woken = False
        if self._controller.git_down:
            self.tip = replace(self.tip, fetch_error="down", failed_at=time.monotonic())
        else:
            store["has"], desired = len(world.commits) - 1, world.commits[-1]
            self.tip = Tip(f"c{store['has']}", desired, None if desired else "not valid", time.monotonic())

    def descends(self, newer, older):
        return number(older) <= number(newer) <= self._controller.store["has"]

    def load(self, revision):
        return (
            self._controller.world.commits[number(revision)]
            if number(revision) <= self._controller.store["has"]
            else None
        )

    def remember(self, desired):
        self._controller.store["good"] = desired

    def last_good(self):
        return self._controller.store["good"]


class Verdict:
    """The health that a controller shows. It is worked out only when a rule asks, since that may take a plan."""

    def __init__(self, desired, snapshot, plan=None):
        self.desired, self._snapshot, self._plan = desired, snapshot, plan

    @cached_property
    def level(self):
        return health.health(self.desired, self._snapshot, self._plan or make_plan(self.desired, self._snapshot)).level


class Controller:
    def __init__(self, world, name):
        self.world, self.name, self.frozen, self.git_down = world, name, False, False
        self.ahead, self.slow = 0, False
        self.loop, self.store = None, {"has": -1, "good": None}
        self.restart()

    def restart(self):
        _hang_up(self.loop and self.loop.fleet)
        self.poller = ConfigPoller(self)
        first = self.store["good"] or self.world.commits[0]
        self.loop = RealController(self.poller, Fleet(first, watch=True, dialer=Dialer(self)), first, self)
        self.loop.lease.holder = {"id": f"{self.world.rng.random()}", "name": self.name}
        self.is_, self.desired, self.plan, self.steps, self.frozen = None, None, None, {}, False
        self.ended_runs = set()
        self.heard = dict.fromkeys(self.world.nodes, self.world.now)
        self.shown, self.awake_since = None, self.world.now

    def tick(self):
        if self.poller.woken or self.world.chance(0.15):
            self.poller.fetch()
        self.loop.fleet.heartbeat()
        self.loop.turn()
        self.heard.update((session.name, self.world.now) for session in self.loop.fleet.reachable())

    def role(self, role, why):
        self.is_ = role

    def chose(self, tip, target):
        self.desired = target.desired

    def planned(self, desired, snapshot, plan):
        self.plan = desired, plan
        self.shown = Verdict(desired, snapshot, plan)
        self.world.tally["verdict", self.shown.level] += 1
        assert not plan.settled or snapshot.cluster_state.applied.revision == desired.commit.sha, "applied is told late"
        for id, run in snapshot.cluster_state.runs.items():
            assert run.state.ended or id not in self.ended_runs, f"{id} had ended, and is {run.state}"
            self.ended_runs |= {id} if run.state.ended else set()

    def looked(self, desired, snapshot):
        self.shown = Verdict(desired, snapshot)

    def began(self, step):
        self.steps[step.action, getattr(step, "replica", None)] = step, self.desired
        self.world.check_decision(self, step)
        assert step.action != "train" or step.run not in self.ended_runs, f"{step.run} runs again"

    def ended(self, outcome):
        self.world.tally[outcome.step.action, outcome.result] += 1


class Gateway:
    """It keeps the world's load in flight, and publishes the demand that follows from it."""

    name, frozen, ahead = "gateway", False, 0

    def __init__(self, world):
        self.world, self._fleet = world, None
        self.restart()

    def restart(self):
        _hang_up(self._fleet)
        self._fleet = Fleet(self.world.newest, watch=True, dialer=Dialer(self))
        self._state, self._usage = ReplicatedState(self._fleet), defaultdict(Usage)

    def tick(self):
        self._fleet.redial()
        self._fleet.heartbeat()
        self._state.read()
        served = Counter(view["model"] for session in self._fleet.reachable() for view in session.serving())
        for model in self.world.newest.models:
            if model.min_replicas < model.max_replicas:
                usage, key = self._usage[model.name], f"demand/{model.name}/{self.name}"
                usage.seed(model, before := self._state.value(key, Demand), served[model.name])
                while usage.load != self.world.load[model.name]:
                    usage.begin() if usage.load < self.world.load[model.name] else usage.end()
                if should_publish(model, demand := usage.demand(model, bool(served[model.name])), before):
                    self._state.put(key, encode(demand))
        self._state.write()


def _hang_up(fleet):
    for session in fleet.sessions.values() if fleet else ():
        if session.link:
            session.link.close()
