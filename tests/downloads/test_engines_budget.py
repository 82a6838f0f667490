"""A custom node of ComfyUI is an install that needs no network."""

import os

import pytest

from tests.engines.test_comfyui import comfy
from tests.support.live import Live
from tests.support.tools import commit, eventually, write_tree


@pytest.fixture
def custom_node(tmp_path):
    def make(name):
        write_tree(tmp_path / name, {"__init__.py": "", "data": os.urandom(1_000_000)})
        return {"repo": f"file://{tmp_path / name}", "revision": commit(tmp_path / name)}

    return make


def installed(live):
    return {path.parent.name.partition("-")[0] for path in live.root.glob("node-a/engines/*/*/.llmgw.json")}


def test_past_the_budget_the_longest_unused_goes_and_without_a_budget_none(live, custom_node):
    live.node()
    for name in "one", "two", "three":
        comfy(live, nodes=[custom_node(name)]).apply()
    (theirs := next(live.root.glob("node-a/engines/*")) / "theirs").mkdir()
    assert installed(live) == {"one", "two", "three"}
    live.cluster["engines_budget_gb"] = 0.005
    live.apply()
    assert installed(live) == {"two", "three"}
    live.cluster["engines_budget_gb"] = 0
    live.push()
    live.controller()
    eventually(lambda: installed(live) == {"three"}, 60)
    assert theirs.exists() and live.ready()


def test_what_a_catalog_or_another_cluster_needs_stays(live, custom_node, tmp_path):
    (tmp_path / "second").mkdir()
    with Live(tmp_path / "second") as other:
        comfy(other.node(workdir=str(tmp_path / "node-a")), nodes=[custom_node("theirs")]).apply()
        other.models["m"]["replicas"] = 0
        other.apply("--allow-mass-stop")
        comfy(live.node(), nodes=[custom_node("old")]).run("prefetch")
        comfy(live, nodes=[custom_node("asleep")]).run("prefetch")
        live.models["m"]["replicas"], live.cluster["engines_budget_gb"] = 0, 0
        live.apply()
        assert installed(live) == {"theirs", "asleep"}
        other.run("destroy", "--auto-approve")
        live.apply()
        assert installed(live) == {"asleep"}


def test_a_replica_keeps_its_engine_and_a_damaged_record_keeps_all(live, custom_node, tmp_path):
    comfy(live.node(), nodes=[custom_node("running")]).apply()
    comfy(live, nodes=[custom_node("spare")]).run("prefetch")
    [record] = live.root.glob("node-a/machines/*/*/records/engines.json")
    record.unlink()  # as under an earlier release
    (tmp_path / "second").mkdir()
    with Live(tmp_path / "second") as other:
        other.node(workdir=str(tmp_path / "node-a"), engines_budget_gb=0)
        record.write_text("{")
        other.apply()
        assert installed(live) == {"running", "spare"}
        record.unlink()
        other.apply()
    assert installed(live) == {"running"}
