"""Jobs on real agents. Their runtimes are shell scripts, so nothing is downloaded."""

import json
import os
import shutil

import pytest

from tests.support.live import ask, kill
from tests.support.offline import A100
from tests.support.tools import eventually, running, write_tree

ADAPTER = (
    """cd "$LLMGW_OUTPUT_DIR"; echo "{\\"r\\": ${RANK:-8}}" >adapter_config.json; echo $V >adapter_model.safetensors"""
)


def script(live, text, name="j", **settings):
    """Each start of it leaves a line in `starts`. `hold` returns once the test has made the file `go`."""
    head = f"echo >>{live.root}/starts; hold() {{ until [ -e {live.root}/go ]; do sleep 0.05; done; }}; "
    return live.runtime(command=["sh", "-ec"]).job(name, runtime="r", args=[head + text], **settings)


def starts(live):
    path = live.root / "starts"
    return len(path.read_text()) if path.exists() else 0


def trainers(live, node="a"):
    return live.seen(node).get("trainers", [])


def test_a_job_runs_once_and_its_artifact_outlives_a_node_the_state_directory_and_destroy(live, tmp_path):
    live.files["code/step.sh"] = (
        'for s in 1 2 3; do echo "{\\"step\\": $s, \\"steps\\": 3, \\"loss\\": 0.$((9-s))}"; done'
    )
    text = 'sh code/step.sh >>"$LLMGW_PROGRESS_FILE"; echo half way; hold; '
    text += 'head -c 3000000 /dev/urandom >"$LLMGW_OUTPUT_DIR/made"'
    script(live.node("a").node("b"), text + '; ln -s /etc/passwd "$LLMGW_OUTPUT_DIR/link"', files=["code"]).apply()
    eventually(lambda: live.shown()["curve"] == [[1, 0.8], [2, 0.7], [3, 0.6]])
    (tmp_path / "seen.json").write_text(live.run("observe").stdout)
    assert live.json("plan", "--observed", tmp_path / "seen.json")["waiting"] == live.plan()["waiting"]
    following, other = live.spawn("train", "logs", "j", "-f"), {"LLMGW_STATE_DIR": str(tmp_path / "empty")}
    assert "No changes" in live.apply(env=other).stdout and following.stdout.readline() == "half way\n"
    (live.root / "go").touch()
    live.apply("--wait")
    assert following.wait(30) == 0 and live.shown()["kept_on"] == ["a", "b"]
    live.run("destroy", "--auto-approve")
    live.run("train", "download", "j", "--out", tmp_path / "first")
    shutil.rmtree(live.root / "node-a")
    live.run("train", "download", "j", "--out", tmp_path / "second", env=other)
    assert (tmp_path / "first/made").read_bytes() == (tmp_path / "second/made").read_bytes()
    assert sorted(os.listdir(tmp_path / "second")) == ["llmgw.json", "made"]
    live.apply(env=other)
    assert starts(live) == 1 and live.shown()["kept_on"] == ["a", "b"]
    assert "overwrites nothing" in live.run("train", "download", "j", "--out", tmp_path / "first", code=1).stderr


def test_a_failed_job_says_why_and_runs_again_only_when_it_is_retried(live):
    script(live.node(), f"[ -e {live.root}/go ] || exit 3")
    following = live.spawn("train", "logs", "j", "-f")
    assert following.stderr.readline() == "Waiting for j to start\n"
    assert "the job j failed: on a: it exited with code 3" in live.apply("--wait", code=1).stderr
    assert following.wait(30) == 0
    assert "No changes" in live.apply("--wait").stdout and starts(live) == 1
    (live.root / "go").touch()
    live.run("train", "retry", "j")
    live.apply("--wait")
    assert (live.shown()["state"], live.shown()["attempt"], len(trainers(live))) == ("done", 2, 1)
    assert "only a failed or cancelled job" in live.run("train", "retry", "j", code=1).stderr


def test_a_cancelled_job_is_never_sent_or_is_stopped_and_so_is_a_removed_one(live):
    script(script(script(live.node(), "hold", "first"), "hold", "second"), "hold", "third").apply()
    pid = eventually(lambda: trainers(live)[0].get("pid"))
    live.run("train", "cancel", "second")
    live.run("train", "cancel", "first")
    assert not running(pid) and "has ended already" in live.run("train", "cancel", "first", code=1).stderr
    live.apply()
    pid = eventually(lambda: next((t.get("pid") for t in trainers(live) if t["job"] == "third"), None))
    del live.jobs["third"]
    live.apply()
    states = {job["name"]: job["state"] for job in live.json("train", "list", "--all")["jobs"]}
    assert not running(pid) and starts(live) == 2 and set(states.values()) == {"cancelled"} and len(states) == 3


def test_draining_its_node_checkpoints_a_job_and_it_resumes_on_another(live):
    text = """cd "$LLMGW_CHECKPOINT_DIR"; [ ! -e at ] || exec cp at "$LLMGW_OUTPUT_DIR"
        trap 'echo step 7 >at; exit 1' TERM; echo began; hold"""
    script(live.node("a").node("b"), text).apply()
    eventually(lambda: "began" in live.run("train", "logs", "j").stdout)
    assert "safe to reboot" in live.run("node", "drain", "a", "--wait").stdout
    live.apply("--wait")
    live.run("train", "download", "j", "--out", live.root / "out")
    assert (live.root / "out/at").read_text() == "step 7\n" and live.shown()["nodes"] == ["b"]
    assert live.seen("a")["shelf"] == [live.shown()["run"]]


def test_a_job_outlives_its_supervisor(live):
    script(live.node(), """hold; echo '{"done": true}' >>"$LLMGW_PROGRESS_FILE" """).apply()
    eventually(lambda: trainers(live)[0]["state"] == "running")
    kill(live.supervisor(trainers(live)[0]))
    assert live.shown()["state"] == "running"
    (live.root / "go").touch()
    live.apply("--wait")
    assert live.shown()["state"] == "done"


def test_a_job_that_exceeds_its_vram_limit_fails(live, driver):
    text = 'echo "$CUDA_VISIBLE_DEVICES 5000" >"$STANDIN_NVML/processes/$$"; hold'
    script(live.node(**driver.gpus(A100)), text, gpu_memory_mib=4000)
    assert "it holds 5000 MiB of GPU 0, and its VRAM limit is 4000" in live.apply("--wait", code=1).stderr


@pytest.mark.parametrize("shared", [False, True], ids=["copied", "through shared_path"])
def test_initializers_run_once_and_trainers_get_what_they_fetched_but_not_their_secret(live, hub, shared):
    hub.token = "hf_sesame"
    hub.publish("datasets/org/pairs", {"train/a.parquet": b"rows"})
    live.cluster |= {"env": hub.env | {"HF_TOKEN": {"env": "TOKEN"}}} | (
        {"shared_path": str(live.root / "nfs")} if shared else {}
    )
    fetch = f'echo >>{live.root}/fetches; echo "$STORAGE_URI $SPLIT ${{#STORAGE_SECRET}}" >"$LLMGW_OUTPUT_DIR/m"'
    members = {
        "dataset": {"storage_uri": "hf://org/pairs", "secret": {"env": "TOKEN"}},
        "model": {
            "storage_uri": "s3://x; y",
            "command": ["sh", "-c", fetch],
            "env": {"SPLIT": "s"},
            "secret": {"env": "TOKEN"},
        },
    }
    text = f'cat "$LLMGW_DATASET_DIR/train/a.parquet" "$LLMGW_MODEL_DIR/m" >{live.root}/got$LLMGW_RANK'
    text += f'; env >>{live.root}/env; realpath "$LLMGW_MODEL_DIR" >>{live.root}/paths'
    script(live.node("a").node("b"), text, num_nodes=2, initializers=members).apply("--wait", env={"TOKEN": hub.token})
    assert [(live.root / f"got{rank}").read_text() for rank in (0, 1)] == ["rowss3://x; y s 9\n"] * 2
    assert (live.root / "fetches").read_text() == "\n" and len(hub.downloads()) == 1
    assert len(set((live.root / "paths").read_text().split())) == (1 if shared else 2)
    assert not any(b"sesame" in path.read_bytes() for path in live.root.rglob("*") if path.is_file())
    assert live.seen("b")["shelf"] == [live.shown()["run"]] and not list(live.root.glob("nfs/llmgw/*/j-*"))


def test_an_initializer_takes_a_folder_of_links_as_the_hubs_own_cache_has(live):
    write_tree(live.root, {"blobs/abc": "weights", "snapshot/config.json": "{}"})
    (live.root / "snapshot/model.bin").symlink_to("../blobs/abc")
    members = {"model": {"storage_uri": str(live.root / "snapshot")}}
    script(live.node(), 'cat "$LLMGW_MODEL_DIR/model.bin"', initializers=members).apply("--wait")
    assert live.run("train", "logs", "j").stdout.endswith("weights\n")


def test_a_gang_that_does_not_form_in_time_frees_its_nodes(live):
    script(live.node("a").node("b"), "true", num_nodes=2, initializers={"dataset": {"command": ["sleep", "1000"]}})
    live.runtimes["r"]["gang"] = {"timeout": "3s"}
    assert "the gang did not form within 3s" in live.apply(code=1).stderr and not starts(live)
    assert all(trainer["state"] in ("failed", "stopped") for node in "ab" for trainer in trainers(live, node))


def test_one_failed_trainer_fails_the_whole_gang(live):
    script(live.node("a").node("b"), '[ "$LLMGW_RANK" = 0 ] || exit 9; hold', num_nodes=2)
    assert "on b: it exited with code 9" in live.apply("--wait", code=1).stderr
    assert trainers(live)[0]["state"] == "stopped"


def adapters(live):
    return [ask(replica)["adapters"] for replica in live.replicas("ready")]


def test_vllm_loads_each_version_as_it_runs_and_a_revert_trains_nothing(live):
    live.node("a").node("b").model(engine="vllm")
    script(live, ADAPTER, model="m", serve=True, env={"V": "1"}).apply("--wait")
    first, pid = live.shown()["run"], live.ready()["pid"]
    assert adapters(live) == [[f"m:{first}"]] and live.run("chat", "m:j", "hello").stdout == "hello \n"
    script(live, "hold; " + ADAPTER, model="m", serve=True, env={"V": "2"}).apply()
    assert adapters(live) == [[f"m:{first}"]]
    (live.root / "go").touch()
    live.apply("--wait")
    eventually(lambda: adapters(live) == [[f"m:{live.shown()['run']}"]])
    script(live, ADAPTER, model="m", serve=True, env={"V": "1"}).model(replicas=2, engine="vllm").apply()
    eventually(lambda: adapters(live) == [[f"m:{first}"]] * 2)
    assert starts(live) == 2 and pid in [replica["pid"] for replica in live.replicas()]
    live.jobs["j"]["serve"] = False
    live.apply()
    assert 'serves an adapter named "j"' in live.run("chat", "m:j", "hello", code=1).stderr


def test_the_engines_limit_follows_the_rank_of_the_adapters(live, hub):
    def limit():
        argv = ask(live.ready())["argv"]
        return argv[argv.index("--max-lora-rank") + 1]

    for name, rank in ("small", 8), ("large", 64):
        hub.publish(
            f"org/{name}", {"adapter_config.json": json.dumps({"r": rank}).encode(), "adapter_model.safetensors": b"x"}
        )
    live.node(env=hub.env).model(engine="vllm").models["m"]["adapters"] = [
        {"name": "small", "source": "hf://org/small"}
    ]
    live.apply()
    assert limit() == "16"
    live.models["m"]["adapters"].append({"name": "large", "source": "hf://org/large"})
    live.apply()
    assert limit() == "64" and len(adapters(live)[0]) == 2
    live.models["m"]["adapters"].append({"name": "absent", "source": "/nowhere"})
    assert "the adapter absent: /nowhere does not exist" in live.apply(code=1).stderr and len(adapters(live)[0]) == 2


def test_a_job_that_trains_past_its_timeout_fails(live):
    assert "timeout" in script(live.node(), "hold", timeout="2s").apply("--wait", code=1).stderr
    assert live.shown()["state"] == "failed"


def test_a_job_that_reports_an_error_fails_whatever_its_exit_code(live):
    script(live.node(), """echo '{"error": "diverged"}' >>"$LLMGW_PROGRESS_FILE\"""")
    assert "the job j failed: on a: diverged" in live.apply("--wait", code=1).stderr
