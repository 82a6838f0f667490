"""Messages are checked where they arrive, and a malformed message closes only its own connection."""

import json
from queue import SimpleQueue

import pytest

from llmgw.config.load import load
from llmgw.control.fleet.connections import Fleet
from llmgw.protocol.agent import Agent, answer_check, arguments_check
from llmgw.protocol.check import Malformed, checked
from llmgw.protocol.errors import ErrorKind
from llmgw.protocol.framing import MARK, Request, frame, unframe
from llmgw.protocol.launch import ReplicaLaunch, StoredLaunch
from llmgw.protocol.report import NO_REPORT
from llmgw.transport.link import Link, Refused
from llmgw.transport.pipe import Unreachable
from tests.support.launches import replica_launch
from tests.support.tools import ROOT, eventually


@pytest.mark.parametrize("operation", [name for name in vars(Agent) if name[0] != "_"])
def test_every_operation_has_types_that_can_be_checked(operation):
    assert callable(answer_check(operation))
    with pytest.raises(Malformed, match="it is not an object"):
        arguments_check(operation)([])


@pytest.mark.parametrize("name", ["restart", "_fenced", "__class__"])
def test_nothing_else_is_an_operation(name):
    with pytest.raises(Malformed, match="is no operation"):
        arguments_check(name)


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"cards": "GPU-0"}, "cards is not a list"),
        ({"cards": ["GPU-0", 1]}, "cards.1 is not text"),
        ({"env": {"TOKEN": ["secret"]}}, "env.TOKEN is not text"),
        ({"env": []}, "env is not an object"),
        ({"weights": {"path": None, "shared": False}}, "weights.budget_bytes is missing"),
        ({"queue": {"path": "/queue", "lists": None}}, "queue.lists is not a list"),
        ({"reserve_mib": 1.5}, "reserve_mib is not a whole number"),
        ({"hung_after": None}, "hung_after is not a number"),
        ({"gated": 1}, "gated is not true or false"),
    ],
)
def test_a_fault_is_named_by_its_place_and_never_by_its_value(change, fault):
    with pytest.raises(Malformed) as caught:
        checked(replica_launch(**change), ReplicaLaunch)
    assert str(caught.value) == fault


def test_keys_of_a_later_release_pass():
    launch = replica_launch(image="later")
    assert checked(launch, ReplicaLaunch) is launch


def test_the_launches_that_format_1_stored_pass():
    paths = list((ROOT / "tests/formats/1").rglob("launch.json"))
    assert len([checked(json.loads(path.read_text()), StoredLaunch) for path in paths]) == 3


class ScriptedAgent:
    """A pipe whose other end boots, and then answers each request with the next of these messages."""

    def __init__(self, *answers):
        self._answers, self._output = list(answers), SimpleQueue()
        self._output.put(b"Last login: yesterday" + frame({"boot": "ready", "identity": "x"}))
        self.link = Link(self, timeout=30)
        self.link.boot("workdir", "cluster", "a")
        self.link.listen()

    def send(self, data):
        if MARK in data[:10]:
            self._output.put(frame({"id": unframe(data.strip(), Request)["id"], **self._answers.pop(0)}))

    def receive(self):
        return self._output.get()

    def stderr_tail(self):
        return ""

    def close(self):
        self._output.put(b"")


def test_a_malformed_answer_closes_the_link_and_says_why():
    link = ScriptedAgent({"result": NO_REPORT}, {"result": {**NO_REPORT, "lease": {"holder": None}}}).link
    assert link.call(Agent.drain, on=True)["lease"]["epoch"] == 0
    with pytest.raises(Unreachable, match=r"its answer to `drain` is malformed: lease\.epoch is missing"):
        link.call(Agent.drain, on=True)
    assert "malformed" in link.closed


def test_a_malformed_chunk_closes_the_link():
    link = ScriptedAgent({"chunk": "one line"}).link
    with pytest.raises(Unreachable, match="`logs` is malformed: it is not a list"):
        next(link.submit(Agent.logs, id="m", lines=1, follow=False).chunks())


def test_a_malformed_report_reaches_nobody():
    link, heard = ScriptedAgent({"report": {**NO_REPORT, "replicas": [{"id": "m"}]}}).link, []
    link.on_report = heard.append
    link.submit(Agent.watch)
    eventually(lambda: link.closed)
    assert link.closed == "its agent sent a malformed message: report.replicas.0.state is missing" and not heard


def test_a_real_agent_refuses_a_malformed_request_and_lives_on(live):
    with Fleet(load(live.node().write())) as fleet:
        fleet.connect()
        link = fleet.sessions["a"].link
        with pytest.raises(Refused, match=r"`start` is malformed: launch\.cards is not a list") as caught:
            link.call(Agent.start, launch=replica_launch(cards=None), secrets={})
        assert caught.value.kind is ErrorKind.BUG and link.call(Agent.read_state)["entries"] == {}
