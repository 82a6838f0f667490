"""The real ComfyUI on the CPU. LLMGW_TEST_COMFYUI names a mirror of its repository."""

import base64
import io
import json
import os
import statistics
import struct
import subprocess
import time
from pathlib import Path

import openai
import pytest

from llmgw.engines import comfyui
from tests.installed.recipes import arguments, every_recipe
from tests.support.client import client
from tests.support.live import ask
from tests.support.tools import commit, git, write_tree

GRAPH = {
    "1": {"class_type": "EmptyImage", "inputs": {"width": 96, "height": 64, "batch_size": 1, "color": 255}},
    "2": {"class_type": "SaveImage", "inputs": {"images": ["1", 0], "filename_prefix": "made"}},
}


def saving(what, loader, **inputs):
    """The workflow, with nodes that load a file and save it again."""
    saver = {"class_type": f"{what}Save", "inputs": {what.lower(): ["3", 0], "filename_prefix": "saved"}}
    return json.dumps(GRAPH | {"3": {"class_type": loader, "inputs": inputs}, "4": saver})


def test_it_installs_and_makes_an_image_through_the_gateway_and_its_parser_takes_every_recipe(bare, tmp_path):
    live = bare().model(engine="comfyui")
    repository = os.environ.get("LLMGW_TEST_COMFYUI", comfyui.REPOSITORY)
    live.cluster["engines"] = {"comfyui": {"repository": repository, "packages": ["cowsay==6.1"]}}
    live.files["flow.json"] = json.dumps(GRAPH)
    live.models["m"]["comfyui"] = {"workflow": "flow.json", "inputs": {"prompt": "2.filename_prefix"}}
    live.models["m"]["comfyui"]["checkpoint"] = "weights.safetensors"
    assert [(level, message) for level, message, _ in live.findings("comfyui")] == [
        ("ok", "it is installed, and loads"),
        ("ok", "it starts and answers"),
    ]

    live.push()
    live.apply()
    [image] = client(live.gateway()).images.generate(model="m", prompt="blue", response_format="b64_json").data
    png = base64.b64decode(image.b64_json)
    assert png[1:4] == b"PNG" and struct.unpack(">II", png[16:24]) == (96, 64)
    assert ask(live.ready(), "/models/checkpoints") == ["weights.safetensors"]

    pid = live.ready()["pid"]
    for workflow, cause in [
        (saving("VAE", "NoSuchLoader"), 'the class "NoSuchLoader" of node 3'),
        (saving("VAE", "VAELoader", vae_name="absent.safetensors"), '"absent.safetensors" for vae_name of node 3'),
    ]:
        live.files["flow.json"] = workflow
        live.push()
        assert cause in live.apply(code=1).stderr and live.ready()["pid"] == pid
    live.files["flow.json"] = saving("Model", "CheckpointLoaderSimple", ckpt_name="llmgw sets this")
    live.push()
    live.apply()
    assert live.ready()["pid"] != pid

    with open(f"/proc/{live.ready()['pid']}/cmdline") as file:
        python, main, *_ = file.read().split("\0")
    (tmp_path / "user").mkdir()
    cases = [arguments(preview, str(tmp_path))[1:] for preview in every_recipe(tmp_path / "site", "comfyui")]
    script = f"import cowsay\nfrom comfy.cli_args import parser\nfor case in {cases!r}: parser.parse_args(case)"
    subprocess.run([python, "-c", script], cwd=os.path.dirname(main), check=True)
    assert len(cases) >= 3


NODE = """
import dimming
class Dim:
    INPUT_TYPES = classmethod(lambda cls: {"required": {"image": ("IMAGE",), "by": ("FLOAT", {"max": 1.0})}})
    RETURN_TYPES, FUNCTION = ("IMAGE",), "run"
    def run(self, image, by):
        return (dimming.dim(image, by),)
assert open(__path__[0] + "/installed").read()
NODE_CLASS_MAPPINGS = {"Dim": Dim}
"""
WEIGHTS = """
import sys, PIL.Image, safetensors.torch
from spandrel.architectures.Compact import Compact
for name in "first", "second":
    model = Compact(num_feat=4, num_conv=1, upscale=2)
    safetensors.torch.save_file(model.state_dict(), f"{sys.argv[1]}/{name}.safetensors")
for name in "red", "blue":
    PIL.Image.new("RGB", (16, 16), name).save(f"{sys.argv[1]}/{name}.png")
"""


def node(kind, **inputs):
    return {"class_type": kind, "inputs": inputs}


UPSCALES = {
    "given": node("LoadImage", image="example.png"),
    "fixed": node("LoadImage", image="blue.png"),
    "blend": node("ImageBlend", image1=["given", 0], image2=["fixed", 0], blend_factor=0.5, blend_mode="normal"),
    "m1": node("UpscaleModelLoader", model_name="first.safetensors"),
    "m2": node("UpscaleModelLoader", model_name="second.safetensors"),
    "up1": node("ImageUpscaleWithModel", upscale_model=["m1", 0], image=["blend", 0]),
    "up2": node("ImageUpscaleWithModel", upscale_model=["m2", 0], image=["up1", 0]),
    "dim": node("Dim", image=["up2", 0], by=0.5),
    "size": node("ImageScale", image=["dim", 0], upscale_method="area", width=0, height=0, crop="disabled"),
    "save": node("SaveImage", images=["size", 0], filename_prefix="made"),
    "look": node("PreviewImage", images=["blend", 0]),
}


def test_a_workflow_with_several_files_and_a_custom_node_serves_a_thousand_requests_and_keeps_none(bare, hub, tmp_path):
    """The node has a submodule with a package whose build needs torch, and an install.py."""
    setup = "import setuptools, torch\nsetuptools.setup(name='dimming', py_modules=['dimming'])"
    commit(inner := write_tree(tmp_path / "inner", {"setup.py": setup, "dimming.py": "dim = lambda x, by: x * by"}))
    install = "import dimming\nopen('installed', 'w').write('yes')"
    commit(
        repo := write_tree(
            tmp_path / "dim", {"__init__.py": NODE, "requirements.txt": "./inner/", "install.py": install}
        )
    )
    git(repo, "-c", "protocol.file.allow=always", "submodule", "add", f"file://{inner}", "inner")

    live = bare().model(engine="comfyui")
    live.cluster["engines"] = {"comfyui": {"repository": os.environ.get("LLMGW_TEST_COMFYUI", comfyui.REPOSITORY)}}
    live.cluster["env"] = live.cluster["env"] | hub.env
    del live.models["m"]["source"]
    inputs = {"image": "given.image", "width": "size.width", "height": "size.height", "by": "dim.by"}
    settings = {
        "workflow": "flow.json",
        "inputs": inputs,
        "nodes": [{"repo": f"file://{repo}", "revision": commit(repo)}],
    }
    live.models["m"]["comfyui"], live.files["flow.json"] = settings, json.dumps(UPSCALES)
    assert [level for level, _, _ in live.findings("comfyui")] == ["ok", "ok"]
    subprocess.run([live.installed("ComfyUI") / "bin/python", "-c", WEIGHTS, tmp_path], check=True)
    hub.publish("org/up", {"first.safetensors": (tmp_path / "first.safetensors").read_bytes()})
    live.files["blue.png"], red = (tmp_path / "blue.png").read_bytes(), (tmp_path / "red.png").read_bytes()
    settings["files"] = {
        "upscale_models/first.safetensors": "hf://org/up/first.safetensors",
        "input/blue.png": "blue.png",
    }
    settings["files"]["upscale_models/second.safetensors"] = str(tmp_path / "second.safetensors")
    live.run("lock"), live.push(), live.apply()
    api = client(live.gateway())

    def edit(picture=red, **fields):
        return base64.b64decode(
            api.images.edit(model="m", prompt="x", image=io.BytesIO(picture), **fields).data[0].b64_json
        )

    assert struct.unpack(">II", edit()[16:24]) == (64, 64) and edit(output_format="webp")[8:12] == b"WEBP"
    assert struct.unpack(">II", edit(size="48x24", extra_body={"by": 0.1})[16:24]) == (48, 24)
    for mistake, param in [
        (lambda: edit(b"no picture"), "image"),
        (lambda: edit(extra_body={"by": 7}), "by"),
        (lambda: api.images.generate(model="m", prompt=None), "image"),
    ]:
        with pytest.raises(openai.BadRequestError) as caught:
            mistake()
        assert caught.value.param == param

    scratch = Path(os.readlink(f"/proc/{live.ready()['pid']}/cwd"))
    seconds = []
    for number in range(1000):
        began = time.monotonic()
        assert edit(red + bytes(number % 500))[1:4] == b"PNG"
        seconds.append(time.monotonic() - began)
    print(
        "median seconds of each hundred:",
        [round(statistics.median(seconds[at:][:100]), 3) for at in range(0, 1000, 100)],
    )
    kept = [path.name for name in ("input", "output", "temp") for path in (scratch / name).rglob("*") if path.is_file()]
    assert kept == ["blue.png"] and ask(live.ready(), "/history") == {}

    # With no upload, a repeated request is the very same graph.
    live.files["flow.json"] = json.dumps(GRAPH)
    settings["inputs"] = {"prompt": "2.filename_prefix"}
    live.push(), live.apply()
    assert len({api.images.generate(model="m", prompt="same").data[0].b64_json[:40] for _ in range(3)}) == 1
