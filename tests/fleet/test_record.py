import json
import time

from hypothesis import given, settings
from hypothesis import strategies as st

from llmgw.protocol.cluster_state import newer
from tests.support.live import ENGINE

entries = st.dictionaries(
    st.sampled_from("ab"),
    st.fixed_dictionaries({"rank": st.lists(st.integers(0, 2), max_size=2), "value": st.integers(0, 2)}),
)


def merged(*copies):
    result = {}
    for copy in copies:
        result |= newer(copy, result)
    return result


@settings(derandomize=True, max_examples=200, database=None)
@given(entries, entries, entries)
def test_copies_end_alike_in_whatever_order_they_meet(a, b, c):
    assert merged(a, b, c) == merged(c, merged(b, a), a)


def test_three_nodes_keep_the_record(live):
    for name in "abcde":
        live.node(name)
    live.model().apply()
    copies = [json.loads(path.read_text()) for path in live.root.glob("node-*/machines/*/*/records/fleet.json")]
    assert len(copies) == 3 and all(copy["format"] == 1 and "applied" in copy["entries"] for copy in copies)


def test_a_controller_with_an_empty_disk_knows_what_a_silent_node_ran(live, sshd):
    live.policy(lost_after="4s")
    live.node("a", via=sshd).model().apply()
    first = live.ready()
    live.node("b").apply()
    time.sleep(4)  # nobody is looking, so this is not the node's silence
    sshd.__exit__()
    plan = live.json("plan", env={"LLMGW_STATE_DIR": str(live.root / "empty")})
    assert not plan["steps"] and plan["waiting"][0]["until"]
    assert [replica["id"] for replica in live.seen("a")["replicas"]] == [first["id"]]
    assert [step["node"] for step in live.json("apply", "--auto-approve", "--wait")["steps"]] == ["b"]
    sshd.__enter__()
    live.apply()
    assert live.ready()["id"] == first["id"]


def test_a_second_workdir_for_the_cluster_is_told_so(live):
    live.node().model().apply()
    first = live.declared("a")["workdir"]
    live.declared("a")["workdir"] = str(live.root / "second")
    errors = live.apply(code=1).stderr
    assert "already runs here" in errors and first in errors
    live.declared("a")["name"] = "renamed"
    assert "under another node name and workdir" in live.plan()["warnings"][0]


def test_two_names_for_one_machine_are_refused(live):
    live.node("a").node("b", workdir=str(live.root / "node-a"))
    assert "same machine" in live.run("plan", code=1).stderr


def test_a_renamed_node_keeps_its_replicas(live):
    live.node().model().apply()
    live.declared("a")["name"] = "renamed"
    plan = live.plan()
    assert not plan["steps"] and not plan["warnings"]


def test_two_clusters_on_one_node_leave_each_other_alone(live, tmp_path):
    live.node().model().apply()
    with type(live)(tmp_path / "node-a") as other:
        other.cluster["engines"]["llamacpp"]["command"] = ENGINE
        other.node(workdir=live.declared("a")["workdir"]).model().apply()
        assert other.ready()["port"] != live.ready()["port"]
        other.run("destroy", "--auto-approve")
    assert live.run("chat", "m", "still here").stdout == "still here \n"
