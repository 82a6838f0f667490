import json
import random

from llmgw.model.snapshot import ready_counts
from llmgw.planner.node_loss import models_lost
from llmgw.planner.plan import plan
from llmgw.planner.predict import predict, without
from tests.support.generate import random_site
from tests.support.offline import A100, T4


def test_it_names_the_models_that_have_nowhere_to_go(site, capsys):
    site.node("a", A100).node("b", T4).node("c", T4).model("large", gpu={"min_memory_gb": 40}).model("small")
    assert site.cli("plan", "--survive", 1, "--json", "--strict") == 3
    assert json.loads(capsys.readouterr().out)["survive"] == {"a": ["large"]}
    assert (
        site.node("d", A100).cli("plan", "--survive", 1, "--strict") == 0
        and "survives the loss" in capsys.readouterr().out
    )


def test_it_agrees_with_a_whole_plan_for_the_loss_of_each_node():
    losses = 0
    for seed in range(120):
        desired, snapshot = random_site(random.Random(seed))
        for _ in range(3):
            snapshot = predict(desired, snapshot, plan(desired, snapshot))
        if plan(desired, snapshot).waiting:  # what waits already would compete for the room too
            continue
        expected = {}
        for node in desired.nodes:
            lost = without(snapshot, [node.name], desired.policy.lost_after)
            after = ready_counts(predict(desired, lost, plan(desired, lost)))
            expected |= {node.name: down} if (down := sorted(ready_counts(snapshot).keys() - after.keys())) else {}
        assert models_lost(desired, snapshot) == expected, seed
        losses += len(expected)
    assert losses > 10
