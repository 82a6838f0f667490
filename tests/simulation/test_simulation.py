from collections import Counter
from dataclasses import replace

import pytest

from llmgw.agent.lease import Lease
from llmgw.control.fleet.observe import Observer
from llmgw.control.loop import controller
from llmgw.planner.plan import plan
from llmgw.protocol.slurm import SlurmNodeState
from tests.simulation.world import World

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("first", range(0, 200, 50))
def test_no_history_breaks_a_rule_and_all_converge(first):
    tally = sum((World(seed).run() for seed in range(first, first + 50)), Counter())
    assert tally["start", "done"] > 200 and tally["stop", "done"] > 100 and tally["start", "failed"] > 10
    assert min(tally["lend", "done"], tally["reclaim", "done"], tally["Slurm job", "ended"]) > 10
    assert min(tally["train", "done"], tally["conclude", "done"], tally["collect", "done"]) > 5


def test_an_old_fetch_taken_up_in_a_partition_does_not_outrank_a_newer_one():
    assert World(3872).run()


def test_two_replicas_do_not_take_turns_replacing_each_other():
    assert World(7173).run()


def test_an_adapter_reaches_every_part_of_a_replica_that_spans_nodes():
    assert World(365).run()["load", "done"] < 10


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
        lambda self, state, reason, jobs: read(self, state and state.replace("MIXED", "IDLE"), reason, jobs and 0),
    )


@pytest.mark.parametrize(
    "plant, broken",
    [
        (heedless_of_order, "rule 8"),
        (unfenced, "without the lease"),
        (impatient, "rule 7"),
        (trusts_an_old_fetch, "went back"),
        (trusts_the_drain, "both sides"),
    ],
)
def test_it_catches_a_planted_bug(monkeypatch, plant, broken):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=broken):
        for seed in range(600):
            World(seed).run()
