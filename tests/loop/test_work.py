"""Which of a plan's steps the controller begins."""

from types import SimpleNamespace

import pytest

from llmgw.control.loop.work import Work
from llmgw.model.steps.replicas import Stop


@pytest.mark.parametrize("model, begins", [("m", False), ("former", False), ("other", True)])
def test_a_request_on_its_way_holds_back_the_steps_of_its_model_under_any_of_its_names(site, model, begins):
    site.node("a").node("b").model("other").model("m").models["m"]["aliases"] = ["former"]
    sent, step = (
        Stop(id=1, node=node, reason="", model=name, replica=f"{name}-{node}", gpus=())
        for node, name in (("a", model), ("b", "m"))
    )
    work = Work(None, print, print)
    work.executor = SimpleNamespace(tasks=[SimpleNamespace(requesting=True, steps=[sent])])
    context = SimpleNamespace(desired=site.desired(), groups={step.group: [step]})
    assert work._may_begin(context, [step]) == [step] * begins
