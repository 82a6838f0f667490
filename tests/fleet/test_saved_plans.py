import json

from tests.support.live import kill
from tests.support.tools import eventually


def stale(live):
    errors = live.run("apply", "saved.json", code=1).stderr
    assert "stale" in errors
    return errors


def test_a_saved_plan_is_carried_out_as_reviewed_and_only_once(live):
    reviewed = live.node().model().json("plan", "--out", "saved.json")
    done = live.json("apply", "saved.json")
    assert (
        [step["replica"] for step in done["steps"]]
        == [step["replica"] for step in reviewed["steps"]]
        == [live.ready()["id"]]
    )
    assert f"{live.ready()['id']} was absent and is ready" in stale(live)
    live.run("destroy", "--auto-approve")
    assert "it was applied at" in stale(live) and not live.replicas()


def test_what_changed_in_the_config_is_named(live):
    live.node().model().run("plan", "--out", "saved.json")
    live.model(args=["--x"]).model("n")
    assert "model m changed\n  model n was added" in stale(live)


def test_only_changes_on_the_nodes_concerned_make_it_stale(live):
    live.node("a", labels={"for": "m"}).node("b", labels={"for": "n"}).model("m").model("n")
    for name in "mn":
        live.models[name]["node_selector"] = {"for": name}
    live.apply()
    pids = {replica["model"]: replica["pid"] for replica in live.replicas()}
    for count, victim in (2, "n"), (3, "m"):
        live.models["m"]["replicas"] = count
        live.policy(max_backoff="1h", park_after=1)
        live.run("plan", "--out", "saved.json")
        kill(pids[victim])
        eventually(lambda victim=victim: any(replica["model"] == victim for replica in live.replicas("failed")))
        if victim == "n":
            live.run("apply", "saved.json")
    assert "was ready and is failed" in stale(live)


def test_a_file_that_is_no_saved_plan_is_refused(live):
    (live.root / "saved.json").write_text(json.dumps(live.node().model().plan()))
    assert "plan --out" in live.run("apply", "saved.json", code=1).stderr


def test_apply_needs_approval_for_a_mass_stop(live):
    live.node().model("a").model("b").apply()
    live.models.clear()
    assert "--allow-mass-stop" in live.apply(code=1).stderr and len(live.replicas("ready")) == 2
    live.apply("--allow-mass-stop")
    assert not live.replicas()
