"""Images and meshes through the gateway, from a stand-in for ComfyUI."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.engines.test_comfyui import GRAPH, comfy, scratch_files
from tests.support.client import client, post
from tests.support.live import ask
from tests.support.tools import eventually

PATH = "/v1/images/generations"
EDITS = {"7": {"class_type": "LoadImage", "inputs": {"image": "x.png"}}} | GRAPH
EDITS["3"] = {"class_type": "KSampler", "inputs": {"seed": 0, "steps": 20, "width": 512, "height": 512, "tiled": True}}
INPUTS = {"prompt": "2.text", "image": "7.image"} | {name: f"3.{name}" for name in EDITS["3"]["inputs"]}


def drawn(image):
    return json.loads(base64.b64decode(image.b64_json))


def test_a_workflow_makes_images_and_is_cancelled_when_its_client_leaves(live, sshd):
    comfy(live.node(via=sshd)).apply()
    gateway = live.gateway()
    made = client(gateway).images.generate(model="m", prompt="a lighthouse", n=2, extra_body={"seed": 7}).data
    ran = [json.loads(base64.b64decode(image.b64_json)) for image in made]
    assert [(graph["2"]["inputs"]["text"], graph["3"]["inputs"]["seed"]) for graph in ran] == [
        ("a lighthouse", 7),
        ("a lighthouse", 8),
    ]
    assert (
        "makes images, and not meshes" in post(gateway, {"model": "m"}, "/v1/meshes/generations")[1]["error"]["message"]
    )
    with pytest.raises(openai.APITimeoutError):
        client(gateway).images.generate(model="m", prompt="wait for /never", timeout=2)
    replica = live.ready()
    eventually(lambda: not ask(replica, "/queue")["queue_running"])


def test_a_mesh_is_made_from_an_image(live):
    graph = {
        "1": {"class_type": "LoadImage", "inputs": {"image": "x.png"}},
        "2": {"class_type": "SaveGLB", "inputs": {}},
    }
    comfy(live.node(), graph, output="meshes", inputs={"image": "1.image"}).apply()
    _, answer = post(live.gateway(), {"model": "m", "image": "data:image/png;base64,AAAA"}, "/v1/meshes/generations")
    assert answer["data"][0]["filename"].endswith(".glb")


def test_an_edit_gets_what_the_workflow_can_honour_and_the_rest_is_named(live):
    comfy(live.node(), EDITS, inputs=INPUTS).apply()
    fields = {"size": "640x480", "quality": "high", "output_format": "webp", "mask": b"x"}
    more = {"steps": 4, "tiled": False}
    answer = client(live.gateway()).images.edit(model="m", prompt="bluer", image=b"sky", extra_body=more, **fields)
    [image], ran = answer.data, drawn(answer.data[0])
    assert ran["3"]["inputs"].items() >= {"seed": image.seed, "width": 640, "height": 480, **more}.items()
    assert list(ran["input"].values()) == ["sky"] and image.filename.endswith(".webp")
    assert answer.ignored == ["mask", "quality"] and not scratch_files(live)


def test_what_a_workflow_cannot_honour_is_accepted_and_named(live):
    comfy(live.node()).apply()
    status, answer = post(live.gateway(), {"model": "m", "size": "64x64", "stream": True, "output_format": "gif"}, PATH)
    assert status == 200 and answer["ignored"] == ["output_format", "size", "stream"]


def test_a_clients_mistake_is_a_400_that_names_the_field(live):
    comfy(live.node(), EDITS, inputs=INPUTS).apply()
    gateway = live.gateway()
    for fields, param, message in [
        ({"image": None}, "image", "needs a picture"),
        ({"image": "not base64!"}, "image", "base64"),
        ({"image": "data:image/png;base64,"}, "image", "cannot be read"),
        ({"image": ["AAAA", "AAAA"]}, "image", "takes 1 image"),
        ({"seed": 2**64}, "seed", "whole number"),
        ({"promt": "a cat"}, "promt", 'did you mean "prompt"'),
        ({"checkpoint": "other.safetensors"}, "checkpoint", "takes no checkpoint"),
        ({"steps": ["1", 0]}, "steps", "must be text, a number"),
        ({"steps": "many"}, "steps", "must be a number"),
        ({"steps": 10**6}, "steps", "bigger than max"),
        ({"size": "large"}, "size", "WIDTHxHEIGHT"),
        ({"size": "99999x64"}, "size", "bigger than max"),
        ({"n": 11}, "n", "from 1 to 10"),
    ]:
        status, answer = post(gateway, {"model": "m", "image": "AAAA", **fields}, PATH)
        assert (status, answer["error"]["param"]) == (400, param) and message in answer["error"]["message"], answer
    assert not scratch_files(live) and not ask(live.ready(), "/history")


def test_the_backlog_waits_in_the_gateway_where_a_new_replica_gets_it(live, tmp_path):
    comfy(live.node()).cluster["gateway"]["wait"] = "1s"
    live.apply()
    first, api = live.ready(), client(live.gateway())
    with ThreadPoolExecutor(13) as clients:
        slow = clients.submit(api.images.generate, model="m", prompt=f"wait for {tmp_path / 'go'}")
        eventually(lambda: ask(first, "/queue")["queue_running"])
        waiting = [clients.submit(api.images.generate, model="m", prompt="quick") for _ in range(12)]
        try:
            live.models["m"]["replicas"] = 2
            live.apply()
            assert all(each.result(60).data for each in waiting) and not slow.done()
        finally:
            (tmp_path / "go").touch()
        assert slow.result().data


def test_a_job_that_crashes_its_replica_goes_to_no_other(live):
    comfy(live.node()).models["m"]["replicas"] = 2
    live.apply()
    api = client(live.gateway()).with_options(max_retries=2)
    with pytest.raises(openai.InternalServerError, match="failed while it ran this request"):
        api.images.generate(model="m", prompt="crash")
    assert api.images.generate(model="m", prompt="fine").data
