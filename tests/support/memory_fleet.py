"""The simulation's nodes without its randomness: the test moves the clock, and cuts the network."""

import json
from itertools import count
from types import SimpleNamespace

from llmgw.control.fleet.connections import Fleet
from llmgw.control.fleet.state import is_sound
from llmgw.transport.link import Call
from tests.simulation.agents import Dialer, Link
from tests.simulation.nodes import Node
from tests.support.offline import NOON


def _as_sent(message):
    return json.loads(json.dumps(message))


class MemoryFleet:
    has_slurm, loss, wall_ahead = False, 0, 0
    is_sound = staticmethod(is_sound)

    def __init__(self, site, names, monkeypatch):
        for name in names:
            site.node(name)
        self.desired, self.now, self.stamps = site.desired(), NOON, count(1)
        self.nodes = {seen.name: Node(self, seen) for seen in site.snapshot.nodes}
        monkeypatch.setattr("time.time", lambda: self.now + self.wall_ahead)
        for clock in "time.monotonic", "llmgw.agent.lease.since_boot":
            monkeypatch.setattr(clock, lambda: self.now)
        self._monkeypatch, answer = monkeypatch, Link._answer
        monkeypatch.setattr(Link, "_answer", lambda link, op, args: _as_sent(answer(link, op, _as_sent(args))))

    def connected(self, controller, node):
        return node.name not in controller.cut_off

    def chance(self, odds):
        return False

    def delay(self, op, nodes, seconds):
        """These nodes answer this request so much later. Waiting for their answers moves the clock."""
        world, submit = self, Link.submit

        class Late(Call):
            def wait(self, patience):
                world.now = max(world.now, min(world.now + patience, self.arrives_at))
                return self.answered

            @property
            def answered(self):
                return world.now >= self.arrives_at

            def result(self):
                self.wait(seconds)
                return self.answer.result()

        def submit_late(link, operation, **args):
            answer = submit(link, operation, **args)
            if operation is not op or link.node.name not in nodes:
                return answer
            late = Late(link, op.__name__)
            late.answer, late.arrives_at = answer, world.now + seconds
            return late

        self._monkeypatch.setattr(Link, "submit", submit_late)

    def connect(self, cut_off=""):
        """A new controller's connections. A test may edit their `cut_off` later."""
        controller = SimpleNamespace(world=self, cut_off=set(cut_off))
        fleet = Fleet(self.desired, dialer=Dialer(controller))
        fleet.cut_off = controller.cut_off
        fleet.connect()
        return fleet
