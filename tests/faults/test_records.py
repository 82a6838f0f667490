"""A damaged record costs only itself."""

import hashlib
import shutil
import signal

import pytest

from tests.support.client import post, talk
from tests.support.faults import DAMAGE, make_a_folder, records_of
from tests.support.live import kill
from tests.support.tools import eventually, running


def repairs(live, node):
    """Kills the node's engine, and waits for the controller to bring the model back."""
    [victim] = [replica for replica in eventually(lambda: live.replicas("ready")) if replica["node"] == node]
    before = len(live.replicas("ready"))
    kill(victim["pid"])
    eventually(lambda: len([r for r in live.replicas("ready") if r["pid"] != victim["pid"]]) == before)


def test_a_supervisor_restores_its_launch_and_its_status_however_they_are_damaged(live):
    live.node().model().apply()
    replica, [folder] = live.ready(), live.records()
    for name in "launch.json", "status.json":
        for kind, damage in DAMAGE.items():
            damage(folder / name)
            assert live.ready() == replica, f"{name}: {kind}"


def test_a_replica_whose_records_came_back_late_is_given_time_again_when_they_are_next_damaged(live):
    live.node().model().apply()
    replica, [folder] = live.ready(), live.records()
    (folder / "orphan").write_text('{"since": 1}')
    assert live.ready() == replica
    kill(live.supervisor(replica), signal.SIGSTOP)  # it then restores nothing until an agent wakes it
    (folder / "launch.json").write_text("")
    assert live.ready() == replica


def test_damaged_requests_and_node_records_stop_nothing_and_are_named(live):
    live.node().model().apply()
    replica, [folder], records = live.ready(), live.records(), records_of(live, "a")
    sound = {
        **{folder / f"{name}.json": '{"at": 1, "grace": 1, "standby": false}' for name in ("stop", "load", "go")},
        **{records / f"{name}.json": '{"since": 1, "digest": "d", "name": null}' for name in ("drain", "slurm-setup")},
        **{records / f"{name}.json": (records / f"{name}.json").read_text() for name in ("lease", "fleet", "clock")},
        records / "slurm.json": '{"offered_at": 1, "drained": true}',
    }
    for kind, damage in DAMAGE.items():
        for path, text in sound.items():
            draft = path.with_suffix(".draft")
            draft.write_text(text)
            damage(draft)
            draft.replace(path) if kind != "gone" else path.unlink(missing_ok=True)
        plan = live.plan()
        assert not plan["steps"] and running(replica["pid"]), kind
        assert any("lease.json" in warning for warning in plan["warnings"]) == (kind != "gone"), kind
        live.apply()
    live.run("destroy", "--auto-approve")
    assert not running(replica["pid"])


@pytest.mark.parametrize("name", ["launch.json", "status.json", ""])
def test_an_engine_with_no_supervisor_and_no_record_outlives_a_look_and_not_a_destroy(live, name):
    live.node().model().apply()
    replica, [folder] = live.ready(), live.records()
    kill(live.supervisor(replica))
    (folder / name).write_text("") if name else shutil.rmtree(live.declared("a")["workdir"])
    stop = next(step for step in live.plan()["steps"] if step["action"] == "stop")
    assert (stop["replica"], stop["reason"]) == (replica["id"], "its records on the node are damaged or deleted")
    assert "node_damaged" in live.run("status", "--json").stdout
    assert running(replica["pid"])
    live.run("destroy", "--auto-approve")
    assert not running(replica["pid"]) and not live.records()


def test_an_engine_is_found_again_after_the_workdir_was_deleted(live):
    live.node().model().apply()
    replica, supervisor = live.ready(), live.supervisor(live.ready())
    kill(supervisor, signal.SIGSTOP)
    shutil.rmtree(live.declared("a")["workdir"])
    kill(supervisor, signal.SIGCONT)
    assert live.ready()["pid"] == replica["pid"]
    live.run("destroy", "--auto-approve")
    assert not running(replica["pid"])


def test_a_replica_whose_folder_is_deleted_under_a_controller_is_not_started_twice(live):
    live.node().model().model("other").push()
    controller = live.controller()
    controller.until("applied")
    kept, crashing = eventually(lambda: len(ready := live.replicas("ready")) == 2 and ready)
    kill(live.supervisor(kept), signal.SIGSTOP)  # so that it cannot restore the folder first
    shutil.rmtree(records_of(live, "a") / "replicas" / kept["id"])
    kill(crashing["pid"])
    controller.until("step_ended", "start other", number=2)
    assert len(controller.events("step_began", "start m-")) == 1
    assert kept["pid"] in {replica["pid"] for replica in live.replicas("ready")}


def test_a_supervisor_that_was_stopped_neither_hides_a_crash_nor_holds_up_a_destroy(live):
    live.node().model(replicas=2).apply()
    replicas = live.replicas("ready")
    for replica in replicas:
        kill(live.supervisor(replica), signal.SIGSTOP)
    kill(replicas[0]["pid"])
    eventually(lambda: not running(replicas[0]["pid"]))
    assert live.ready()["id"] == replicas[1]["id"]  # at the first look, which the supervisor has had no time for
    eventually(lambda: live.replicas("failed"))
    kill(live.supervisor(replicas[1]), signal.SIGSTOP)
    live.run("destroy", "--auto-approve", "--timeout", "30s")
    assert not running(replicas[1]["pid"])


def misspell(old, new):
    return lambda path: path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(
    "damage", [DAMAGE["unreadable"], misspell('"rank"', '"rbnk"'), misspell('"revision"', '"revisiom"')]
)
def test_one_nodes_copy_of_the_cluster_state_stops_neither_repairs_nor_gateways(live, damage):
    live.node("a").node("b").model(replicas=2).push()
    live.controller().until("applied")
    damage(records_of(live, "a") / "fleet.json")
    repairs(live, "b")
    assert post(live.gateway(), talk("hello"))[0] == 200


def test_a_damaged_lease_on_one_node_does_not_cost_the_controller_the_others(live):
    live.policy(lease_timeout="3s")
    live.node("a").node("b").model(replicas=2).push()
    controller = live.controller()
    controller.until("applied")
    DAMAGE["unreadable"](records_of(live, "a") / "lease.json")
    repairs(live, "a")
    assert len(controller.events("role")) == 1 and "epoch 1" in controller.until("role")["message"]


def test_a_folder_where_a_file_belongs_and_the_reverse_cost_the_node_nothing(live):
    live.node().model().model("other").apply()
    ended, kept = live.replicas("ready")
    kill(ended["pid"])
    eventually(lambda: live.replicas("failed") and not running(live.supervisor(ended)))
    records = records_of(live, "a")
    make_a_folder(records / "replicas" / ended["id"] / "launch.json")
    make_a_folder(records / "lock")
    (records / "replicas/m-000000").touch()
    assert [replica["pid"] for replica in live.replicas()] == [kept["pid"]]
    live.run("destroy", "--auto-approve")
    assert not running(kept["pid"]) and not list((records / "replicas").iterdir())


def test_a_launch_that_names_another_replica_is_damaged(live):
    live.node().model().apply()
    replica = live.ready()
    kill(live.supervisor(replica))
    misspell('"id":"m-', '"id":"o-')(records_of(live, "a") / "replicas" / replica["id"] / "launch.json")
    live.run("destroy", "--auto-approve")
    assert not running(replica["pid"])


def test_a_changed_letter_in_one_copy_of_the_cluster_state_loses_to_the_others(live):
    live.node("a").node("b").run("pause", "--reason", "audit")
    misspell("audit", "zudit")(records_of(live, "a") / "fleet.json")
    snapshot = live.json("observe")
    assert snapshot["record"]["pause"]["reason"] == "audit" and "checksum" in snapshot["nodes"][0]["damaged"][0]


def test_a_gateway_restores_the_revocations_that_the_nodes_have_lost(live):
    live.cluster["gateway"]["keys"] = [{"name": "k", "hash": f"sha256:{hashlib.sha256(b'k').hexdigest()}"}]
    live.node().run("key", "revoke", "k")
    live.gateway().stop()
    DAMAGE["empty"](records_of(live, "a") / "fleet.json")
    live.gateway()
    eventually(lambda: "revoked" in live.run("key", "list").stdout)
    assert post(live.gateway(state_dir="another"), talk("hello"), key="k")[0] == 401


@pytest.mark.parametrize("damage", ["empty", "gone", "unreadable"])
def test_a_damaged_agent_is_sent_again(live, damage):
    live.node().model().apply()
    before = live.ready()
    for name in "server.py", "prepare/main.py":
        DAMAGE[damage](next(live.root.glob(f"node-a/agent/*/llmgw/agent/{name}")))
    live.model("other").apply()
    assert before["pid"] in {replica["pid"] for replica in live.replicas("ready")}
