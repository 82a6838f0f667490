"""The lease as one node keeps it. Other agents are played by real processes, since a lease ends with its process."""

import os
import subprocess
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from llmgw.agent import lease, procs
from llmgw.agent.home import Home
from llmgw.protocol.errors import ErrorKind, Refusal

A, B = {"id": "a", "name": "first"}, {"id": "b", "name": "second"}


@pytest.fixture
def clock(monkeypatch):
    now = SimpleNamespace(time=100.0)
    monkeypatch.setattr(lease, "since_boot", lambda: now.time)
    return now


@pytest.fixture
def own(tmp_path, clock):
    return lease.Lease(Home.open(str(tmp_path), "c"))


@pytest.fixture
def other(tmp_path, clock):
    """The same node's lease, as another agent's process uses it."""
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        theirs, identity = lease.Lease(Home.open(str(tmp_path), "c")), procs.find(process.pid)
        theirs._agent, theirs.process = lambda: identity, process
        yield theirs


@contextmanager
def refused(kind, message):
    with pytest.raises(Refusal, match=message) as caught:
        yield
    assert caught.value.kind is kind


def test_a_new_node_has_epoch_zero_and_no_holder(own):
    assert own.view() == {"epoch": 0, "holder": None}
    with refused(ErrorKind.FENCED, "does not hold the fleet"):
        own.check()


def test_it_lasts_for_its_ttl_from_the_last_renewal(own, clock):
    own.take(1, A, ttl=10, outrank=False)
    clock.time += 9
    own.renew(reach=2)
    clock.time += 9.5
    assert own.view() == {"epoch": 1, "holder": {**A, "reach": 2}}
    clock.time += 0.5
    assert own.view() == {"epoch": 1, "holder": None}
    with refused(ErrorKind.FENCED, "its heartbeat stopped for too long"):
        own.renew(reach=2)


def test_one_that_was_never_renewed_ends_after_its_ttl(own, other, clock):
    other.take(1, A, ttl=10, outrank=False)
    clock.time += 9.5
    with refused(ErrorKind.HELD, "first holds the fleet"):
        own.take(2, B, ttl=10, outrank=False)
    clock.time += 1
    own.take(2, B, ttl=10, outrank=False)
    with refused(ErrorKind.FENCED, "second holds it"):
        other.check()


def test_it_ends_with_its_agent(own, other):
    other.take(1, A, ttl=10, outrank=False)
    other.process.kill()
    other.process.wait()
    assert own.view()["holder"] is None


def test_its_holder_can_take_it_again_over_a_new_connection_which_fences_the_old(own, other):
    other.take(1000, A, ttl=10, outrank=False)
    own.take(1000, A, ttl=10, outrank=False)
    assert own.check()["agent"] == list(procs.find(os.getpid()))
    with refused(ErrorKind.FENCED, "does not hold"):
        other.check()


@pytest.mark.parametrize(
    ("epoch", "holder", "wins"),
    [(6, {**B, "id": "0"}, True), (5, B, True), (5, {**B, "id": "0"}, False), (4, B, False)],
)
def test_after_a_partition_the_higher_epoch_wins_and_then_the_higher_id(own, other, epoch, holder, wins):
    other.take(5, A, ttl=10, outrank=False)
    if wins:
        own.take(epoch, holder, ttl=10, outrank=True)
    else:
        with refused(ErrorKind.HELD, "first holds the fleet"):
            own.take(epoch, holder, ttl=10, outrank=True)
    assert own.view()["holder"] == (holder if wins else A)


def test_the_epoch_never_falls(own):
    own.take(5, A, ttl=10, outrank=False)
    own.release()
    assert own.view() == {"epoch": 5, "holder": None}
    with refused(ErrorKind.FENCED, r"first has held the fleet since \(epoch 5\)"):
        own.take(4, B, ttl=10, outrank=True)


def test_only_its_own_agent_releases_it(own, other):
    for holding, idle in (other, own), (own, other):
        holding.take(1, A, ttl=10, outrank=False)
        idle.release()
        assert holding.check()["holder"] == A
        with refused(ErrorKind.FENCED, "first holds it"):
            idle.check()


def test_a_renewal_says_whether_the_holders_reach_has_changed(own):
    own.take(1, {**A, "reach": 1000}, ttl=10, outrank=False)
    assert [own.renew(reach) for reach in (1000, 999, 999, 1000, None)] == [False, True, False, True, True]
