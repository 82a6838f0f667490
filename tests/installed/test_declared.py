"""Real servers that llmgw has no code for, as catalog.example declares them."""

import json
import subprocess

import yaml

from tests.real.test_main_job import QUESTION, SMOL
from tests.support.client import client, talk
from tests.support.offline import H100
from tests.support.tools import ROOT, program

SGLANG_PARSER = """
import json, sys
from sglang.srt.server_args import prepare_server_args
parsed = prepare_server_args(sys.argv[1:])
print(json.dumps({name: getattr(parsed, name) for name in NAMES}))
"""


def example(live, name):
    model = yaml.safe_load((ROOT / "catalog.example" / f"{name}.yaml").read_text())
    live.cluster["engines"], live.models[name] = model["x-engines"], model
    return model


def test_transformers_serve_chats_and_transcribes_through_the_gateway(bare, tmp_path):
    live = bare()
    example(live, "whisper")["source"] = "hf://openai/whisper-tiny"
    live.cluster["engines"]["transformers"]["conda"] = ["pytorch-cpu ==2.13.0"]  # PyPI's torch brings all of CUDA
    live.model("smol", source=SMOL, engine="transformers", args=["--device", "cpu"]).apply()
    assert {replica["model"]: replica["kind"] for replica in live.replicas("ready")} == {
        "smol": "chat",
        "whisper": "transcription",
    }

    api = client(live.gateway())
    ask = api.chat.completions.create
    answer = ask(**talk(QUESTION, "smol"), temperature=0, max_tokens=12)
    assert "Paris" in answer.choices[0].message.content and answer.model == "smol"
    chunks = list(ask(**talk(QUESTION, "smol"), temperature=0, max_tokens=12, stream=True))
    assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)
    assert "Paris" in live.run("chat", "smol", QUESTION, "--max-tokens", "12").stdout

    subprocess.run([program("espeak-ng"), "-s", "130", "-w", tmp_path / "said.wav", "Good morning"], check=True)
    heard = api.audio.transcriptions.create(model="whisper", file=tmp_path / "said.wav")
    assert "good morning" in heard.text.lower()
    live.run("destroy", "--auto-approve")


def test_sglang_installs_and_its_parser_takes_the_example(bare):
    live = bare(H100)
    example(live, "chat-sglang")
    assert [level for level, _, _ in live.findings("sglang")] == ["ok"]
    [launch] = live.json("render", "chat-sglang")["launches"]
    assert launch["command"][:2] == ["sglang", "serve"]
    arguments = [{"<port>": "18000"}.get(word, word.strip("<>")) for word in launch["command"][2:]]
    expected = {"served_model_name": "chat-sglang", "host": "127.0.0.1", "port": 18000, "tp_size": 1}
    expected |= {"context_length": 8192, "mem_fraction_static": 0.1622, "model_path": "hf://Qwen/Qwen3-4B"}

    def parse(*more):
        script = SGLANG_PARSER.replace("NAMES", repr(list(expected)))
        command = [live.installed("sglang") / "bin/python", "-c", script, *arguments, *more]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    parsed = parse()
    assert parsed.returncode == 0, parsed.stderr
    assert json.loads(parsed.stdout.splitlines()[-1]) == expected
    assert "unrecognized arguments" in parse("--no-such-flag").stderr
