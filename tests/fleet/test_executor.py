"""The executor, with steps of a kind that does as the test says."""

from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from llmgw.control.executor import Executor
from llmgw.control.steps.context import HANDLERS, PlanContext
from llmgw.model.errors import LlmgwError
from llmgw.model.steps.base import Step
from llmgw.protocol.errors import ErrorKind
from llmgw.transport.link import Refused


@dataclass(frozen=True, kw_only=True)
class Scripted(Step):
    action: str = "scripted"
    node: str = "a"
    reason: str = ""
    waits: int = 0
    error: Exception | None = None
    team: str | None = None

    @property
    def group(self):
        return self.team or self.id


class Run:
    def __init__(self, *steps):
        self.began, self.ended = [], []
        self.executor = Executor(self.ended.append, lambda step: self.began.append(step.id))
        self.submit(*steps)

    def submit(self, *steps):
        observer = SimpleNamespace(fleet=SimpleNamespace(sessions={}), cluster_state=None)
        self.executor.submit(PlanContext(observer, None, None, steps, print), steps)

    def results(self):
        return [(outcome.step.id, outcome.result, outcome.message) for outcome in self.ended]


@pytest.fixture(autouse=True)
def scripted(monkeypatch):
    def handle(context, step):
        yield from [None] * step.waits
        if step.error:
            raise step.error

    monkeypatch.setitem(HANDLERS, Scripted, handle)


def test_a_step_begins_once_all_before_it_have_succeeded_and_others_do_not_wait():
    run = Run(Scripted(id=1, waits=2), Scripted(id=2), Scripted(id=3, after=(1, 2)), Scripted(id=4, after=(2,)))
    assert run.executor.advance() and run.began == [1, 2, 4]
    assert not run.executor.advance()
    assert run.executor.advance() and [id for id, *_ in run.results()] == [2, 4, 1, 3] and not run.executor.tasks


@pytest.mark.parametrize(
    ("error", "result"), [(LlmgwError("no"), "failed"), (Refused("no", ErrorKind.MOVED), "skipped")]
)
def test_all_that_follows_a_step_that_did_not_succeed_is_skipped_once(error, result):
    run = Run(Scripted(id=1, error=error), Scripted(id=2, after=(1,)), Scripted(id=3, after=(1, 2)), Scripted(id=4))
    list(run.executor.until_done())
    skipped = "skipped", "step 1 did not succeed"
    assert run.results() == [(1, result, "no"), (2, *skipped), (3, *skipped), (4, "done", "")]


def test_a_group_is_one_task_with_an_outcome_for_each_step():
    run = Run(Scripted(id=1, team="t", waits=1), Scripted(id=2, team="t"), Scripted(id=3, after=(2,)))
    assert len(run.executor.tasks) == 1 and not run.executor.advance()
    assert len(list(run.executor.until_done())) == 0 and [id for id, *_ in run.results()] == [1, 2, 3]


def test_the_ids_of_two_plans_do_not_mix():
    run = Run(Scripted(id=1, waits=5), Scripted(id=2, after=(1,)))
    run.submit(Scripted(id=1))
    run.executor.advance()
    assert run.began == [1, 1]


def test_abandoning_accounts_for_every_step():
    run = Run(Scripted(id=1, waits=5), Scripted(id=2, waits=5), Scripted(id=3, after=(1,)))
    run.executor.abandon("left", "never began")
    assert run.results() == [(1, "abandoned", "left"), (2, "abandoned", "left"), (3, "skipped", "never began")]
    assert not run.executor.tasks
