"""Nodes store digests, so these values may never change: that would replace every replica at the next apply."""

import pytest

from llmgw.model.digest import definition_digest, launch_digest
from tests.support.offline import A100


def digest(site):
    desired = site.desired()
    return launch_digest(desired.models[0].profiles[0], desired.nodes[0])


def test_the_released_digests_stay_as_they_are(site):
    site.node("a", env={"HF_TOKEN": {"env": "T"}}).model(
        "m", gpu_memory_mib=9000, context_length=512, args=["--x"], version="1"
    )
    assert (digest(site), definition_digest(site.desired().models[0])) == ("5e9bf6f803f44d53", "7be3748da785b0bf")


@pytest.mark.parametrize(
    "change",
    [
        {"args": ["-x"]},
        {"env": {"A": "1"}},
        {"source": "/other"},
        {"version": "9"},
        {"context_length": 9},
        {"gpus_per_node": 2},
        {"gpu_memory_mib": 9},
        {"engine": "llamacpp"},
        {"max_concurrent": 4},
        {"packages": ["timm"]},
    ],
)
def test_what_alters_the_launch_alters_the_digest(site, change):
    assert digest(site.node("a", A100).model("m")) != digest(site.model("m", **change))


def test_what_does_not_alter_the_launch_replaces_nothing(site):
    site.node("a", A100).model("m").apply()
    profile = {"name": "renamed", "priority": 5, "gpu": {"min_memory_gb": 8}, "tp": 1, "nodes": 1, "args": []}
    profile |= {"dp": 1, "start_timeout": "1h"}
    site.model("m", priority=3, profiles=[profile, {"name": "added", "args": ["-x"]}]).models["m"]["aliases"] = [
        "org/m"
    ]
    site.declared("a").update(labels={"room": "b12"}, ssh={"port": 2}, engines={"llamacpp": {"version": "1"}})
    assert not site.plan().steps
