"""A replica is ready only once it has answered."""

import json

import pytest

from tests.engines.test_comfyui import GRAPH, comfy
from tests.support.client import http, post, talk
from tests.support.live import ask, kill
from tests.support.tools import eventually, running, write_tree

PARIS = {"prompt": "Where is the Louvre?", "contains": "Paris"}


def says(words, **more):
    return {"STANDIN_SAYS": words, **more}


def assert_refused(live, old, *causes):
    """The apply fails, and the old replica is the one that serves."""
    said = live.apply(code=1).stderr
    assert all(cause in said for cause in causes), said
    assert live.ready()["pid"] == old["pid"]


@pytest.mark.parametrize(
    "env, cause",
    [
        ({"STANDIN_FAULT": "fail"}, 'got status 500, {"error": {"message": "it failed"}}'),
        ({"STANDIN_FAULT": "hang"}, "got no answer in 3s (policy.start_timeout)"),
        (says("crash"), "the engine exited with code 1"),
        (says("refuse"), "got status 400"),
        (says("the the the"), 'expected an answer that contains "Paris"; got {"content": "the the the"}'),
    ],
)
def test_a_version_that_answers_worse_than_the_old_does_not_replace_it_even_with_no_checks(live, env, cause):
    live.node().model().apply()
    live.policy(start_timeout="3s")
    old, live.profile("m")["env"] = live.ready(), env
    assert_refused(live, old, cause)
    del live.profile("m")["env"]
    assert not live.json("apply")["steps"] and live.json("status")["health"]["level"] == "healthy"


def test_a_refused_version_does_not_get_through_when_the_old_replica_dies(live):
    live.node().model().apply()
    old, live.profile("m")["env"] = live.ready(), says("the the the")
    assert_refused(live, old, "own question failed", "write `checks`")
    for brought_back in True, False:  # the second death comes too soon after the first
        kill(live.ready()["pid"])
        eventually(lambda: not live.replicas("ready"))
        assert "own question failed" in live.apply(code=1).stderr
        assert [replica["id"] for replica in live.replicas("ready")] == [old["id"]] * brought_back


def test_a_check_that_expects_nothing_of_the_answer_leaves_llmgws_question_in_place(live):
    live.node().model().models["m"]["checks"] = [{"prompt": "Hi"}, {"path": "/health", "contains": "{"}]
    live.apply()
    assert "passed  llmgw's own question" in live.run("check", "m").stdout
    old, live.profile("m")["env"] = live.ready(), says("the the the")
    assert_refused(live, old, "own question failed")


def test_another_kind_needs_other_weights_or_a_written_kind_and_no_kind_at_all_replaces_nothing(live):
    live.node().model().apply()
    old, embeds = live.ready(), {"args": ["--embeddings"], "env": {"STANDIN_SERVES": "/v1/embeddings"}}
    assert_refused(live.model(**embeds), old, "a small chat request failed", "write its `kind`")
    (other := live.root / "other.gguf").write_bytes(b"GGUF")
    assert_refused(live.model(source=str(other), env={"STANDIN_SERVES": "/own"}), old, "got status 404")
    live.model(source=str(other), **embeds).apply()
    assert live.ready()["kind"] == "embedding"


def test_other_weights_or_the_models_own_checks_are_not_held_to_llmgws_question(live):
    live.node().model().model("checked").apply()
    (other := live.root / "other.gguf").write_bytes(b"GGUF")
    live.model(source=str(other), env=says("safe")).model("checked", env=says("safe"))
    live.models["checked"]["checks"] = [{"prompt": "Hi", "contains": "safe"}]
    assert [step["result"] for step in live.json("apply", "--auto-approve")["steps"]] == ["done"] * 4


@pytest.mark.parametrize(
    "kind, route",
    [
        ("completion", "/v1/completions"),
        ("embedding", "/v1/embeddings"),
        ("rerank", "/v1/rerank"),
        ("transcription", "/v1/audio/transcriptions"),
    ],
)
def test_a_kind_is_found_if_it_is_not_written_and_is_the_only_one_asked_if_it_is(live, kind, route):
    live.node().model("found", engine="vllm", env={"STANDIN_SERVES": route})
    live.model("written", engine="vllm", env={"STANDIN_SERVES": route}).models["written"]["kind"] = kind
    assert not live.json("apply", "--auto-approve")["warnings"]
    found, written = sorted(live.replicas("ready"), key=lambda replica: replica["model"])
    assert found["kind"] == written["kind"] == kind and {seen["path"] for seen in ask(written)["seen"]} == {route}


def test_a_refusal_is_a_warning_only_while_the_kind_is_unknown_and_other_asks_for_nothing(live):
    live.node().model(env={"STANDIN_SERVES": "/own"}).model("other", env={"STANDIN_FAULT": "fail"})
    live.models["other"]["kind"] = "other"
    [warning] = live.json("apply", "--auto-approve")["warnings"]
    assert warning.startswith("m became ready without serving a request, since it refuses a small chat request")
    assert [ask(replica)["seen"] for replica in live.replicas("ready") if replica["model"] == "other"] == [[]]
    assert "Nothing was checked." in live.run("check", "m").stdout
    live.models["m"]["kind"], live.profile("m")["args"] = "chat", ["--new"]
    assert "a small chat request failed" in live.apply(code=1).stderr


def test_an_embedding_that_is_not_a_number_fails(live):
    live.node().model(args=["--embeddings"], env={"STANDIN_SERVES": "/v1/embeddings"}).apply()
    old, live.profile("m")["env"]["STANDIN_VECTOR"] = live.ready(), "[null, null]"  # as llama.cpp writes NaN
    assert_refused(live, old, "expected an answer with data.0.embedding.0")


def test_a_failed_check_shows_in_apply_status_the_page_and_the_notification(live, chat):
    live.node().model(env=says("Paris")).models["m"]["checks"] = [{"path": "/health"}, PARIS]
    live.apply()
    old, live.profile("m")["env"] = live.ready(), says("Lyon")
    told = 'check 2 failed: asked "Where is the Louvre?"; expected an answer that contains "Paris"; got "Lyon"'
    assert_refused(live, old, told)
    assert told in live.run("status").stdout
    controller = live.controller(gateway=True, env=chat.env)
    controller.url = controller.until("gateway_listening")["url"]
    eventually(lambda: any(told in message for message in chat.messages))
    eventually(lambda: json.dumps(told)[1:-1] in http(controller, "/fleet.json").read().decode())
    assert {post(controller, talk("hi"))[1]["id"] for _ in range(20)} == {str(old["pid"])}


def test_the_node_runs_the_checks_with_no_controller_and_a_stop_does_not_wait_for_them(live, tmp_path):
    gate = tmp_path / "gate"
    live.node().model(env=says("Lyon", STANDIN_GATE=str(gate))).models["m"]["checks"] = [PARIS]
    live.model("hangs", env={"STANDIN_FAULT": "hang"}).apply("--timeout", "2s", code=1)
    eventually(lambda: any(replica["message"] == "checking its answers" for replica in live.replicas()))
    gate.touch()
    assert 'got "Lyon"' in eventually(lambda: live.replicas("failed"))[0]["message"]
    live.run("destroy", "--auto-approve", "--timeout", "30s")
    assert not live.replicas()


def test_a_supervisor_that_takes_over_in_mid_check_runs_the_checks_again(live, tmp_path):
    live.node().model(env=says("wait Lyon", STANDIN_RESUME=str(tmp_path / "resume"))).models["m"]["checks"] = [PARIS]
    live.apply("--timeout", "1s", code=1)
    [replica] = eventually(lambda: [each for each in live.replicas() if each["message"] == "checking its answers"])
    kill(live.supervisor(replica))
    (tmp_path / "resume").touch()
    assert 'got "wait Lyon"' in eventually(lambda: live.replicas("failed"))[0]["message"]


def test_llmgw_check_runs_the_catalogs_checks_now_changes_nothing_and_shows_no_secret(live):
    env, secret = {"STANDIN_SAYS": {"env": "WORDS"}}, {"WORDS": "hunter2-hunter2"}
    assert "m has no ready replica" in live.node().model(replicas=2, env=env).run("check", "m", code=1).stderr
    live.apply(env=secret)
    assert "2 replicas passed." in live.run("check", "m").stdout
    before, live.models["m"]["checks"] = live.replicas(), [{"name": "louvre", **PARIS}]
    assert not live.plan()["steps"] and "2 of 2 replicas failed." in live.run("check", "m", code=1).stdout
    for replica in live.json("check", "m", code=1)["replicas"]:
        assert [(each["name"], each["passed"]) for each in replica["checks"]] == [
            ("a small chat request", True),
            ('the check "louvre"', False),
        ]
        assert replica["checks"][1]["got"] == '"[secret]"'
    assert live.replicas() == before


def with_adapter(live, name="tuned"):
    files = {"adapter_config.json": '{"r": 8}', "adapter_model.safetensors": "weights"}
    source = write_tree(live.root / name, files) if live.profile("m")["engine"] == "vllm" else live.weights
    live.models["m"].setdefault("adapters", []).append({"name": name, "source": str(source)})
    return live


@pytest.mark.parametrize("engine", ["llamacpp", "vllm"])
def test_a_version_whose_adapter_fails_does_not_replace_one_that_serves_it(live, engine):
    with_adapter(live.node().model(engine=engine)).apply()
    old, live.profile("m")["env"] = live.ready(), {"STANDIN_BAD_ADAPTER": "tuned"}
    assert_refused(live, old, "a small chat request for the adapter tuned failed")


def test_an_adapter_that_is_loaded_later_takes_traffic_only_once_it_has_passed(live):
    with_adapter(live.node().model(engine="vllm", env={"STANDIN_BAD_ADAPTER": "bad"})).apply()
    old = live.ready()
    assert_refused(with_adapter(live, "bad"), old, "for the adapter bad failed")
    live.models["m"]["adapters"].pop()
    with_adapter(live, "wrong").models["m"]["checks"] = [{"adapter": "wrong", "prompt": "Lyon", "contains": "Paris"}]
    assert_refused(live, old, "the adapter wrong: check 1 failed")
    assert list(live.ready()["adapters"]) == ["tuned"]
    eventually(lambda: len(ask(old)["adapters"]) == 1)


def test_a_bad_adapter_fails_the_apply_and_does_not_keep_its_model_down(live):
    said = with_adapter(live.node().model(engine="vllm", env={"STANDIN_BAD_ADAPTER": "bad"}), "bad").apply(code=1)
    assert "it serves, but without the adapter bad" in said.stderr and "adapters" not in live.ready()


@pytest.mark.parametrize(
    "node, cause",
    [
        ({"class_type": "Invented", "inputs": {}}, 'expected the class "Invented" of node 6; got no such class'),
        ({"class_type": "LoadImage", "inputs": {"image": "mask.png"}}, 'the file "mask.png" for image of node 6'),
    ],
)
def test_a_workflow_that_names_what_comfyui_lacks_does_not_replace_a_good_one(live, node, cause):
    comfy(live.node()).apply()
    saves = {"class_type": "SaveImage", "inputs": {"images": ["6", 0], "model": ["1", 0]}}
    old = live.ready()
    assert_refused(comfy(live, GRAPH | {"5": saves, "6": node}), old, cause)


def test_a_restart_gives_each_replica_the_new_secret_and_one_that_fails_can_be_cancelled(live):
    (secret := live.root / "words").write_text("Paris first")
    live.node().model(replicas=2, env={"STANDIN_SAYS": {"file": str(secret)}}).apply()
    before = live.replicas()
    secret.write_text("Paris second")
    assert not live.plan()["steps"] and "no restart of m" in live.run("restart", "m", "--cancel", code=1).stderr
    live.run("restart", "m")
    assert [step["action"] for step in live.json("apply", "--auto-approve")["steps"]] == ["start", "stop"] * 2
    after = live.replicas()
    assert [ask(replica)["env"]["STANDIN_SAYS"] for replica in after] == ["Paris second"] * 2
    assert not any(running(replica["pid"]) for replica in before) and not live.plan()["steps"]

    secret.write_text("fail")
    live.run("restart", "m")
    live.apply(code=1)
    live.run("restart", "m", "--cancel")
    assert live.replicas("ready") == after and live.json("status")["in_sync"]
