"""The real hub and the real package indexes."""

import base64
import json
import os
import shlex
import shutil
import struct
import zlib
from functools import partial

import openai
import pytest

from llmgw.agent.prepare.hub import Hub
from llmgw.agent.prepare.selection import choose
from tests.support.tools import DOWNLOAD_ENV

TENSORS = (".safetensors", ".bin", ".pt", ".h5", ".msgpack", ".onnx", ".ot", ".tflite")


@pytest.mark.parametrize(
    "repo, tensors",
    [
        ("sentence-transformers/distiluse-base-multilingual-cased-v2", "model.safetensors 2_Dense/model.safetensors"),
        ("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors"),
        ("HuggingFaceTB/SmolVLM-256M-Instruct", "model.safetensors"),
        ("openai-community/gpt2", "model.safetensors"),
        ("openai/whisper-tiny", "model.safetensors"),
        ("google-t5/t5-small", "model.safetensors"),
    ],
)
def test_of_a_real_repo_one_copy_of_each_tensor_is_chosen(repo, tensors):
    hub = Hub(os.environ)
    files = hub.files(repo, commit := hub.commit(repo, None))
    chosen = {file.path for file in choose(files, repo, None, partial(hub.read, repo, commit), ["weights"]).files}
    assert {name for name in chosen if name.endswith(TENSORS)} == set(tensors.split())
    assert chosen >= {file.path for file in files if "/" not in file.path and file.path.endswith((".json", ".model"))}


def test_a_host_that_reaches_only_the_controller_installs_llamacpp_and_serves(lab):
    """The controller is on this machine's network, and enters the test hosts' only for SSH."""
    splice = "exec 3<>/dev/tcp/%h/%p; cat <&3 & cat >&3; kill $!"
    (lab.root / "ssh_config").write_text(f"ProxyCommand {shlex.join([*lab.inside, 'bash', '-c', splice])}\n")
    lab.cluster["ssh"] |= {"config_file": str(lab.root / "ssh_config"), "timeout": "30s"}
    lab.cluster |= {"engines": {}, "download_env": DOWNLOAD_ENV, "weights": {"fetch": "controller"}}
    lab.inside = []
    lab.policy(lease_timeout="30s")
    lab.host("a", engines={"llamacpp": {"packages": ["iniconfig"]}})  # so that pip runs too
    assert "default" not in lab.shell("a", "ip route")
    lab.model(source="hf://HuggingFaceTB/SmolLM2-135M-Instruct", context_length=512).apply()
    assert "Paris" in lab.run("chat", "m", "What is the capital of France?").stdout

    lab.cluster["engines_budget_gb"] = 0
    before = sorted(lab.root.glob("node-a/engines/*/*/.llmgw.json"))
    lab.apply()
    assert sorted(lab.root.glob("node-a/engines/*/*/.llmgw.json")) == before
    lab.declared("a")["engines"] = {}
    lab.apply()
    assert not [*lab.root.glob("node-a/engines/*/torch-*"), *lab.root.glob("node-a/engines/*/conda")]
    assert "Paris" in lab.run("chat", "m", "What is the capital of France?").stdout


def picture(color):
    def chunk(kind, data):
        return struct.pack("!I", len(data)) + kind + data + struct.pack("!I", zlib.crc32(kind + data))

    head, rows = struct.pack("!IIBBBBB", 64, 64, 8, 2, 0, 0, 0), zlib.compress((b"\0" + bytes(color) * 64) * 64)
    png = b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", head) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{base64.b64encode(png).decode()}"}}


def test_llamacpp_serves_a_vision_model_that_sees(bare, tmp_path):
    """The copy does not enlarge a picture to 17 tiles, each of which takes a CPU long."""
    live = bare().model(source="hf://HuggingFaceTB/SmolVLM-256M-Instruct", context_length=1024)
    live.run("prefetch")
    [download] = live.workdir.glob("weights/HuggingFaceTB-SmolVLM-*")
    copy = shutil.copytree(download, tmp_path / "SmolVLM", ignore=shutil.ignore_patterns(".*"))
    settings = json.loads((copy / "preprocessor_config.json").read_text()) | {"size": {"longest_edge": 512}}
    (copy / "preprocessor_config.json").write_text(json.dumps(settings))
    live.model(source=str(copy), context_length=1024).apply()
    client = openai.OpenAI(base_url=live.gateway().url + "/v1", api_key="none")
    content = [picture((255, 0, 0)), {"type": "text", "text": "What color is this image?"}]
    answer = client.chat.completions.create(
        model="m", messages=[{"role": "user", "content": content}], temperature=0, max_tokens=20
    )
    assert "red" in answer.choices[0].message.content.lower()
