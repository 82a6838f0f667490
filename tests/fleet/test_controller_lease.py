"""The lease over a whole fleet, as controllers take it and lose it."""

import pytest

from llmgw.control.fleet import lease as lease_module
from llmgw.control.fleet.lease import Held, Lease, controller_holds, holder_of
from llmgw.protocol.agent import Agent
from llmgw.protocol.errors import Refusal
from tests.simulation.agents import Link
from tests.support.memory_fleet import MemoryFleet


@pytest.fixture
def world(site, monkeypatch):
    return MemoryFleet(site, "abc", monkeypatch)


def holders(world):
    """For each node, the command that holds it and its epoch."""
    leases = [session.report["lease"] for session in world.connect().sessions.values()]
    return [(lease["holder"] and lease["holder"]["command"], lease["epoch"]) for lease in leases]


def taken(world, command, cut_off=""):
    fleet = world.connect(cut_off)
    lease = Lease(fleet, command)
    lease.take()
    return fleet, lease


def heal(fleet):
    fleet.cut_off.clear()
    fleet.connect()


def test_it_is_taken_on_every_node_with_an_epoch_above_all_of_theirs_and_released_on_all(world):
    world.nodes["b"].lease = {"epoch": 6}
    with Lease(world.connect(), "apply") as lease:
        assert holders(world) == [("apply", 7)] * 3 and lease.taken_at == world.now
    assert holders(world) == [(None, 7)] * 3 and lease.epoch == 0


def test_it_is_not_held_while_no_node_is_reachable(world):
    _, lease = taken(world, "run", cut_off="abc")
    assert lease.epoch == lease.taken_at == 0


def test_a_node_that_comes_back_is_leased_under_the_same_epoch(world):
    fleet, lease = taken(world, "run", cut_off="c")
    began, world.now = world.now, world.now + 1
    fleet.sessions["a"].link.close()
    heal(fleet)
    lease.take()
    assert holders(world) == [("run", 1)] * 3 and lease.taken_at == began
    assert fleet.leased == {session.link for session in fleet.sessions.values()}


@pytest.mark.parametrize("held", "abc")
def test_a_newcomer_takes_no_live_lease_and_keeps_none_of_the_other_nodes(world, held):
    taken(world, "run", cut_off=set("abc") - {held})
    with pytest.raises(Held, match=r"`llmgw run` of .*@.* holds the fleet\. Wait for it"):
        taken(world, "apply")
    assert [command for command, _ in holders(world)] == ["run" if name == held else None for name in "abc"]


def test_a_controller_that_is_refused_by_the_first_node_leaves_the_rest_alone(world):
    taken(world, "run", cut_off="bc")
    with pytest.raises(Held):
        taken(world, "apply")
    assert holders(world) == [("run", 1), (None, 0), (None, 0)]


def test_when_a_partition_heals_the_higher_epoch_takes_all_and_the_other_notices(world):
    world.nodes["c"].lease = {"epoch": 4}
    (low_fleet, low), (high_fleet, high) = taken(world, "apply", cut_off="c"), taken(world, "run", cut_off="ab")
    heal(high_fleet)
    assert high.intact and low.intact
    high.take()
    low_fleet.refresh()
    assert holders(world) == [("run", 5)] * 3 and high.intact and not low.intact


def test_a_controller_gives_up_all_on_meeting_a_node_that_has_had_a_higher_epoch(world):
    fleet, lease = taken(world, "run", cut_off="c")
    for _ in range(2):
        taken(world, "apply", cut_off="ab")[1].release()
    heal(fleet)
    with pytest.raises(Held, match=r"has held the fleet since \(epoch 2\)"):
        lease.take()
    assert holders(world) == [(None, 1), (None, 1), (None, 2)]


def test_it_is_no_longer_intact_once_its_heartbeat_has_stopped(world):
    fleet, lease = taken(world, "run")
    world.now += world.desired.policy.lease_timeout
    fleet.refresh()
    assert not lease.intact


def test_it_is_lost_if_another_has_had_one_of_its_nodes_meanwhile(world):
    fleet, lease = taken(world, "run")
    world.nodes["b"].lease = {"epoch": 2}
    fleet.refresh()
    assert not lease.intact


def test_it_is_taken_again_on_a_node_that_has_lost_its_record_of_it(world):
    fleet, lease = taken(world, "run")
    world.nodes["b"].lease = {"epoch": 0}
    fleet.refresh()
    assert lease.intact
    lease.take()
    assert holders(world) == [("run", 1)] * 3


def test_a_node_that_cannot_record_the_lease_costs_only_itself(world, monkeypatch):
    def take_lease(link, **terms):
        if link.node.name == "a":
            raise Refusal("the disk is full")
        link.lease.take(**terms)

    monkeypatch.setattr(Link, "op_take_lease", take_lease)
    fleet, lease = taken(world, "run")
    assert [session.name for session in fleet.reachable()] == ["b", "c"] and lease.intact
    assert str(fleet.sessions["a"].error) == "the lease cannot be taken: the disk is full"


@pytest.mark.parametrize("command", ["apply", "run", "train"])
def test_others_see_who_holds_it_and_whether_that_is_a_controller(world, command):
    assert holder_of(world.connect()) is None and not controller_holds(world.connect())
    _, lease = taken(world, command, cut_off="a")
    fleet, id = world.connect(), lease.holder["id"]
    assert holder_of(fleet) == lease.holder["name"] and not lease_module.holders(fleet, other_than="".join(id))
    assert controller_holds(fleet) == (command == "run")


def test_a_dial_that_fails_as_the_last_one_did_is_no_reason_to_plan(world):
    fleet = world.connect(cut_off="a")
    before = fleet.changes
    fleet.connect()
    assert fleet.changes == before
    fleet.cut_off.clear()
    fleet.connect()
    assert fleet.changes > before


def test_a_change_that_is_still_on_its_way_cannot_pass_under_the_next_lease(world):
    fleet, lease = taken(world, "run")
    session, link = fleet.sessions["a"], fleet.sessions["a"].link
    next(session.change(Agent.drain, on=True))
    lease.release()
    lease.take()
    fleet.connect()
    lease.take()
    with pytest.raises(Refusal, match="does not hold the fleet"):
        link.lease.check()
    assert holders(world) == [("run", 2)] * 3


@pytest.mark.parametrize(("slowness", "waited"), [(1, 1), (10, 3)])
def test_releasing_it_waits_three_seconds_at_most_for_all_slow_nodes_together(world, slowness, waited):
    _, lease = taken(world, "run")
    world.delay(Agent.release_lease, "ab", slowness)
    began = world.now
    lease.release()
    assert world.now - began == waited


def test_it_is_taken_again_on_a_node_where_it_has_run_out(world):
    fleet, lease = taken(world, "run")
    world.nodes["b"].lease["expires"] = world.now
    fleet.refresh()
    assert lease.intact
    lease.take()
    assert holders(world) == [("run", 1)] * 3


@pytest.mark.parametrize("id", ["0", "z"])
def test_it_is_lost_if_another_holds_one_of_its_nodes_under_the_same_epoch(world, id):
    fleet, lease = taken(world, "run")
    world.nodes["b"].lease["holder"] = {"id": id, "name": "another"}
    fleet.refresh()
    assert not lease.intact


@pytest.mark.parametrize("id", ["0", "z"])
def test_a_holder_is_seen_by_every_controller_but_itself(world, id):
    taken(world, "run")
    assert len(lease_module.holders(world.connect(), other_than=id)) == 3


def test_it_is_intact_at_any_epoch_but_only_at_its_own(world):
    world.nodes["a"].lease = {"epoch": 1000}
    fleet, lease = taken(world, "run")
    assert lease.intact
    for world.nodes["b"].lease["epoch"] in 1000, 1002:
        fleet.refresh()
        assert not lease.intact


def test_a_controller_that_stood_still_for_a_whole_lease_does_not_trust_its_old_reports(world):
    fleet, lease = taken(world, "run")
    world.now += world.desired.policy.lease_timeout + 1
    assert not lease.intact
    fleet.heartbeat()
    assert not lease.intact
    lease.release()
    lease.take()
    assert lease.intact
