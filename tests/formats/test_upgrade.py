"""A fleet that an earlier release started is taken over with no restart. Its code comes from git's history."""

import subprocess
import sys
from contextlib import contextmanager

import pytest

from tests.support.client import post, talk
from tests.support.live import ask, kill
from tests.support.tools import ROOT, eventually, require, running

FORMAT_1 = "b4a6ebbecc665f284e5a1c9dfa49b89d5cc2776f"
TRAIN = """echo >>{root}/starts; echo '{{"step": 1, "loss": 0.5}}' >>"$LLMGW_PROGRESS_FILE"
until [ -e {root}/go ]; do sleep 0.05; done
cd "$LLMGW_OUTPUT_DIR"; echo '{{"r": 8}}' >adapter_config.json; echo weights >adapter_model.safetensors
"""


@pytest.fixture(scope="module")
def old_code(tmp_path_factory):
    folder = tmp_path_factory.mktemp("format-1")
    archive = subprocess.run(["git", "-C", ROOT, "archive", FORMAT_1], capture_output=True, check=False)
    require(not archive.returncode, f"the commit {FORMAT_1}, which a shallow clone lacks")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


@contextmanager
def as_released(live, code):
    """It fails at once if Python should find today's package instead."""
    main = f"import sys; sys.path.insert(0, {str(code)!r}); import llmgw.planner.census; import llmgw.__main__"
    live.command, current = [sys.executable, "-c", main], live.command
    yield
    live.command = current


def test_an_engine_serves_on_and_a_job_trains_on_through_the_upgrade(live, old_code):
    live.node("a").node("b").model(engine="vllm").runtime(command=["sh", "-ec"])
    live.job(runtime="r", args=[TRAIN.format(root=live.root)], model="m", serve=True)
    with as_released(live, old_code):
        live.apply()
        eventually(lambda: live.shown()["curve"] == [[1, 0.5]])
        before, old_gateway = live.ready(), live.gateway()
    began, supervisor = ask(before)["began"], live.supervisor(before)

    assert live.plan()["steps"] == [] and "No changes" in live.apply().stdout
    controller = live.controller(gateway=True)
    controller.url = controller.until("gateway_listening")["url"]
    assert post(controller, talk("hello"))[0] == post(old_gateway, talk("hello"))[0] == 200
    assert live.shown()["state"] == "running"

    # The old supervisors finish the job, and load its adapter when today's agent asks.
    (live.root / "go").touch()
    eventually(lambda: post(controller, talk("hello") | {"model": "m:j"})[0] == 200, 60)
    assert live.shown()["state"] == "done" and (live.root / "starts").read_text() == "\n"
    assert running(supervisor)

    # One of today's supervisors adopts the old engine, and stops it in the end.
    kill(supervisor)
    eventually(lambda: live.supervisor(live.ready()) != supervisor)
    after = live.ready()
    assert (after["id"], after["pid"], ask(after)["began"]) == (before["id"], before["pid"], began)
    controller.stop()
    live.run("destroy", "--auto-approve")
    assert not running(before["pid"])


def test_a_replica_from_before_the_upgrade_is_not_checked_and_its_replacement_says_what_is_not_known(live, old_code):
    live.node().model(context_length=256)
    with as_released(live, old_code):
        live.apply()
    old = live.ready()
    live.models["m"]["checks"] = [{"prompt": "Hello", "contains": "what it never says"}]
    live.apply()
    assert live.ready()["pid"] == old["pid"]
    live.profile("m")["context_length"] = 512
    assert "the old values are not known" in live.run("plan").stdout
    assert "check 1 failed" in live.apply(code=1).stderr and live.ready()["pid"] == old["pid"]


def test_what_an_earlier_release_downloaded_is_kept_and_its_supervisor_loads_a_new_adapter(live, hub, old_code):
    index = b'{"weight_map": {"a": "model-00001-of-00001.safetensors", "b": "mtp.safetensors"}}'
    files = {"model-00001-of-00001.safetensors": bytes(99_000), "mtp.safetensors": bytes(50_000), "config.json": b"{}"}
    hub.publish("org/m", files | {"model.safetensors.index.json": index})
    for name in "one", "two":
        hub.publish(f"org/{name}", {"adapter_config.json": b'{"r": 8}', "adapter_model.safetensors": b"x"})
    live.node(env=hub.env).model(engine="vllm", source="hf://org/m")
    live.models["m"]["adapters"] = [{"name": "one", "source": "hf://org/one"}]
    with as_released(live, old_code):
        live.apply()
    old = live.ready()
    live.models["m"]["adapters"].append({"name": "two", "source": "hf://org/two"})
    live.apply()
    assert live.ready()["pid"] == old["pid"] and len(live.ready()["adapters"]) == 2
    assert not [*live.root.glob("node-a/weights/*/mtp.safetensors")]
    live.profile("m")["context_length"], hub.sent = 512, 0
    live.apply()
    assert [*live.root.glob("node-a/weights/*/mtp.safetensors")] and hub.sent == len(index) + 50_000
