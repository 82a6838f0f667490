import json
import os
import threading
from pathlib import Path

from tests.support.live import ask, kill
from tests.support.tools import eventually

WEIGHTS = b"GGUF" + bytes(range(256)) * 4000
SOURCE = "hf://org/tiny"


def served(live):
    argv = ask(live.ready())["argv"]
    return Path(argv[argv.index("--model") + 1])


def test_weights_are_downloaded_once_and_a_restart_needs_no_hub(live, hub):
    hub.publish("org/tiny", {"w.gguf": WEIGHTS} | {f"a{n}.md": b"" for n in range(4)})
    live.node(env=hub.env).model(source=SOURCE, replicas=2).apply()
    assert hub.sent == len(WEIGHTS) and live.seen()["weights"] == [SOURCE]
    hub.publish("org/tiny", {"w.gguf": b"GGUF later"})
    hub.requests.clear()
    live.model(source=SOURCE, args=["--changed"]).apply()
    assert served(live).read_bytes() == WEIGHTS and not hub.requests


def test_a_download_that_was_killed_is_not_taken_for_complete(live, hub):
    hub.publish("org/tiny", {"w.gguf": WEIGHTS})
    hub.cut_after = 10
    apply = live.node(env=hub.env).model(source=SOURCE).spawn("apply", "--auto-approve")
    eventually(lambda: hub.sent > 10)
    kill(live.supervisor(live.replicas()[0]))
    assert apply.wait() == 1 and not live.seen().get("weights")
    hub.cut_after = None
    live.apply()
    assert served(live).read_bytes() == WEIGHTS and hub.downloads()[-1][1] is not None


def test_a_download_that_would_not_fit_is_not_begun_and_never_parks(live, hub):
    hub.publish("org/tiny", {"w.gguf": WEIGHTS})
    hub.claims_size = 10**15
    live.policy(park_after=1)
    live.node(env=hub.env).model(source=SOURCE)
    for _ in range(2):
        assert "not enough disk" in live.apply(code=1).stderr
    assert not hub.downloads()


def test_a_gated_repo_takes_a_token_by_reference(live, hub):
    hub.publish("org/tiny", {"w.gguf": WEIGHTS})
    hub.token = "hf_gated"
    assert "needs HF_TOKEN" in live.node(env=hub.env).model(source=SOURCE).apply(code=1).stderr
    live.cluster["env"] = {"HF_TOKEN": {"env": "TOKEN"}}
    live.apply(env={"TOKEN": hub.token})
    assert served(live).read_bytes() == WEIGHTS


def argv(live):
    return ask(live.ready())["argv"]


VISION = {
    "vl-Q8_0.gguf": WEIGHTS,
    "vl-Q4_K_M.gguf": b"GGUF4",
    "mmproj-F16.gguf": b"GGUF eyes",
    "mmproj-F32.gguf": b"GGUF",
}


def test_a_model_that_sees_is_served_with_its_projector(live, hub):
    hub.publish("org/vl", VISION)
    live.node(env=hub.env).model(source="hf://org/vl:Q8_0", args=["--no-mmproj"]).apply()
    assert "--mmproj" not in argv(live) and hub.sent == len(WEIGHTS)
    live.model(source="hf://org/vl:Q8_0").apply()
    assert Path(argv(live)[argv(live).index("--mmproj") + 1]).read_bytes() == b"GGUF eyes"
    assert served(live).name == "vl-Q8_0.gguf" and hub.sent == len(WEIGHTS) + len(b"GGUF eyes")


def test_a_folder_with_a_model_and_its_projector_is_served_with_both(live, tmp_path):
    (folder := tmp_path / "vl").mkdir()
    for name in "vl-Q8_0.gguf", "mmproj-F16.gguf":
        (folder / name).write_bytes(b"GGUF")
    live.node().model(source=str(folder)).apply()
    assert served(live).name == "vl-Q8_0.gguf" and str(folder / "mmproj-F16.gguf") in argv(live)


def as_an_earlier_release_left_it(live, hub):
    """It had no projector, and its manifest named no parts."""
    hub.publish("org/vl", VISION)
    live.node(env=hub.env).model(source="hf://org/vl/vl-Q8_0.gguf").apply()
    (served(live).parent / "mmproj-F16.gguf").unlink()
    manifest = served(live).parent / ".llmgw.json"
    fields = json.loads(manifest.read_text())
    manifest.write_text(json.dumps({name: fields[name] for name in fields.keys() - {"parts", "files"}}))
    hub.publish("org/vl", {"vl-Q8_0.gguf": b"GGUF of a later commit"})
    hub.sent = 0


def test_of_an_earlier_download_only_the_missing_files_are_fetched_at_the_next_start(live, hub):
    as_an_earlier_release_left_it(live, hub)
    assert not live.plan()["steps"]
    live.model(source="hf://org/vl/vl-Q8_0.gguf", args=["--changed"]).apply()
    assert "--mmproj" in argv(live) and hub.sent == len(b"GGUF eyes") and served(live).read_bytes() == WEIGHTS


def test_an_earlier_download_still_starts_without_the_hub(live, hub):
    as_an_earlier_release_left_it(live, hub)
    hub.__exit__()
    live.model(source="hf://org/vl/vl-Q8_0.gguf", args=["--changed"]).apply()
    assert served(live).read_bytes() == WEIGHTS and "goes on with the files" in live.run("logs", "m").stdout


def test_a_mirror_with_one_connection_serves_many_files_in_turn(live, hub):
    hub.publish("org/tiny", {f"model-0000{at}-of-00002.safetensors": WEIGHTS for at in (1, 2)})
    hub.connections, hub.rate = threading.Semaphore(1), 250_000
    live.node(env=hub.env).model(source=SOURCE, engine="vllm").run("prefetch")
    assert hub.sent == 2 * len(WEIGHTS)


def test_a_file_that_was_deleted_is_fetched_again(live, hub):
    hub.publish("org/vl", VISION)
    live.node(env=hub.env).model(source="hf://org/vl:Q8_0").run("prefetch")
    next(live.root.glob("node-a/weights/*/vl-Q8_0.gguf")).unlink()
    live.apply()
    assert served(live).read_bytes() == WEIGHTS


def test_the_plan_says_how_many_bytes_a_start_must_fetch(live, hub):
    hub.publish("org/tiny", {"model.safetensors": WEIGHTS * 2, "config.json": b"{}"})
    live.node(env=hub.env).model(source=SOURCE, replicas=2, engine="vllm")
    assert "`llmgw lock` tells how much" in live.run("plan").stdout
    live.run("lock")
    assert [step.get("fetch_bytes") for step in live.plan()["steps"]] == [2 * len(WEIGHTS), None]
    assert "fetches 2.0 MB" in live.apply().stdout
    assert "fetch" not in live.model(source=SOURCE, replicas=3, engine="vllm").run("plan").stdout


def test_pinning_what_a_node_has_fetches_nothing(live, hub):
    hub.publish("org/tiny", {"model.safetensors": WEIGHTS, "config.json": b"{}"})
    live.node(env=hub.env).model(source=SOURCE, engine="vllm").apply()
    live.run("lock")
    hub.requests.clear()
    shown = live.apply().stdout
    assert "1 started" in shown and "fetch" not in shown and not hub.requests


def cycle_through(live, hub, *names):
    for name in names:
        hub.publish(f"org/{name}", {"w.gguf": WEIGHTS + name.encode()})
        live.model(source=f"hf://org/{name}").apply()
    return [source[9:] for source in live.seen()["weights"]]


def test_over_the_budget_the_least_recently_used_download_is_evicted(live, hub, tmp_path):
    folder = tmp_path / "big-disk"
    (folder / "theirs").mkdir(parents=True)
    (folder / "theirs/w.gguf").write_bytes(WEIGHTS * 9)
    os.utime(folder / "theirs", (0, 0))
    live.node(env=hub.env, weights={"path": str(folder), "budget_gb": 0.0035})
    assert cycle_through(live, hub, "one", "two", "three", "one", "four") == ["four", "one", "three"]
    live.declared("a")["weights"]["budget_gb"] = 0
    live.apply()
    assert live.seen()["weights"] == ["hf://org/four"] and served(live).is_relative_to(folder)
    assert (folder / "theirs/w.gguf").exists()


def test_nothing_is_evicted_from_a_shared_folder(live, hub, tmp_path):
    live.node(env=hub.env | {"HF_HOME": str(tmp_path / "hf")}, weights={"budget_gb": 0, "shared": True})
    assert cycle_through(live, hub, "one", "two") == ["one", "two"] and served(live).is_relative_to(tmp_path / "hf")
