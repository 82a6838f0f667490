"""Against a stand-in: see docs/testing.md."""

import json
import shutil

import pytest

from llmgw.config.problems import ConfigError
from tests.support.live import ask
from tests.support.offline import A100, T4
from tests.support.tools import DOWNLOAD_ENV, PYTHON, STANDINS, commit, eventually, git, write_tree

GRAPH = {
    "1": {"class_type": "CheckpointLoaderSimple", "inputs": {"ckpt_name": "as-exported.safetensors"}},
    "2": {"class_type": "CLIPTextEncode", "inputs": {"text": "a cat"}},
    "3": {"class_type": "KSampler", "inputs": {"seed": 0}},
    "4": {"class_type": "PreviewImage", "inputs": {}},
    "5": {"class_type": "SaveImage", "inputs": {}},
}


def comfy(config, graph=GRAPH, **settings):
    (config.root / "half.safetensors").write_text("weights")
    config.files["flows/w.json"] = json.dumps(graph)
    config.cluster["engines"] = {"comfyui": {"command": [PYTHON, str(STANDINS / "comfyui/main.py")]}}
    config.model("m", engine="comfyui", source=str(config.root / "half.safetensors"))
    config.models["m"]["comfyui"] = {
        "workflow": "flows/w.json",
        "inputs": {"prompt": "2.text", "seed": "3.seed"},
        **settings,
    }
    return config


def generate(live, *args):
    [name] = live.json("generate", "m", *args, "--out", "made")["files"]
    return name, json.loads((live.root / name).read_text())


def test_a_workflow_gets_prompt_seed_and_checkpoint_and_its_image_is_saved(live):
    comfy(live.node()).apply()
    name, ran = generate(live, 'a "lighthouse"', "--seed", "7")
    assert name == "made/ComfyUI_00001_.png"
    assert [ran[id]["inputs"] for id in "123"] == [
        {"ckpt_name": "half.safetensors"},
        {"text": 'a "lighthouse"'},
        {"seed": 7},
    ]
    assert generate(live)[1]["3"] != generate(live)[1]["3"]


def test_a_mesh_is_made_from_an_uploaded_image(live):
    graph = {
        "1": {"class_type": "LoadImage", "inputs": {"image": "x.png"}},
        "2": {"class_type": "SaveGLB", "inputs": {}},
    }
    comfy(live.node(), graph, output="meshes", inputs={"image": "1.image"}).apply()
    (live.root / 'my "chair".jpg').write_bytes(b"\xff\xd8")
    name, ran = generate(live, "--image", 'my "chair".jpg')
    assert name.endswith(".glb") and ran["1"]["inputs"]["image"] == "input (1).jpg"
    assert "takes no prompt" in live.run("generate", "m", "words", code=1).stderr
    assert "node 1 (LoadImage): Value not in list" in live.run("generate", "m", code=1).stderr


def test_a_workflow_that_fails_says_in_which_node(live):
    comfy(live.node()).apply()
    assert "in node 2 (CLIPTextEncode): Allocation on device" in live.run("generate", "m", "explode", code=1).stderr


def test_a_stop_waits_for_a_queued_workflow_and_its_result(live, tmp_path):
    comfy(live.node()).apply()
    making = live.spawn("generate", "m", f"wait for {tmp_path / 'go'}")
    eventually(lambda: ask(live.ready(), "/queue")["queue_running"])
    destroy = live.spawn("destroy", "--auto-approve")
    eventually(lambda: live.replicas("draining"))
    (tmp_path / "go").touch()
    assert making.wait() == 0 and destroy.wait() == 0


def custom_node(live):
    repo = write_tree(live.root / "extra-nodes", {"NODE": "Extra", "requirements.txt": "six==1.16.0\n"})
    pinned = commit(repo)
    commit(write_tree(repo, {"NODE": "Renamed"}))
    return comfy(
        live,
        GRAPH | {"6": {"class_type": "Extra", "inputs": {}}},
        nodes=[{"repo": f"file://{repo}", "revision": pinned}],
    )


def test_a_custom_node_arrives_at_its_pinned_revision(live):
    custom_node(live.node()).apply()
    assert "6" in generate(live)[1]


@pytest.mark.real
def test_it_is_installed_at_its_tag_with_its_own_and_its_nodes_requirements_and_the_sites_packages(live):
    repo = shutil.copytree(STANDINS / "comfyui", live.root / "ComfyUI")
    write_tree(
        repo, {"requirements.txt": "idna\n", "main.py": "import idna, six, cowsay\n" + (repo / "main.py").read_text()}
    )
    git(repo, "tag", "v0.3.64", commit(repo))
    commit(write_tree(repo, {"main.py": "raise SystemExit('a later revision')"}))
    custom_node(live.node(env=DOWNLOAD_ENV)).cluster["engines"] = {
        "comfyui": {"repository": f"file://{repo}", "packages": ["cowsay==6.1"]}
    }
    live.apply()
    assert "6" in generate(live)[1]


def test_each_gpu_gets_the_profile_with_its_own_workflow_and_weights(site):
    comfy(site.node("old", T4).node("new", A100)).files["flows/bf16.json"] = json.dumps(GRAPH)
    new = {"name": "new", "priority": 1, "gpu": {"min_compute_capability": 8}, "source": "hf://org/m/bf16.safetensors"}
    site.models["m"]["profiles"].append({**new, "engine": "comfyui", "comfyui": {"workflow": "flows/bf16.json"}})
    site.models["m"]["replicas"] = 2
    assert {(s.node, s.workflow, s.checkpoint) for s in site.apply().steps} == {
        ("old", "flows/w.json", "half.safetensors"),
        ("new", "flows/bf16.json", "bf16.safetensors"),
    }
    site.files["flows/bf16.json"] = json.dumps(GRAPH | {"9": GRAPH["5"]})
    assert {step.node for step in site.plan().steps} == {"new"}


@pytest.mark.parametrize(
    "graph, settings, message",
    [
        ({"nodes": [], "links": []}, {}, r"editor's format[\s\S]*Export \(API\)"),
        (GRAPH, {"inputs": {"prompt": "2.txt"}}, 'did you mean "2.text"'),
        (GRAPH, {"workflow": "../outside.json"}, "outside the repo"),
        (GRAPH, {"checkpoint": "../x"}, "no folder"),
        (GRAPH, {"nodes": [{"repo": "https://example.org/a/b", "revision": "main"}]}, "40 digits"),
    ],
)
def test_a_workflow_that_cannot_run_is_refused(site, graph, settings, message):
    with pytest.raises(ConfigError, match=message):
        comfy(site.node("a"), graph, **settings).desired()
