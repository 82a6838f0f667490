"""The real ComfyUI on the CPU. LLMGW_TEST_COMFYUI names a mirror of its repository."""

import base64
import json
import os
import struct
import subprocess

from llmgw.engines import comfyui
from tests.installed.recipes import arguments, every_recipe
from tests.support.client import client
from tests.support.live import ask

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
