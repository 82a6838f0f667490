"""Seeded histories in which an operator runs the real `llmgw apply`, with whole plans, instead of a controller."""

from collections import Counter
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from llmgw.control import apply
from llmgw.control.executor import Executor
from llmgw.control.fleet.connections import Fleet
from llmgw.model.errors import LlmgwError
from llmgw.planner.plan import plan
from tests.simulation.agents import Dialer
from tests.simulation.world import World

pytestmark = pytest.mark.slow


class SimulatedFleet(Fleet):
    """Waiting for a node lets the world's time pass, and the heartbeat needs no thread."""

    def __init__(self, operator, cluster, watch):
        super().__init__(cluster, watch=watch, dialer=Dialer(operator))
        self.dialer.close = lambda: None
        self.changed.wait = lambda _: (operator.world.meanwhile(), self.heartbeat())

    def __enter__(self):
        return self


class Operator:
    """It has what the world's rules want to know of a controller."""

    name, frozen = "first", False

    def __init__(self, world):
        self.world, self.desired, self.steps = world, world.newest, {}
        self.apply = apply.Apply(self.desired, self, planner=self.plan, allow_mass_stop=True, timeout=300)

    @property
    def loop(self):
        return SimpleNamespace(fleet=self.apply._fleet, lease=self.apply._lease)

    def plan(self, desired, snapshot):
        """A model that is short already, as with a node unreachable, may still have replicas replaced one for one."""
        ready = {(r.model, r.id) for n in snapshot.nodes for r in n.replicas if n.reachable and r.state == "ready"}
        serving = Counter(model for model, _ in ready)
        floors = [replace(model, min_replicas=min(model.min_replicas, serving[model.name])) for model in desired.models]
        self.floors = replace(desired, models=tuple(floors))
        return self.world.planner(desired, snapshot)

    def run(self):
        with (
            patch.object(apply, "Fleet", partial(SimulatedFleet, self)),
            patch.object(apply, "Executor", partial(Executor, began=self.began)),
            patch.object(apply, "Entry", lambda *_: SimpleNamespace(close=lambda *_: None)),
            suppress(LlmgwError),
        ):
            self.apply.run()

    def began(self, step):
        self.steps[step.action, getattr(step, "replica", None)] = step, self.floors
        self.world.tally["step that waited for others"] += bool(step.after)

    def following(self, steps):
        return nullcontext(self)

    def ended(self, outcome):
        self.world.tally[outcome.step.action, outcome.result] += 1

    def approve(self, *_):
        pass

    waiting_for = recovering = doing = approve


class OperatedWorld(World):
    """The controllers stay frozen until the end, when one of them must still make the fleet converge."""

    planner = staticmethod(plan)
    settling = False

    def _pass_time(self, ticks):
        if self.settling:
            super()._pass_time(ticks)
        else:
            self.meanwhile()
            Operator(self).run()

    def meanwhile(self):
        for controller in self.controllers:
            controller.frozen = True
        super()._pass_time(1)
        if self.chance(0.05):
            self._disturb()

    def _settle(self):
        self.settling, self.by_apply = True, Counter(self.tally)
        super()._settle()


def test_no_apply_breaks_a_rule_whatever_happens_while_it_runs():
    worlds = [OperatedWorld(seed) for seed in range(40)]
    for world in worlds:
        world.run()
    tally = sum((world.by_apply for world in worlds), Counter())
    assert tally["start", "done"] > 100 and tally["stop", "done"] > 50 and tally["start", "failed"] > 10
    assert tally["step that waited for others"] > 50


def test_it_catches_a_plan_whose_steps_do_not_wait_for_each_other(monkeypatch):
    def unordered(desired, snapshot):
        made = plan(desired, snapshot)
        return replace(made, steps=tuple(replace(step, after=()) for step in made.steps))

    monkeypatch.setattr(OperatedWorld, "planner", staticmethod(unordered))
    with pytest.raises(AssertionError, match="rule 8"):
        for seed in range(200):
            OperatedWorld(seed).run()
