"""A damaged copy of weights, an artifact or usage is replaced by a sound one, or else is named."""

import shutil

import pytest

from tests.support.client import post, talk
from tests.support.faults import DAMAGE, records_of
from tests.support.live import ask, kill
from tests.support.tools import eventually
from tests.training.test_jobs import ADAPTER, script, starts

WEIGHTS = b"GGUF" + bytes(5000)


def shelf(live, node):
    return records_of(live, node).parent / "shelf"


def restart(live):
    kill(live.ready()["pid"])
    eventually(lambda: live.replicas("failed"))


@pytest.mark.parametrize("left", [0, 2500])
def test_weights_that_were_cut_short_are_downloaded_again(live, hub, left):
    hub.publish("org/m", {"w.gguf": WEIGHTS})
    live.node(download_env=hub.env).model(source="hf://org/m").apply()
    [file] = live.root.glob("node-a/weights/*/w.gguf")
    file.write_bytes(WEIGHTS[:left])
    restart(live)
    live.apply()
    assert file.read_bytes() == WEIGHTS and live.ready()


@pytest.mark.parametrize("name, damage", [("adapter_model.safetensors", "gone"), ("adapter_config.json", "empty")])
def test_a_damaged_adapter_is_copied_again_and_with_no_copy_left_the_base_still_serves(live, name, damage):
    live.node("a", labels={"serves": "yes"}).node("b").model(engine="vllm")
    live.models["m"]["node_selector"] = {"serves": "yes"}
    script(live, ADAPTER, model="m", base="/", serve=True).apply("--wait")
    [file] = shelf(live, "a").glob(f"j-*/{name}")
    sound = file.read_bytes()
    DAMAGE[damage](file)
    restart(live)
    live.controller()
    eventually(lambda: live.replicas("ready") and ask(live.ready())["adapters"], 60)
    assert file.read_bytes() == sound and not live.seen().get("damaged")

    for node in "ab":
        DAMAGE[damage](shelf(live, node) / file.parent.name / name)
    before = live.ready()["pid"]
    kill(before)
    eventually(lambda: "no reachable node has the adapter j" in str(live.plan()["warnings"]), 60)
    eventually(lambda: live.replicas("ready") and live.ready()["pid"] != before, 60)
    health = live.json("status")["health"]
    assert health["level"] == "degraded" and "node_damaged" in str(health) and starts(live) == 1


@pytest.mark.parametrize("resumes_on", "ab")
def test_a_job_whose_checkpoint_is_damaged_goes_on_without_it(live, resumes_on):
    text = "trap 'echo 1 >\"$LLMGW_CHECKPOINT_DIR/c\"; exit 0' TERM; echo holding; hold"
    script(live.node("a").node("b"), text, node="a").apply()
    eventually(lambda: "holding" in live.run("train", "logs", "j").stdout)
    live.jobs["j"]["suspend"] = True
    live.apply()
    [file] = shelf(live, "a").glob("*.checkpoint*/c")
    file.write_text("2\n")
    live.jobs["j"] |= {"suspend": False, "node": resumes_on}
    (live.root / "go").touch()
    live.controller()
    if resumes_on == "a":  # it writes no checkpoints as it trains, so a fault of its node fails it
        assert "is damaged" in eventually(lambda: (job := live.shown())["state"] == "failed" and job["message"])
        live.run("train", "retry", "j")
    eventually(lambda: live.shown()["state"] == "done", 60)
    assert "is damaged" in str(live.plan()["warnings"])


def test_a_download_takes_a_nodes_copy_if_its_own_is_damaged(live, tmp_path):
    state = {"LLMGW_STATE_DIR": str(tmp_path / "own")}
    script(live.node(), 'echo made >"$LLMGW_OUTPUT_DIR/made"').apply("--wait", env=state)
    for name, damage in (".llmgw.json", "empty"), (".llmgw.json", "gone"), ("made", "gone"), ("made", "unreadable"):
        DAMAGE[damage](next(tmp_path.glob(f"own/artifacts/*/j-*/{name}")))
        live.run("train", "download", "j", "--out", tmp_path / "out", env=state)
        assert (tmp_path / "out/made").read_text() == "made\n"
        shutil.rmtree(tmp_path / "out")


def test_usage_that_is_lost_is_named_in_every_report(live):
    live.node().model().apply()
    gateway = live.gateway()
    assert post(gateway, talk("hello"))[0] == 200
    gateway.stop()
    [sheet] = (records_of(live, "a") / "usage").glob("*.json")
    DAMAGE["cut short"](sheet)
    for flags in (), ("--csv",):
        assert "damaged on every node" in live.run("usage", *flags).stderr
