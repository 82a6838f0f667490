import hashlib
import os
from pathlib import Path

import pytest

from llmgw.agent.prepare.download import download, partial
from llmgw.agent.prepare.hub import HubFile, choose
from llmgw.protocol.errors import Refusal
from tests.standins.hub import Hub
from tests.support.live import ask, kill
from tests.support.tools import eventually

WEIGHTS = b"GGUF" + bytes(range(256)) * 4000
SOURCE = "hf://org/tiny"


def served(live):
    argv = ask(live.ready())["argv"]
    return Path(argv[argv.index("--model") + 1])


@pytest.fixture
def fetch(hub, tmp_path):
    commit = hub.publish("org/tiny", {"w.gguf": WEIGHTS})

    def run(**headers):
        url = f"{hub.url}/org/tiny/resolve/{commit}/w.gguf"
        download(url, headers, tmp_path / "w.gguf", hashlib.sha256(WEIGHTS).hexdigest(), lambda *_: None)
        return (tmp_path / "w.gguf").read_bytes()

    return run


def test_a_download_that_is_cut_resumes_where_it_was(hub, fetch):
    hub.cut_after = 600_000
    assert fetch() == WEIGHTS and hub.sent == len(WEIGHTS)


def test_wrong_bytes_never_get_the_files_name(hub, fetch, tmp_path):
    hub.corrupt = True
    with pytest.raises(Refusal, match="does not have the digest"):
        fetch()
    assert not list(tmp_path.glob("*w.gguf*"))


@pytest.mark.parametrize("left", [b"damaged", WEIGHTS, WEIGHTS + b"more"], ids=["damaged", "complete", "too long"])
def test_whatever_an_earlier_run_left_the_result_is_right(fetch, tmp_path, left):
    partial(tmp_path / "w.gguf").write_bytes(left)
    assert fetch() == WEIGHTS


def test_a_token_does_not_follow_a_redirect_to_another_server(hub, fetch):
    with Hub() as storage:
        storage.repos, hub.redirect_to = hub.repos, storage.url
        assert fetch(Authorization="Bearer t0ken") == WEIGHTS
    assert (hub.requests[0][2], storage.requests[0][2]) == ("Bearer t0ken", None)


@pytest.mark.parametrize(
    "names, file, chosen, path",
    [
        (
            "config.json model.safetensors consolidated.safetensors pytorch_model.bin README.md",
            None,
            "model.safetensors config.json",
            "",
        ),
        (
            "config.json pytorch_model.bin onnx/config.json 1_Pooling/config.json",
            None,
            "pytorch_model.bin config.json 1_Pooling/config.json",
            "",
        ),
        ("q4.gguf mmproj.gguf", None, "q4.gguf", "q4.gguf"),
        (
            "q4-00001-of-00002.gguf q4-00002-of-00002.gguf q8.gguf",
            "q4-00002-of-00002.gguf",
            "q4-00001-of-00002.gguf q4-00002-of-00002.gguf",
            "q4-00001-of-00002.gguf",
        ),
        ("a/model.safetensors a/config.json b/model.safetensors", "a", "a/model.safetensors a/config.json", "a"),
    ],
)
def test_only_the_files_that_an_engine_reads_are_chosen(names, file, chosen, path):
    files, found = choose([HubFile(name, 1, "") for name in names.split()], "org/repo", file)
    assert ([item.path for item in files], found) == (chosen.split(), path)


def test_of_several_quantisations_one_must_be_named():
    with pytest.raises(Refusal, match=r"hf://org/repo/FILE: q4.gguf, q8.gguf"):
        choose([HubFile("q4.gguf", 1, ""), HubFile("q8.gguf", 1, "")], "org/repo", None)


def test_weights_are_downloaded_once_and_a_restart_needs_no_hub(live, hub):
    hub.publish("org/tiny", {"w.gguf": WEIGHTS} | {f"a{n}.md": b"" for n in range(4)})
    live.node(env=hub.env).model(source=SOURCE, replicas=2).apply()
    assert len(hub.downloads()) == 1 and live.seen()["weights"] == [SOURCE]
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
