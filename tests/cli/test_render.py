import json

import pytest

from tests.engines.test_comfyui import GRAPH, comfy
from tests.support.live import ask
from tests.support.offline import H100, T4


def rendered(site, capsys, *flags):
    assert site.cli("render", "m", *flags) == 0
    out = capsys.readouterr().out
    return json.loads(out)["launches"] if flags else out


def test_it_shows_what_the_engine_really_gets(live, driver):
    live.node(**driver.gpus(H100, T4), env={"A": "b c"}).model(engine="vllm", gpu_class="t4-15g", args=["--x", "y z"])
    [launch] = live.json("render", "m")["launches"]
    live.apply()
    replica = live.ready()
    given = ask(replica)
    assert [str(replica["port"]) if arg == "<port>" else arg for arg in launch["command"][4:]] == given["argv"]
    assert launch["env"].items() <= given["env"].items() and launch["env"]["CUDA_VISIBLE_DEVICES"] == "1"
    assert "--x 'y z'" in live.run("render", "m").stdout


@pytest.mark.parametrize("flags", [(), ("--json",)])
def test_secrets_are_named_and_never_read(site, capsys, monkeypatch, flags):
    monkeypatch.setenv("MINE", "hf_secret")
    site.cluster |= {"env": {"HF_TOKEN": {"env": "MINE"}, "B": {"file": "/missing"}}, "gateway": {"direct": True}}
    out = str(rendered(site.node("a", H100).model("m"), capsys, *flags))
    assert all(part in out for part in ("HF_TOKEN", "$MINE", "/missing", "<API key")) and "hf_secret" not in out


def test_each_profile_and_each_part_is_shown(site, capsys):
    profiles = [{"name": "wide", "nodes": 2, "priority": 1}, {"name": "cpu", "engine": "llamacpp", "gpu": None}]
    launches = rendered(site.node("a", H100).node("b", H100).model("m", profiles=profiles), capsys, "--json")
    assert [(launch["profile"], launch["node"], launch["rank"]) for launch in launches] == [
        ("wide", "a", 0),
        ("wide", "b", 1),
        ("cpu", "a", 0),
    ]


def test_a_replica_is_shown_on_the_gpu_that_the_plan_gives_it(site, capsys):
    site.node("a", H100).node("b", H100, T4).model("m")
    [launch] = rendered(site, capsys, "--json")
    assert (launch["node"], launch["gpus"]) == ("b", ["1 (Tesla T4)"])


def test_with_no_gpu_known_it_shows_an_example_and_says_so(site, capsys):
    out = rendered(site.node("a").model("m", gpu_class="h100-80g", gpu_memory_mib=41728), capsys)
    assert "--gpu-memory-utilization 0.5000" in out and "GPU 0 (an example h100-80g)" in out


def test_an_example_says_what_is_wrong_with_the_real_gpus(site, capsys):
    assert "version: 0.19.1" in rendered(site.node("a", H100, seen={"cuda": "12.4"}).model("m"), capsys)


def test_it_prefers_a_node_that_answers_and_says_when_there_is_none(site, capsys):
    site.node("a").node("b").model("m", replicas=0, engine="llamacpp", gpu=None).disconnect("a")
    assert "llamacpp on b" in rendered(site, capsys)
    site.disconnect("b")
    assert "a is unreachable" in rendered(site, capsys)


def test_files_and_links_are_shown(site, capsys):
    [launch] = rendered(comfy(site.node("a", T4)), capsys, "--json")
    assert json.loads(launch["files"]["workflow.json"]).keys() == GRAPH.keys()
    assert launch["links"] == {"models/half.safetensors": str(site.root / "half.safetensors")}


def test_an_unknown_model_is_an_error(site, capsys):
    assert site.node("a").model("llama").cli("render", "lama") == 1 and "llama" in capsys.readouterr().err
