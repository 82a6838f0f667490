"""The guides about using the gateway, through a real sshd."""

import json
import re

import pytest

from tests.guides import tiny_gguf
from tests.guides.reader import Reader

MODELS = "curl -s http://127.0.0.1:8080/v1/models -H 'Authorization: Bearer {}'"


def paste(reader, printed):
    """Adds the entry that `llmgw key new` printed to cluster.yaml, and returns the API key and the entry."""
    head = "gateway:\n  keys:\n"
    entry, cluster = printed.partition(head)[2], reader.clone / "cluster.yaml"
    cluster.write_text(cluster.read_text() + ("" if head in cluster.read_text() else head) + entry)
    return re.search(r"llmgw-\S+", printed)[0], entry


def test_an_api_key_is_issued_rotated_and_revoked(lab):
    with Reader("api-keys.md", lab.host("gpu1")) as reader:
        reader.start_controller(gateway=True)
        old, old_entry = paste(reader, reader.step("Issue a key"))
        reader.step("Issue a key")
        reader.until(MODELS.format("none"), "invalid_api_key")
        reader.env["API_KEY"] = old
        assert "smol" in reader.follow("Issue a key")

        new, _ = paste(reader, reader.step("Rotate a key"))
        reader.step("Rotate a key")
        reader.until(MODELS.format(new), "smol")
        request = json.dumps({"model": "smol", "messages": [{"role": "user", "content": "Hello"}]})
        reader.until(MODELS.format(old).replace("models", f"chat/completions -d '{request}'"), "Hello")
        reader.step("Rotate a key")
        reader.edit("cluster.yaml", old_entry, "")
        reader.follow("Rotate a key")
        reader.until(MODELS.format(old), "not known")

        reader.follow("Revoke a leaked key")
        reader.until(MODELS.format(new), "revoked")


@pytest.mark.real
def test_each_client_gets_answers_from_the_real_llama_cpp(real, sshd, workdir):
    tiny_gguf.write(real.weights)
    real.node("gpu1", via=sshd, workdir=workdir)
    embed = real.model("embed", context_length=256, args=["--embeddings", "--pooling", "mean"]).models["embed"]
    made = real.json("key", "new", "me")
    real.cluster["gateway"]["keys"] = [made["entry"]]
    with Reader("clients.md", real, files={"catalog/embed.yaml": json.dumps(embed)}) as reader:
        real.apply()
        reader.spellings |= {"your-api-key": made["key"], "http://127.0.0.1:8080": real.gateway().url}

        reader.follow("Connect clients")
        assert '"completion_tokens":20' in reader.follow("curl")
        assert reader.follow("OpenAI's Python library").endswith(f"{tiny_gguf.WIDTH}\n")
        assert reader.follow("Anthropic's Python library") == "20\n"
