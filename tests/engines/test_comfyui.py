"""Against a stand-in: see docs/testing.md."""

import json
import os
import runpy
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from llmgw.agent import sockets
from llmgw.config.problems import ConfigError
from llmgw.engines import ENGINES
from llmgw.engines.base import Placed
from tests.support.live import ask
from tests.support.offline import A100, T4
from tests.support.tools import DOWNLOAD_ENV, PYTHON, ROOT, STANDINS, commit, eventually, git, write_tree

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
    given = [ran[id]["inputs"][name] for id, name in zip("123", ("ckpt_name", "text", "seed"), strict=True)]
    assert given == ["half.safetensors", 'a "lighthouse"', 7]
    assert len({generate(live)[1]["3"]["inputs"]["seed"] for _ in range(2)}) == 2


def test_a_mesh_is_made_from_an_uploaded_image(live):
    graph = {
        "1": {"class_type": "LoadImage", "inputs": {"image": "x.png"}},
        "2": {"class_type": "SaveGLB", "inputs": {}},
    }
    comfy(live.node(), graph, output="meshes", inputs={"image": "1.image"}).apply()
    (live.root / 'my "chair".jpg').write_bytes(b"\xff\xd8")
    name, ran = generate(live, "--image", 'my "chair".jpg')
    assert name.endswith(".glb") and ran["1"]["inputs"]["image"].endswith(".jpg")
    assert "takes no prompt" in live.run("generate", "m", "words", code=1).stderr
    assert "the workflow needs a picture in image" in live.run("generate", "m", code=1).stderr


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


def scratch_files(live):
    """What requests have left on the node."""
    found = (
        path for name in ("input", "output", "temp") for path in live.root.glob(f"node-*/**/scratch/*/{name}/**/*")
    )
    return sorted(path.name for path in found if path.is_file())


def test_further_files_come_from_the_hub_the_node_and_the_repo_and_the_lock_pins_them(live, hub):
    pinned = hub.publish("org/m", {"split/ae.safetensors": b"vae", "other.safetensors": b"other"})
    loaders = {"6": ("VAELoader", "vae_name", "ae.safetensors"), "7": ("LoadImage", "image", "mask.png")}
    graph = GRAPH | {id: {"class_type": kind, "inputs": {name: file}} for id, (kind, name, file) in loaders.items()}
    files = {"vae/ae.safetensors": "hf://org/m/split/ae.safetensors", "input/mask.png": "flows/mask.png"}
    files["checkpoints/as-exported.safetensors"] = str(live.root / "half.safetensors")
    comfy(live.node(env=hub.env), graph, files=files).files["flows/mask.png"] = "the mask"
    del live.models["m"]["source"]
    assert pinned in json.dumps(live.json("lock")["sources"])
    hub.publish("org/m", {"split/ae.safetensors": b"later"})
    live.apply()
    assert generate(live)[1]["input"] == {"mask.png": "the mask"} and scratch_files(live) == ["mask.png"]
    assert [path.read_bytes() for path in live.root.glob("node-a/machines/*/*/scratch/*/files/vae/*")] == [b"vae"]
    live.files["flows/mask.png"] = "another"
    assert "input/mask.png" in live.run("plan").stdout


def test_a_field_goes_to_several_inputs_and_pictures_go_in_order(live):
    graph = {id: {"class_type": "LoadImage", "inputs": {"image": "x.png"}} for id in "78"} | GRAPH
    graph["3"] = {"class_type": "KSampler", "inputs": {"seed": 0, "steps": 20, "text": ""}}
    inputs = {"prompt": ["2.text", "3.text"], "images": ["8.image", "7.image"], "steps": "3.steps", "seed": "3.seed"}
    comfy(live.node(), graph, inputs=inputs).apply()
    write_tree(live.root, {"one.png": "one", "two.png": "two"})
    _, ran = generate(live, "words", "--image", "one.png", "--image", "two.png", "--set", "steps=4", "--seed", "1")
    assert [ran["input"][ran[id]["inputs"]["image"]] for id in "87"] == ["one", "two"]
    assert ran["3"]["inputs"].items() >= {"steps": 4, "text": "words"}.items() and ran["2"]["inputs"]["text"] == "words"
    assert "needs 2 pictures" in live.run("generate", "m", "--image", "one.png", code=1).stderr
    assert not scratch_files(live) and not ask(live.ready(), "/history")


@pytest.mark.parametrize(
    "saver, settings, suffix",
    [
        ("StableFast3DSave", {"output": "meshes", "output_key": "glbs"}, ".glb"),
        ("SaveAudio", {"output": "audio"}, ".flac"),
        ("SaveVideo", {"output": "video"}, ".mp4"),
    ],
)
def test_a_result_is_found_wherever_its_node_reports_it(live, saver, settings, suffix):
    comfy(live.node(), GRAPH | {"6": {"class_type": saver, "inputs": {}}}, **settings).apply()
    [name] = live.json("generate", "m")["files"]
    assert name.endswith(suffix)


def test_a_result_under_another_key_is_named(live):
    comfy(live.node(), {"1": {"class_type": "StableFast3DSave", "inputs": {}}}, inputs={}, output="meshes").apply()
    assert "saved no meshes under 3d; its nodes reported glbs" in live.run("generate", "m", code=1).stderr


def test_a_repeated_request_gets_its_result_although_the_first_ones_files_are_deleted(live):
    comfy(live.node()).apply()
    assert generate(live, "--seed", "1")[1]["3"]["inputs"]["seed"] == 1 and not scratch_files(live)
    assert generate(live, "--seed", "1")[1]["3"]["inputs"]["seed"] == 1


def test_an_interrupt_and_a_time_out_cancel_the_workflow(live):
    comfy(live.node()).apply()
    replica, making = live.ready(), live.spawn("generate", "m", "wait for /never", start_new_session=True)
    eventually(lambda: ask(replica, "/queue")["queue_running"])
    os.killpg(making.pid, signal.SIGINT)  # as a terminal does
    assert making.wait(30) and not ask(replica, "/queue")["queue_running"]
    assert "is cancelled" in live.run("generate", "m", "wait for /never", "--timeout", "1s", code=1).stderr
    assert not ask(replica, "/queue")["queue_running"] and not ask(replica, "/history")


def test_the_first_job_loads_under_the_gpus_lock_and_a_vram_limit_reaches_the_engine(live, driver, tmp_path):
    comfy(live.node(**driver.gpus(A100))).profile("m").update(gpu={}, gpu_memory_mib=8000)
    live.apply()
    replica, lock = live.ready(), f"card:{live.seen()['gpus'][0]['uuid']}"
    with sockets.take(lock):
        making = live.spawn("generate", "m", f"wait for {tmp_path / 'go'}")
        with pytest.raises(subprocess.TimeoutExpired):
            making.wait(2)
        assert not ask(replica, "/queue")["queue_running"]
    eventually(lambda: ask(replica, "/queue")["queue_running"])
    assert not sockets.take(lock)
    (tmp_path / "go").touch()
    with eventually(lambda: sockets.take(lock)):
        assert making.wait() == 0 and generate(live)
    assert b"LLMGW_TORCH_LIMIT_MIB=7232\0" in Path(f"/proc/{replica['pid']}/environ").read_bytes()
    assert list(live.root.glob("node-a/machines/*/*/scratch/*/custom_nodes/llmgw_vram_limit.py"))


def test_under_a_vram_limit_torch_reports_only_what_is_left_of_it(monkeypatch):
    fractions, gib = [], 2**30
    cuda = SimpleNamespace(
        mem_get_info=lambda device: (50 * gib, 80 * gib),
        memory_reserved=lambda device: 3 * gib,
        device_count=lambda: 1,
        get_device_properties=lambda index: SimpleNamespace(total_memory=80 * gib),
        set_per_process_memory_fraction=lambda *given: fractions.append(given),
    )
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda))
    monkeypatch.setenv("LLMGW_TORCH_LIMIT_MIB", "8192")
    kept = runpy.run_path(ROOT / "llmgw/engines/comfyui/vram_limit.py")
    assert kept and cuda.mem_get_info(0) == (5 * gib, 8 * gib) and fractions == [(0.1, 0)]


@pytest.mark.parametrize(
    "settings, cuda, torch",
    [
        ({}, "13.0", "torch==2.8.0"),
        ({"version": "0.19.0"}, "13.0", "torch==2.11.0"),
        ({"version": "0.19.0"}, "12.8", "torch==2.10.0"),
        ({"packages": ["torch==2.7.1"]}, "12.8", "torch==2.7.1"),
        ({"packages": ["torchvision==0.23.0+cu126"]}, "12.8", "torch==2.8.0"),
    ],
)
def test_torch_suits_the_version_and_the_driver(site, settings, cuda, torch):
    comfy(site.node("a", A100)).cluster["engines"] = {"comfyui": settings}
    desired = site.desired()
    placed = Placed("m", desired.models[0].profiles[0], desired.nodes[0], site.snapshot.nodes[0].gpus, cuda=cuda)
    wanted = ENGINES["comfyui"].recipe(placed).argv[0][0]
    assert [each for each in (*wanted["packages"], *wanted["constraints"]) if each.startswith("torch=")] == [torch]


def custom_node(live):
    """Its class is in a submodule. It has a package of its own, whose build imports another, and an install.py."""
    commit(inner := write_tree(live.root / "inner", {"NODE": "Extra"}))
    setup = "import six, setuptools\nsetuptools.setup(name='baker', py_modules=['baker'])"
    install = "import baker, os\nopen('installed', 'w').write(os.environ['COMFYUI_PATH'])"
    files = {"requirements.txt": "./baker/\nsix==1.16.0\n", "baker/setup.py": setup, "baker/baker.py": ""}
    commit(repo := write_tree(live.root / "extra-nodes", {**files, "install.py": install}))
    git(repo, "-c", "protocol.file.allow=always", "submodule", "add", f"file://{inner}", "inner")
    pinned = commit(repo)
    git(repo, "rm", "-rf", "inner"), commit(repo)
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
        repo,
        {"requirements.txt": "idna\n", "main.py": "import idna, six, cowsay, baker\n" + (repo / "main.py").read_text()},
    )
    git(repo, "tag", "v0.3.64", commit(repo))
    commit(write_tree(repo, {"main.py": "raise SystemExit('a later revision')"}))
    custom_node(live.node(env=DOWNLOAD_ENV)).cluster["engines"] = {
        "comfyui": {"repository": f"file://{repo}", "packages": ["cowsay==6.1"]}
    }
    live.apply()
    [installed] = live.root.glob("node-a/machines/*/*/scratch/*/custom_nodes/extra-nodes/installed")
    assert "6" in generate(live)[1] and Path(installed.read_text(), "main.py").exists()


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
        (GRAPH, {"inputs": {"prompt": ["2.text", "9.text"]}}, 'no input "9.text"'),
        (GRAPH, {"inputs": {"size": "2.text"}}, "a meaning of its own"),
        (GRAPH, {"inputs": {"image": "2.text", "images": ["3.seed"]}}, "not both"),
        (GRAPH, {"files": {"vae/../../x": "/x"}}, "as in vae/ae.safetensors"),
        (GRAPH, {"files": {"custom_nodes/x.py": "/x"}}, "as in vae/ae.safetensors"),
        (GRAPH, {"files": {"input/x.png": "absent.png"}}, "absent.png"),
        (GRAPH, {"checkpoint": "../x"}, "no folder"),
        (GRAPH, {"nodes": [{"repo": "https://example.org/a/b", "revision": "main"}]}, "40 digits"),
    ],
)
def test_a_workflow_that_cannot_run_is_refused(site, graph, settings, message):
    with pytest.raises(ConfigError, match=message):
        comfy(site.node("a"), graph, **settings).desired()
