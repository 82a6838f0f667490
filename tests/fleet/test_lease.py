import signal
import time

import pytest

from llmgw.config.load import load
from llmgw.control.fleet.connections import Fleet
from llmgw.control.fleet.lease import Held, Lease
from llmgw.protocol.agent import Agent
from llmgw.transport.link import Refused
from tests.support.tools import eventually


def holder(name):
    return {"id": name, "name": name}


@pytest.fixture
def two_links(live):
    desired = load(live.node().write())
    with Fleet(desired) as first, Fleet(desired) as second:
        first.connect()
        second.connect()
        yield first.sessions["a"].link, second.sessions["a"].link


def test_a_second_apply_says_who_holds_the_fleet_until_that_one_dies(live, tmp_path):
    live.node().model(env={"STANDIN_GATE": str(tmp_path / "gate")})
    first = live.spawn("apply", "--auto-approve")
    eventually(lambda: live.replicas("starting"))
    assert f"(pid {first.pid}) holds the fleet" in live.apply(code=1).stderr
    assert str(first.pid) in live.json("status")["held_by"]
    first.send_signal(signal.SIGKILL)
    eventually(lambda: not live.json("status")["held_by"])
    (tmp_path / "gate").touch()
    live.apply()
    assert live.ready()


def test_without_the_lease_nothing_can_be_changed(two_links):
    with pytest.raises(Refused, match="does not hold the fleet"):
        two_links[0].call(Agent.drain, on=True)


def test_a_lease_whose_heartbeat_stopped_is_gone_for_good(two_links):
    frozen, other = two_links
    frozen.call(Agent.take_lease, epoch=1, holder=holder("frozen"), ttl=0.1, outrank=False)
    time.sleep(0.2)
    with pytest.raises(Refused, match="heartbeat"):
        frozen.call(Agent.ping, renew=True, reach=None)
    other.call(Agent.take_lease, epoch=2, holder=holder("other"), ttl=60, outrank=False)
    with pytest.raises(Refused, match="other holds it"):
        frozen.call(Agent.drain, on=True)
    other.call(Agent.release_lease)
    with pytest.raises(Refused, match="epoch 2"):
        frozen.call(Agent.take_lease, epoch=1, holder=holder("frozen"), ttl=60, outrank=False)


def test_of_two_holders_that_meet_the_higher_epoch_wins(two_links):
    low, high = two_links
    low.call(Agent.take_lease, epoch=4, holder=holder("low"), ttl=60, outrank=False)
    high.call(Agent.take_lease, epoch=5, holder=holder("high"), ttl=60, outrank=True)
    with pytest.raises(Refused, match="high holds the fleet"):
        low.call(Agent.take_lease, epoch=4, holder=holder("low"), ttl=60, outrank=True)


def test_a_controller_that_is_refused_on_one_node_keeps_none(live):
    desired = load(live.node("a").node("b").write())
    with Fleet(desired) as first, Fleet(desired) as second:
        first.connect()
        second.connect()
        first.sessions["b"].link.call(Agent.take_lease, epoch=1, holder=holder("first"), ttl=60, outrank=False)
        with pytest.raises(Held):
            Lease(second, "apply").take()
        first.refresh()
        assert first.sessions["a"].report["lease"]["holder"] is None
