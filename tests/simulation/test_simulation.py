from collections import Counter
from dataclasses import replace

import pytest

from llmgw.agent.lease import Lease
from llmgw.agent.slurm.watcher import SlurmWatcher
from llmgw.control.fleet import seen
from llmgw.control.fleet.clocks import NodeClock
from llmgw.control.fleet.connections import Fleet
from llmgw.control.fleet.observe import Observer
from llmgw.control.fleet.state import ReplicatedState
from llmgw.control.loop import controller
from llmgw.planner import health
from llmgw.planner.health import Level
from llmgw.planner.plan import plan
from llmgw.planner.state import classification, soak
from llmgw.planner.state.autoscaling import ScaleTarget
from llmgw.protocol.slurm import SlurmNodeState
from tests.simulation.slurm import Slurmd
from tests.simulation.world import World

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("first", [0, *(pytest.param(first, marks=pytest.mark.long) for first in (50, 100, 150))])
def test_no_history_breaks_a_rule_and_all_converge(first):
    tally = sum((World(seed).run() for seed in range(first, first + 50)), Counter())
    assert tally["start", "done"] > 200 and tally["stop", "done"] > 100 and tally["start", "failed"] > 10
    assert min(tally["lend", "done"], tally["reclaim", "done"], tally["Slurm job", "ended"]) > 10
    assert min(tally["train", "done"], tally["conclude", "done"], tally["collect", "done"]) > 5
    assert min(tally["verdict", level] for level in Level) > 10 and tally["plan", "slow"] > 10
    assert tally["hold", "done"] > 5
    assert tally["soak", "passed"] > 10


@pytest.mark.parametrize(
    "seed", [805, 1190, 1501, 14480, 15059, 17691, 18574, 27199, 36053, 39406, 60359, 62608, 91626, 99032]
)
def test_a_history_that_once_broke_a_rule_converges(seed):
    assert World(seed).run()["stop", "done"]


def test_a_seed_always_gives_the_same_history():
    """In this one, a controller releases its leases while replies get lost, so the order of its links matters."""
    worlds = [World(189) for _ in range(10)]  # all are kept, so that no two have their objects at the same addresses
    assert len({(world.run().total(), world.rng.random()) for world in worlds}) == 1


def heedless_of_order(monkeypatch):
    def planner(desired, snapshot):
        made = plan(desired, snapshot)
        return replace(made, steps=tuple(replace(step, after=()) for step in made.steps))

    monkeypatch.setattr(controller, "make_plan", planner)


def unfenced(monkeypatch):
    monkeypatch.setattr(Lease, "check", lambda lease: lease._load())
    monkeypatch.setattr(Lease, "renew", lambda lease, reach: None)
    monkeypatch.setattr("llmgw.control.fleet.lease.Lease.intact", True)


def impatient(monkeypatch):
    missed = Observer._unreachable_node
    monkeypatch.setattr(Observer, "_unreachable_node", lambda *args: replace(missed(*args), silent_since=1.0))


def trusts_an_old_fetch(monkeypatch):
    choose_target = controller.choose_target
    monkeypatch.setattr(controller, "choose_target", lambda *args: choose_target(*args[:4], 0, args[5]))


def trusts_the_drain(monkeypatch):
    read = SlurmNodeState.__init__
    monkeypatch.setattr(
        SlurmNodeState,
        "__init__",
        lambda self, state, reason, jobs, *_: read(self, state and state.replace("MIXED", "IDLE"), reason, jobs and 0),
    )


def trusts_the_placeholder(monkeypatch):
    """The Prolog is not told of a start."""
    guard = SlurmWatcher.guard
    monkeypatch.setattr(Slurmd, "gpus_in_use", lambda _: set())
    monkeypatch.setattr(SlurmWatcher, "guard", lambda self, also=(): guard(self))


def keeps_its_last_verdict(monkeypatch):
    monkeypatch.setattr(controller.Controller, "_look", lambda *_, **__: None)


def overlooks_models(monkeypatch):
    monkeypatch.setattr(health, "_model_conditions", lambda *_: ())


def needs_every_copy(monkeypatch):
    write = ReplicatedState.write

    def all_or_none(state):
        stored = write(state)
        return stored * (stored >= min(3, len(state._fleet.reachable())))

    monkeypatch.setattr(ReplicatedState, "write", all_or_none)


def trusts_other_clocks(monkeypatch):
    monkeypatch.setattr(ReplicatedState, "skew", lambda *_: 0)
    monkeypatch.setattr(NodeClock, "skew", 0)


def never_takes_over(monkeypatch):
    monkeypatch.setattr(controller.Controller, "_may_take_over", lambda *_: False)


def beats_only_between_plans(monkeypatch):
    heartbeat = Fleet.heartbeat

    def unless_planning(fleet):
        if not fleet.dialer.controller.world.in_slow_plan:
            heartbeat(fleet)

    monkeypatch.setattr(Fleet, "heartbeat", unless_planning)


def ignores_demand(monkeypatch):
    monkeypatch.setattr(ScaleTarget, "wanted", lambda _, present: present)


def cuts_soaks_short(monkeypatch):
    monkeypatch.setattr(soak, "_has_passed", lambda replica, *_: replica.ready)


def stops_old_replicas_during_a_soak(monkeypatch):
    trim_old = classification.trim_old
    monkeypatch.setattr(
        classification, "trim_old", lambda each, now: (setattr(each, "soaking", []), trim_old(each, now))
    )


def takes_starting_for_ready(monkeypatch):
    read = seen._replica
    monkeypatch.setattr(
        seen,
        "_replica",
        lambda view, skew: read({**view, "state": "ready"} if view["state"] == "starting" else view, skew),
    )


# Only some histories have slow plans, Slurm, soaks or trouble with git. Where few show a bug, its search begins at one.
SEEDS = {beats_only_between_plans: range(3, 3000, 7), trusts_an_old_fetch: range(984, 4000, 5)}
SEEDS |= {
    trusts_the_drain: range(4, 3600, 6),
    trusts_the_placeholder: range(1, 3600, 6),
    keeps_its_last_verdict: range(90, 700),
}
SEEDS |= dict.fromkeys([cuts_soaks_short, stops_old_replicas_during_a_soak], range(2, 1800, 3))


@pytest.mark.long
@pytest.mark.parametrize(
    "plant, broken",
    [
        (heedless_of_order, "rule 8"),
        (unfenced, "without the lease"),
        (impatient, "rule 7"),
        (trusts_an_old_fetch, "went back"),
        (trusts_the_drain, "both sides"),
        (trusts_the_placeholder, "both sides"),
        (keeps_its_last_verdict, "green while"),
        (overlooks_models, "green while"),
        (needs_every_copy, "no convergence"),
        (trusts_other_clocks, "no convergence|rule 7"),
        (never_takes_over, "reaches less"),
        (beats_only_between_plans, "no convergence|reaches less"),
        (ignores_demand, "no convergence"),
        (takes_starting_for_ready, "rule 8|rule 12|green while"),
        (cuts_soaks_short, "rule 12"),
        (stops_old_replicas_during_a_soak, "rule 12"),
    ],
)
def test_it_catches_a_planted_bug(monkeypatch, plant, broken):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=broken):
        for seed in SEEDS.get(plant, range(600)):
            World(seed).run()
