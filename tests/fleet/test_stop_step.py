"""A stop looks at the model again before it is sent, since its plan may have been made long before."""

from types import SimpleNamespace

import pytest

from llmgw.control.executor import Executor
from llmgw.control.fleet.session import NodeSession
from llmgw.control.steps.context import PlanContext
from llmgw.model.desired import Desired, Model
from llmgw.model.snapshot import State
from llmgw.model.steps.replicas import Await, Stop


class Session(SimpleNamespace):
    """A node with one replica, which is named after it."""

    replica, replica_state = NodeSession.replica, NodeSession.replica_state

    def __init__(self, name):
        self.view = {"id": name, "model": "m", "state": "ready", "message": "", "progress": None}
        self.report, self.reachable = {"replicas": [self.view]}, True

    def require_link(self):
        pass

    def until_free(self):
        yield

    def change(self, op, id, **_):
        self.view["state"] = "stopped"
        yield


def replace_old(min_replicas, meanwhile, after=(2, 3)):
    """Replaces `first` by `new`, and then `old` by `newer`. `peer` is to stay. Returns how the last stop ended."""
    sessions = {name: Session(name) for name in ("first", "old", "peer", "new", "newer")}
    states = dict.fromkeys(sessions, State.READY) | {"new": State.STARTING, "newer": State.STARTING}
    nodes = [
        SimpleNamespace(name=name, reachable=True, replicas=[SimpleNamespace(id=name, model="m", state=state)])
        for name, state in states.items()
    ]
    desired = Desired("test", (), (Model("m", (), min_replicas=min_replicas),))
    steps = [
        Await(id=1, node="new", reason="", model="m", replica="new"),
        Stop(id=2, node="first", reason="", model="m", replica="first", gpus=(0,), after=(1,)),
        Await(id=3, node="newer", reason="", model="m", replica="newer"),
        Stop(id=4, node="old", reason="", model="m", replica="old", gpus=(0,), after=after),
    ]
    observer, outcomes = SimpleNamespace(fleet=SimpleNamespace(sessions=sessions), cluster_state=None), []
    executor = Executor(outcomes.append, lambda step: step.id == 4 and meanwhile(sessions))
    executor.submit(PlanContext(observer, desired, SimpleNamespace(nodes=nodes), steps, lambda *_: None), steps)
    list(executor.until_done())
    assert (sessions["old"].view["state"] == "stopped") == (outcomes[-1].result == "done")
    return outcomes[-1].message or outcomes[-1].result


def crash(name):
    return lambda sessions: sessions[name].view.update(state="failed")


def disconnect(name):
    return lambda sessions: setattr(sessions[name], "reachable", False)


@pytest.mark.parametrize("fault", [crash, disconnect])
@pytest.mark.parametrize("name", ["newer", "new", "peer"])
def test_an_old_replica_serves_on_if_one_that_the_plan_counted_on_is_down(fault, name):
    assert replace_old(3, fault(name)) == f"it goes on serving, since {name} is no longer known to be ready"


def test_an_old_replica_is_stopped_if_enough_are_left_without_it():
    assert replace_old(2, crash("peer")) == "done"


def test_a_model_that_was_short_of_replicas_already_is_still_replaced_one_for_one():
    assert replace_old(5, lambda _: None) == "done"


def test_a_stop_that_needs_no_replacement_looks_again_too():
    assert replace_old(4, crash("peer"), after=()) == "it goes on serving, since peer is no longer known to be ready"
